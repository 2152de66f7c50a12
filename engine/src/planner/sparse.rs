//! The sparse accumulator: access probabilities over the whole graph, across all stores.
//!
//! Only the most probable nodes are tracked, which bounds memory on any graph.

use std::ops::Range;

use bpb_core::Result;
use bpb_sampling::TopologySource;
use bpb_wire::{ColumnId, HopSamplingParams, NodeId, NodeTypeId, Split};
use hashbrown::HashMap;

use super::LogMissProbabilities;
use super::log_misses::prune_least_probable;
use super::propagation::{AccessAccumulator, list_hop_params, propagate_accesses};
use super::seeds::{SeedCandidates, visit_seeds};
use crate::FeatureSource;
use crate::config::Workload;
use crate::routing::RoutingSource;
use crate::storage::ScoredNodes;

/// The memory per tracked node: two hash maps that may be half empty, and the replica candidates.
const BYTES_PER_NODE: u64 = 192;
const MIN_TRACKED_NODES: usize = 1 << 14;

/// The expected accesses of one batch to one node.
#[derive(Clone, Copy, Default)]
pub struct NodeAccess {
    /// The probability that a batch contains the node.
    pub probability: f32,
    /// The probability that a batch samples the node's adjacency list.
    pub expansion_probability: f32,
    /// The expected number of edges that a batch requests from that list.
    pub expected_edges: f32,
}

/// The access probabilities of the most probable nodes (SALIENT++: vertex inclusion probabilities).
pub struct AccessProbabilities {
    accesses: HashMap<NodeId, NodeAccess>,
    max_nodes: usize,
}

impl AccessProbabilities {
    /// Propagates `seeds`, which must be sorted by id, through the hops of `workload`. Uses at most
    /// about half of `budget_bytes`.
    pub fn new(
        source: &RoutingSource,
        seeds: &[(NodeId, f32)],
        workload: &Workload,
        budget_bytes: u64,
    ) -> Result<Self> {
        let max_nodes = ((budget_bytes / 2 / BYTES_PER_NODE) as usize).max(MIN_TRACKED_NODES);
        let hops = list_hop_params(source.schema(), workload)?;
        let (frontier, frontier_probabilities) = seeds.iter().copied().unzip();
        let mut accesses = HashMap::new();
        accesses.extend(seeds.iter().take(max_nodes).map(|&(seed, probability)| {
            (seed, NodeAccess { probability, ..NodeAccess::default() })
        }));
        let mut accumulator =
            SparseAccumulator { source, frontier, frontier_probabilities, accesses, max_nodes };
        propagate_accesses(&mut accumulator, &hops)?;
        Ok(Self { accesses: accumulator.accesses, max_nodes })
    }

    /// Returns the maximum number of tracked nodes.
    pub(super) fn max_nodes(&self) -> usize {
        self.max_nodes
    }

    /// Returns the expected accesses to `node`, which are zero if it is not tracked.
    pub fn get_access(&self, node: NodeId) -> NodeAccess {
        self.accesses.get(&node).copied().unwrap_or_default()
    }

    /// Iterates over the tracked nodes in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (NodeId, NodeAccess)> {
        self.accesses.iter().map(|(&node, &access)| (node, access))
    }
}

/// Tracks at most about `max_nodes` nodes in a hash map.
struct SparseAccumulator<'a> {
    source: &'a RoutingSource,
    /// The nodes that the next hop may expand, in ascending order.
    frontier: Vec<NodeId>,
    frontier_probabilities: Vec<f32>,
    accesses: HashMap<NodeId, NodeAccess>,
    max_nodes: usize,
}

