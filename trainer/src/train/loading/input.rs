//! A device batch as the input of a model that autograd differentiates.
#![allow(unsafe_code)]

use anyhow::Result;
use bpb_gpu::runtime::Stream;
use bpb_gpu::{DeviceBatch, Format};
use tch::{Device, Kind, Tensor};

use super::{DEGREE_COLUMN, FEATURE_COLUMN};
use crate::data::build_batch_adjacency;
use crate::model::{AdjacencyBuilder, DropoutConfig, Model, ModelInput};
use crate::torch::{copy_elements, get_address};

/// Returns the input of `model` for `batch`. `stream` is libtorch's current one. The edges are
/// normalized on the host.
pub fn build_input(
    stream: &Stream,
    batch: &DeviceBatch<'_>,
    model: &Model,
    dropout: DropoutConfig,
) -> Result<ModelInput> {
    let gather = |index: usize| {
        let shape = [batch.shape.node_count(), batch.cache.columns()[index].column.width];
        let rows = Tensor::f_empty(
            shape.map(|length| length as i64),
            (Kind::Float, model.backend.device()),
        )?;
        // SAFETY: the tensor has an `f32` for each value, and libtorch frees it in stream order.
        unsafe { batch.gather_column(stream, index, Format::Float, get_address(&rows)) }?;
        anyhow::Ok(rows)
    };
    let features = gather(FEATURE_COLUMN)?;
    let degrees = match model.config.architecture.needs_degrees() {
        true => Some(gather(DEGREE_COLUMN)?.f_to_device(Device::Cpu)?),
        false => None,
    };
    let subgraph = batch.download_subgraph()?;
    let degrees = degrees.as_ref().map(copy_elements).unwrap_or_default();
    let builder = AdjacencyBuilder::new(model, &degrees, &degrees);
    Ok(ModelInput {
        adjacencies: vec![build_batch_adjacency(
            builder,
            batch.seeds,
            &subgraph.offsets,
            &subgraph.sources,
        )],
        features: vec![Some(model.backend.apply_dropout(
            &features,
            dropout.for_input(),
            &subgraph.nodes,
        )?)],
        target_ids: vec![subgraph.nodes[..subgraph.shape.target_count()].into()],
        shape: subgraph.shape,
    })
}
