//! Attention with libtorch's operations, and the edge softmax of this backend.

use anyhow::Result;
use bytemuck::cast_slice;
use tch::{Kind, Tensor};

use super::activation::BiasReluDropout;
use super::aggregate::{DeviceCsr, FeatureView};
use crate::ops::{
    ATTENTION_COLUMNS_PER_HEAD, Adjacency, Attention, AttentionInput, AttentionOutput, Edges,
    NEGATIVE_SLOPE,
};
use crate::torch::{needs_gradient, upload_indices};

/// The `mode` arguments of `embedding_bag`.
const SUM: i64 = 0;
const MAX: i64 = 2;

/// An adjacency on a device, with the row of each edge.
struct EdgeList {
    csr: DeviceCsr,
    rows: Tensor,
}

struct EdgeSoftmax {
    /// The `[edges, heads]` attention weights.
    weights: Tensor,
    /// For each row and head: the largest logit, and the sum of the exponentials relative to it.
    maxima: Tensor,
    totals: Tensor,
}

impl EdgeList {
    fn new(csr: DeviceCsr) -> Result<Self> {
        let rows = Self::enumerate_edges(&csr)?
            .f_bucketize(csr.offsets(), true, true)?
            .f_sub_scalar_(1)?;
        Ok(Self { csr, rows })
    }

    fn enumerate_edges(csr: &DeviceCsr) -> Result<Tensor> {
        Ok(Tensor::f_arange(csr.sources().size1()?, (Kind::Int, csr.sources().device()))?)
    }

    /// Reduces `[edges, heads]` values over each row's edges, by `mode`.
    fn reduce_rows(&self, values: &Tensor, mode: i64) -> Result<Tensor> {
        let edges = Self::enumerate_edges(&self.csr)?;
        Ok(Tensor::f_embedding_bag::<Tensor>(
            values,
            &edges,
            self.csr.offsets(),
            false,
            mode,
            false,
            None,
            false,
        )?
        .0)
    }

    /// Returns the `[edges, heads]` leaky ReLU of the sum of each edge's endpoints' scores.
    fn compute_logits(&self, source_scores: &Tensor, target_scores: &Tensor) -> Result<Tensor> {
        let sums = source_scores
            .f_index_select(0, self.csr.sources())?
            .f_add(&target_scores.f_index_select(0, &self.rows)?)?;
        Ok(sums.f_maximum(&sums.f_mul_scalar(f64::from(NEGATIVE_SLOPE))?)?)
    }

    fn compute_softmax(&self, logits: &Tensor) -> Result<EdgeSoftmax> {
        let maxima = self.reduce_rows(&logits.f_detach()?, MAX)?;
        let exponentials = logits.f_sub(&maxima.f_index_select(0, &self.rows)?)?.f_exp()?;
        let totals = self.reduce_rows(&exponentials, SUM)?;
        let weights = exponentials.f_div(&totals.f_index_select(0, &self.rows)?)?;
        Ok(EdgeSoftmax { weights, maxima, totals })
    }

    /// Returns each head's weighted sum, concatenated. `weights` has a column for each head, and
    /// `values` has one matrix for each head, or one for all.
    fn aggregate_heads(&self, values: &[Tensor], weights: &Tensor) -> Result<Tensor> {
        let csr = &self.csr;
        let weights_by_head = weights.f_tr()?.f_contiguous()?.f_unbind(0)?;
        let heads = weights_by_head.iter().zip(values.iter().cycle());
        if needs_gradient(weights) || needs_gradient(&values[0]) {
            // Unlike the aggregation kernel, `embedding_bag` has a gradient for the weights.
            let mut sums = Vec::new();
            for (weights, values) in heads {
                sums.push(
                    Tensor::f_embedding_bag(
                        &values.f_contiguous()?,
                        csr.sources(),
                        csr.offsets(),
                        false,
                        SUM,
                        false,
                        Some(weights),
                        false,
                    )?
                    .0,
                );
            }
            return Ok(Tensor::f_cat(&sums, 1)?);
        }
        let head_count = weights_by_head.len() as i64;
        let shape = [csr.offsets().size1()?, head_count * values[0].size2()?.1];
        let output = Tensor::f_empty(shape, (Kind::Float, weights.device()))?;
        for ((weights, values), output) in heads.zip(output.f_chunk(head_count, 1)?) {
            FeatureView::new(values).aggregate_into(
                &output,
                Some(&csr.with_weights(weights)),
                None,
            )?;
        }
        Ok(output)
    }
}

