//! Protects users' files in the directory that a dataset is written to.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

/// The dataset writer's scratch directory, which it empties when it starts.
const STAGING_NAME: &str = ".bpb-staging";

fn get_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn is_partition_directory(path: &Path) -> bool {
    let identity = get_name(path).strip_prefix("pieces-");
    identity.is_some_and(|id| id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Returns whether `path` has the name of a dataset's array, such as `0003.nodes0.column1`.
fn is_array_file(path: &Path) -> bool {
    let template = get_name(path).replace(|character: char| character.is_ascii_digit(), "");
    let array = template.strip_prefix(".nodes.").or(template.strip_prefix(".edges."));
    matches!(array, Some("column" | "column.ends" | "ends" | "sources"))
}

fn list_paths(directory: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Returns whether `directory` holds a dataset, or one is being written there.
fn is_dataset(directory: &Path) -> bool {
    directory.join(STAGING_NAME).exists()
        || (directory.join("manifest.json").exists()
            && list_paths(directory).any(|path| is_partition_directory(&path)))
}

/// Returns whether `path` is a dataset's directory, manifest or directory of partitions.
pub fn is_dataset_entry(path: &Path) -> bool {
    is_dataset(path)
        || is_partition_directory(path)
        || (get_name(path) == "manifest.json" && path.parent().is_some_and(is_dataset))
}

/// Fails if writing a dataset to `directory` would delete a file that is not part of a dataset.
///
/// The writer replaces the manifest and removes older directories of partitions. It leaves every
/// other entry alone.
pub fn check_no_foreign_files(directory: &Path) -> Result<()> {
    for partitions in list_paths(directory).filter(|path| is_partition_directory(path)) {
        if let Some(path) = list_paths(&partitions).find(|path| !is_array_file(path)) {
            bail!(
                "{}: it is not part of the dataset, and replacing the dataset would delete it\n  help: move it out of {}",
                path.display(),
                partitions.display()
            );
        }
    }
    Ok(())
}

/// Fails if one of `input_paths` lies in the writer's scratch directory in `directory`.
pub fn check_inputs_outside_staging<'a>(
    directory: &Path,
    input_paths: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<()> {
    let Ok(staging) = directory.join(STAGING_NAME).canonicalize() else { return Ok(()) };
    for path in input_paths {
        // A glob resolves only up to its first wildcard.
        let resolved = path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok());
        if resolved.is_some_and(|resolved| resolved.starts_with(&staging)) {
            bail!(
                "{}: this input lies in the output's scratch directory, which is emptied\n  help: move it out of {}",
                path.display(),
                staging.display()
            );
        }
    }
    Ok(())
}
