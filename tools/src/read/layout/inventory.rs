//! Tracks which files and arrays a layout reader used, so that the rest can be reported.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bpb_tabular::files;
use bpb_tabular::npz::NpzArchive;

use crate::output_directory::is_dataset_entry;
use crate::read::option_targets::OptionTarget;

/// The maximum number of unread items that the note lists.
const MAX_LISTED_ITEMS: usize = 200;

/// The files and arrays of a dataset layout that have been read or skipped.
#[derive(Default)]
pub struct Inventory {
    /// Absolute paths of the files that were read, or that `unread` already describes.
    known_paths: BTreeSet<PathBuf>,
    unread: Vec<String>,
    /// The kinds of input that the layout has for options to apply to.
    pub targets: Vec<OptionTarget>,
}

fn make_absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

impl Inventory {
    /// Excludes `path` from the list of unread files.
    pub fn mark_known(&mut self, path: &Path) {
        self.known_paths.insert(make_absolute(path));
    }

    /// Returns the file `name` of `directory`, if both exist, for the caller to read.
    pub fn take_optional(&mut self, directory: &Path, name: &str) -> Result<Option<PathBuf>> {
        let path = if directory.is_dir() { files::find_entry(directory, &[name])? } else { None };
        if let Some(path) = &path {
            self.mark_known(path);
        }
        Ok(path)
    }

    /// Like [`Self::take_optional`], but fails if the file does not exist.
    pub fn take_required(&mut self, directory: &Path, name: &str) -> Result<PathBuf> {
        self.take_optional(directory, name)?.with_context(|| {
            format!("{}: there is no {name} (compressed or uncompressed)", directory.display())
        })
    }

    /// Adds `description` to the list of unread items.
    pub fn add_unread(&mut self, description: String) {
        self.unread.push(description);
    }

    /// Adds the members of `npz` that have not been read to the list of unread items.
    pub fn add_unread_members(&mut self, npz: &NpzArchive<'_>) {
        let file_name = Path::new(&npz.name).file_name().unwrap_or_default().display();
        for member in npz.list_unread_members() {
            self.unread.push(format!("{file_name}[{member}]"));
        }
    }

    /// Lists the entries below `root` that are not known. A wholly unread directory is one item.
    pub fn add_unread_files(&mut self, root: &Path) -> Result<()> {
        let root = make_absolute(root);
        let mut directories = vec![root.clone()];
        while let Some(directory) = directories.pop() {
            for path in files::list_entries(&directory)? {
                if self.known_paths.contains(&path) || is_dataset_entry(&path) {
                    continue;
                }
                if self.known_paths.iter().any(|known| known.starts_with(&path)) {
                    directories.push(path);
                } else {
                    let suffix = if path.is_dir() { "/" } else { "" };
                    self.unread.push(format!("{}{suffix}", path.strip_prefix(&root)?.display()));
                }
            }
        }
        Ok(())
    }

    /// Returns the unread items as one line, if there are any.
    pub fn describe_unread(mut self) -> Option<String> {
        self.unread.sort_unstable();
        self.unread.dedup();
        if let Some(extra_count @ 1..) = self.unread.len().checked_sub(MAX_LISTED_ITEMS) {
            self.unread.truncate(MAX_LISTED_ITEMS);
            self.unread.push(format!("and {extra_count} more"));
        }
        (!self.unread.is_empty()).then(|| self.unread.join(", "))
    }
}
