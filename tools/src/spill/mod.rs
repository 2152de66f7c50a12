//! Provides external-memory building blocks for data that exceeds the memory budget.
//!
//! Everything that grows with the edges or the features is written to scratch files, whatever the
//! budget. The files are unnamed, so they are deleted when the process exits. If memory is
//! plentiful, the page cache keeps them off the disk.

mod runs;
mod spool;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use runs::{Buckets, Runs};
pub use spool::Spool;

/// The scratch directory and the chunk size that a stage may use.
#[derive(Clone, Copy)]
pub struct Workspace<'a> {
    /// The directory in which scratch files are created.
    pub scratch_directory: &'a Path,
    /// The size of a run or a bucket. A thread holds a few chunks at a time.
    pub chunk_bytes: usize,
}

impl Workspace<'_> {
    /// Returns the number of items of `item_bytes` that fit in a chunk, and at least 1.
    pub fn get_chunk_len(&self, item_bytes: usize) -> usize {
        (self.chunk_bytes / item_bytes).max(1)
    }
}

/// An unnamed temporary file, whose errors name its directory.
struct ScratchFile {
    file: File,
    directory: PathBuf,
}

impl ScratchFile {
    fn new(directory: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(directory)
            .with_context(|| format!("cannot create a scratch file in {}", directory.display()))?;
        Ok(Self { file, directory: directory.to_owned() })
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file
            .write_all_at(bytes, offset)
            .with_context(|| format!("cannot write scratch data in {}", self.directory.display()))
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.file
            .read_exact_at(bytes, offset)
            .with_context(|| format!("cannot read scratch data in {}", self.directory.display()))
    }
}

/// Groups `items` with a stable counting sort. `get_key` must return a key below `key_count`, and
/// `get_value` receives an item's index and the item.
///
/// Returns `(starts, values)`, where key `k` has the values `starts[k]..starts[k + 1]`.
pub fn group_by_key<T, V: bytemuck::Pod>(
    items: &[T],
    key_count: usize,
    get_key: impl Fn(&T) -> usize,
    get_value: impl Fn(usize, &T) -> V,
) -> (Vec<usize>, Vec<V>) {
    // The count of key `k` is stored at `k + 2`. After the prefix sum, `starts[k + 1]` is the key's
    // write cursor, and writing its values advances that cursor to the start of key `k + 1`.
    let mut starts = vec![0; key_count + 2];
    for item in items.iter() {
        starts[get_key(item) + 2] += 1;
    }
    for index in 2..starts.len() {
        starts[index] += starts[index - 1];
    }
    let mut values = bytemuck::zeroed_vec(items.len());
    for (index, item) in items.iter().enumerate() {
        let cursor = &mut starts[get_key(item) + 1];
        values[*cursor] = get_value(index, item);
        *cursor += 1;
    }
    starts.pop();
    (starts, values)
}