impl AccessAccumulator for SparseAccumulator<'_> {
    type Sums = LogMissProbabilities;

    fn expand_frontier(&mut self, params: &HopSamplingParams) -> Result<Self::Sums> {
        let schema = self.source.schema();
        let max_edges = params.options.compute_max_edges_per_node(schema, 0, params.fanout);
        for (node, probability) in self.frontier.iter().zip(&self.frontier_probabilities) {
            if let Some(access) = self.accesses.get_mut(node) {
                access.expansion_probability += probability;
                access.expected_edges += probability * max_edges as f32;
            }
        }
        let mut sums = LogMissProbabilities::new(schema, self.max_nodes);
        sums.add_hop(self.source, &self.frontier, &self.frontier_probabilities, params)?;
        Ok(sums)
    }

    fn advance_frontier(&mut self, sums: Self::Sums, discover: impl Fn(f32, &mut f32) -> f32) {
        let mut discovered = Vec::from_iter(sums.into_sums());
        discovered.sort_unstable_by_key(|&(node, _)| node);
        for (node, value) in &mut discovered {
            *value = discover(*value, &mut self.accesses.entry(*node).or_default().probability);
        }
        prune_least_probable(&mut self.accesses, self.max_nodes, |access| access.probability);
        (self.frontier, self.frontier_probabilities) = discovered.into_iter().unzip();
    }
}

/// The nodes of a store's own partitions, whose columns are read through `source`.
pub(super) struct OwnedNodes<'a> {
    /// The whole graph.
    pub source: &'a RoutingSource,
    /// The partitions that the store owns, in ascending order.
    pub partitions: &'a [usize],
}

impl OwnedNodes<'_> {
    /// Returns the nodes of `node_type` in ascending order.
    pub fn list_nodes(&self, node_type: NodeTypeId) -> Vec<NodeId> {
        self.list_id_ranges(node_type).into_iter().flatten().map(NodeId).collect()
    }

    /// Returns the nodes that may be seeds of `workload`, with their probabilities.
    pub fn compute_seed_probabilities(&self, workload: &Workload) -> Result<ScoredNodes> {
        // Until the last loop, each entry has the probability of not being a seed.
        let mut seeds = ScoredNodes::new();
        let factor = visit_seeds(self, self.source.schema(), workload, |node, probability| {
            seeds.push((node, 1.0 - probability))
        })?;
        seeds.sort_by_key(|&(node, _)| node);
        seeds.dedup_by(|duplicate, first| {
            let is_duplicate = duplicate.0 == first.0;
            if is_duplicate {
                first.1 *= duplicate.1;
            }
            is_duplicate
        });
        for (_, probability) in &mut seeds {
            *probability = (1.0 - *probability) * factor;
        }
        seeds.shrink_to_fit();
        Ok(seeds)
    }
}

impl SeedCandidates for OwnedNodes<'_> {
    fn list_id_ranges(&self, node_type: NodeTypeId) -> Vec<Range<u64>> {
        let schema = self.source.schema();
        self.partitions
            .iter()
            .map(|&partition| schema.partition_node_id_range(node_type, partition))
            .collect()
    }

    fn scan_degrees(
        &self,
        node_type: NodeTypeId,
        column: ColumnId,
        mut visit: impl FnMut(f32),
    ) -> Result<()> {
        for degree in read_f32_column(self.source, column, &self.list_nodes(node_type))? {
            visit(degree);
        }
        Ok(())
    }

    fn scan_training_nodes(
        &self,
        _node_type: NodeTypeId,
        column: ColumnId,
        mut visit: impl FnMut(NodeId),
    ) -> Result<()> {
        for node in self.source.find_nodes(self.partitions, column, &[Split::Train as u8])? {
            visit(node);
        }
        Ok(())
    }
}

/// Returns the values of `nodes` in `column`. Fails unless its rows have the size of an `f32`.
pub(super) fn read_f32_column(
    source: &RoutingSource,
    column: ColumnId,
    nodes: &[NodeId],
) -> Result<Vec<f32>> {
    let mut values = vec![0.0; nodes.len()];
    let output = bytemuck::cast_slice_mut(&mut values);
    source.validator().check_row_output(column, nodes.len(), output)?;
    source.gather_rows(column, nodes, Default::default(), output)?;
    Ok(values)
}
