//! Expands directories and globs into input files, and orders the parts of a table.

mod format;
pub mod hive;
pub mod transactions;

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use walkdir::WalkDir;

pub use format::{FilePrefix, Format, PREFIX_BYTES, detect_format, is_blank, open_text};

const GLOB_CHARACTERS: [char; 3] = ['*', '?', '['];

/// Returns the file's name in lower case.
pub fn get_lowercase_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Returns [`get_lowercase_name`] without a compression suffix.
pub fn get_uncompressed_name(path: &Path) -> String {
    let name = get_lowercase_name(path);
    [".gz", ".gzip", ".zst", ".zstd"]
        .iter()
        .find_map(|suffix| name.strip_suffix(suffix))
        .unwrap_or(&name)
        .to_owned()
}

/// Compares paths by component, and digit runs as numbers, so `part-2` precedes `part-10`.
fn compare_naturally(left: &Path, right: &Path) -> Ordering {
    left.iter()
        .zip(right)
        .map(|(left, right)| alphanumeric_sort::compare_os_str(left, right))
        .find(|ordering| ordering.is_ne())
        .unwrap_or_else(|| left.cmp(right))
}

/// Returns whether `path` names a marker, checksum or staging directory of a file writer.
pub fn is_sidecar_file(path: &Path) -> bool {
    const NAMES: [&str; 5] =
        ["_success", "_metadata", "_common_metadata", "_spark_metadata", "__macosx"];
    const PREFIXES: [&str; 3] = ["_committed", "_started", "_temporary"];
    const SUFFIXES: [&str; 3] = [".crc", "_$folder$", "._copying_"];
    let name = get_lowercase_name(path);
    NAMES.contains(&name.as_str())
        || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Returns whether Spark would skip `path` for its prefix. `_key=value` is a partition directory.
fn is_hidden(path: &Path) -> bool {
    let name = get_lowercase_name(path);
    name.starts_with('.') || (name.starts_with('_') && !name.contains('='))
}

/// Returns the entries of `directory` in natural order, without dot files and sidecar files.
pub fn list_entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>())
        .with_context(|| directory.display().to_string())?;
    paths.retain(|path| !get_lowercase_name(path).starts_with('.') && !is_sidecar_file(path));
    paths.sort_by(|left, right| compare_naturally(left, right));
    Ok(paths)
}

/// Returns the entry of `directory` that has one of `names`, in any letter case, compressed or not.
pub fn find_entry(directory: &Path, names: &[&str]) -> Result<Option<PathBuf>> {
    let entries = list_entries(directory)?;
    Ok(entries.into_iter().find(|path| names.contains(&get_uncompressed_name(path).as_str())))
}

/// Returns `path` as a glob pattern, unless a file has that literal name.
fn get_pattern(path: &Path) -> Option<&str> {
    path.to_str().filter(|text| text.contains(GLOB_CHARACTERS) && !path.exists())
}

/// Returns the leading components of `path` that have no wildcard.
fn get_fixed_prefix(path: &Path) -> PathBuf {
    let is_literal = get_pattern(path).is_none();
    let is_fixed = |component: &Component<'_>| {
        is_literal || !component.as_os_str().to_string_lossy().contains(GLOB_CHARACTERS)
    };
    path.components().take_while(is_fixed).collect()
}

/// Restores the natural order of parts that a shell has expanded and sorted as text. Any other
/// order of `paths` is the user's choice, and is kept.
fn reorder_shell_expansion(paths: &mut [PathBuf]) {
    let filter_name = |path: &PathBuf, keep: fn(&char) -> bool| {
        String::from_iter(path.to_string_lossy().chars().filter(keep))
    };
    let get_template = |path: &PathBuf| filter_name(path, |character| !character.is_ascii_digit());
    for parts in paths.chunk_by_mut(|left, right| get_template(left) == get_template(right)) {
        // The C locale compares bytes, and most other locales ignore punctuation.
        if parts.is_sorted_by_key(|path| filter_name(path, |_| true))
            || parts.is_sorted_by_key(|path| filter_name(path, |c| c.is_alphanumeric()))
        {
            parts.sort_by(|left, right| compare_naturally(left, right));
        }
    }
}

