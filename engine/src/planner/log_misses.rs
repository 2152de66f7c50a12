//! One hop of the sparse estimate, over adjacency lists on any store.
//!
//! Each store propagates the probabilities of its own nodes along their edges, so no adjacency list
//! is transferred.

use bpb_core::Result;
use bpb_sampling::AdjacencyLists;
use bpb_wire::{EdgeAttributeSet, EdgeTypeId, HopSamplingParams, NodeId, Schema};
use hashbrown::HashMap;

use super::propagation::compute_log_miss_probability;
use crate::remote::select_positions;
use crate::routing::RoutingSource;
use crate::storage::{Frontier, Shard};

/// Bounds the lists that are read at once.
const PROPAGATION_READ_EDGES: usize = 1 << 20;
const PROPAGATION_CHUNK_NODES: usize = 1024;
/// Neighbors added between two prunings of the probability map, which bounds its growth on a hub.
const PROPAGATION_CHUNK_EDGES: usize = 1 << 16;

/// Per-node sums of [`compute_log_miss_probability`] for one hop.
pub(crate) struct LogMissProbabilities {
    /// One sum per node of the graph if it has at most `max_nodes`. Otherwise `sparse` is used.
    dense: Vec<f32>,
    sparse: HashMap<NodeId, f32>,
    max_nodes: usize,
}

impl LogMissProbabilities {
    /// Creates empty sums that track about `max_nodes` nodes of the graph of `schema`.
    pub fn new(schema: &Schema, max_nodes: usize) -> Self {
        let node_count = schema.node_count() as usize;
        Self {
            dense: vec![0.0; if node_count <= max_nodes { node_count } else { 0 }],
            sparse: HashMap::new(),
            max_nodes,
        }
    }

    /// Adds `log_miss` to the sum of `node`.
    #[inline]
    pub fn add(&mut self, node: NodeId, log_miss: f32) {
        match self.dense.get_mut(node.0 as usize) {
            Some(sum) => *sum += log_miss,
            None => *self.sparse.entry(node).or_default() += log_miss,
        }
    }

    /// Adds the sums of a hop with `params` from `nodes`, which it expands with `probabilities`.
    pub fn add_hop(
        &mut self,
        source: &RoutingSource,
        nodes: &[NodeId],
        probabilities: &[f32],
        params: &HopSamplingParams,
    ) -> Result<()> {
        if let Some(shard) = source.shard() {
            let mut processed_count = 0;
            while processed_count < nodes.len() {
                processed_count += self.add_local_lists(
                    shard,
                    &nodes[processed_count..],
                    &probabilities[processed_count..],
                    params,
                )?;
                self.prune();
            }
        }
        let Some(remote) = source.remote() else { return Ok(()) };
        let positions = source.locate_remote_lists(nodes);
        remote.propagate_probabilities(
            &select_positions(nodes, &positions),
            &select_positions(probabilities, &positions),
            params,
            |nodes, log_misses| {
                for (node, &log_miss) in nodes.iter().zip(log_misses) {
                    self.add(node, log_miss);
                }
                self.prune();
            },
        )
    }

    /// Like [`Self::add_hop`], for only the lists in `shard`, and only until [`Self::is_full`].
    /// Returns the number of nodes processed.
    pub fn add_local_lists(
        &mut self,
        shard: &Shard,
        nodes: &[NodeId],
        probabilities: &[f32],
        params: &HopSamplingParams,
    ) -> Result<usize> {
        let mut lists = AdjacencyLists::default();
        let mut processed_count = 0;
        while processed_count < nodes.len() && !self.is_full() {
            lists.clear();
            let frontier = Frontier {
                nodes: &nodes
                    [processed_count..nodes.len().min(processed_count + PROPAGATION_CHUNK_NODES)],
                filters: &[],
            };
            let count = shard.sample_neighbors(
                frontier,
                &HopSamplingParams::ALL,
                PROPAGATION_READ_EDGES,
                None,
                &mut lists,
            )?;
            for (index, &probability) in
                probabilities[processed_count..][..count].iter().enumerate()
            {
                let mut list = lists.get_neighbors(index);
                let mut attributes = lists.get_edge_attributes(index);
                while !list.is_empty() {
                    let length =
                        attributes.chunk_by(|a, b| a == b).next().map_or(list.len(), <[_]>::len);
                    let edge_type =
                        attributes.split_off(..length).map_or(EdgeTypeId::FIRST, |attributes| {
                            EdgeAttributeSet::unpack_edge_type(attributes[0])
                        });
                    let log_miss = compute_log_miss_probability(
                        probability,
                        params.get_fanout(edge_type),
                        length as u64,
                    );
                    let sources = list.split_off(..length).unwrap_or_default();
                    for chunk in sources.chunks(PROPAGATION_CHUNK_EDGES).filter(|_| log_miss > 0.0)
                    {
                        for &source in chunk {
                            self.add(source, log_miss);
                        }
                        if chunk.len() == PROPAGATION_CHUNK_EDGES {
                            self.prune();
                        }
                    }
                }
            }
            processed_count += count;
        }
        Ok(processed_count)
    }

    /// Returns whether more than `max_nodes` nodes are tracked.
    pub fn is_full(&self) -> bool {
        self.sparse.len() > self.max_nodes
    }

    /// Discards the smallest sums if more than `max_nodes` nodes are tracked.
    pub fn prune(&mut self) {
        prune_least_probable(&mut self.sparse, self.max_nodes, |&sum| sum);
    }

    /// Returns each tracked node with its sum, in no particular order.
    pub fn into_sums(self) -> impl Iterator<Item = (NodeId, f32)> {
        (0..).map(NodeId).zip(self.dense).filter(|&(_, sum)| sum > 0.0).chain(self.sparse)
    }
}

/// If `map` has more than `max_nodes` entries, keeps the most probable three quarters of that.
pub(super) fn prune_least_probable<T>(
    map: &mut HashMap<NodeId, T>,
    max_nodes: usize,
    get_probability: impl Fn(&T) -> f32,
) {
    if map.len() > max_nodes {
        let mut ranked =
            Vec::from_iter(map.iter().map(|(&node, value)| (get_probability(value), node)));
        let (_, _, least_probable) =
            ranked.select_nth_unstable_by(max_nodes / 4 * 3, |a, b| b.0.total_cmp(&a.0));
        for (_, node) in least_probable.iter() {
            map.remove(node);
        }
    }
}
