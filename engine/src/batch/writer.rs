//! Serializes a subgraph as a batch. It is sampled as one graph, and laid out type by type.

use std::ops::Range;

use bpb_core::memory::prefetch_row;
use bpb_sampling::Subgraph;
use bpb_wire::{
    BatchLayout, BatchShape, BatchSpec, EdgeAttributeSet, EdgeLayout, NodeId, NodeTypeId, Role,
    Schema,
};
use bytemuck::{cast_slice, cast_slice_mut};

/// The number of edge ranges by which software prefetching runs ahead.
const PREFETCH_DISTANCE: usize = 16;

/// Groups a subgraph's nodes and edges by type, and writes them into a batch's buffer.
#[derive(Default)]
pub(super) struct BatchWriter {
    /// For each node of the subgraph, its index among the nodes of its type.
    type_local_indices: Vec<u32>,
    /// The nodes of each type, with their seed indices in a disjoint batch.
    nodes_by_type: Vec<(Vec<NodeId>, Vec<u32>)>,
    /// For each edge type, the range of each target's edges in the subgraph.
    edge_ranges: Vec<Vec<[u32; 2]>>,
}

/// Calls `copy` with each of `edge_ranges` and its part of `output`, which has `output_stride`
/// items per edge. It prefetches the `input_stride` items per edge that `copy` reads from `input`.
#[inline]
fn copy_edge_ranges<T, R>(
    input: &[R],
    input_stride: usize,
    edge_ranges: &[[u32; 2]],
    output_stride: usize,
    mut output: &mut [T],
    copy: impl Fn(Range<usize>, &mut [T]),
) {
    for (index, edge_range) in
        edge_ranges.iter().map(|&[start, end]| start as usize..end as usize).enumerate()
    {
        if let Some(&[start, end]) = edge_ranges.get(index + PREFETCH_DISTANCE) {
            prefetch_row(
                input,
                start as usize * input_stride,
                (end - start) as usize * input_stride,
            );
        }
        copy(
            edge_range.clone(),
            output
                .split_off_mut(..edge_range.len() * output_stride)
                .expect("the output has room for every edge"),
        );
    }
}

impl BatchWriter {
    /// Groups the nodes and edges of `subgraph` by type, and returns the batch's shape.
    pub fn group_by_type(&mut self, subgraph: &Subgraph, schema: &Schema) -> BatchShape {
        let mut shape = subgraph.shape.clone();
        let node_types = schema.node_type_ids();
        self.edge_ranges.resize(schema.edge_types.len(), Vec::new());
        for edge_ranges in &mut self.edge_ranges {
            edge_ranges.clear();
        }
        if !schema.is_heterogeneous() {
            self.edge_ranges[0].push([0, subgraph.sources.len() as u32]);
            return shape;
        }
        self.type_local_indices.clear();
        self.nodes_by_type.resize(node_types.len(), Default::default());
        for (nodes, seed_indices) in self.nodes_by_type.iter_mut() {
            nodes.clear();
            seed_indices.clear();
        }
        shape.node_counts_by_type = vec![Vec::new(); node_types.len()];
        shape.edge_counts_by_type = vec![Vec::new(); self.edge_ranges.len()];
        let first_ids = Vec::from_iter(
            node_types.clone().skip(1).map(|index| schema.node_id_range(index).start),
        );
        let get_node_type = |node: NodeId| {
            NodeTypeId::new(first_ids.partition_point(|&first_id| first_id <= node.0))
        };
        let incoming = Vec::from_iter(
            node_types.map(|index| Vec::from_iter(schema.incoming_edge_types(index))),
        );

        for (hop, &count) in shape.nodes_per_hop.iter().enumerate() {
            let hop_nodes =
                self.type_local_indices.len()..self.type_local_indices.len() + count as usize;
            self.type_local_indices.extend(hop_nodes.clone().map(|index| {
                let (nodes, seed_indices) =
                    &mut self.nodes_by_type[get_node_type(subgraph.nodes[index])];
                nodes.push(subgraph.nodes[index]);
                if let Some(&seed_index) = subgraph.seed_indices.get(index) {
                    seed_indices.push(seed_index);
                }
                nodes.len() as u32 - 1
            }));
            for (counts, (nodes, _)) in
                shape.node_counts_by_type.iter_mut().zip(&self.nodes_by_type)
            {
                counts.push(nodes.len() as u32 - counts.iter().sum::<u32>());
            }
            if hop == shape.edges_per_hop.len() {
                break;
            }
            for counts in shape.edge_counts_by_type.iter_mut() {
                counts.push(0);
            }
            for target in hop_nodes {
                let mut remaining_edges = subgraph.edge_range(target);
                let edge_types = &incoming[get_node_type(subgraph.nodes[target])];
                for &edge_type in edge_types {
                    let has_edge_type = |&edge: &usize| {
                        let first_word = subgraph.edge_attributes[edge * subgraph.words_per_edge];
                        EdgeAttributeSet::unpack_edge_type(first_word) == edge_type
                    };
                    let edge_count = if edge_types.last() == Some(&edge_type) {
                        remaining_edges.len()
                    } else {
                        remaining_edges.clone().filter(has_edge_type).count()
                    };
                    self.edge_ranges[edge_type].push(
                        [remaining_edges.start, remaining_edges.start + edge_count]
                            .map(|edge| edge as u32),
                    );
                    shape.edge_counts_by_type[edge_type][hop] += edge_count as u32;
                    remaining_edges.start += edge_count;
                }
            }
        }
        shape
    }

