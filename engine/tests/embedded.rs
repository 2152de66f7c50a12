//! Tests of an embedded engine on datasets that no reader produces.

#[path = "../format/tests/fixture/mod.rs"]
mod fixture;

use bpb_engine::Engine;
use bpb_sampling::AdjacencyLists;
use bpb_wire::{ColumnId, NodeId};
use tempfile::TempDir;

use fixture::write_dataset;

#[test]
fn neighbor_lists_of_heterogeneous_graph_contain_every_edge() {
    let directory = TempDir::new().unwrap();
    let dataset = write_dataset(directory.path(), true, 0);
    let engine = Engine::open_embedded(&dataset, &Default::default()).unwrap();
    let nodes = Vec::from_iter((0..dataset.schema().node_count()).map(NodeId));
    let mut lists = AdjacencyLists::default();
    engine.read_neighbors(&nodes, &mut lists).unwrap();
    assert_eq!(lists.neighbors.len() as u64, dataset.schema().edge_count());
}

#[test]
fn engine_serves_64_bit_ids_and_text_columns() {
    let directory = TempDir::new().unwrap();
    let engine =
        Engine::open_embedded(&write_dataset(directory.path(), false, 0), &Default::default())
            .unwrap();
    let nodes = [2, 1, 0].map(NodeId);
    let mut lists = AdjacencyLists::default();
    engine.read_neighbors(&nodes, &mut lists).unwrap();
    assert_eq!(
        lists,
        AdjacencyLists {
            end_offsets: vec![1, 1, 3],
            neighbors: [0, 1, 2].map(NodeId).into(),
            ..AdjacencyLists::default()
        }
    );
    assert_eq!(engine.read_texts(ColumnId(0), &nodes).unwrap(), ["7", "é", "007"]);
    assert_eq!(engine.find_nodes(ColumnId(0), b"7").unwrap(), [NodeId(2)]);
}

#[test]
fn out_of_range_source_is_rejected_despite_valid_checksum() {
    let directory = TempDir::new().unwrap();
    let error =
        Engine::open_embedded(&write_dataset(directory.path(), false, 3), &Default::default())
            .err()
            .unwrap()
            .to_string();
    assert!(error.contains("an edge comes from node 3, but there are 3 nodes"), "{error}");
}
