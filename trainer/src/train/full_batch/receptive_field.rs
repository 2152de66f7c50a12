//! The nodes that can influence the outputs of some nodes. No other node is ever computed.

use anyhow::Result;
use bpb_engine::NodeSet;
use bpb_wire::{EdgeTypeId, NodeId, NodeTypeId};
use bytemuck::cast_slice;

use super::partitions::{Mapping, Partitioning};
use crate::distributed::ProcessGroup;
use crate::infer::{LayerNodeSet, Topology};

const UNREACHED: u8 = u8::MAX;

/// The receptive field of some output nodes. It is the same on every rank.
pub struct ReceptiveField {
    /// For each node of the graph: the length of the shortest path to an output node.
    distances: Vec<u8>,
    /// For each partition and each hop count: its nodes within that distance.
    pub sizes: Vec<Vec<SubgraphSize>>,
}

/// The number of some nodes, and of their incoming edges including a self-loop each.
#[derive(Clone, Copy, Default)]
pub struct SubgraphSize {
    pub node_count: u64,
    pub edge_count: u64,
}

impl ReceptiveField {
    /// Finds the nodes within `hop_count` hops of `output_nodes`. Every rank must call it.
    /// `degrees` has a value for each node of the graph.
    pub fn new(
        topology: &Topology,
        group: &ProcessGroup,
        mapping: Mapping<'_>,
        degrees: &[f32],
        output_nodes: &[NodeId],
        hop_count: usize,
    ) -> Result<Self> {
        let mut distances = vec![UNREACHED; degrees.len()];
        for node in output_nodes {
            distances[node.0 as usize] = 0;
        }
        let mut frontier = output_nodes.to_vec();
        for hop in 1..=hop_count as u8 {
            frontier.retain(|node| mapping.find_rank(node.0 as u32) == mapping.local_rank);
            let mut words = vec![0u64; degrees.len().div_ceil(u64::BITS as usize)];
            LayerNodeSet::new(topology, NodeTypeId::FIRST, Some(NodeSet::new(&frontier)))?
                .visit_neighbors(topology, EdgeTypeId::FIRST, |_, _, lists| {
                    for &node in &lists.neighbors {
                        NodeSet::set_bit(&mut words, node);
                    }
                })?;
            for message in group.all_to_all(vec![cast_slice(&words).into(); group.rank.count])? {
                for (word, &bytes) in words.iter_mut().zip(message.as_chunks().0) {
                    *word |= u64::from_le_bytes(bytes);
                }
            }
            let neighbors = NodeSet::from_words(words);
            frontier = neighbors.select_nodes(0..neighbors.len());
            frontier.retain(|node| distances[node.0 as usize] == UNREACHED);
            for node in &frontier {
                distances[node.0 as usize] = hop;
            }
        }
        let measure_partition = |partition| {
            let mut sizes = vec![SubgraphSize::default(); hop_count + 1];
            for node in mapping.partitioning.get_ids(partition).map(|node| node as usize) {
                for size in sizes.iter_mut().skip(distances[node].into()) {
                    size.node_count += 1;
                    size.edge_count += degrees[node] as u64 + 1;
                }
            }
            sizes
        };
        Ok(Self {
            sizes: (0..mapping.partitioning.len()).map(measure_partition).collect(),
            distances,
        })
    }

    /// Returns the number of nodes within `hop_count` hops, over all ranks.
    pub fn count_nodes(&self, hop_count: usize) -> usize {
        self.sizes.iter().map(|sizes| sizes[hop_count].node_count as usize).sum()
    }

    /// Returns its nodes in `partition` by distance, so each layer's targets are a prefix of its
    /// sources.
    pub fn list_nodes(&self, partitioning: &Partitioning, partition: usize) -> Vec<NodeId> {
        let reached = partitioning
            .get_ids(partition)
            .filter(|&node| self.distances[node as usize] != UNREACHED);
        let mut nodes = Vec::from_iter(reached.map(|node| NodeId(node.into())));
        nodes.sort_by_key(|node| self.distances[node.0 as usize]);
        nodes
    }
}
