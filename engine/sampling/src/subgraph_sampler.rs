//! Samples a batch's subgraph, one hop at a time.

use bpb_core::Result;
use bpb_wire::limits::MAX_BATCH_ITEMS;
use bpb_wire::{BatchSpec, HopSamplingParams, NodeId};

use crate::relabel::NodeRelabeler;
use crate::{AdjacencyLists, Subgraph, TopologySource};

/// One thread's working memory for sampling.
pub struct SubgraphSampler {
    relabeler: NodeRelabeler,
    lists: AdjacencyLists,
}

impl SubgraphSampler {
    /// Creates a sampler with empty buffers.
    pub fn new() -> Result<Self> {
        Ok(Self { relabeler: NodeRelabeler::new()?, lists: AdjacencyLists::default() })
    }

    /// Returns the memory by which the buffers must grow to add `edge_count` edges to `subgraph`.
    pub fn compute_growth_bytes(&self, subgraph: &Subgraph, edge_count: usize) -> u64 {
        let spare_sources = subgraph.sources.capacity() - subgraph.sources.len();
        let bytes = edge_count.saturating_sub(self.lists.neighbors.capacity())
            * size_of::<NodeId>()
            + edge_count.saturating_sub(spare_sources) * size_of::<u32>();
        bytes as u64
    }

    /// Samples the neighbors of each frontier node with `params`, and leaves `subgraph` unchanged.
    pub fn sample_frontier<S: TopologySource>(
        &mut self,
        source: &S,
        subgraph: &Subgraph,
        params: &HopSamplingParams,
        context: S::HopContext<'_>,
    ) -> Result<&AdjacencyLists> {
        let max_edges =
            MAX_BATCH_ITEMS.saturating_sub(subgraph.nodes.len() + subgraph.sources.len());
        source.sample_lists(subgraph.frontier(), params, max_edges, context, &mut self.lists)?;
        Ok(&self.lists)
    }

    /// Samples one hop with `params`, and appends its edges and new nodes to `subgraph`.
    pub fn expand_frontier<S: TopologySource>(
        &mut self,
        source: &S,
        subgraph: &mut Subgraph,
        spec: &BatchSpec,
        params: &HopSamplingParams,
        context: S::HopContext<'_>,
    ) -> Result<()> {
        let old_node_count = subgraph.nodes.len();
        let old_edge_count = subgraph.sources.len();
        self.lists.edge_attributes = std::mem::take(&mut subgraph.edge_attributes);
        self.sample_frontier(source, subgraph, params, context)?;
        subgraph.edge_attributes = std::mem::take(&mut self.lists.edge_attributes);
        subgraph.words_per_edge = self.lists.words_per_edge;
        subgraph
            .offsets
            .extend(self.lists.end_offsets.iter().map(|end| (old_edge_count + end) as u32));

        let Subgraph { nodes, sources, seed_indices, disjoint_keys, shape, offsets, .. } = subgraph;
        let neighbors = &mut self.lists.neighbors;
        let graph_node_count = source.schema().node_count();
        let first_target = old_node_count - self.lists.end_offsets.len();
        let first_shared = if spec.is_layered { old_node_count } else { 0 };
        let labels = if shape.is_disjoint {
            let id_bits = graph_node_count.next_power_of_two().ilog2();
            let pack_key =
                |seed_index: u32, node: NodeId| NodeId(u64::from(seed_index) << id_bits | node.0);
            disjoint_keys.extend(
                (disjoint_keys.len()..old_node_count)
                    .map(|seed| pack_key(seed_indices[seed], nodes[seed])),
            );
            for (range, &seed_index) in
                offsets[first_target..].windows(2).zip(&seed_indices[first_target..])
            {
                for node in neighbors
                    [range[0] as usize - old_edge_count..range[1] as usize - old_edge_count]
                    .iter_mut()
                {
                    *node = pack_key(seed_index, *node);
                }
            }
            let key_bound = (shape.seed_count() as u64) << id_bits;
            self.relabeler.relabel_nodes(
                disjoint_keys,
                first_shared,
                neighbors,
                key_bound,
                sources,
            )?;
            nodes.extend(
                disjoint_keys[old_node_count..]
                    .iter()
                    .map(|key| NodeId(key.0 & ((1 << id_bits) - 1))),
            );
            seed_indices.extend(
                disjoint_keys[old_node_count..].iter().map(|key| (key.0 >> id_bits) as u32),
            );
            disjoint_keys
        } else {
            self.relabeler.relabel_nodes(
                nodes,
                first_shared,
                neighbors,
                graph_node_count,
                sources,
            )?;
            nodes
        };
        if spec.is_layered {
            // A self-loop's source is its target, and not that node's copy in this hop.
            for (target, range) in (first_target..).zip(offsets[first_target..].windows(2)) {
                for edge in range[0] as usize..range[1] as usize {
                    if neighbors[edge - old_edge_count] == labels[target] {
                        sources[edge] = target as u32;
                    }
                }
            }
        }
        subgraph.shape.nodes_per_hop.push((subgraph.nodes.len() - old_node_count) as u32);
        subgraph.shape.edges_per_hop.push(self.lists.neighbors.len() as u32);
        Ok(())
    }

    /// Returns the heap memory that the buffers use.
    pub fn memory_bytes(&self) -> u64 {
        self.relabeler.memory_bytes()
            + (self.lists.end_offsets.capacity() * size_of::<usize>()
                + self.lists.neighbors.capacity() * size_of::<NodeId>()) as u64
    }
}
