//! Parallel iteration over tiles: runs of consecutive rows that fit in the processor's cache.

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::acquire_core;
use crate::torch::Buffer;

/// A reduction over all rows has this many partial sums for each thread. They are added in a fixed
/// order, so the result does not depend on scheduling.
const PARTIAL_SUMS_PER_THREAD: usize = 4;
/// Matrix products reach full speed at this many rows.
pub const MAX_TILE_ROWS: usize = 256;

/// Returns the tile height for `row_count` rows. Small matrices get short tiles for parallelism.
fn get_tile_rows(row_count: usize) -> usize {
    (row_count / 16).next_power_of_two().clamp(32, MAX_TILE_ROWS)
}

/// Returns the largest number of partial sums that [`reduce_tiles`] allocates.
pub fn get_max_partial_sum_count() -> usize {
    PARTIAL_SUMS_PER_THREAD * rayon::current_num_threads()
}

/// Consecutive tiles, each with its row range and its slice of each of `N` matrices.
pub type Tiles<'a, const N: usize> = Vec<(Range<usize>, [&'a mut [f32]; N])>;

/// Returns the offset of a row in a matrix's values.
type GetOffset<'a> = &'a dyn Fn(usize) -> usize;

/// Splits the first `row_count` rows of each of `matrices` at the same rows.
pub fn split_into_tiles<'a, const N: usize>(
    row_count: usize,
    mut matrices: [(&'a mut [f32], GetOffset<'_>); N],
) -> Tiles<'a, N> {
    let tile = |first: usize| {
        let end = row_count.min(first + get_tile_rows(row_count));
        let slices = matrices.each_mut().map(|(values, get_offset)| {
            values
                .split_off_mut(..get_offset(end) - get_offset(first))
                .expect("the matrix has these rows")
        });
        (first..end, slices)
    };
    (0..row_count).step_by(get_tile_rows(row_count)).map(tile).collect()
}

/// Calls `process` on each of `tiles`, in parallel.
pub fn process_tiles<const N: usize>(
    tiles: Tiles<'_, N>,
    process: impl Fn(Range<usize>, [&mut [f32]; N]) -> Result<()> + Sync,
) -> Result<()> {
    tiles.into_par_iter().with_max_len(4).try_for_each(|(rows, slices)| {
        let _core = acquire_core();
        process(rows, slices)
    })
}

/// Returns a `[row_count, width]` matrix, which `process` fills one tile at a time.
pub fn fill_matrix(
    row_count: usize,
    width: usize,
    process: impl Fn(Range<usize>, &mut [f32]) -> Result<()> + Sync,
) -> Result<Buffer> {
    let mut output = Buffer::new(row_count * width)?;
    process_tiles(
        split_into_tiles(row_count, [(&mut output, &|row| row * width)]),
        |rows, [output]| process(rows, output),
    )?;
    Ok(output)
}

/// Like [`process_tiles`], but returns the total of `length` values that each tile adds to.
pub fn reduce_tiles<const N: usize>(
    mut tiles: Tiles<'_, N>,
    length: usize,
    process: impl Fn(Range<usize>, [&mut [f32]; N], &mut [f32]) -> Result<()> + Sync,
) -> Result<Buffer> {
    let tiles_per_group = tiles.len().div_ceil(get_max_partial_sum_count()).max(1);
    let sum_group = |tiles: &mut [(Range<usize>, [&mut [f32]; N])]| {
        let mut sums = Buffer::zeroed(length)?;
        for (rows, slices) in tiles {
            let _core = acquire_core();
            process(rows.clone(), slices.each_mut().map(|slice| &mut **slice), &mut sums)?;
        }
        Ok(sums)
    };
    let add = |mut total: Buffer, sums: Buffer| {
        for (total, sum) in total.iter_mut().zip(&*sums) {
            *total += sum;
        }
        total
    };
    let partial_sums = tiles
        .par_chunks_mut(tiles_per_group)
        .with_max_len(1)
        .map(sum_group)
        .collect::<Result<Vec<_>>>()?;
    Ok(partial_sums.into_iter().reduce(add).map_or_else(|| Buffer::zeroed(length), Ok)?)
}