    /// Returns the nodes of `node_type`. `subgraph` must be the last one that was grouped.
    pub fn get_nodes<'a>(&'a self, subgraph: &'a Subgraph, node_type: NodeTypeId) -> &'a [NodeId] {
        self.nodes_by_type.get(node_type.index()).map_or(&subgraph.nodes, |(nodes, _)| nodes)
    }

    /// Writes every array of the batch into `output`, except the node columns.
    pub fn write_batch(
        &self,
        subgraph: &Subgraph,
        spec: &BatchSpec,
        schema: &Schema,
        layout: &BatchLayout,
        output: &mut [u8],
    ) {
        for (node_type, nodes) in NodeTypeId::enumerate(&layout.nodes) {
            output[nodes.ids.clone()]
                .copy_from_slice(cast_slice(self.get_nodes(subgraph, node_type)));
            output[nodes.seed_indices.clone()].copy_from_slice(cast_slice(
                self.nodes_by_type
                    .get(node_type.index())
                    .map_or(&subgraph.seed_indices, |(_, seed_indices)| seed_indices),
            ));
        }
        let (word_offsets, words_per_edge) = spec.edge_attribute_set.compute_layout(schema);
        for ((edges, edge_ranges), EdgeLayout { offsets, sources, columns }) in
            schema.edge_types.iter().zip(&self.edge_ranges).zip(&layout.edges)
        {
            if schema.is_heterogeneous() {
                let offsets: &mut [u32] = cast_slice_mut(&mut output[offsets.clone()]);
                offsets[0] = 0;
                // Another process may write to `output`, so the sum is never read back from it.
                let mut edge_count = 0;
                for (target, [start, end]) in edge_ranges.iter().enumerate() {
                    edge_count += end - start;
                    offsets[target + 1] = edge_count;
                }
                copy_edge_ranges(
                    &subgraph.sources,
                    1,
                    edge_ranges,
                    1,
                    cast_slice_mut(&mut output[sources.clone()]),
                    |edge_range, output: &mut [u32]| {
                        for (output, &source) in
                            output.iter_mut().zip(&subgraph.sources[edge_range])
                        {
                            *output = self.type_local_indices[source as usize];
                        }
                    },
                );
            } else {
                output[offsets.clone()].copy_from_slice(cast_slice(&subgraph.offsets));
                output[sources.clone()].copy_from_slice(cast_slice(&subgraph.sources));
            }
            for (role, range) in columns {
                let word_offset = word_offsets
                    .iter()
                    .find(|(other, _)| other == role)
                    .expect("the role was requested")
                    .1;
                let output = &mut output[range.clone()];
                let get_words = |edge_range: Range<usize>| {
                    edge_range.map(move |edge| {
                        &subgraph.edge_attributes[edge * words_per_edge + word_offset..]
                    })
                };
                let input = &subgraph.edge_attributes[..];
                let mask =
                    if *role == Role::Id { (1 << EdgeAttributeSet::ID_BITS) - 1 } else { u64::MAX };
                match edges
                    .find_column(*role)
                    .filter(|_| *role != Role::Id)
                    .map_or(8, |(_, column)| column.row_bytes())
                {
                    8 => copy_edge_ranges(
                        input,
                        words_per_edge,
                        edge_ranges,
                        1,
                        cast_slice_mut(output),
                        |edge_range, output: &mut [u64]| {
                            for (value, words) in output.iter_mut().zip(get_words(edge_range)) {
                                *value = words[0] & mask;
                            }
                        },
                    ),
                    4 => copy_edge_ranges(
                        input,
                        words_per_edge,
                        edge_ranges,
                        1,
                        cast_slice_mut(output),
                        |edge_range, output: &mut [u32]| {
                            for (value, words) in output.iter_mut().zip(get_words(edge_range)) {
                                *value = words[0] as u32;
                            }
                        },
                    ),
                    row_bytes => copy_edge_ranges(
                        input,
                        words_per_edge,
                        edge_ranges,
                        row_bytes,
                        output,
                        |edge_range, output| {
                            for (row, words) in
                                output.chunks_exact_mut(row_bytes).zip(get_words(edge_range))
                            {
                                row.copy_from_slice(&cast_slice(words)[..row_bytes]);
                            }
                        },
                    ),
                }
            }
        }
    }

    /// Returns the heap memory that the buffers use.
    pub fn memory_bytes(&self) -> u64 {
        let nodes = self
            .nodes_by_type
            .iter()
            .map(|(nodes, seed_indices)| 2 * nodes.capacity() + seed_indices.capacity());
        4 * nodes
            .chain(self.edge_ranges.iter().map(|edge_ranges| 2 * edge_ranges.capacity()))
            .fold(self.type_local_indices.capacity(), |sum, capacity| sum + capacity)
            as u64
    }
}
