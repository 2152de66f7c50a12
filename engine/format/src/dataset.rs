//! A dataset directory: reading, verifying and copying its arrays.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bpb_core::{Error, PathContext, Result};
use bpb_wire::Schema;
use rayon::prelude::*;

use crate::array::ValueValidator;
use crate::file::CHUNK_BYTES;
use crate::{ArrayId, ArraySource, FileReader, FileWriter, Manifest, write_atomically};

pub(crate) const MANIFEST_NAME: &str = "manifest.json";
pub(crate) const PARTITIONS_DIRECTORY_PREFIX: &str = "pieces-";

/// A directory with a manifest, and all or some of the partitions that the manifest describes.
pub struct Dataset {
    manifest: Arc<Manifest>,
    pub(crate) partitions_directory: PathBuf,
}

impl Dataset {
    /// Reads and validates the manifest in `directory`. Each array is validated when it is read.
    pub fn open(directory: &Path) -> Result<Self> {
        let path = directory.join(MANIFEST_NAME);
        let bytes = match fs::read(&path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                fs::metadata(directory).with_path(directory)?;
                return Err(Error::invalid_path(
                    directory,
                    format!(
                        "not a dataset: it has no {MANIFEST_NAME}\n  help: create one with `bpb ingest OUT --from PATH`"
                    ),
                ));
            }
            bytes => bytes.with_path(&path)?,
        };
        Ok(Self::from_manifest(directory, Arc::new(Manifest::parse(&bytes, &path)?)))
    }

    pub(crate) fn from_manifest(directory: &Path, manifest: Arc<Manifest>) -> Self {
        let partitions_directory =
            directory.join(format!("{PARTITIONS_DIRECTORY_PREFIX}{}", manifest.content_hash()));
        Self { manifest, partitions_directory }
    }

    /// Writes `manifest` into `directory` to start a copy. Partitions that are already there are
    /// kept.
    pub fn create_copy(manifest: Arc<Manifest>, directory: &Path) -> Result<Self> {
        let copy = Self::from_manifest(directory, manifest);
        fs::create_dir_all(&copy.partitions_directory).with_path(&copy.partitions_directory)?;
        write_atomically(&directory.join(MANIFEST_NAME), copy.manifest.text().as_bytes())?;
        Ok(copy)
    }

    /// Returns the dataset's manifest.
    pub fn manifest(&self) -> &Arc<Manifest> {
        &self.manifest
    }

    /// Returns the dataset's schema.
    pub fn schema(&self) -> &Schema {
        self.manifest.schema()
    }

    /// Returns the path of the file of `array` in `partition`, whether or not it exists.
    pub fn array_path(&self, partition: usize, array: ArrayId) -> PathBuf {
        self.partitions_directory.join(array.file_name(partition))
    }

    /// Opens the file of `array` in `partition`, whose reads verify checksums but not values.
    pub fn open_array(&self, partition: usize, array: ArrayId) -> Result<FileReader> {
        FileReader::open(
            &self.array_path(partition, array),
            self.manifest.get_file_record(partition, array),
        )
    }

    fn open_array_reader(&self, partition: usize, array: ArrayId) -> Result<ArrayReader> {
        let file = self.open_array(partition, array)?;
        let validator = array
            .build_validator(self.schema(), |other| self.manifest.array_bytes(partition, other));
        Ok(ArrayReader { file, validator, offset: 0 })
    }

    /// Reads a complete array into `output`, which must have its size and be aligned for its
    /// values.
    pub fn read_array(&self, partition: usize, array: ArrayId, output: &mut [u8]) -> Result<()> {
        let mut reader = self.open_array_reader(partition, array)?;
        output.chunks_mut(CHUNK_BYTES).try_for_each(|chunk| reader.read_chunk(chunk))?;
        reader.finish()
    }

    /// Passes an array to `on_chunk` in validated chunks, each aligned to 8 bytes.
    pub fn scan_array(
        &self,
        partition: usize,
        array: ArrayId,
        mut on_chunk: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut reader = self.open_array_reader(partition, array)?;
        let mut buffer = vec![0u64; reader.next_chunk_bytes().div_ceil(8)];
        while reader.next_chunk_bytes() > 0 {
            let chunk = &mut bytemuck::cast_slice_mut(&mut buffer)[..reader.next_chunk_bytes()];
            reader.read_chunk(chunk)?;
            on_chunk(chunk)?;
        }
        reader.finish()
    }

    /// Copies an array from `source`, and renames it to its path if it matches the manifest. The
    /// file is not synced.
    pub fn import_array(
        &self,
        partition: usize,
        array: ArrayId,
        source: &dyn ArraySource,
    ) -> Result<()> {
        let path = self.array_path(partition, array);
        let partial_path = path.with_added_extension("partial");
        let write = || {
            let mut writer = FileWriter::create(&partial_path)?;
            source
                .stream_array(&self.manifest, partition, array, &mut |chunk| writer.write(chunk))?;
            if writer.finish()? != *self.manifest.get_file_record(partition, array) {
                return Err(Error::damaged(&path, "the copied data does not match the manifest"));
            }
            fs::rename(&partial_path, &path).with_path(&path)
        };
        write().inspect_err(|_| drop(fs::remove_file(&partial_path)))
    }

    /// Validates every array, and returns one error for each invalid file. `on_progress` is called
    /// with the size of each chunk that has been validated.
    pub fn verify_arrays(&self, on_progress: impl Fn(u64) + Sync) -> Vec<Error> {
        let arrays = ArrayId::list_all(self.schema());
        let verify_array = |partition, array| {
            let on_chunk = |chunk: &[u8]| {
                on_progress(chunk.len() as u64);
                Ok(())
            };
            self.scan_array(partition, array, on_chunk).err()
        };
        (0..self.schema().partition_count)
            .into_par_iter()
            .flat_map_iter(|partition| {
                arrays.iter().filter_map(move |&array| verify_array(partition, array))
            })
            .collect()
    }
}

/// Reads an array sequentially, and validates its checksums and its values.
struct ArrayReader {
    file: FileReader,
    validator: ValueValidator,
    offset: u64,
}

impl ArrayReader {
    fn next_chunk_bytes(&self) -> usize {
        (self.file.payload_bytes() - self.offset).min(CHUNK_BYTES as u64) as usize
    }

    fn read_chunk(&mut self, output: &mut [u8]) -> Result<()> {
        self.file.read_blocks(self.offset, output)?;
        self.offset += output.len() as u64;
        self.validator
            .validate_chunk(output)
            .map_err(|reason| Error::damaged(self.file.path(), reason))
    }

    fn finish(self) -> Result<()> {
        assert_eq!(
            self.next_chunk_bytes(),
            0,
            "part of {} was left unread",
            self.file.path().display()
        );
        self.validator.finish().map_err(|reason| Error::damaged(self.file.path(), reason))
    }
}

impl ArraySource for Dataset {
    fn read_manifest(&self) -> Result<Arc<Manifest>> {
        Ok(self.manifest.clone())
    }

    fn stream_array(
        &self,
        _manifest: &Manifest,
        partition: usize,
        array: ArrayId,
        on_chunk: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.scan_array(partition, array, on_chunk)
    }
}
