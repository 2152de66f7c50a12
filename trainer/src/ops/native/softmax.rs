//! The edge softmax of the native backend.

use std::ops::Range;

use anyhow::Result;

use super::kernels::Rows;
use super::matrix::exponentiate;
use crate::ops::{Adjacency, NEGATIVE_SLOPE};

/// The attention scores of edges' endpoints. Each row has one score for each head.
#[derive(Clone, Copy)]
pub struct Scores<'a> {
    /// The scores by source index.
    pub source: Rows<'a>,
    /// The scores by target index.
    pub target: Rows<'a>,
    /// The target index of each row of the adjacency, or `None` for the row's own index.
    pub target_indices: Option<&'a [u32]>,
}

impl<'a> Scores<'a> {
    /// Splits rows that have a node's scores as a source and then its scores as a target.
    pub fn from_pairs(rows: Rows<'a>) -> Self {
        let head_count = rows.width / 2;
        Self {
            source: rows.select_columns(0..head_count),
            target: rows.select_columns(head_count..rows.width),
            target_indices: None,
        }
    }

    /// Fills `logits` with the leaky ReLU of the summed scores, for each edge of `row` and each
    /// head.
    #[inline]
    pub(super) fn compute_logits(self, adjacency: &Adjacency, row: usize, logits: &mut [f32]) {
        let target =
            self.target.row(self.target_indices.map_or(row, |indices| indices[row] as usize));
        let edges = adjacency.get_edge_range(row..row + 1);
        for (edge, logits) in edges.zip(logits.chunks_exact_mut(target.len())) {
            self.source.prefetch(&adjacency.sources, edge);
            let source = self.source.row(adjacency.sources[edge] as usize);
            for ((logit, source), target) in logits.iter_mut().zip(source).zip(target) {
                *logit = (source + target).max(NEGATIVE_SLOPE * (source + target));
            }
        }
    }
}

/// Fills `weights` with the attention weight of each edge of `rows` and each head, and
/// `log_normalizers` with the logarithm of the softmax's denominator for each row and head.
pub fn compute_edge_softmax(
    adjacency: &Adjacency,
    rows: Range<usize>,
    scores: Scores<'_>,
    weights: &mut [f32],
    mut log_normalizers: Option<&mut [f32]>,
) -> Result<()> {
    let head_count = scores.source.width;
    let first_edge = adjacency.get_edge_range(rows.clone()).start;
    let get_weight_range = |row: usize| {
        let edges = adjacency.get_edge_range(row..row + 1);
        (edges.start - first_edge) * head_count..(edges.end - first_edge) * head_count
    };
    let mut maxima = vec![0.0; head_count];
    for (index, row) in rows.clone().enumerate() {
        let logits = &mut weights[get_weight_range(row)];
        scores.compute_logits(adjacency, row, logits);
        maxima.fill(f32::NEG_INFINITY);
        for logits in logits.chunks_exact(head_count) {
            for (maximum, &logit) in maxima.iter_mut().zip(logits) {
                *maximum = if logit > *maximum { logit } else { *maximum };
            }
        }
        for logits in logits.chunks_exact_mut(head_count) {
            for (logit, maximum) in logits.iter_mut().zip(&maxima) {
                *logit -= maximum;
            }
        }
        if let Some(output) = &mut log_normalizers {
            output[index * head_count..][..head_count].copy_from_slice(&maxima);
        }
    }
    exponentiate(weights)?;
    let mut totals = vec![0.0; head_count];
    let mut scales = maxima;
    for (index, row) in rows.enumerate() {
        let weights = &mut weights[get_weight_range(row)];
        totals.fill(0.0);
        for weights in weights.chunks_exact(head_count) {
            for (total, &weight) in totals.iter_mut().zip(weights) {
                *total += f64::from(weight);
            }
        }
        for (scale, total) in scales.iter_mut().zip(&totals) {
            *scale = total.recip() as f32;
        }
        for weights in weights.chunks_exact_mut(head_count) {
            for (weight, scale) in weights.iter_mut().zip(&scales) {
                *weight *= scale;
            }
        }
        if let Some(output) = &mut log_normalizers {
            for (logarithm, &total) in output[index * head_count..].iter_mut().zip(&totals) {
                *logarithm += (total as f32).ln();
            }
        }
    }
    Ok(())
}
