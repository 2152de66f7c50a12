//! Sparse-dense products on the CPU. [`add_weighted_rows`] is the one inner loop of all of them.

use std::ops::Range;

use multiversion::multiversion;

use super::kernels::{Heads, Rows, add_weighted_rows};
use crate::ops::Adjacency;

/// Fills `output` with the rows `tile` of `[initial + adjacency · table | root]`.
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
pub fn aggregate_tile(
    adjacency: &Adjacency,
    tile: Range<usize>,
    table: Rows<'_>,
    initial: Option<Rows<'_>>,
    root: Option<Rows<'_>>,
    output: &mut [f32],
) {
    let width = output.len() / tile.len();
    let heads = Heads::single(table.width);
    for (target, row) in tile.zip(output.chunks_exact_mut(width)) {
        let (sum, root_output) = row.split_at_mut(table.width);
        match initial {
            Some(initial) => sum.copy_from_slice(initial.row(target)),
            None => sum.fill(0.0),
        }
        let edges = adjacency.get_edge_range(target..target + 1);
        let get_weight = |edge, _| adjacency.weights[edge];
        add_weighted_rows(sum, table, heads, &adjacency.sources, edges, get_weight);
        if let Some(root) = root {
            root_output.copy_from_slice(root.row(target));
        }
    }
}

/// Adds the terms whose sources are in `window` to the first columns of each of `output_rows`.
///
/// This multiplies a table that is read one window at a time, in ascending order. Each row's
/// sources must be sorted, and `cursors` has its first edge that has not been added. `weights` has
/// a value for each edge and head.
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
pub fn aggregate_window(
    adjacency: &Adjacency,
    weights: &[f32],
    cursors: &mut [u32],
    window: Rows<'_>,
    heads: Heads,
    output_rows: std::slice::ChunksMut<'_, f32>,
) {
    let window_end = window.first_row + window.values.len() / window.stride;
    let get_weight = |edge, head| weights[edge * heads.count + head];
    for ((cursor, &end), sum) in cursors.iter_mut().zip(&adjacency.offsets[1..]).zip(output_rows) {
        let start = *cursor as usize;
        let remaining = &adjacency.sources[start..end as usize];
        let count = remaining.partition_point(|&source| (source as usize) < window_end);
        add_weighted_rows(sum, window, heads, &adjacency.sources, start..start + count, get_weight);
        *cursor += count as u32;
    }
}
