//! Stores an array in a scratch file.

use std::marker::PhantomData;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::ScratchFile;

/// A disk-backed array. One thread appends to it, and then any number of threads read it.
pub struct Spool<T> {
    file: ScratchFile,
    len: usize,
    item: PhantomData<T>,
}

impl<T: Pod> Spool<T> {
    /// Creates an empty array in `scratch_directory`.
    pub fn new(scratch_directory: &Path) -> Result<Self> {
        Ok(Self { file: ScratchFile::new(scratch_directory)?, len: 0, item: PhantomData })
    }

    /// Returns the number of items.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Writes `items` at the end of the array.
    pub fn append(&mut self, items: &[T]) -> Result<()> {
        self.file.write_at((self.len * size_of::<T>()) as u64, cast_slice(items))?;
        self.len += items.len();
        Ok(())
    }

    /// Reads the items at the indices `range`.
    pub fn read_range(&self, range: Range<usize>) -> Result<Vec<T>> {
        let mut items = bytemuck::zeroed_vec(range.len());
        self.file.read_at((range.start * size_of::<T>()) as u64, cast_slice_mut(&mut items))?;
        Ok(items)
    }
}
