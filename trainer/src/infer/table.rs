//! A matrix with a row for each node of a set, in memory or in a scratch file.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bpb_core::memory::Arena;
use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;
use tch::Tensor;

use crate::ops::layout::{VALUE_BYTES, get_row_bytes};
use crate::ops::native::Rows;
use crate::scratch::describe_spill_failure;
use crate::torch::get_elements;

/// The minimum size of a read from a file.
const BLOCK_BYTES: u64 = 32 << 10;
/// The number of blocks that one thread reads at a time.
const CHUNK_BLOCKS: usize = 32;
/// The number of values that one thread copies at a time.
const CHUNK_VALUES: usize = 1 << 19;

/// A matrix of `f32` values.
pub struct Table {
    /// The number of values in a row.
    pub width: usize,
    row_count: usize,
    storage: Storage,
}

enum Storage {
    Memory(Arena<f32>),
    /// An unnamed file, which disappears however the process ends, and its directory.
    Disk(File, PathBuf),
}

impl Table {
    /// Creates a table in a file in `scratch_directory`, or without one in memory.
    pub fn new(row_count: usize, width: usize, scratch_directory: Option<&Path>) -> Result<Self> {
        let storage = match scratch_directory {
            None => Storage::Memory(Arena::new(row_count * width)?),
            Some(directory) => Storage::Disk(
                tempfile::tempfile_in(directory)
                    .and_then(|file| {
                        file.set_len(row_count as u64 * get_row_bytes(width)).map(|()| file)
                    })
                    .with_context(|| describe_spill_failure(directory))?,
                directory.into(),
            ),
        };
        Ok(Self { width, row_count, storage })
    }

    /// Returns the bytes that it has in memory.
    pub fn memory_bytes(&self) -> u64 {
        self.as_rows().map_or(0, |rows| get_row_bytes(rows.values.len()))
    }

    /// Returns all rows, unless they are on disk.
    pub fn as_rows(&self) -> Option<Rows<'_>> {
        if let Storage::Memory(values) = &self.storage {
            Some(Rows::new(values, self.width))
        } else {
            None
        }
    }

    /// Calls [`Self::write_rows`] with the values of the contiguous CPU tensor `values`.
    #[allow(unsafe_code)]
    pub fn write_tensor(&mut self, rows: &[u32], values: &Tensor) -> Result<()> {
        // SAFETY: `write_rows` writes only to this table, whose storage no tensor shares.
        self.write_rows(rows, unsafe { get_elements(values) })
    }

    /// Writes row `i` of `values` to row `rows[i]`.
    pub fn write_rows(&mut self, rows: &[u32], mut values: &[f32]) -> Result<()> {
        assert_eq!(values.len(), rows.len() * self.width);
        for run in rows.chunk_by(|a, b| a + 1 == *b) {
            let start = run[0] as usize * self.width;
            let values = values.split_off(..run.len() * self.width).unwrap_or_default();
            match &mut self.storage {
                Storage::Memory(stored) if values.len() <= CHUNK_VALUES => {
                    stored[start..][..values.len()].copy_from_slice(values)
                }
                Storage::Memory(stored) => {
                    // Page faults cost more than the copy, so it is parallel.
                    let parts = stored[start..][..values.len()]
                        .par_chunks_mut(CHUNK_VALUES)
                        .zip(values.par_chunks(CHUNK_VALUES));
                    parts.for_each(|(output, values)| output.copy_from_slice(values));
                }
                Storage::Disk(file, directory) => file
                    .write_all_at(cast_slice(values), VALUE_BYTES * start as u64)
                    .with_context(|| describe_spill_failure(directory))?,
            }
        }
        Ok(())
    }

    fn get_block_rows(&self) -> usize {
        BLOCK_BYTES.div_ceil(get_row_bytes(self.width)).next_power_of_two() as usize
    }

    /// Calls `visit` on ascending windows of the table that together have every `requested` row.
    /// A window takes at most `window_bytes`, and only its requested rows are valid.
    pub fn scan_rows(
        &self,
        requested: impl Iterator<Item = u32>,
        window_bytes: u64,
        mut visit: impl FnMut(Rows<'_>, Range<u32>) -> Result<()>,
    ) -> Result<()> {
        let (file, directory) = match &self.storage {
            Storage::Memory(values) => {
                return visit(Rows::new(values, self.width), 0..self.row_count as u32);
            }
            Storage::Disk(file, directory) => (file, directory),
        };
        let block_rows = self.get_block_rows();
        let block_values = self.get_block_rows() * self.width;
        let mut is_requested = vec![false; self.row_count.div_ceil(block_rows)];
        for row in requested {
            is_requested[row as usize >> block_rows.ilog2()] = true;
        }
        let window_blocks = ((window_bytes / get_row_bytes(block_values)) as usize)
            .clamp(1, is_requested.len().max(1));
        let mut window = Arena::<f32>::new(window_blocks * block_values)?;
        for (index, blocks) in is_requested
            .chunks(window_blocks)
            .enumerate()
            .filter(|(_, blocks)| blocks.contains(&true))
        {
            let rows = index * window_blocks * block_rows
                ..self.row_count.min((index + 1) * window_blocks * block_rows);
            let values = &mut window[..rows.len() * self.width];
            let parts = values
                .par_chunks_mut(CHUNK_BLOCKS * block_values)
                .zip(blocks.par_chunks(CHUNK_BLOCKS));
            let read = parts.enumerate().try_for_each(|(part, (mut values, blocks))| {
                let mut offset =
                    get_row_bytes(rows.start * self.width + part * CHUNK_BLOCKS * block_values);
                for run in blocks.chunk_by(|a, b| a == b) {
                    let run_values = values
                        .split_off_mut(..values.len().min(run.len() * block_values))
                        .unwrap_or_default();
                    if run[0] {
                        file.read_exact_at(cast_slice_mut(run_values), offset)?;
                    }
                    offset += get_row_bytes(run_values.len());
                }
                std::io::Result::Ok(())
            });
            read.with_context(|| format!("cannot read a scratch file in {}", directory.display()))?;
            visit(
                Rows { first_row: rows.start, ..Rows::new(values, self.width) },
                rows.start as u32..rows.end as u32,
            )?;
        }
        Ok(())
    }

    /// Copies row `indices[i]` to `output[i · stride..]`.
    pub fn gather_rows(
        &self,
        indices: &[u32],
        window_bytes: u64,
        output: &mut [f32],
        stride: usize,
    ) -> Result<()> {
        self.scan_rows(indices.iter().copied(), window_bytes, |rows, window_rows| {
            let requested = output
                .par_chunks_mut(stride)
                .zip(indices)
                .with_min_len(1024)
                .filter(|(_, index)| window_rows.contains(index));
            requested.for_each(|(output, &index)| {
                output[..rows.width].copy_from_slice(rows.row(index as usize));
            });
            Ok(())
        })
    }
}
