//! Inference on sampled batches, for heterogeneous graphs and for links.
//!
//! The batches are layered and each node's sample is fixed, so no output depends on another seed.

use anyhow::Result;
use bpb_client::{
    Batch, BatchOptions, BatchingMode, Loader, Plan, Prefetch, Rank, SamplerInput, SamplerKind,
    SeedOrder, build_spec, resolve_builder_count,
};
use bpb_wire::{BatchSpec, EdgeTypeId, NodeId, TargetEdgeFilter};
use tch::{Device, Tensor};

use crate::data::{InputBuilder, PairEmbeddings};
use crate::model::{DropoutConfig, Model};

/// Runs a model on batches that are sampled as its training batches were.
pub struct SampledInference<'a> {
    model: &'a Model,
    inputs: &'a InputBuilder,
    /// Training's options, for whole batches of seeds in the given order.
    pub options: BatchOptions,
}

impl<'a> SampledInference<'a> {
    /// `options` are those of training.
    pub fn new(model: &'a Model, inputs: &'a InputBuilder, options: &BatchOptions) -> Self {
        let options = BatchOptions {
            order: SeedOrder::Given,
            batching: Some(BatchingMode::Count),
            sampler: SamplerKind::Neighbor,
            batch_memory: None,
            ..options.clone()
        };
        Self { model, inputs, options }
    }

    /// Returns the plan for the part of `nodes` that `rank` takes, in their order.
    pub fn plan_nodes(&self, nodes: &[NodeId], rank: Rank) -> Result<Plan> {
        Ok(Plan::for_nodes(
            self.inputs.graph(),
            &self.options,
            nodes.into(),
            BatchingMode::Count,
            rank,
        )?
        .with_fixed_samples())
    }

    /// Returns the specification of the batches. `link_filter` hides held-out pairs.
    pub fn create_spec(&self, link_filter: Option<TargetEdgeFilter>) -> Result<BatchSpec> {
        let mut spec =
            build_spec(self.inputs.graph().schema(), &self.options, self.inputs.columns().into())?;
        spec.sampling_options.target_edge_filter = link_filter;
        spec.is_layered = true;
        Ok(spec)
    }

    /// Builds the batch of each of `steps`, and calls `visit` on the non-empty ones in order,
    /// with gradients disabled.
    pub fn visit_batches(
        &self,
        link_filter: Option<TargetEdgeFilter>,
        steps: impl Iterator<Item = bpb_client::Result<SamplerInput>> + Send + 'static,
        mut visit: impl FnMut(Batch) -> Result<()>,
    ) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        let prefetch =
            Prefetch::with_threads(resolve_builder_count(self.options.threads).div_ceil(2));
        for batch in
            Loader::new(self.inputs.graph(), self.create_spec(link_filter)?, steps, prefetch)?
        {
            let batch = batch?;
            if batch.shape().seed_count() > 0 {
                visit(batch)?;
            }
        }
        Ok(())
    }

    fn forward(&self, batch: Batch, layer_count: usize) -> Result<Vec<Option<Tensor>>> {
        let input = self.inputs.build_input(self.model, batch, DropoutConfig::default())?;
        self.model.forward(input, layer_count, DropoutConfig::default())
    }

    /// Returns the rows of the seeds of `batch`, which are of one type, after the first
    /// `layer_count` layers. They are contiguous and on the CPU.
    pub fn compute_seed_rows(&self, batch: Batch, layer_count: usize) -> Result<Tensor> {
        let seed_count = batch.seeds().len() as i64;
        let node_type = self.inputs.graph().schema().get_node_type(batch.seeds()[0]);
        let rows = self
            .forward(batch, layer_count)?
            .swap_remove(node_type.index())
            .expect("the type has seeds");
        Ok(rows.f_narrow(0, 0, seed_count)?.f_to_device(Device::Cpu)?.f_contiguous()?)
    }

    /// Returns the embeddings of the pairs of `batch`, which are of `edge_type`.
    pub fn compute_pair_embeddings(
        &self,
        batch: Batch,
        edge_type: EdgeTypeId,
    ) -> Result<PairEmbeddings> {
        let examples = batch.supervision().expect("the step has links").clone();
        let rows = self.forward(batch, self.model.config.layer_count)?;
        PairEmbeddings::new(&rows, &self.inputs.graph().schema().edge_types[edge_type], examples)
    }
}
