//! Attention on the CPU. It stores one value for each edge and head, never a row for each edge.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bpb_wire::NodeId;
use multiversion::multiversion;
use tch::Tensor;

use super::kernels::{Heads, Rows, add_weighted_rows, dot, keep_if};
use super::softmax::{Scores, compute_edge_softmax};
use super::tiles;
use crate::ops::adjacency::ReversedEdges;
use crate::ops::{Adjacency, Attention, Dropout, Edges, NEGATIVE_SLOPE, NodeDropout};
use crate::torch::{Buffer, get_elements, needs_gradient, set_backward};

/// Implements `Backend::apply_attention`.
pub fn forward(attention: &Attention<'_>, values: &Tensor) -> Result<Tensor> {
    let values = values.f_contiguous()?;
    let scores = attention.scores.f_contiguous()?;
    // SAFETY: this kernel writes only to buffers that it allocates.
    let [value_rows, score_pairs] =
        unsafe { [Rows::from_tensor(&values), Rows::from_tensor(&scores)] };
    let score_rows = Scores::from_pairs(score_pairs);
    let count = score_rows.source.width;
    let heads = if attention.is_projected {
        Heads::split(value_rows.width, count)
    } else {
        Heads { count, width: value_rows.width, input_stride: 0, output_stride: value_rows.width }
    };
    let Edges { adjacency, target_ids } = attention.edges;
    let dropout = attention.dropout;

    let output_width = count * heads.width;
    let get_weight_offset = |row: usize| adjacency.offsets[row] as usize * count;
    let mut output = Buffer::new(target_ids.len() * output_width)?;
    let mut weights = Buffer::new(get_weight_offset(target_ids.len()))?;
    let tiles = tiles::split_into_tiles(
        target_ids.len(),
        [(&mut output, &|row| row * output_width), (&mut weights, &get_weight_offset)],
    );
    tiles::process_tiles(tiles, |tile, [output, weights]| {
        compute_edge_softmax(adjacency, tile.clone(), score_rows, weights, None)?;
        let dropout = NodeDropout { dropout, node_ids: target_ids };
        aggregate_tile(adjacency, tile, dropout, weights, value_rows, heads, output);
        Ok(())
    })?;

    let output = output.into_tensor(output_width);
    if needs_gradient(&values) || needs_gradient(&scores) {
        let saved = Saved {
            adjacency: adjacency.clone(),
            target_ids: target_ids.into(),
            heads,
            dropout,
            needs_value_gradient: needs_gradient(&values),
            weights,
            values: values.f_detach()?,
            scores: scores.f_detach()?,
        };
        set_backward(&output, [&values, &scores], move |gradient| {
            // SAFETY: the backward kernel writes only to buffers that it allocates.
            saved.backward(unsafe { get_elements(gradient) })
        });
    }
    Ok(output)
}

/// Fills `output` with the sums of the rows `tile`, whose attention weights are `weights`.
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn aggregate_tile(
    adjacency: &Adjacency,
    tile: Range<usize>,
    dropout: NodeDropout<'_>,
    mut weights: &[f32],
    values: Rows<'_>,
    heads: Heads,
    output: &mut [f32],
) {
    let mut kept_weights = Vec::new();
    for (target, sum) in tile.zip(output.chunks_exact_mut(heads.count * heads.width)) {
        let edges = adjacency.get_edge_range(target..target + 1);
        let mask = dropout.dropout.get_mask(dropout.node_ids[target]);
        let weights =
            weights.split_off(..edges.len() * heads.count).expect("each edge has weights");
        kept_weights.clear();
        kept_weights
            .extend(weights.iter().enumerate().map(|(index, &weight)| mask.apply(index, weight)));
        sum.fill(0.0);
        let get_weight = |edge, head| kept_weights[(edge - edges.start) * heads.count + head];
        add_weighted_rows(sum, values, heads, &adjacency.sources, edges.clone(), get_weight);
    }
}

/// What the forward pass saves for the backward pass.
struct Saved {
    adjacency: Arc<Adjacency>,
    target_ids: Vec<NodeId>,
    heads: Heads,
    dropout: Dropout,
    needs_value_gradient: bool,
    /// The attention weights before dropout.
    weights: Buffer,
    values: Tensor,
    scores: Tensor,
}

/// The operands of the backward pass, as slices that threads can share.
#[derive(Clone, Copy)]
struct Operands<'a> {
    adjacency: &'a Adjacency,
    target_ids: &'a [NodeId],
    heads: Heads,
    dropout: Dropout,
    weights: &'a [f32],
    values: Rows<'a>,
    scores: Rows<'a>,
    gradient: Rows<'a>,
}

