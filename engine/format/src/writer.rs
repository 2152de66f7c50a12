//! Writes a dataset atomically: it appears complete or not at all.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bpb_core::{Error, PathContext, Result};
use bpb_wire::Schema;
use bytemuck::Pod;
use parking_lot::Mutex;

use super::manifest::ManifestBody;
use crate::atomic_write::{TEMPORARY_PREFIX, sync_path};
use crate::dataset::{MANIFEST_NAME, PARTITIONS_DIRECTORY_PREFIX};
use crate::{ArrayId, Dataset, FileRecord, FileWriter, Manifest, write_atomically};

const STAGING_NAME: &str = ".bpb-staging";

/// Writes arrays into a staging directory, which is removed unless they are published.
pub struct DatasetWriter {
    directory: PathBuf,
    staging_directory: PathBuf,
    /// The open `directory`, locked against other writers.
    locked_directory: File,
    created_directory: bool,
    files: Mutex<BTreeMap<String, FileRecord>>,
}

/// Writes one array of one partition.
pub struct ArrayWriter<'a> {
    dataset: &'a DatasetWriter,
    name: String,
    file: FileWriter,
}

fn is_partitions_directory(name: &str) -> bool {
    name.strip_prefix(PARTITIONS_DIRECTORY_PREFIX)
        .is_some_and(|hash| hash.len() == 32 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn list_entry_names(directory: &Path) -> Result<Vec<String>> {
    let get_name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    fs::read_dir(directory)
        .with_path(directory)?
        .map(|entry| entry.map(get_name).with_path(directory))
        .collect()
}

impl DatasetWriter {
    /// Locks `directory` for writing. It must be absent, be empty, contain only the leftovers of an
    /// interrupted writer or, with `overwrite`, contain a dataset.
    pub fn create(directory: &Path, overwrite: bool) -> Result<Self> {
        let created_directory = !directory.exists();
        fs::create_dir_all(directory).with_path(directory)?;
        let locked_directory = File::open(directory).with_path(directory)?;
        // Some network file systems have no locks, so only a held lock is an error.
        if let Err(TryLockError::WouldBlock) = locked_directory.try_lock() {
            return Err(Error::invalid_path(
                directory,
                "another process is writing a dataset there",
            ));
        }
        let names = list_entry_names(directory)?;
        let is_dataset = names.iter().any(|name| name == MANIFEST_NAME)
            && names.iter().any(|name| is_partitions_directory(name));
        let is_leftover = |name: &str| {
            name.starts_with(".bpb-") || is_partitions_directory(name) || name == "lost+found"
        };
        if is_dataset && !overwrite {
            return Err(Error::invalid_path(
                directory,
                "it already holds a dataset\n  help: choose another directory, or pass --overwrite",
            ));
        }
        if let Some(name) = names.iter().find(|name| !is_dataset && !is_leftover(name)) {
            return Err(Error::invalid_path(
                directory,
                format!(
                    "it contains other files, such as {name:?}\n  help: choose a new or empty directory"
                ),
            ));
        }
        let staging_directory = directory.join(STAGING_NAME);
        if staging_directory.exists() {
            fs::remove_dir_all(&staging_directory).with_path(&staging_directory)?;
        }
        let writer = Self {
            directory: directory.to_owned(),
            staging_directory,
            locked_directory,
            created_directory,
            files: Mutex::default(),
        };
        fs::create_dir_all(writer.staged_partitions_directory())
            .with_path(&writer.staging_directory)?;
        Ok(writer)
    }

    fn staged_partitions_directory(&self) -> PathBuf {
        self.staging_directory.join("pieces")
    }

    /// Returns a directory for temporary files. This writer's drop or the next writer removes it.
    pub fn scratch_directory(&self) -> &Path {
        &self.staging_directory
    }

    /// Creates the staged file of `array` in `partition`, for incremental writing.
    pub fn create_array(&self, partition: usize, array: ArrayId) -> Result<ArrayWriter<'_>> {
        let name = array.file_name(partition);
        let file = FileWriter::create(&self.staged_partitions_directory().join(&name))?;
        Ok(ArrayWriter { dataset: self, name, file })
    }

    /// Writes `items` as the complete contents of `array` in `partition`.
    pub fn write_array<T: Pod>(&self, partition: usize, array: ArrayId, items: &[T]) -> Result<()> {
        let mut writer = self.create_array(partition, array)?;
        writer.write(items)?;
        writer.finish()
    }

    /// Syncs the arrays, replaces the manifest, and then removes the partitions of any older
    /// dataset.
    pub fn publish(self, schema: Schema, notes: BTreeMap<String, String>) -> Result<Dataset> {
        let files = std::mem::take(&mut *self.files.lock());
        let staged_directory = self.staged_partitions_directory();
        for name in files.keys() {
            sync_path(&staged_directory.join(name))?;
        }
        let path = self.directory.join(MANIFEST_NAME);
        let manifest =
            Manifest::parse(ManifestBody { schema, notes, files }.to_text().as_bytes(), &path)?;
        let dataset = Dataset::from_manifest(&self.directory, Arc::new(manifest));

        // Files are renamed individually, because the directory exists if the data is unchanged.
        fs::create_dir_all(&dataset.partitions_directory)
            .with_path(&dataset.partitions_directory)?;
        for name in list_entry_names(&staged_directory)? {
            fs::rename(staged_directory.join(&name), dataset.partitions_directory.join(&name))
                .with_path(&dataset.partitions_directory)?;
        }
        sync_path(&dataset.partitions_directory)?;
        self.locked_directory.sync_all().with_path(&self.directory)?;
        write_atomically(&path, dataset.manifest().text().as_bytes())?;

        for name in list_entry_names(&self.directory)? {
            let path = self.directory.join(&name);
            if is_partitions_directory(&name) && path != dataset.partitions_directory {
                fs::remove_dir_all(&path).with_path(&path)?;
            } else if name.starts_with(TEMPORARY_PREFIX) {
                fs::remove_file(&path).with_path(&path)?;
            }
        }
        Ok(dataset)
    }
}

impl Drop for DatasetWriter {
    fn drop(&mut self) {
        // The next writer removes whatever this fails to remove.
        let _ = fs::remove_dir_all(&self.staging_directory);
        if self.created_directory {
            // This fails if a dataset was published, because the directory is then not empty.
            let _ = fs::remove_dir(&self.directory);
        }
    }
}

impl ArrayWriter<'_> {
    /// Appends `items` to the array.
    pub fn write<T: Pod>(&mut self, items: &[T]) -> Result<()> {
        self.file.write(items)
    }

    /// Completes the file, and registers it for the manifest.
    pub fn finish(self) -> Result<()> {
        let record = self.file.finish()?;
        self.dataset.files.lock().insert(self.name, record);
        Ok(())
    }
}
