//! A batch's sampled nodes and edges.

use std::borrow::Cow;
use std::ops::Range;

use bpb_wire::{
    BatchShape, BatchSpec, ColumnId, Extent, HopSamplingParams, NodeId, NodeTypeId, SamplerInput,
    Schema,
};

use crate::random::fold_in;

/// Returns the sampling parameters of hop number `hop` of `step`, without node filters.
pub fn build_hop_params(spec: &BatchSpec, step: &SamplerInput, hop: usize) -> HopSamplingParams {
    // Only seeds have excluded edges, and only a disjoint or layered batch expands them again.
    let has_exclusions = hop == 0 || spec.is_layered || !step.times.is_empty();
    HopSamplingParams {
        method: step.method.clone(),
        edge_attribute_set: spec.edge_attribute_set,
        options: spec.sampling_options.select_hop(hop),
        excluded_pairs: if has_exclusions { step.excluded_pairs.clone() } else { Vec::new() },
        ..HopSamplingParams::new(spec.fanouts[hop], fold_in(step.rng_key, hop as u64))
    }
}

/// A step's subgraph that an external sampler produced, for a homogeneous graph.
pub struct SampledSubgraph {
    /// The node and edge counts of each hop.
    pub shape: BatchShape,
    /// The global id of each node, seeds first.
    pub nodes: Vec<NodeId>,
    /// CSR offsets: target `t` has the edges `offsets[t]..offsets[t + 1]`.
    pub offsets: Vec<u32>,
    /// The index in `nodes` of each edge's source.
    pub sources: Vec<u32>,
}

impl From<SampledSubgraph> for Subgraph {
    fn from(SampledSubgraph { shape, nodes, offsets, sources }: SampledSubgraph) -> Self {
        Self { shape, nodes, offsets, sources, ..Self::default() }
    }
}

/// The topology of a batch, without its node columns.
#[derive(Default)]
pub struct Subgraph {
    /// The node and edge counts of each hop.
    pub shape: BatchShape,
    /// The global id of each node, in discovery order.
    pub nodes: Vec<NodeId>,
    /// CSR offsets: target `t` has the edges `offsets[t]..offsets[t + 1]`.
    pub offsets: Vec<u32>,
    /// The index in `nodes` of each edge's source.
    pub sources: Vec<u32>,
    /// The packed attributes of each edge, as in [`crate::AdjacencyLists`].
    pub edge_attributes: Vec<u64>,
    /// The number of words that each edge has in `edge_attributes`.
    pub words_per_edge: usize,
    /// In a disjoint batch, the index of each node's seed.
    pub seed_indices: Vec<u32>,
    /// In a disjoint batch, each node's seed index and id packed into one key for relabeling.
    pub(crate) disjoint_keys: Vec<NodeId>,
}

impl Subgraph {
    /// Resets the subgraph to contain only `seeds`, and keeps the allocated capacity.
    pub fn reset(&mut self, seeds: &[NodeId], is_disjoint: bool) {
        self.shape = BatchShape {
            nodes_per_hop: vec![seeds.len() as u32],
            is_disjoint,
            ..BatchShape::default()
        };
        seeds.clone_into(&mut self.nodes);
        [0][..].clone_into(&mut self.offsets);
        self.sources.clear();
        self.edge_attributes.clear();
        self.disjoint_keys.clear();
        self.seed_indices.clear();
        self.seed_indices.extend((0..seeds.len() as u32).filter(|_| is_disjoint));
    }

    /// Returns the parameters of the next hop, including the frontier's node filters.
    pub fn build_next_hop_params(
        &self,
        spec: &BatchSpec,
        step: &SamplerInput,
    ) -> HopSamplingParams {
        let seed_indices = self.seed_indices.iter().skip(self.offsets.len() - 1);
        HopSamplingParams {
            node_filters: seed_indices
                .zip(self.frontier())
                .map(|(&seed_index, &node)| step.get_node_filter(seed_index as usize, node))
                .collect(),
            ..build_hop_params(spec, step, self.shape.hop_count())
        }
    }

    /// Returns the nodes for which `column` is read in `scope`.
    pub fn get_column_nodes(
        &self,
        schema: &Schema,
        column: ColumnId,
        scope: Extent,
    ) -> Cow<'_, [NodeId]> {
        let nodes = &self.nodes[..self.shape.count_rows(NodeTypeId::FIRST, scope)];
        let id_range = schema.node_id_range(
            schema.get_node_column(column).expect("the spec's columns were validated").0,
        );
        if schema.is_heterogeneous() {
            nodes.iter().copied().filter(|node| id_range.contains(&node.0)).collect()
        } else {
            nodes.into()
        }
    }

    /// Releases the unused capacity of the largest buffers.
    pub fn shrink_to_fit(&mut self) {
        self.nodes.shrink_to_fit();
        self.sources.shrink_to_fit();
        self.edge_attributes.shrink_to_fit();
    }

    /// Returns the range of the incoming edges of the node at index `target`.
    #[inline]
    pub fn edge_range(&self, target: usize) -> Range<usize> {
        self.offsets[target] as usize..self.offsets[target + 1] as usize
    }

    /// Returns the nodes that the next hop expands. As in PyG, only newly reached nodes are
    /// expanded.
    pub fn frontier(&self) -> &[NodeId] {
        &self.nodes[self.offsets.len() - 1..]
    }

    /// Returns the indices of the sources of the node at index `target`.
    #[inline]
    pub fn get_sources(&self, target: usize) -> &[u32] {
        &self.sources[self.edge_range(target)]
    }

    /// Returns the heap memory that the buffers use.
    pub fn memory_bytes(&self) -> u64 {
        ((self.nodes.capacity() + self.disjoint_keys.capacity()) * size_of::<NodeId>()
            + self.edge_attributes.capacity() * size_of::<u64>()
            + (self.offsets.capacity() + self.sources.capacity() + self.seed_indices.capacity())
                * size_of::<u32>()) as u64
    }
}