impl Saved {
    /// Returns the gradients of the values and of the scores.
    fn backward(&self, gradient: &[f32]) -> Result<[Option<Tensor>; 2]> {
        let Self { adjacency, target_ids, heads, dropout, weights, .. } = self;
        // SAFETY: this kernel writes only to buffers that it allocates.
        let [values, scores] =
            unsafe { [Rows::from_tensor(&self.values), Rows::from_tensor(&self.scores)] };
        let source_count = self.values.size2()?.0 as usize;
        let target_count = target_ids.len();
        let head_count = heads.count;
        let operands = Operands {
            adjacency,
            target_ids,
            heads: *heads,
            dropout: *dropout,
            weights,
            values,
            scores,
            gradient: Rows::new(gradient, head_count * heads.width),
        };
        let mut edge_gradients = Buffer::new(weights.len())?;
        let mut kept_weights = Buffer::new(weights.len())?;
        let get_offset = |row: usize| adjacency.offsets[row] as usize * head_count;
        let tiles = tiles::split_into_tiles(
            target_count,
            [(&mut edge_gradients, &get_offset), (&mut kept_weights, &get_offset)],
        );
        tiles::process_tiles(tiles, |tile, [edge_gradients, kept_weights]| {
            softmax_backward(operands, tile, edge_gradients, kept_weights);
            Ok(())
        })?;

        let mut score_gradient = Buffer::zeroed(self.scores.numel())?;
        let mut by_edge = adjacency.sources.iter().zip(edge_gradients.chunks_exact(head_count));
        for target in 0..target_count {
            let edge_count = adjacency.get_edge_range(target..target + 1).len();
            for (&source, gradients) in by_edge.by_ref().take(edge_count) {
                for start in [2 * source as usize * head_count, (2 * target + 1) * head_count] {
                    for (sum, gradient) in score_gradient[start..].iter_mut().zip(gradients) {
                        *sum += gradient;
                    }
                }
            }
        }
        let value_gradient = self.needs_value_gradient.then(|| {
            let reversed = adjacency.reverse_edges(target_count, source_count);
            tiles::fill_matrix(source_count, values.width, |tile, output| {
                aggregate_backward(operands, &reversed, &kept_weights, tile, output);
                Ok(())
            })
        });
        Ok([
            value_gradient.transpose()?.map(|gradient| gradient.into_tensor(values.width)),
            Some(score_gradient.into_tensor(2 * head_count)),
        ])
    }
}

/// For each edge and head of `tile`, fills `gradients` with the gradient of the sum of its
/// endpoints' scores, and `kept_weights` with its attention weight after dropout.
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn softmax_backward(
    operands: Operands<'_>,
    tile: Range<usize>,
    mut gradients: &mut [f32],
    mut kept_weights: &mut [f32],
) {
    let Operands { adjacency, heads, values, scores, .. } = operands;
    let mut means = vec![0.0; heads.count];
    for target in tile {
        let edges = adjacency.get_edge_range(target..target + 1);
        let mask = operands.dropout.get_mask(operands.target_ids[target]);
        let weights = &operands.weights[edges.start * heads.count..edges.end * heads.count];
        let gradients = gradients.split_off_mut(..weights.len()).expect("each edge has weights");
        let kept_weights =
            kept_weights.split_off_mut(..weights.len()).expect("each edge has weights");
        for (index, (kept, &weight)) in kept_weights.iter_mut().zip(weights).enumerate() {
            *kept = mask.apply(index, weight);
        }
        let gradient = operands.gradient.row(target);
        means.fill(0.0);
        for (edge, offset) in edges.clone().zip((0..).step_by(heads.count)) {
            values.prefetch(&adjacency.sources, edge);
            scores.prefetch(&adjacency.sources, edge);
            let row = values.row(adjacency.sources[edge] as usize);
            for (head, mean) in means.iter_mut().enumerate() {
                let dot_product = dot(
                    &gradient[head * heads.output_stride..][..heads.width],
                    &row[head * heads.input_stride..][..heads.width],
                );
                gradients[offset + head] = kept_weights[offset + head] * dot_product;
                *mean += gradients[offset + head];
            }
        }
        let target_scores = &scores.row(target)[heads.count..];
        for (edge, offset) in edges.zip((0..).step_by(heads.count)) {
            let source = scores.row(adjacency.sources[edge] as usize);
            for (head, mean) in means.iter().enumerate() {
                let slope =
                    keep_if(source[head] + target_scores[head] > 0.0, 1.0).max(NEGATIVE_SLOPE);
                gradients[offset + head] =
                    slope * (gradients[offset + head] - weights[offset + head] * mean);
            }
        }
    }
}

/// Fills `output` with the gradient of the values of the sources `tile`.
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn aggregate_backward(
    operands: Operands<'_>,
    reversed: &ReversedEdges,
    kept_weights: &[f32],
    tile: Range<usize>,
    output: &mut [f32],
) {
    let get_weight = |edge: usize, head| {
        kept_weights[reversed.edge_indices[edge] as usize * operands.heads.count + head]
    };
    for (node, sum) in tile.zip(output.chunks_exact_mut(operands.values.width)) {
        sum.fill(0.0);
        add_weighted_rows(
            sum,
            operands.gradient,
            operands.heads.reversed(),
            &reversed.targets,
            reversed.get_edge_range(node),
            get_weight,
        );
    }
}
