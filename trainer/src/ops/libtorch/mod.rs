//! The backend for any device: libtorch's operations, with one kernel for aggregation and one for
//! bias, ReLU and dropout.

mod activation;
mod aggregate;
mod attention;

use std::sync::Arc;

use anyhow::Result;
use bpb_wire::NodeId;
use tch::{Device, Kind, Tensor};

use activation::BiasReluDropout;
pub use aggregate::FeatureView;
pub use attention::aggregate_with_attention;

use super::{
    Activation, Adjacency, Attention, AttentionInput, AttentionOutput, Backend, BackendKind,
    Dropout, Edges, Linear, MemoryModel, NORM_EPSILON, NodeDropout, Operand, Precision,
};
use crate::torch::{needs_gradient, set_backward};

/// libtorch keeps the result of each operation that the native backend fuses.
const COPY_COUNT: u64 = 4;

pub(super) struct TorchBackend {
    pub device: Device,
    pub precision: Precision,
}

/// Returns `A·input`, or `[A·input | input]` if `with_root`. Its gradient is a product with the
/// transpose of `A`.
fn aggregate_with_gradient(edges: Edges<'_>, with_root: bool, input: &Tensor) -> Result<Tensor> {
    let (source_count, width) = input.size2()?;
    let row_count = edges.target_ids.len();
    let view = FeatureView::new(&input.f_contiguous()?);
    let output =
        view.aggregate_concat(edges.adjacency, row_count, None, with_root.then_some(&view))?;
    if needs_gradient(input) {
        let adjacency = Arc::clone(edges.adjacency);
        let source_count = source_count as usize;
        set_backward(&output, [input], move |gradient| {
            let halves = gradient.f_split(width, 1)?;
            let transpose = adjacency.get_transpose(row_count, source_count);
            let view = FeatureView::new(&halves[0]);
            Ok([Some(view.aggregate_concat(&transpose, source_count, halves.get(1), None)?)])
        });
    }
    Ok(output)
}

impl Backend for TorchBackend {
    fn kind(&self) -> BackendKind {
        BackendKind::Torch
    }

    fn device(&self) -> Device {
        self.device
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn get_memory_model(&self) -> MemoryModel {
        MemoryModel {
            copy_count: COPY_COUNT,
            partial_sum_count: 0,
            scratch_row_count: 0,
            has_edge_scratch: true,
        }
    }

    fn apply_linear(&self, linear: &Linear<'_>, input: &Tensor) -> Result<Tensor> {
        let (operand, group_count) = match linear.operand {
            Operand::Rows { group_count } => (input.shallow_clone(), group_count as i64),
            Operand::Aggregate { edges, with_root } => {
                (aggregate_with_gradient(edges, with_root, input)?, 1)
            }
        };
        let kind = if self.precision == Precision::Bf16 { Kind::BFloat16 } else { Kind::Float };
        let operand = operand.f_to_kind(kind)?;
        let weight = linear.weight.f_to_kind(kind)?;
        let product = if group_count == 1 {
            operand.f_mm(&weight)?
        } else {
            let by_group = operand.f_unflatten(1, [group_count, -1])?.f_transpose(0, 1)?;
            by_group
                .f_bmm(&weight.f_unflatten(0, [group_count, -1])?)?
                .f_transpose(0, 1)?
                .f_flatten(1, 2)?
        };
        let mut output = product.f_to_kind(Kind::Float)?;
        match (linear.activation, linear.bias) {
            (Some(NodeDropout { dropout, node_ids }), bias) => {
                let dropout = BiasReluDropout::from_dropout(dropout, node_ids, self.device)?;
                BiasReluDropout { bias, has_relu: true, ..dropout }.apply(&output)
            }
            (None, Some(bias)) => Ok(output.f_add_(bias)?),
            (None, None) => Ok(output),
        }
    }

    fn apply_attention(&self, attention: &Attention<'_>, values: &Tensor) -> Result<Tensor> {
        attention::forward(attention, values)
    }

    fn apply_activation(&self, activation: &Activation<'_>, input: &Tensor) -> Result<Tensor> {
        let &Activation { bias, norm, dropout, node_ids, residual } = activation;
        let mut rows = input.f_add(bias)?;
        if let Some([weight, shift]) = norm {
            rows = rows.f_layer_norm(
                weight.size(),
                Some(weight),
                Some(shift),
                NORM_EPSILON.into(),
                false,
            )?;
        }
        let dropout = BiasReluDropout::from_dropout(dropout, node_ids, self.device)?;
        let rows = BiasReluDropout { has_relu: true, ..dropout }.apply(&rows)?;
        Ok(match residual {
            Some(residual) => rows.f_add(&residual.f_narrow(0, 0, node_ids.len() as i64)?)?,
            None => rows,
        })
    }

    fn apply_dropout(
        &self,
        input: &Tensor,
        dropout: Dropout,
        node_ids: &[NodeId],
    ) -> Result<Tensor> {
        BiasReluDropout::from_dropout(dropout, node_ids, self.device)?.apply(input)
    }

    fn aggregate(
        &self,
        adjacency: &Adjacency,
        table: &Tensor,
        initial: Option<&Tensor>,
        root: Option<&Tensor>,
    ) -> Result<Tensor> {
        let root = root.map(FeatureView::new);
        FeatureView::new(table).aggregate_concat(
            adjacency,
            adjacency.row_count(),
            initial,
            root.as_ref(),
        )
    }

    fn apply_static_attention(&self, input: &AttentionInput<'_>) -> Result<AttentionOutput> {
        attention::compute_static_sums(input)
    }
}
