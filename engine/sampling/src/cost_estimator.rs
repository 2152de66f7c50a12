//! Measures how a batch grows with its seeds, by sampling it.

use std::sync::Arc;

use bpb_core::Result;
use bpb_wire::{BatchSpec, NodeId, SamplerInput};

use crate::{Subgraph, SubgraphSampler, TopologySource};

/// The number of bits per sampled node in the bitmap that detects duplicates. In a larger graph ids
/// collide, which undercounts every batch by the same small fraction.
pub const BITS_PER_NODE: usize = 32;

/// Counts the distinct nodes that each prefix of a step's seeds reaches.
pub struct BatchCostEstimator<S> {
    source: Arc<S>,
    sampler: SubgraphSampler,
    subgraph: Subgraph,
    visited_bits: Vec<u64>,
}

impl<S: TopologySource> BatchCostEstimator<S> {
    /// Creates an estimator that samples from `source`.
    pub fn new(source: Arc<S>) -> Result<Self> {
        Ok(Self {
            sampler: SubgraphSampler::new()?,
            source,
            subgraph: Subgraph::default(),
            visited_bits: Vec::new(),
        })
    }

    /// Returns a vector whose entry `k` counts the distinct nodes that the first `k + 1` seeds
    /// reach. Each node is expanded as it would be in the batch of all the seeds.
    pub fn estimate_prefix_costs(
        &mut self,
        spec: &BatchSpec,
        step: &SamplerInput,
    ) -> Result<Vec<u64>> {
        let Self { source, sampler, subgraph, visited_bits } = self;
        let source = &**source;
        source.validator().check_spec(spec)?;
        source.validator().check_step(step)?;
        let Some((_, inner_fanouts)) = spec.fanouts.split_last() else {
            return Ok((1..=step.seeds.len() as u64).collect());
        };
        subgraph.reset(&step.seeds, !step.times.is_empty());
        for _ in inner_fanouts {
            let params = subgraph.build_next_hop_params(spec, step);
            sampler.expand_frontier(source, subgraph, spec, &params, Default::default())?;
        }
        let params = subgraph.build_next_hop_params(spec, step);
        let last_hop = sampler.sample_frontier(source, subgraph, &params, Default::default())?;
        let Subgraph { shape, nodes, offsets, sources, .. } = &*subgraph;

        let bit_count = (BITS_PER_NODE * (nodes.len() + last_hop.neighbors.len()))
            .min(source.schema().node_count() as usize);
        visited_bits.clear();
        visited_bits.resize(bit_count.div_ceil(64).next_power_of_two(), 0);
        let mut count_new = |nodes: &[NodeId]| {
            if shape.is_disjoint {
                return nodes.len() as u64;
            }
            let last_word = visited_bits.len() - 1;
            let is_new = |node: &NodeId| {
                let word = &mut visited_bits[(node.0 / 64) as usize & last_word];
                let old_word = std::mem::replace(word, *word | 1 << (node.0 % 64));
                !old_word >> (node.0 % 64) & 1
            };
            nodes.iter().map(is_new).sum::<u64>()
        };
        // Nodes are indexed in discovery order, so in every hop a seed's follow the previous
        // seed's.
        let mut hop_ends =
            Vec::from_iter((0..inner_fanouts.len()).map(|hop| shape.count_nodes_within(hop)));
        let mut cost = 0;
        let get_edge_offset = |target: usize| {
            (target - shape.target_count())
                .checked_sub(1)
                .map_or(0, |list| last_hop.end_offsets[list])
        };
        let add_seed = |seed: usize| {
            let mut frontier = seed..seed + 1;
            for hop_end in &mut hop_ends {
                cost += count_new(&nodes[frontier.clone()]);
                let edges =
                    &sources[offsets[frontier.start] as usize..offsets[frontier.end] as usize];
                frontier = *hop_end
                    ..edges.iter().fold(*hop_end, |end, &index| end.max(index as usize + 1));
                *hop_end = frontier.end;
            }
            cost += count_new(&nodes[frontier.clone()])
                + count_new(
                    &last_hop.neighbors
                        [get_edge_offset(frontier.start)..get_edge_offset(frontier.end)],
                );
            cost
        };
        Ok((0..step.seeds.len()).map(add_seed).collect())
    }
}
