//! The byte layout of a batch in its buffer.

use std::ops::Range;

use crate::{BatchShape, BatchSpec, Extent, NodeId, Role, Schema};

/// The size of a cache line, which is also sufficient for every dtype.
const ALIGNMENT: usize = 64;

/// The byte ranges of a batch's arrays. Builder and reader each compute them, so they are not sent.
#[derive(Clone, Debug)]
pub struct BatchLayout {
    /// The arrays of each node type.
    pub nodes: Vec<NodeLayout>,
    /// The arrays of each edge type.
    pub edges: Vec<EdgeLayout>,
    /// The rows of each column in [`BatchSpec::columns`], in that order.
    pub columns: Vec<Range<usize>>,
    /// The size of the batch, including padding.
    pub total_bytes: usize,
}

/// The byte ranges of one node type's arrays.
#[derive(Clone, Debug)]
pub struct NodeLayout {
    /// A `NodeId` for each node.
    pub ids: Range<usize>,
    /// In a disjoint batch, a `u32` for each node: the index of the seed whose subgraph it is in.
    pub seed_indices: Range<usize>,
}

/// The byte ranges of one edge type's arrays, which are in CSR form by destination.
#[derive(Clone, Debug)]
pub struct EdgeLayout {
    /// `u32` offsets: target `t` has the edges `offsets[t]..offsets[t + 1]`.
    pub offsets: Range<usize>,
    /// A `u32` for each edge: the index of its source among the nodes of the source's type.
    pub sources: Range<usize>,
    /// The rows of each requested attribute that the type has. Edge ids are `u64`.
    pub columns: Vec<(Role, Range<usize>)>,
}

impl BatchLayout {
    /// Computes the layout of a batch of `shape`. Panics if `spec` names a column not in `schema`.
    pub fn new(spec: &BatchSpec, shape: &BatchShape, schema: &Schema) -> Self {
        let mut total_bytes = 0usize;
        let mut allocate = |length| {
            let start = total_bytes.next_multiple_of(ALIGNMENT);
            total_bytes = start + length;
            start..total_bytes
        };
        let node_counts =
            schema.node_type_ids().map(|index| shape.count_rows(index, Extent::AllNodes));
        let allocate_nodes = |count| NodeLayout {
            ids: allocate(count * 8),
            seed_indices: allocate(count * 4 * usize::from(shape.is_disjoint)),
        };
        let nodes = node_counts.map(allocate_nodes).collect();
        let edges = schema.iter_edge_types().map(|(index, edges)| {
            let count: usize =
                shape.get_edges_per_hop(index).iter().map(|&count| count as usize).sum();
            let offsets = allocate(
                (shape.count_expanded_nodes(edges.destination, shape.hop_count()) + 1) * 4,
            );
            let sources = allocate(count * 4);
            let columns = spec.edge_attribute_set.roles().filter_map(|role| {
                let row_bytes = edges.find_column(role)?.1.row_bytes();
                Some((role, allocate(count * if role == Role::Id { 8 } else { row_bytes })))
            });
            EdgeLayout { offsets, sources, columns: columns.collect() }
        });
        let edges = edges.collect();
        let columns = spec.columns.iter().map(|&(column, scope)| {
            let (node_type, column) =
                schema.get_node_column(column).expect("the spec's columns were validated");
            allocate(shape.count_rows(node_type, scope) * column.row_bytes())
        });
        Self { nodes, edges, columns: columns.collect(), total_bytes }
    }

    /// Returns an upper bound on the size of a batch with the totals of `shape`, whatever its
    /// types.
    pub fn estimate_max_bytes(spec: &BatchSpec, shape: &BatchShape, schema: &Schema) -> usize {
        if !schema.is_heterogeneous() {
            return Self::new(spec, shape, schema).total_bytes;
        }
        let get_node_bytes = |node_type| {
            let columns =
                spec.columns.iter().filter_map(|&(column, _)| schema.get_node_column(column));
            let row_bytes: usize = columns
                .filter(|(column_type, _)| *column_type == node_type)
                .map(|(_, column)| column.row_bytes())
                .sum();
            // A node has an id, a seed index, and a CSR offset in each incoming edge type.
            let index_count = 1 + schema.incoming_edge_types(node_type).count();
            size_of::<NodeId>() + index_count * size_of::<u32>() + row_bytes
        };
        let words_per_edge = spec.edge_attribute_set.compute_layout(schema).1;
        let array_count =
            2 * schema.node_types.len() + 8 * schema.edge_types.len() + spec.columns.len();
        shape.node_count() * schema.node_type_ids().map(get_node_bytes).max().unwrap_or(0)
            + shape.edge_count() * (size_of::<u32>() + words_per_edge * size_of::<u64>())
            + array_count * ALIGNMENT
    }
}
