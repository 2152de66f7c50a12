//! A temporary directory in which a test writes input files and ingests them.

use std::fs;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use arrow_array::{ArrayRef, RecordBatch};
use tempfile::TempDir;

use crate::reports::{DatasetReport, NodeReport, PlacementReport};
use crate::{DatasetContents, ProcessOutput, read_contents, run_bpb};

/// A temporary directory that is removed on drop.
pub struct TestDirectory(TempDir);

impl Default for TestDirectory {
    fn default() -> Self {
        Self(TempDir::new().unwrap())
    }
}

impl AsRef<Path> for TestDirectory {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}

impl TestDirectory {
    /// Creates a directory with a generated graph of `node_count` nodes in `dataset/`.
    pub fn with_generated_dataset(node_count: usize) -> Self {
        let directory = Self::default();
        run_bpb(&directory, &format!("generate dataset --nodes {node_count}")).assert_success();
        directory
    }

    /// Returns the absolute path of the entry `name`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes `bytes` to the file `name`, creating its parent directories.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
        self
    }

    /// Writes `columns` to the Parquet file `name`.
    pub fn write_parquet(&self, name: &str, columns: Vec<(&str, ArrayRef)>) {
        let batch = RecordBatch::try_from_iter(columns).unwrap();
        let mut writer =
            parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        self.write(name, writer.into_inner().unwrap());
    }

    /// Writes the compressed npz file `name`, with one array for each `(member, file)`.
    pub fn write_npz(&self, name: &str, members: &[(&str, &str)]) {
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for (member, file) in members {
            archive
                .start_file(format!("{member}.npy"), zip::write::SimpleFileOptions::default())
                .unwrap();
            archive.write_all(&fs::read(self.path(file)).unwrap()).unwrap();
        }
        self.write(name, archive.finish().unwrap().into_inner());
    }

    /// Runs `bpb ingest` with `arguments`, replacing `dataset/`.
    pub fn ingest(&self, arguments: &str) -> ProcessOutput {
        run_bpb(self, &format!("ingest dataset --overwrite {arguments}"))
    }

    /// Ingests with `arguments`, asserts success, and returns the dataset's contents.
    #[track_caller]
    pub fn ingest_contents(&self, arguments: &str) -> DatasetContents {
        self.ingest(arguments).assert_success();
        read_contents(self.path("dataset"))
    }

    /// Returns the report of `bpb inspect` on `dataset/`.
    #[track_caller]
    pub fn inspect_dataset(&self) -> DatasetReport {
        run_bpb(self, "inspect dataset --json").parse_report()
    }

    /// Returns the report of `bpb inspect` on `dataset/`, placed on `store_count` stores.
    #[track_caller]
    pub fn inspect_placement(&self, store_count: usize) -> PlacementReport {
        run_bpb(self, &format!("inspect dataset --json --stores {store_count}")).parse_report()
    }

    /// Returns the report on one node of `dataset/`. `arguments` is its id and any further options.
    #[track_caller]
    pub fn inspect_node(&self, arguments: &str) -> NodeReport {
        run_bpb(self, &format!("inspect dataset --json --node {arguments}")).parse_report()
    }
}

/// Returns the sorted paths of all files at or below `path`.
pub fn list_files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else {
        return Vec::from_iter(path.is_file().then(|| path.into()));
    };
    let mut files = Vec::from_iter(entries.flatten().flat_map(|entry| list_files(&entry.path())));
    files.sort();
    files
}