/// The result of expanding files, globs and directories.
pub struct FileListing {
    /// The files to read, in order.
    pub parts: Vec<PathBuf>,
    /// Entries that may hold rows but are not read, each with the reason.
    skipped: Vec<(PathBuf, &'static str)>,
    is_excluded_directory: fn(&Path) -> bool,
}

impl FileListing {
    /// Lists the parts of the files, globs and directories in `input_paths`. A subdirectory is
    /// skipped without a warning if `is_excluded_directory` accepts it.
    pub fn new(input_paths: &[PathBuf], is_excluded_directory: fn(&Path) -> bool) -> Result<Self> {
        let mut listing = Self { parts: Vec::new(), skipped: Vec::new(), is_excluded_directory };
        let mut paths = input_paths.to_vec();
        // A shell's `directory/*` includes the sidecar files.
        if !paths.iter().all(|path| is_sidecar_file(path)) {
            paths.retain(|path| !is_sidecar_file(path));
        }
        reorder_shell_expansion(&mut paths);
        for path in &paths {
            let mut parts = listing.list_path(path)?;
            ensure!(!parts.is_empty(), "{}: there is no such file", path.display());
            parts.sort_by(|left, right| compare_naturally(left, right));
            // `**` matches a directory and also the files in it.
            parts.dedup();
            listing.parts.extend(parts);
        }
        if !matches!(input_paths, [only] if !only.is_dir() && get_pattern(only).is_none()) {
            let stale = transactions::find_stale_parts(&listing.parts)?;
            listing.parts.retain(|part| !stale.contains(part));
            let reason = "Databricks' commit markers list it as removed or uncommitted";
            listing.skipped.extend(stale.into_iter().map(|part| (part, reason)));
        }
        let prefixes = Vec::from_iter(paths.iter().map(|path| get_fixed_prefix(path)));
        hive::mark_table_root(&mut listing.parts, &prefixes);
        Ok(listing)
    }

    /// Prints a warning for each entry that may hold rows but is skipped.
    pub fn warn_about_skipped(&self) {
        for (path, reason) in BTreeSet::from_iter(&self.skipped) {
            eprintln!("warning: {} is not read: {reason}", path.display());
        }
    }

    fn list_path(&mut self, path: &Path) -> Result<Vec<PathBuf>> {
        let Some(pattern) = get_pattern(path) else {
            return if path.is_dir() { self.walk_directory(path) } else { Ok(vec![path.into()]) };
        };
        let prefix = get_fixed_prefix(path);
        // A pattern such as `_*.csv` explicitly selects hidden names.
        let matches_hidden = path.iter().skip(prefix.iter().count()).any(|c| is_hidden(c.as_ref()));
        let mut parts = Vec::new();
        for found in glob::glob(pattern).with_context(|| pattern.to_owned())? {
            let found = found?;
            let mut matched = found.ancestors().take(hive::strip_root(&found, &prefix).count());
            if !matches_hidden && matched.any(|entry| self.skip_hidden(entry)) {
                continue;
            }
            parts.extend(if found.is_dir() { self.walk_directory(&found)? } else { vec![found] });
        }
        Ok(parts)
    }

    /// Returns whether `path` is skipped, and records it if it may hold rows.
    fn skip_hidden(&mut self, path: &Path) -> bool {
        if is_hidden(path) && get_lowercase_name(path).starts_with('_') && !is_sidecar_file(path) {
            self.skipped.push((path.into(), "its name starts with an underscore"));
        }
        is_hidden(path) || is_sidecar_file(path)
    }

    /// Returns the files below `directory`. They must all be at one depth, so that a subdirectory
    /// such as `backup` is not mistaken for more parts.
    fn walk_directory(&mut self, directory: &Path) -> Result<Vec<PathBuf>> {
        transactions::check_table_root(directory)?;
        let entries = WalkDir::new(directory).follow_links(true).min_depth(1).into_iter();
        let mut files = Vec::new();
        for entry in entries.filter_entry(|entry| {
            let is_excluded =
                entry.file_type().is_dir() && (self.is_excluded_directory)(entry.path());
            !is_excluded && !self.skip_hidden(entry.path())
        }) {
            let entry = entry?;
            if entry.file_type().is_dir() {
                transactions::check_table_root(entry.path())?;
            } else {
                files.push((entry.depth(), entry.into_path()));
            }
        }
        if let (Some(shallowest), Some(deepest)) = (files.iter().min(), files.iter().max())
            && shallowest.0 != deepest.0
        {
            bail!(
                "{}: its files are at different depths, such as {} and {}\n  help: select the parts with a quoted glob",
                directory.display(),
                shallowest.1.display(),
                deepest.1.display()
            );
        }
        Ok(files.into_iter().map(|(_, path)| path).collect())
    }
}
