//! The inner loops that several operations share. Their callers are compiled for several
//! instruction sets, and the best that the processor supports is chosen at run time.
#![allow(unsafe_code)]

use std::ops::Range;

use bpb_core::memory::prefetch_row;
use bpb_sampling::random::{fmix32, fold_in};
use bpb_wire::NodeId;
use multiversion::multiversion;
use tch::Tensor;

use crate::ops::Dropout;
use crate::torch::get_elements;

/// The software prefetch distance, in edges.
const PREFETCH_DISTANCE: usize = 8;
/// The number of values in the widest vector register.
const LANES: usize = 16;
/// The number of columns that are summed in registers at a time.
const BLOCK: usize = 8 * LANES;
/// The number of edges whose rows are read once for each block while they are in the cache.
const CHUNK_EDGES: usize = 16;

/// In `f32`, a sum of a million similar terms has an error of 1%, so the partial sum is flushed to
/// `f64` after this many chunks.
const CHUNKS_PER_FLUSH: usize = 32;

/// A strided view of some consecutive rows of a matrix.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    /// The values, from the start of the row `first_row`.
    pub values: &'a [f32],
    /// The number of values in a row.
    pub width: usize,
    /// The distance between the starts of consecutive rows.
    pub stride: usize,
    /// The index of the first row in the whole matrix.
    pub first_row: usize,
}

impl<'a> Rows<'a> {
    /// Returns a view of contiguous rows of `width` values.
    pub fn new(values: &'a [f32], width: usize) -> Self {
        Self { values, width, stride: width, first_row: 0 }
    }

    /// Returns a view of `tensor`, which must be a contiguous matrix on the CPU.
    ///
    /// # Safety
    /// Nothing may write to the storage of `tensor` while the view is in use.
    pub unsafe fn from_tensor(tensor: &'a Tensor) -> Self {
        // SAFETY: the caller guarantees that the storage does not change.
        Self::new(unsafe { get_elements(tensor) }, tensor.size()[1] as usize)
    }

    /// Returns a view of `columns` of each row.
    pub fn select_columns(self, columns: Range<usize>) -> Self {
        Self {
            values: self.values.get(columns.start..).unwrap_or_default(),
            width: columns.len(),
            ..self
        }
    }

    /// Returns the row that has `index` in the whole matrix.
    #[inline(always)]
    pub fn row(self, index: usize) -> &'a [f32] {
        &self.values[(index - self.first_row) * self.stride..][..self.width]
    }

    /// Prefetches the row of the source [`PREFETCH_DISTANCE`] edges after `edge`.
    #[inline(always)]
    pub fn prefetch(self, sources: &[u32], edge: usize) {
        if let Some(&source) = sources.get(edge + PREFETCH_DISTANCE) {
            let start = (source as usize).wrapping_sub(self.first_row).wrapping_mul(self.stride);
            prefetch_row(self.values, start, self.width);
        }
    }
}

/// The column layout of attention heads: head `h` reads `width` values from column
/// `h · input_stride`, and adds them from column `h · output_stride`.
#[derive(Clone, Copy)]
pub struct Heads {
    /// The number of heads.
    pub count: usize,
    /// The number of columns of one head.
    pub width: usize,
    /// The distance between heads in the input, which is 0 if all read the same columns.
    pub input_stride: usize,
    /// The distance between heads in the output.
    pub output_stride: usize,
}

impl Heads {
    /// Returns one head of `width` columns.
    pub fn single(width: usize) -> Self {
        Self { count: 1, width, input_stride: 0, output_stride: 0 }
    }

    /// Returns `count` heads that divide `total_width` columns of both the input and the output.
    pub fn split(total_width: usize, count: usize) -> Self {
        let width = total_width / count;
        Self { count, width, input_stride: width, output_stride: width }
    }

    /// Returns the layout of the backward pass, which exchanges the input and the output.
    pub fn reversed(self) -> Self {
        Self { input_stride: self.output_stride, output_stride: self.input_stride, ..self }
    }
}

