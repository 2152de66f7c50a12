//! Datasets that ingestion would never write, with valid checksums.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::reports::{ArrayChecksum, ManifestBody, ManifestFile};

const BLOCK_BYTES: usize = 4096;

/// An editable copy of a dataset, written as docs/format.md specifies.
pub struct CorruptDatasetBuilder {
    directory: PathBuf,
    manifest: ManifestBody,
}

impl CorruptDatasetBuilder {
    /// Copies the dataset in `original` to `directory`, replacing that directory.
    pub fn new(original: &Path, directory: &Path) -> Self {
        let manifest = ManifestFile::read(original);
        let _ = fs::remove_dir_all(directory);
        fs::create_dir_all(directory.join("pieces")).unwrap();
        for file in crate::list_files(&original.join(format!("pieces-{}", manifest.content_hash))) {
            fs::copy(&file, directory.join("pieces").join(file.file_name().unwrap())).unwrap();
        }
        Self { directory: directory.into(), manifest: manifest.dataset }
    }

    /// Returns the schema's value at the JSON `pointer`. Panics if there is none.
    pub fn get_schema_mut(&mut self, pointer: &str) -> &mut Value {
        let value = self.manifest.schema.pointer_mut(pointer);
        value.unwrap_or_else(|| panic!("the schema has no value at {pointer:?}"))
    }

    /// Returns the sorted names of the array files.
    pub fn list_arrays(&self) -> Vec<String> {
        self.manifest.files.keys().cloned().collect()
    }

    /// Returns the data of the array file `name`, without its footer.
    pub fn read_array(&self, name: &str) -> Vec<u8> {
        let mut bytes = fs::read(self.directory.join("pieces").join(name)).unwrap();
        bytes.truncate(self.manifest.files[name].bytes as usize);
        bytes
    }

    /// Replaces the array file `name` with `zero_block_count` blocks of zeros, then `suffix`. The
    /// zeros are a hole in a sparse file, so they use no disk space.
    pub fn write_array(&mut self, name: &str, zero_block_count: usize, suffix: &[u8]) {
        let suffix_offset = (zero_block_count * BLOCK_BYTES) as u64;
        let mut checksums = vec![crc_fast::crc32_iscsi(&[0; BLOCK_BYTES]); zero_block_count];
        checksums.extend(suffix.chunks(BLOCK_BYTES).map(crc_fast::crc32_iscsi));
        let bytes = suffix_offset + suffix.len() as u64;
        let footer = [
            bytemuck::cast_slice(&checksums),
            &bytes.to_le_bytes()[..],
            bytemuck::cast_slice(&[BLOCK_BYTES as u32, 1]),
            b"BPBARRAY",
        ]
        .concat();
        File::create(self.directory.join("pieces").join(name))
            .unwrap()
            .write_all_at(&[suffix, &footer].concat(), suffix_offset)
            .unwrap();
        let digest = blake3::hash(&footer).to_hex()[..32].to_owned();
        self.manifest.files.insert(name.into(), ArrayChecksum { bytes, digest });
    }

    /// Writes the manifest with its new content hash, which completes the dataset.
    pub fn publish(self) {
        let body = json!(self.manifest);
        let content_hash = &blake3::hash(body.to_string().as_bytes()).to_hex()[..32];
        let manifest = json!({"format": "bpb-dataset", "version": 1, "identity": content_hash, "dataset": body});
        fs::write(self.directory.join("manifest.json"), manifest.to_string()).unwrap();
        let partitions_directory = self.directory.join(format!("pieces-{content_hash}"));
        fs::rename(self.directory.join("pieces"), partitions_directory).unwrap();
    }
}