/// Implements `Backend::apply_attention`.
pub fn forward(attention: &Attention<'_>, values: &Tensor) -> Result<Tensor> {
    let Edges { adjacency, target_ids } = attention.edges;
    let edges = EdgeList::new(DeviceCsr::new(adjacency, target_ids.len(), values.device())?)?;
    let head_count = attention.scores.size2()?.1 / 2;
    let source_scores = attention.scores.f_narrow(1, 0, head_count)?;
    let target_scores = attention.scores.f_narrow(1, head_count, head_count)?;
    let weights =
        edges.compute_softmax(&edges.compute_logits(&source_scores, &target_scores)?)?.weights;
    let mut dropout =
        BiasReluDropout::from_dropout(attention.dropout, target_ids, values.device())?;
    if let Some(node_ids) = &dropout.node_ids {
        let row_starts = edges.csr.offsets().f_index_select(0, &edges.rows)?;
        let indices_in_row = EdgeList::enumerate_edges(&edges.csr)?.f_sub(&row_starts)?;
        dropout.node_ids = Some(node_ids.f_index_select(0, &edges.rows)?);
        dropout.column_offsets = Some(indices_in_row.f_mul_scalar(head_count)?);
    }
    let values = values.f_chunk(if attention.is_projected { head_count } else { 1 }, 1)?;
    edges.aggregate_heads(&values, &dropout.apply(&weights)?)
}

/// Returns each head's attention-weighted sum of its own columns of `values`, without dropout.
/// `source_scores` has a row for each row of `values`, and `target_scores` for each of `adjacency`.
pub fn aggregate_with_attention(
    adjacency: &Adjacency,
    source_scores: &Tensor,
    target_scores: &Tensor,
    values: &Tensor,
) -> Result<Tensor> {
    let (row_count, head_count) = target_scores.size2()?;
    let edges = EdgeList::new(DeviceCsr::new(adjacency, row_count as usize, values.device())?)?;
    let softmax = edges.compute_softmax(&edges.compute_logits(source_scores, target_scores)?)?;
    edges.aggregate_heads(&values.f_chunk(head_count, 1)?, &softmax.weights)
}

/// Implements `Backend::apply_static_attention`.
pub fn compute_static_sums(input: &AttentionInput<'_>) -> Result<AttentionOutput> {
    let &AttentionInput { table, scores, is_forward, dropout, .. } = input;
    let adjacency = &input.edges.adjacency;
    let edges = EdgeList::new(DeviceCsr::new(adjacency, adjacency.row_count(), table.device())?)?;
    let head_count = scores.size2()?.1;
    let mut widths = [head_count; 1 + ATTENTION_COLUMNS_PER_HEAD];
    widths[0] = table.size2()?.1 - ATTENTION_COLUMNS_PER_HEAD as i64 * head_count;
    let [values, source_scores, shifts, factors] = &table.f_split_with_sizes(widths, 1)?[..] else {
        unreachable!("there is one tensor for each width")
    };
    let logits = edges.compute_logits(source_scores, scores)?;
    let slopes =
        logits.f_gt(0.0)?.f_to_kind(Kind::Float)?.f_clamp_min_(f64::from(NEGATIVE_SLOPE))?;
    let (weights, log_normalizers) = if is_forward {
        let softmax = edges.compute_softmax(&logits)?;
        (softmax.weights, softmax.maxima.f_add(&softmax.totals.f_log()?)?)
    } else {
        let shifts = shifts.f_index_select(0, edges.csr.sources())?;
        (logits.f_sub(&shifts)?.f_exp()?, scores.f_zeros_like()?)
    };
    let mut mask = BiasReluDropout { dropout, ..BiasReluDropout::default() };
    if dropout.probability > 0.0 {
        let keys =
            upload_indices(cast_slice(&input.edges.edge_keys), table.device())?.f_view([-1, 2])?;
        mask.node_ids =
            Some(keys.f_select(1, 0)?.f_to_kind(Kind::Int64)?.f_bitwise_and_(i64::from(u32::MAX))?);
        mask.column_offsets = Some(keys.f_select(1, 1)?.f_mul_scalar(head_count)?);
    }
    let kept_weights = mask.apply(&weights)?;
    let values = values.f_chunk(head_count, 1)?;
    let factors = factors.f_index_select(0, edges.csr.sources())?;
    Ok(AttentionOutput {
        sums: edges.aggregate_heads(&values, &kept_weights)?,
        sloped_sums: edges.aggregate_heads(&values, &kept_weights.f_mul(&slopes)?)?,
        sloped_factors: edges.reduce_rows(&weights.f_mul(&slopes)?.f_mul(&factors)?, SUM)?,
        log_normalizers,
    })
}
