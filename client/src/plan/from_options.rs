//! Creates the plans that [`BatchOptions`] describe.

use std::num::NonZeroUsize;

use bpb_wire::{EdgeTypeId, NodeId, Split, SplitThresholds};

use super::{NegativeSamplingOptions, Plan};
use crate::{
    BatchOptions, BatchingMode, Error, Graph, ItemSet, Rank, Result, SamplerKind, SeedOrder,
    build_spec,
};

/// LABOR's default dependency, in epochs. A longer one reads less from disk, but accuracy drops if
/// a seed keeps the same neighbors for many epochs.
const DEFAULT_DEPENDENCY_EPOCHS: usize = 3;
/// Upper bound on LABOR's default dependency, in steps.
const MAX_DEFAULT_DEPENDENCY_STEPS: usize = 256;

impl Plan {
    /// Returns the plan for `rank`'s shard of `seeds`. `default_batching` applies without
    /// `options.batching`.
    pub fn for_nodes(
        graph: &Graph,
        options: &BatchOptions,
        seeds: Vec<NodeId>,
        default_batching: BatchingMode,
        rank: Rank,
    ) -> Result<Self> {
        if options.sampler == SamplerKind::Block && graph.schema().node_types.len() > 1 {
            return Err(Error::BadRequest(
                "the block sampler uses node id ranges, so it requires a graph with one node type"
                    .into(),
            ));
        }
        let input_order = (options.order == SeedOrder::Given
            && options.sampler != SamplerKind::Block)
            .then(|| seeds.clone());
        let plan = Self::new(seeds, options.batch_size.get(), options.seed)?;
        plan.apply_options(graph, options, input_order, default_batching, rank)
    }

    /// Like [`Self::for_nodes`], for links or for seeds with times. Links need `negative_sampling`.
    pub fn for_items(
        graph: &Graph,
        options: &BatchOptions,
        items: ItemSet,
        negative_sampling: Option<NegativeSamplingOptions>,
        default_batching: BatchingMode,
        rank: Rank,
    ) -> Result<Self> {
        if options.sampler == SamplerKind::Block
            || options.order == SeedOrder::Proximity
            || options.batch_memory.is_some()
        {
            return Err(Error::BadRequest(
                "batches of links, or of seeds with times, do not support the block sampler, proximity order or a batch memory limit".into(),
            ));
        }
        let input_order = (options.order == SeedOrder::Given)
            .then(|| (0..items.nodes.len() as u64).map(NodeId).collect());
        let plan = Self::from_items(
            graph,
            items,
            negative_sampling,
            options.batch_size.get(),
            options.seed,
        )?;
        plan.apply_options(graph, options, input_order, default_batching, rank)
    }

    /// Like [`Self::for_nodes`], for the training links of `edge_type`. Fails if there are none.
    pub fn for_training_links(
        graph: &Graph,
        options: &BatchOptions,
        edge_type: EdgeTypeId,
        default_batching: BatchingMode,
        rank: Rank,
    ) -> Result<Self> {
        let links = graph.list_links(
            edge_type,
            Some(Split::Train),
            SplitThresholds::DEFAULT,
            options.uses_times(),
        )?;
        if links.nodes.is_empty() {
            return Err(Error::BadRequest("the graph has no training edge of this type".into()));
        }
        let negative_sampling = NegativeSamplingOptions::from_options(options, edge_type);
        Self::for_items(graph, options, links, Some(negative_sampling), default_batching, rank)
    }

    /// Applies the batching mode, the sharding, the sampler and the seed order of `options`.
    fn apply_options(
        self,
        graph: &Graph,
        options: &BatchOptions,
        input_order: Option<Vec<NodeId>>,
        default_batching: BatchingMode,
        rank: Rank,
    ) -> Result<Self> {
        let mut plan = self;
        if options.batching.unwrap_or(default_batching) == BatchingMode::Balanced
            && options.sampler != SamplerKind::Block
        {
            plan = plan.balanced(graph, &build_spec(graph.schema(), options, Vec::new())?);
        }
        plan = match input_order {
            Some(seeds) => plan.with_input_order(&seeds, rank),
            None => plan.shard_by_locality(graph, rank)?,
        };
        match options.sampler {
            SamplerKind::Neighbor => {}
            SamplerKind::Labor => {
                let default_dependency = (DEFAULT_DEPENDENCY_EPOCHS * plan.steps_per_epoch())
                    .min(MAX_DEFAULT_DEPENDENCY_STEPS);
                plan = plan.with_labor(options.dependency.unwrap_or(default_dependency as u32))
            }
            SamplerKind::Block => {
                return Ok(
                    plan.with_block_sampling(options.blocks.into(), options.block_nodes.get())
                );
            }
        }
        match options.order {
            SeedOrder::Random | SeedOrder::Given => Ok(plan),
            SeedOrder::Proximity => {
                plan.with_proximity_order(graph, options.sequences.map(NonZeroUsize::get))
            }
        }
    }
}
