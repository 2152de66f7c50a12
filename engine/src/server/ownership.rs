//! Gives each store a directory inside `--data` that no other store changes.
//!
//! The directory is named after the store, the dataset and the cluster, and is locked while the
//! store runs. A new one starts from hard links to the files of the same store id and dataset in
//! other clusters, which need no space and outlive the removal of either side.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use bpb_core::{Error, PathContext, Result};
use bpb_format::{ArrayId, Dataset};
use bpb_net::cluster::Cluster;
use bpb_wire::StoreId;

const LOCK_NAME: &str = "lock";
/// The subdirectory of the boundary replicas.
pub(super) const REPLICAS_NAME: &str = "replicas";
/// The subdirectory of the cache policy's saved state.
pub(super) const PRIORITIES_NAME: &str = "priorities";

/// Creates the directory of store `id` in `data_directory`, and returns its path and the file that
/// locks it. Fails if a running store holds the lock.
pub(super) fn acquire_directory(
    cluster: &Cluster,
    id: StoreId,
    data_directory: &Path,
) -> Result<(PathBuf, File)> {
    let prefix = format!("store-{}-{}", id.0, cluster.dataset_id);
    let path = data_directory.join(format!("{prefix}-{}", cluster.read_id()?));
    fs::create_dir_all(&path).with_path(&path)?;
    let lock_path = path.join(LOCK_NAME);
    let lock = File::options().append(true).create(true).open(&lock_path).with_path(&lock_path)?;
    // Some network file systems have no locks, so only a held lock is an error.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        let reason = format!(
            "it is locked by a running {id} of this cluster\n  help: stop that process, or pass another --id or --data"
        );
        return Err(Error::invalid_path(&path, reason));
    }
    if Dataset::open(&path).is_err() {
        for source in list_other_directories(data_directory, &prefix, &path) {
            match link_contents(&source, &path) {
                Ok(()) => tracing::info!(
                    "linked the files of {}, which may be removed once no other cluster uses it",
                    source.display()
                ),
                Err(error) => tracing::warn!("cannot reuse {}: {error}", source.display()),
            }
        }
    }
    Ok((path, lock))
}

/// Lists the datasets in `data_directory` that are named `prefix*`, except `path`, newest first.
fn list_other_directories(data_directory: &Path, prefix: &str, path: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(data_directory).into_iter().flatten().flatten();
    let mut directories = Vec::from_iter(
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .map(|entry| entry.path())
            .filter(|other| other != path && Dataset::open(other).is_ok()),
    );
    directories.sort_by_cached_key(|other| {
        Reverse(other.metadata().and_then(|metadata| metadata.modified()).ok())
    });
    directories
}

/// Adds to `target` the partitions, replicas and priorities of `source` that it lacks.
fn link_contents(source: &Path, target: &Path) -> Result<()> {
    let original = Dataset::open(source)?;
    let copy = Dataset::create_copy(original.manifest().clone(), target)?;
    let arrays = ArrayId::list_all(original.schema());
    for partition in 0..original.schema().partition_count {
        for &array in &arrays {
            let source_path = original.array_path(partition, array);
            let target_path = copy.array_path(partition, array);
            if source_path.exists() && !target_path.exists() {
                link_or_copy(&source_path, &target_path).with_path(&target_path)?;
            }
        }
    }
    clone_directory(&source.join(REPLICAS_NAME), &target.join(REPLICAS_NAME), link_or_copy)?;
    // sled modifies its files in place, so they cannot be shared.
    clone_directory(&source.join(PRIORITIES_NAME), &target.join(PRIORITIES_NAME), copy_file)
}

/// Applies `clone_file` to each file of `source`, unless `source` is missing or `target` exists.
fn clone_directory(
    source: &Path,
    target: &Path,
    clone_file: fn(&Path, &Path) -> io::Result<()>,
) -> Result<()> {
    if !source.is_dir() || target.exists() {
        return Ok(());
    }
    fs::create_dir(target).with_path(target)?;
    for entry in fs::read_dir(source).with_path(source)? {
        let entry = entry.with_path(source)?;
        let source_path = entry.path();
        let target_path = target.join(entry.file_name());
        if source_path.is_dir() {
            clone_directory(&source_path, &target_path, clone_file)?;
        } else {
            clone_file(&source_path, &target_path).with_path(&target_path)?;
        }
    }
    Ok(())
}

fn link_or_copy(source_path: &Path, target_path: &Path) -> io::Result<()> {
    fs::hard_link(source_path, target_path).or_else(|_| copy_file(source_path, target_path))
}

/// Copies a file, and leaves no partial file at `target_path` on failure.
fn copy_file(source_path: &Path, target_path: &Path) -> io::Result<()> {
    fs::copy(source_path, target_path).map(drop).inspect_err(|_| drop(fs::remove_file(target_path)))
}
