//! A store's boundary replicas, as files in the format of a partition's arrays. They can be
//! rebuilt.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use bpb_core::{Error, PathContext, Result};
use bpb_format::{ArrayId, FileReader, FileRecord, FileWriter, write_atomically};
use bpb_wire::NodeId;
use bytemuck::Pod;
use serde::{Deserialize, Serialize};

const MANIFEST_FILE_NAME: &str = "replicas.json";

/// Nodes in ascending order, each with the probability that a batch accesses it.
pub type ScoredNodes = Vec<(NodeId, f32)>;

/// The rows and adjacency lists that were selected within a budget.
#[derive(Default)]
pub struct ReplicaSelection {
    /// The nodes whose rows were selected.
    pub rows: ScoredNodes,
    /// The nodes whose adjacency lists were selected.
    pub lists: ScoredNodes,
}

/// Lists the replica files. It is written last, so its presence marks a complete set.
#[derive(Default, Serialize, Deserialize)]
struct ReplicaManifest {
    #[serde(rename = "stamp")]
    fingerprint: String,
    files: BTreeMap<String, FileRecord>,
}

/// Copies of remote rows and adjacency lists. The default value is empty.
#[derive(Default)]
pub(crate) struct BoundaryReplicas {
    manifest: ReplicaManifest,
    /// If this is `None`, the files are in `memory_files`.
    directory: Option<PathBuf>,
    memory_files: BTreeMap<String, File>,
}

/// Distinguishes the nodes with replicated rows from those with replicated lists.
#[derive(Clone, Copy, Debug)]
enum ReplicaKind {
    Rows,
    Lists,
}

impl ReplicaKind {
    /// Returns the names of the files with the node ids and with their access probabilities.
    fn file_names(self) -> [&'static str; 2] {
        match self {
            Self::Rows => ["rows.ids", "rows.chances"],
            Self::Lists => ["lists.ids", "lists.chances"],
        }
    }
}

impl BoundaryReplicas {
    /// Opens the replicas in `directory`, if they match `fingerprint` and their checksums.
    pub fn open(directory: &Path, fingerprint: &str) -> Option<Self> {
        let manifest: ReplicaManifest =
            serde_json::from_slice(&fs::read(directory.join(MANIFEST_FILE_NAME)).ok()?).ok()?;
        let replicas =
            Self { manifest, directory: Some(directory.into()), memory_files: BTreeMap::new() };
        let verify_files = || {
            replicas
                .manifest
                .files
                .keys()
                .try_for_each(|name| replicas.open_file(name)?.verify_checksums())
        };
        let is_intact = || {
            verify_files()
                .inspect_err(|error| tracing::warn!("{error}\ncopying the replicas again"))
                .is_ok()
        };
        (replicas.manifest.fingerprint == fingerprint && is_intact()).then_some(replicas)
    }

    /// Starts writing the replicas of `selection` in `directory`, which must be empty or absent. If
    /// `directory` is `None`, the files are created in memory. Write each array with
    /// [`Self::write_array`], and then call [`Self::publish`].
    pub fn create(
        selection: &ReplicaSelection,
        directory: Option<&Path>,
        fingerprint: String,
    ) -> Result<Self> {
        if let Some(directory) = directory {
            fs::create_dir_all(directory).with_path(directory)?;
        }
        let manifest = ReplicaManifest { fingerprint, files: BTreeMap::new() };
        let mut replicas =
            Self { manifest, directory: directory.map(Into::into), memory_files: BTreeMap::new() };
        replicas.write_scored_nodes(ReplicaKind::Rows, &selection.rows)?;
        replicas.write_scored_nodes(ReplicaKind::Lists, &selection.lists)?;
        Ok(replicas)
    }

    fn write_scored_nodes(&mut self, kind: ReplicaKind, scored: &ScoredNodes) -> Result<()> {
        let (nodes, probabilities): (Vec<NodeId>, Vec<f32>) = scored.iter().copied().unzip();
        let [ids_name, probabilities_name] = kind.file_names();
        self.write_file(ids_name, |file| file.write(&nodes))?;
        self.write_file(probabilities_name, |file| file.write(&probabilities))
    }

