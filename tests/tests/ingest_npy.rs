//! Ingestion of directories of npy files.

use std::fs;

use bpb_format::{ArrayId, Dataset, Table};
use bpb_sampling::AdjacencyLists;
use bpb_tests::reports::{ClusterReport, NodeReport};
use bpb_tests::{Fixture, ReferenceGraph, TestCluster, run_bpb, write_npy, write_npy_bytes};
use bpb_wire::{EdgeTypeId, NodeId, Role, Split};
use half::f16;
use serde_json::json;

fn read_content_hash(fixture: &Fixture, name: &str) -> String {
    Dataset::open(&fixture.path(name)).unwrap().manifest().content_hash().to_owned()
}

#[test]
fn ingestion_preserves_the_complete_graph_under_user_ids() {
    let fixture = Fixture::small();
    let reference = &fixture.reference;
    let graph = fixture.open();
    let dataset = Dataset::open(&fixture.path("dataset")).unwrap();
    let (ids, nodes) = fixture.read_id_maps(&graph);
    let get_column = |role| graph.column(role).unwrap().0;
    assert_eq!(
        graph.read_rows::<f32>(get_column(Role::Features), &nodes).unwrap(),
        reference.features
    );
    assert!(
        graph
            .read_rows::<i32>(get_column(Role::Label), &nodes)
            .unwrap()
            .into_iter()
            .map(i64::from)
            .eq(reference.labels.clone())
    );
    for split in Split::ALL {
        let mut actual = Vec::from_iter(
            graph.split(split).unwrap().iter().map(|node| ids[node.0 as usize] as i64),
        );
        actual.sort_unstable();
        assert_eq!(actual, reference.splits[split.index()]);
    }

    let mut adjacency = AdjacencyLists::default();
    let mut edge_ids = Vec::<u32>::new();
    graph.read_neighbors(&Vec::from_iter((0..600).map(NodeId)), &mut adjacency).unwrap();
    for partition in 0..dataset.schema().partition_count {
        let append_ids = |bytes: &[u8]| {
            edge_ids.extend_from_slice(bytemuck::cast_slice(bytes));
            Ok(())
        };
        dataset
            .scan_array(partition, ArrayId::Values(Table::Edges(EdgeTypeId::FIRST), 0), append_ids)
            .unwrap();
    }
    let stored = adjacency
        .iter()
        .zip(&ids)
        .flat_map(|(list, &destination)| list.iter().map(move |source| (source, destination)));
    let mut edges = vec![[-1; 2]; reference.edges.len()];
    for ((source, destination), edge_id) in stored.zip(edge_ids) {
        edges[edge_id as usize] = [ids[source.0 as usize] as i64, destination as i64];
    }
    assert_eq!(edges, reference.edges);
}

#[test]
fn inspect_reports_the_same_for_a_dataset_as_for_its_cluster() {
    let fixture = Fixture::small();
    let reference = &fixture.reference;
    let _stores = TestCluster::start(&fixture, "cluster", 2);
    let placement = fixture.directory.inspect_placement(2);
    let dataset = &placement.dataset;
    assert_eq!(
        [dataset.node_count, dataset.edge_count, dataset.feature_width, dataset.class_count],
        [600, reference.edges.len(), 7, 5]
    );
    let served: ClusterReport =
        run_bpb(&fixture, "inspect cluster/cluster.toml --json").parse_report();
    assert_eq!(served.placement, placement);
    for source in ["dataset", "cluster/cluster.toml"] {
        let node: NodeReport =
            run_bpb(&fixture, &format!("inspect {source} --node 2 --json")).parse_report();
        assert_eq!(
            (node.id, node.label, node.neighbors),
            (json!(2), json!(2), json!(reference.list_in_neighbors(2)))
        );
        assert_eq!(
            serde_json::from_value::<Vec<f32>>(node.features).unwrap(),
            reference.get_features(2)
        );
    }
    assert!(fixture.directory.inspect_node("16").label.is_null());
    run_bpb(&fixture, "inspect dataset --node 600").assert_error_contains(&["no node \"600\""]);
    run_bpb(&fixture, "inspect input").assert_error_contains(&["not a dataset"]);
}