/// Adds to `sum` the `rows` of `sources[edges]`, each multiplied by `get_weight(edge, head)`.
#[inline(always)]
pub fn add_weighted_rows(
    sum: &mut [f32],
    rows: Rows<'_>,
    heads: Heads,
    sources: &[u32],
    edges: Range<usize>,
    get_weight: impl Fn(usize, usize) -> f32,
) {
    let sum = &mut sum[..(heads.count - 1) * heads.output_stride + heads.width];
    let mut totals = Vec::new();
    for (chunk_index, chunk_start) in edges.clone().step_by(CHUNK_EDGES).enumerate() {
        if edges.len() > CHUNKS_PER_FLUSH * CHUNK_EDGES
            && chunk_index.is_multiple_of(CHUNKS_PER_FLUSH)
        {
            totals.resize(sum.len(), 0.0);
            for (total, part) in totals.iter_mut().zip(&mut *sum) {
                *total += f64::from(std::mem::take(part));
            }
        }
        let edges = chunk_start..edges.end.min(chunk_start + CHUNK_EDGES);
        for edge in edges.clone() {
            rows.prefetch(sources, edge);
        }
        for head in 0..heads.count {
            let sum = &mut sum[head * heads.output_stride..][..heads.width];
            let terms = edges.clone().map(|edge| {
                (
                    get_weight(edge, head),
                    &rows.row(sources[edge] as usize)[head * heads.input_stride..],
                )
            });
            let column = add_blocks::<BLOCK>(sum, 0, terms.clone());
            let column = add_blocks::<{ BLOCK / 2 }>(sum, column, terms.clone());
            let column = add_blocks::<{ BLOCK / 4 }>(sum, column, terms.clone());
            let column = add_blocks::<LANES>(sum, column, terms.clone());
            let column = add_blocks::<4>(sum, column, terms.clone());
            add_blocks::<1>(sum, column, terms);
        }
    }
    for (sum, total) in sum.iter_mut().zip(totals) {
        *sum = (total + f64::from(*sum)) as f32;
    }
}

/// Adds `terms` in complete blocks of `N` columns from `column`, and returns the next column.
#[inline(always)]
fn add_blocks<'a, const N: usize>(
    sum: &mut [f32],
    mut column: usize,
    terms: impl Iterator<Item = (f32, &'a [f32])> + Clone,
) -> usize {
    while let Some(stored) = sum[column..].first_chunk_mut::<N>() {
        let mut block = *stored;
        for (weight, row) in terms.clone() {
            let row = &row[column..column + N];
            for lane in 0..N {
                block[lane] += weight * row[lane];
            }
        }
        (*stored, column) = (block, column + N);
    }
    column
}

/// Returns the dot product of two slices of equal length.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_by(a, b, |a, b| a * b)
}

/// Returns the sum of `term` over two slices of equal length, in an order that vectorizes.
#[inline(always)]
pub fn sum_by(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += term(a[lane], b[lane]);
        }
    }
    let halves: [f32; 8] = std::array::from_fn(|lane| sums[lane] + sums[lane + 8]);
    let [w, rows, y, z] = std::array::from_fn(|lane| halves[lane] + halves[lane + 4]);
    a_rest.iter().zip(b_rest).fold((w + y) + (rows + z), |sum, (&a, &b)| sum + term(a, b))
}

/// Returns `value` if `condition` holds and 0 otherwise, without an unpredictable branch.
#[inline(always)]
pub fn keep_if(condition: bool, value: f32) -> f32 {
    f32::from_bits(value.to_bits() & u32::from(condition).wrapping_neg())
}

/// The dropout mask of one node's row.
#[derive(Clone, Copy)]
pub struct Mask {
    key: u32,
    threshold: u32,
    scale: f32,
}

impl Dropout {
    #[inline(always)]
    pub(super) fn get_mask(self, node: NodeId) -> Mask {
        Mask {
            key: fold_in(self.key, node.0) as u32,
            threshold: self.get_threshold(),
            scale: self.get_scale(),
        }
    }
}

impl Mask {
    /// Returns `value` scaled if the mask keeps `column`, and 0 otherwise.
    #[inline(always)]
    pub fn apply(self, column: usize, value: f32) -> f32 {
        keep_if(fmix32(self.key.wrapping_add(column as u32)) >= self.threshold, value * self.scale)
    }

    /// Applies ReLU and then the mask. It propagates NaN, as libtorch's ReLU does.
    #[inline(always)]
    pub fn activate(self, column: usize, value: f32) -> f32 {
        self.apply(column, if value <= 0.0 { 0.0 } else { value })
    }
}

/// Applies `dropout` in place to `rows`, which has one row for each of `nodes`.
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
pub fn apply_dropout(rows: &mut [f32], nodes: &[NodeId], dropout: Dropout) {
    let width = rows.len() / nodes.len();
    for (row, &node) in rows.chunks_exact_mut(width).zip(nodes) {
        let mask = dropout.get_mask(node);
        for (column, value) in row.iter_mut().enumerate() {
            *value = mask.apply(column, *value);
        }
    }
}
