//! Attention over a static graph on the CPU. Autograd does not record it: the backward pass is the
//! same computation over the reversed edges.
#![allow(unsafe_code)]

use std::ops::Range;

use anyhow::Result;
use bpb_wire::NodeId;
use multiversion::multiversion;

use super::kernels::{Heads, Rows, add_weighted_rows};
use super::matrix::exponentiate;
use super::softmax::{Scores, compute_edge_softmax};
use super::tiles;
use crate::ops::{
    ATTENTION_COLUMNS_PER_HEAD, AttentionInput, AttentionOutput, Dropout, NEGATIVE_SLOPE, StaticCsr,
};
use crate::torch::Buffer;

/// The operands, as slices that threads can share.
#[derive(Clone, Copy)]
struct Operands<'a> {
    edges: &'a StaticCsr,
    values: Rows<'a>,
    scores: Scores<'a>,
    shifts: Rows<'a>,
    factors: Rows<'a>,
    dropout: Dropout,
}

/// Implements `Backend::apply_static_attention`.
pub fn compute_sums(input: &AttentionInput<'_>) -> Result<AttentionOutput> {
    let &AttentionInput { edges, is_forward, dropout, .. } = input;
    let scores = input.scores.f_contiguous()?;
    // SAFETY: this kernel writes only to buffers that it allocates.
    let [scores, table] = unsafe { [Rows::from_tensor(&scores), Rows::from_tensor(input.table)] };
    let row_count = edges.adjacency.row_count();
    let head_count = scores.width;
    let width = table.width - ATTENTION_COLUMNS_PER_HEAD * head_count;
    let select_block = |index: usize| {
        table.select_columns(width + index * head_count..width + (index + 1) * head_count)
    };
    let operands = Operands {
        edges,
        values: table.select_columns(0..width),
        scores: Scores { source: select_block(0), target: scores, target_indices: None },
        shifts: select_block(1),
        factors: select_block(2),
        dropout,
    };
    let mut sums = Buffer::new(row_count * width)?;
    let mut sloped_sums = Buffer::new(row_count * width)?;
    let mut sloped_factors = Buffer::new(row_count * head_count)?;
    let mut log_normalizers = Buffer::new(row_count * head_count)?;
    let get_sum_offset = |row| row * width;
    let get_head_offset = |row| row * head_count;
    let tiles = tiles::split_into_tiles(
        row_count,
        [
            (&mut sums, &get_sum_offset),
            (&mut sloped_sums, &get_sum_offset),
            (&mut sloped_factors, &get_head_offset),
            (&mut log_normalizers, &get_head_offset),
        ],
    );
    tiles::process_tiles(tiles, |tile, [sums, sloped_sums, sloped_factors, log_normalizers]| {
        let adjacency = &edges.adjacency;
        let mut weights = vec![0.0; adjacency.get_edge_range(tile.clone()).len() * head_count];
        if is_forward {
            compute_edge_softmax(
                adjacency,
                tile.clone(),
                operands.scores,
                &mut weights,
                Some(log_normalizers),
            )?;
        } else {
            log_normalizers.fill(0.0);
            recompute_weights(operands, tile.clone(), &mut weights)?;
        }
        sum_tile(operands, tile, &mut weights, sums, sloped_sums, sloped_factors);
        Ok(())
    })?;
    Ok(AttentionOutput {
        sums: sums.into_tensor(width),
        sloped_sums: sloped_sums.into_tensor(width),
        sloped_factors: sloped_factors.into_tensor(head_count),
        log_normalizers: log_normalizers.into_tensor(head_count),
    })
}

/// Recomputes the forward pass's attention weights from its log normalizers, which are the shifts.
fn recompute_weights(
    operands: Operands<'_>,
    tile: Range<usize>,
    weights: &mut [f32],
) -> Result<()> {
    let Operands { edges: StaticCsr { adjacency, .. }, scores, shifts, .. } = operands;
    let mut remaining = &mut *weights;
    for row in tile {
        let sources = &adjacency.sources[adjacency.get_edge_range(row..row + 1)];
        let logits =
            remaining.split_off_mut(..sources.len() * shifts.width).expect("each edge has weights");
        scores.compute_logits(adjacency, row, logits);
        for (logits, &source) in logits.chunks_exact_mut(shifts.width).zip(sources) {
            for (logit, shift) in logits.iter_mut().zip(shifts.row(source as usize)) {
                *logit -= shift;
            }
        }
    }
    exponentiate(weights)
}

#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn sum_tile(
    operands: Operands<'_>,
    tile: Range<usize>,
    mut weights: &mut [f32],
    sums: &mut [f32],
    sloped_sums: &mut [f32],
    sloped_factors: &mut [f32],
) {
    let Operands { edges: StaticCsr { adjacency, edge_keys }, values, scores, .. } = operands;
    let head_count = scores.source.width;
    let heads = Heads::split(values.width, head_count);
    let mut totals = vec![0.0; head_count];
    let mut sloped_weights = Vec::new();
    for (index, row) in tile.enumerate() {
        let edges = adjacency.get_edge_range(row..row + 1);
        let weights =
            weights.split_off_mut(..edges.len() * head_count).expect("each edge has weights");
        sloped_weights.resize(weights.len(), 0.0);
        totals.fill(0.0);
        let target_scores = scores.target.row(row);
        let by_edge =
            weights.chunks_exact_mut(head_count).zip(sloped_weights.chunks_exact_mut(head_count));
        for (edge, (weights, sloped_weights)) in edges.clone().zip(by_edge) {
            let key = edge_keys[edge];
            let mask = operands.dropout.get_mask(NodeId(key.target.into()));
            let source = adjacency.sources[edge] as usize;
            let source_scores = scores.source.row(source);
            let factors = operands.factors.row(source);
            for head in 0..head_count {
                let is_positive = target_scores[head] + source_scores[head] > 0.0;
                let slope = if is_positive { 1.0 } else { NEGATIVE_SLOPE };
                totals[head] += f64::from(slope * weights[head] * factors[head]);
                weights[head] = mask.apply(key.index as usize * head_count + head, weights[head]);
                sloped_weights[head] = slope * weights[head];
            }
        }
        for (factor, &total) in sloped_factors[index * head_count..].iter_mut().zip(&totals) {
            *factor = total as f32;
        }
        for (output, weights) in [(&mut *sums, &*weights), (&mut *sloped_sums, &*sloped_weights)] {
            let sum = &mut output[index * values.width..][..values.width];
            let get_weight = |edge: usize, head| weights[(edge - edges.start) * head_count + head];
            sum.fill(0.0);
            add_weighted_rows(sum, values, heads, &adjacency.sources, edges.clone(), get_weight);
        }
    }
}
