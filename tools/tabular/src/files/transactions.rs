//! Directories whose transaction log determines which part files are live.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::Deserialize;

/// The contents of a Databricks `_committed_<id>` file.
#[derive(Deserialize)]
struct Commit {
    removed: Vec<PathBuf>,
}

/// Returns the names in `directory`, or none if it cannot be listed.
fn list_names(directory: &Path) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

/// Fails if `directory` is the root of a Delta, Hudi or Iceberg table.
pub fn check_table_root(directory: &Path) -> Result<()> {
    let table_format = if directory.join("_delta_log").is_dir() {
        "a Delta"
    } else if directory.join(".hoodie").is_dir() {
        "a Hudi"
    } else if list_names(&directory.join("metadata")).any(|name| name.contains(".metadata.json")) {
        "an Iceberg"
    } else {
        return Ok(());
    };
    bail!(
        "{}: the directory is {table_format} table, which is not supported: its part files may contain deleted or replaced rows\n  help: export the live rows to a new directory of Parquet files",
        directory.display()
    )
}

/// Returns the files of `directory` that a Databricks job removed, or wrote and never committed.
fn list_stale_files(directory: &Path) -> Vec<PathBuf> {
    let names = BTreeSet::from_iter(list_names(&Path::new(".").join(directory)));
    let mut stale = Vec::new();
    for name in &names {
        if name.starts_with("_committed_")
            && let Ok(bytes) = fs::read(directory.join(name))
            && let Ok(commit) = serde_json::from_slice::<Commit>(&bytes)
        {
            stale.extend(commit.removed.iter().map(|name| directory.join(name)));
        } else if let Some(id) = name.strip_prefix("_started_")
            && !names.contains(&format!("_committed_{id}"))
        {
            let tag = format!("-tid-{id}-");
            let uncommitted = names.iter().filter(|name| name.contains(&tag));
            stale.extend(uncommitted.map(|name| directory.join(name)));
        }
    }
    stale
}

/// Returns those of `parts` that are not live. Fails if one lies in a Delta, Hudi or Iceberg table.
pub(super) fn find_stale_parts(parts: &[PathBuf]) -> Result<BTreeSet<PathBuf>> {
    let mut ancestors = BTreeSet::new();
    let mut stale = BTreeSet::new();
    for directory in BTreeSet::from_iter(parts.iter().filter_map(|part| part.parent())) {
        // The reader reports a directory that does not exist.
        if let Ok(resolved) = Path::new(".").join(directory).canonicalize() {
            ancestors.extend(resolved.ancestors().map(PathBuf::from));
        }
        stale.extend(list_stale_files(directory));
    }
    for ancestor in &ancestors {
        check_table_root(ancestor)?;
    }
    Ok(parts.iter().filter(|part| stale.contains(*part)).cloned().collect())
}