    /// Writes the replicated part of `array` with `write_contents`.
    pub fn write_array(
        &mut self,
        array: ArrayId,
        write_contents: impl FnOnce(&mut FileWriter) -> Result<()>,
    ) -> Result<()> {
        self.write_file(&array.file_name(0), write_contents)
    }

    /// Marks the files as complete, so that [`Self::open`] accepts them.
    pub fn publish(&self) -> Result<()> {
        let Some(directory) = &self.directory else { return Ok(()) };
        let text = serde_json::to_vec(&self.manifest).expect("all keys are strings");
        write_atomically(&directory.join(MANIFEST_FILE_NAME), &text)
    }

    fn get_path(&self, name: &str) -> PathBuf {
        match &self.directory {
            Some(directory) => directory.join(name),
            None => format!("/proc/self/fd/{}", self.memory_files[name].as_raw_fd()).into(),
        }
    }

    fn write_file(
        &mut self,
        name: &str,
        write_contents: impl FnOnce(&mut FileWriter) -> Result<()>,
    ) -> Result<()> {
        if self.directory.is_none() {
            let file = rustix::fs::memfd_create("bpb-replicas", rustix::fs::MemfdFlags::CLOEXEC);
            self.memory_files.insert(
                name.into(),
                file.map_err(Error::system("create an in-memory replica file"))?.into(),
            );
        }
        let mut file = FileWriter::create(&self.get_path(name))?;
        write_contents(&mut file)?;
        self.manifest.files.insert(name.into(), file.finish()?);
        Ok(())
    }

    fn open_file(&self, name: &str) -> Result<FileReader> {
        FileReader::open(&self.get_path(name), &self.manifest.files[name])
    }

    fn read_file<T: Pod>(&self, name: &str) -> Result<Vec<T>> {
        let Some(record) = self.manifest.files.get(name) else { return Ok(Vec::new()) };
        let mut values = vec![T::zeroed(); record.bytes as usize / size_of::<T>()];
        self.open_file(name)?.read_blocks(0, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn read_scored_nodes(&self, kind: ReplicaKind) -> Result<ScoredNodes> {
        let [ids, probabilities] = kind.file_names();
        Ok(self.read_file(ids)?.into_iter().zip(self.read_file(probabilities)?).collect())
    }

    /// Reads the replicated nodes and their access probabilities.
    pub fn read_selection(&self) -> Result<ReplicaSelection> {
        Ok(ReplicaSelection {
            rows: self.read_scored_nodes(ReplicaKind::Rows)?,
            lists: self.read_scored_nodes(ReplicaKind::Lists)?,
        })
    }

    /// Returns the size of the replicated part of `array`, or `None` if it is not replicated.
    pub fn array_bytes(&self, array: ArrayId) -> Option<u64> {
        self.manifest.files.get(&array.file_name(0)).map(|record| record.bytes)
    }

    /// Opens the replicated part of `array`. Returns `None` if it is not replicated.
    pub fn open_array(&self, array: ArrayId) -> Result<Option<FileReader>> {
        self.array_bytes(array).map(|_| self.open_file(&array.file_name(0))).transpose()
    }

    /// Returns the total size of the files.
    pub fn total_bytes(&self) -> u64 {
        self.manifest.files.values().map(|record| record.bytes).sum()
    }

    /// Returns the memory that the files occupy, which is 0 if they are on disk.
    pub fn memory_bytes(&self) -> u64 {
        if self.directory.is_some() { 0 } else { self.total_bytes() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replica_file_names_match_stored_names() {
        assert_eq!(ReplicaKind::Rows.file_names(), ["rows.ids", "rows.chances"]);
        assert_eq!(ReplicaKind::Lists.file_names(), ["lists.ids", "lists.chances"]);
    }
}