#[test]
fn dataset_is_independent_of_npy_dtype_or_layout() {
    let mut reference = ReferenceGraph::random(100, 3, 4);
    for value in reference.features.iter_mut() {
        *value = (value.abs() * 100.0).round();
    }
    let fixture = Fixture::new(reference.clone());
    let encode = |dtype: &str, values: &mut dyn Iterator<Item = f64>| {
        let encode_value = |value: f64| {
            let mut bytes = match &dtype[1..] {
                "f2" => f16::from_f64(value).to_le_bytes().to_vec(),
                "f4" => (value as f32).to_le_bytes().to_vec(),
                "f8" => value.to_le_bytes().to_vec(),
                integer_dtype => {
                    (value as i64).to_le_bytes()[..integer_dtype[1..].parse().unwrap()].to_vec()
                }
            };
            if dtype.starts_with('>') {
                bytes.reverse();
            }
            bytes
        };
        Vec::from_iter(values.flat_map(encode_value))
    };
    for (case, dtype) in
        ["|u1", "|i1", "<u2", ">i2", "<u4", ">i4", ">u8", "<i8", "<f2", ">f4", "<f8", ">f8"]
            .into_iter()
            .enumerate()
    {
        let is_fortran_order = case % 2 == 1;
        let edge_count = reference.edges.len();
        // Interleaved pairs have the shape [E, 2] in C order, and [2, E] in Fortran order.
        let edges =
            encode(dtype, &mut reference.edges.as_flattened().iter().map(|&end| end as f64));
        write_npy_bytes(
            fixture.path("input/edges.npy"),
            dtype,
            is_fortran_order,
            &if is_fortran_order { [2, edge_count] } else { [edge_count, 2] },
            &edges,
        );
        let get_feature = |index: usize| {
            f64::from(
                reference.features
                    [if is_fortran_order { index % 100 * 3 + index / 100 } else { index }],
            )
        };
        write_npy_bytes(
            fixture.path("input/features.npy"),
            dtype,
            is_fortran_order,
            &[100, 3],
            &encode(dtype, &mut (0..300).map(get_feature)),
        );
        if !dtype.contains('u') {
            let encode_label = |&label: &i64| {
                if label < 0 && dtype.contains('f') { f64::NAN } else { label as f64 }
            };
            write_npy_bytes(
                fixture.path("input/labels.npy"),
                dtype,
                is_fortran_order,
                &[100, 1],
                &encode(dtype, &mut reference.labels.iter().map(encode_label)),
            );
        }
        write_npy_bytes(
            fixture.path("input/train.npy"),
            "|b1",
            false,
            &[100],
            &Vec::from_iter((0..100).map(|node| u8::from(node < 50))),
        );
        run_bpb(&fixture, "ingest again --from input --overwrite").assert_success();
        assert_eq!(
            read_content_hash(&fixture, "again"),
            read_content_hash(&fixture, "dataset"),
            "{dtype}"
        );
    }
}

#[test]
fn l1_normalization_keeps_a_zero_row_zero() {
    let mut reference = ReferenceGraph::random(20, 2, 0);
    reference.features[..4].copy_from_slice(&[0.0, 0.0, -1.0, 3.0]);
    let fixture = Fixture::new(reference);
    run_bpb(&fixture, "ingest scaled --from input --normalize l1").assert_success();
    let read_features = |node| {
        run_bpb(&fixture, &format!("inspect scaled --node {node} --json"))
            .parse_report::<NodeReport>()
            .features
    };
    assert_eq!([read_features(0), read_features(1)], [json!([0.0, 0.0]), json!([-0.25, 0.75])]);
}

#[test]
fn invalid_npy_input_is_rejected_without_leaving_output() {
    let fixture = Fixture::new(ReferenceGraph::random(20, 2, 0));
    let assert_rejected = |name: &str, corrupt: &dyn Fn(&std::path::Path), fragments: &[&str]| {
        let path = fixture.path("input").join(name);
        let original = fs::read(&path).unwrap();
        corrupt(&path);
        run_bpb(&fixture, "ingest out --from input")
            .assert_error_contains(&[&[name], fragments].concat());
        assert!(!fixture.path("out").exists());
        fs::write(path, original).unwrap();
    };
    for (invalid_id, fragment) in
        [(20.0, "node 20 does not exist"), (-1.0, "-1"), (1.5, "node 1.5"), (f64::NAN, "NaN")]
    {
        assert_rejected(
            "edges.npy",
            &|path| write_npy(path, &[2, 3], &[0.0, 1.0, 2.0, 3.0, 4.0, invalid_id]),
            &["edge 2", fragment],
        );
    }
    assert_rejected("edges.npy", &|path| write_npy(path, &[3, 3], &[0u8; 9]), &["[3, 3]"]);
    assert_rejected(
        "edges.npy",
        &|path| write_npy(path, &[2, 2], &[0u8, 1, 2, 3]),
        &["--edge-layout"],
    );
    assert_rejected("edges.npy", &|path| write_npy(path, &[2, 1 << 40], &[0u8; 9]), &["truncated"]);
    assert_rejected("edges.npy", &|path| fs::write(path, "0,1\n").unwrap(), &["not an npy file"]);
    assert_rejected(
        "labels.npy",
        &|path| write_npy(path, &[19], &[0u8; 19]),
        &["19 rows", "has 20"],
    );
    assert_rejected("labels.npy", &|path| write_npy(path, &[20], &[-2i8; 20]), &["row 0", "-2"]);
    assert_rejected(
        "labels.npy",
        &|path| write_npy_bytes(path, "|O", false, &[20], &[0; 160]),
        &["pickled"],
    );
    assert_rejected(
        "features.npy",
        &|path| write_npy(path, &[20], &Vec::from_iter((0..20).map(|row| 1.0 / (row - 7) as f32))),
        &["row 7", "inf"],
    );
    assert_rejected(
        "train.npy",
        &|path| write_npy(path, &[2], &[0u8, 20]),
        &["row 1", "node 20 does not exist"],
    );
    assert_rejected("valid.npy", &|path| write_npy(path, &[1], &[3u8]), &["node 3 is in both"]);
    run_bpb(&fixture, "ingest out --from nowhere")
        .assert_error_contains(&["nowhere", "No such file"]);
}

#[test]
fn dataset_is_not_replaced_without_a_successful_overwrite() {
    let fixture = Fixture::small();
    let original_hash = read_content_hash(&fixture, "dataset");
    run_bpb(&fixture, "generate dataset --nodes 50")
        .assert_error_contains(&["already holds a dataset", "--overwrite"]);
    run_bpb(&fixture, "generate input --nodes 50 --overwrite")
        .assert_error_contains(&["other files"]);
    run_bpb(&fixture, "ingest dataset --from nowhere --overwrite")
        .assert_error_contains(&["nowhere"]);
    run_bpb(&fixture, "verify dataset").assert_success();
    assert_eq!(read_content_hash(&fixture, "dataset"), original_hash);
}
