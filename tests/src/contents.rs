//! A dataset's contents under the user's ids, for comparison with the input.

use std::collections::BTreeMap;
use std::path::Path;

use bpb_client::{Graph, convert_rows_to_f32};
use bpb_sampling::AdjacencyLists;
use bpb_wire::{Dtype, NodeId, Role};

/// The stored values of one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeContents {
    /// The feature row, converted to `f32`.
    pub features: Vec<f32>,
    /// The name or number of the node's class, if its label is a single class.
    pub class: Option<String>,
    /// The split: 0 for none, 1 for training, 2 for validation and 3 for test.
    pub split: u8,
    /// The ids of the in-neighbors, sorted.
    pub in_neighbors: Vec<String>,
}

/// The nodes of a dataset, by user id.
pub type DatasetContents = BTreeMap<String, NodeContents>;

/// Reads every node of the homogeneous dataset in the directory `dataset`.
pub fn read_contents(dataset: impl AsRef<Path>) -> DatasetContents {
    fn format_ids<T: ToString>(ids: Vec<T>) -> Vec<String> {
        ids.iter().map(T::to_string).collect()
    }
    let graph = Graph::open(dataset.as_ref(), Default::default()).unwrap();
    let nodes = Vec::from_iter(graph.get_id_range().map(NodeId));
    let (column_id, column) = graph.column(Role::Id).unwrap();
    let ids = match column.dtype {
        Dtype::U32 => format_ids(graph.read_rows::<u32>(column_id, &nodes).unwrap()),
        Dtype::I64 => format_ids(graph.read_rows::<i64>(column_id, &nodes).unwrap()),
        Dtype::U64 => format_ids(graph.read_rows::<u64>(column_id, &nodes).unwrap()),
        _ => graph.read_texts(column_id, &nodes).unwrap(),
    };
    let read_node = |node: NodeId| {
        let mut node_contents = NodeContents::default();
        let mut adjacency = AdjacencyLists::default();
        if let Ok((column_id, column)) = graph.column(Role::Features) {
            node_contents.features = vec![0.0; column.width];
            convert_rows_to_f32(
                column,
                &graph.read_rows::<u8>(column_id, &[node]).unwrap(),
                &mut node_contents.features,
            )
            .unwrap();
        }
        if let Some((column_id, column)) =
            graph.column(Role::Label).ok().filter(|(_, column)| column.dtype == Dtype::I32)
        {
            let class =
                usize::try_from(graph.read_rows::<i32>(column_id, &[node]).unwrap()[0]).ok();
            node_contents.class = class.map(|class| {
                column
                    .classes
                    .as_ref()
                    .unwrap()
                    .names
                    .get(class)
                    .cloned()
                    .unwrap_or(class.to_string())
            });
        }
        node_contents.split = graph
            .column(Role::Split)
            .map_or(0, |(column_id, _)| graph.read_rows(column_id, &[node]).unwrap()[0]);
        graph.read_neighbors(&[node], &mut adjacency).unwrap();
        node_contents.in_neighbors =
            adjacency.neighbors.iter().map(|source| ids[source.0 as usize].clone()).collect();
        node_contents.in_neighbors.sort();
        (ids[node.0 as usize].clone(), node_contents)
    };
    nodes.iter().copied().map(read_node).collect()
}

/// Returns each edge as `SOURCE>DESTINATION`, ordered by destination.
pub fn list_edges(contents: &DatasetContents) -> Vec<String> {
    let edges = contents.iter().flat_map(|(destination, node)| {
        node.in_neighbors.iter().map(move |source| format!("{source}>{destination}"))
    });
    edges.collect()
}
