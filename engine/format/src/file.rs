//! An array file: the payload, a checksum for each block of it, and a footer.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bpb_core::{Error, PathContext, Result};
use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use crc_fast::crc32_iscsi as crc32c;
use serde::{Deserialize, Serialize};

use crate::FORMAT_VERSION;

const MAGIC: [u8; 8] = *b"BPBARRAY";
/// The size of the payload blocks that each have one checksum.
pub const BLOCK_BYTES: usize = 4096;
/// The size of one read or write: large enough to amortize the system call, and small enough to
/// be in the CPU cache when it is checksummed.
pub const CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Footer {
    payload_bytes: u64,
    block_bytes: u32,
    version: u32,
    magic: [u8; 8],
}

/// The manifest's entry for a file, which distinguishes it from every other file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRecord {
    /// The size of the payload.
    pub bytes: u64,
    /// The first 128 bits of the BLAKE3 hash of the checksums and the footer, in hexadecimal.
    pub digest: String,
}

impl FileRecord {
    fn new(checksums: &[u32], footer: &Footer) -> Self {
        let hash =
            blake3::Hasher::new().update(cast_slice(checksums)).update(bytes_of(footer)).finalize();
        Self { bytes: footer.payload_bytes, digest: hash.to_hex()[..32].to_owned() }
    }
}

/// Writes an array file sequentially, and computes its checksums.
pub struct FileWriter {
    path: PathBuf,
    file: File,
    buffer: Vec<u8>,
    checksums: Vec<u32>,
    payload_bytes: u64,
}

impl FileWriter {
    /// Creates or truncates the file at `path`.
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).with_path(path)?;
        Ok(Self {
            path: path.to_owned(),
            file,
            buffer: Vec::new(),
            checksums: Vec::new(),
            payload_bytes: 0,
        })
    }

    /// Appends `items` to the payload.
    pub fn write<T: Pod>(&mut self, items: &[T]) -> Result<()> {
        let mut bytes: &[u8] = cast_slice(items);
        while !bytes.is_empty() {
            let (head, rest) = bytes.split_at(bytes.len().min(CHUNK_BYTES - self.buffer.len()));
            self.buffer.extend_from_slice(head);
            if self.buffer.len() == CHUNK_BYTES {
                self.flush()?;
            }
            bytes = rest;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.checksums.extend(self.buffer.chunks(BLOCK_BYTES).map(crc32c));
        self.file.write_all(&self.buffer).with_path(&self.path)?;
        self.payload_bytes += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }

    /// Writes the checksums and the footer. It does not sync the file to disk.
    pub fn finish(mut self) -> Result<FileRecord> {
        self.flush()?;
        let footer = Footer {
            payload_bytes: self.payload_bytes,
            block_bytes: BLOCK_BYTES as u32,
            version: FORMAT_VERSION,
            magic: MAGIC,
        };
        let trailer = [cast_slice(&self.checksums), bytes_of(&footer)].concat();
        self.file.write_all(&trailer).with_path(&self.path)?;
        Ok(FileRecord::new(&self.checksums, &footer))
    }
}

/// Reads an array file, and verifies the checksum of every block that it returns.
pub struct FileReader {
    path: PathBuf,
    file: Arc<File>,
    checksums: Vec<u32>,
    payload_bytes: u64,
}

impl FileReader {
    /// Opens the file at `path`, and checks that its size, checksums and footer match `record`.
    pub fn open(path: &Path, record: &FileRecord) -> Result<Self> {
        let file = File::open(path).with_path(path)?;
        let block_count = record.bytes.div_ceil(BLOCK_BYTES as u64);
        let footer_offset = record.bytes.saturating_add(block_count * 4);
        let expected_bytes = footer_offset.saturating_add(size_of::<Footer>() as u64);
        let actual_bytes = file.metadata().with_path(path)?.len();
        if actual_bytes != expected_bytes {
            let problem = if actual_bytes < expected_bytes { "truncated" } else { "too long" };
            return Err(Error::damaged(
                path,
                format!("the file is {problem}: {actual_bytes} bytes, expected {expected_bytes}"),
            ));
        }
        let mut footer = Footer::zeroed();
        let mut checksums = vec![0u32; block_count as usize];
        file.read_exact_at(bytes_of_mut(&mut footer), footer_offset).with_path(path)?;
        file.read_exact_at(cast_slice_mut(&mut checksums), record.bytes).with_path(path)?;
        if FileRecord::new(&checksums, &footer) != *record {
            return Err(Error::damaged(
                path,
                "the checksums or the footer do not match the manifest",
            ));
        }
        Ok(Self {
            path: path.to_owned(),
            file: Arc::new(file),
            checksums,
            payload_bytes: record.bytes,
        })
    }

    /// Returns the path that the file was opened at.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the size of the payload, excluding the checksums and the footer.
    pub fn payload_bytes(&self) -> u64 {
        self.payload_bytes
    }

    /// Fills `output` from `offset`. The range must start and end at a block boundary or at the
    /// end.
    pub fn read_blocks(&self, offset: u64, output: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(output, offset).with_path(&self.path)?;
        self.verify_blocks(offset, output)
    }

    /// Iterates over the payload in verified chunks of at most [`CHUNK_BYTES`].
    pub fn read_chunks(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        (0..self.payload_bytes).step_by(CHUNK_BYTES).map(|offset| {
            let mut chunk = vec![0; CHUNK_BYTES.min((self.payload_bytes - offset) as usize)];
            self.read_blocks(offset, &mut chunk).map(|()| chunk)
        })
    }

    /// Reads the whole payload, and fails at the first checksum mismatch.
    pub fn verify_checksums(&self) -> Result<()> {
        self.read_chunks().try_for_each(|chunk| chunk.map(drop))
    }

    /// Returns the open file, for callers that issue their own reads.
    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    /// Sets `O_DIRECT`, after which reads must be aligned to blocks. Returns `false` if the file
    /// system does not support it.
    pub fn enable_direct_io(&self) -> bool {
        rustix::fs::fcntl_setfl(&self.file, rustix::fs::OFlags::DIRECT).is_ok()
    }

    /// Verifies `data`, which was read from `offset` and is aligned as for [`Self::read_blocks`].
    pub fn verify_blocks(&self, offset: u64, data: &[u8]) -> Result<()> {
        let first_block = (offset / BLOCK_BYTES as u64) as usize;
        for (block, bytes) in (first_block..).zip(data.chunks(BLOCK_BYTES)) {
            if crc32c(bytes) != self.checksums[block] {
                let block_offset = block * BLOCK_BYTES;
                return Err(Error::damaged(
                    &self.path,
                    format!("checksum mismatch in the block at byte {block_offset}"),
                ));
            }
        }
        Ok(())
    }
}
