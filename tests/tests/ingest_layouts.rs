//! The directory layouts and matrix files that `--from` detects.

use std::collections::BTreeMap;
use std::fs;

use bpb_client::Graph;
use bpb_tests::reports::{ArrayChecksum, ManifestFile};
use bpb_tests::{
    DatasetContents, ReferenceGraph, TestDirectory, get_test_data_path, run_trainer, write_npy,
    write_npy_bytes,
};
use bpb_wire::{EdgeTypeId, Role, Split};

fn create_graph() -> ReferenceGraph {
    ReferenceGraph::random(60, 4, 8)
}

fn build_expected_contents() -> DatasetContents {
    create_graph().to_contents(|node| node.to_string())
}

fn format_rows<T: ToString>(values: &[T], width: usize) -> String {
    values
        .chunks(width)
        .map(|row| Vec::from_iter(row.iter().map(T::to_string)).join(",") + "\n")
        .collect()
}

#[test]
fn dense_npz_split_name_selects_a_mask() {
    let directory = TestDirectory::default();
    let reference = create_graph();
    reference.write_arrays(directory.as_ref());
    for (split, name) in ["train", "valid", "test"].into_iter().enumerate() {
        let masks = (0..120)
            .map(|index| u8::from(index >= 60 && reference.find_split(index - 60) == Some(split)));
        write_npy_bytes(
            directory.path(&format!("{name}.npy")),
            "|b1",
            false,
            &[2, 60],
            &Vec::from_iter(masks),
        );
    }
    write_npy_bytes(directory.path("pickle.npy"), "|O", false, &[5], b"never read");
    directory.write_npz(
        "g.npz",
        &[
            ("edges", "edges.npy"),
            ("node_features", "features.npy"),
            ("node_labels", "labels.npy"),
            ("class_names", "pickle.npy"),
            ("train_masks", "train.npy"),
            ("val_masks", "valid.npy"),
            ("test_masks", "test.npy"),
        ],
    );
    assert_eq!(directory.ingest_contents("--from g.npz --split-name 1"), build_expected_contents());
    directory.ingest("--from g.npz --split-name 2").assert_error_contains(&["masks 0 to 1"]);
}

#[test]
fn scipy_matrix_formats_are_read_as_edges_or_features() {
    let directory = TestDirectory::default();
    // Rows [0, 2, 0], [0, 0, 3] and [4, 5, 0], with a stored zero at the start.
    let formats = [
        ("csr", "indptr", vec![0, 2, 3, 5], "indices", [0, 1, 2, 0, 1], [0.0, 2.0, 3.0, 4.0, 5.0]),
        ("csc", "indptr", vec![0, 2, 4, 5], "indices", [0, 2, 0, 2, 1], [0.0, 4.0, 2.0, 5.0, 3.0]),
        ("coo", "row", vec![2, 0, 1, 2, 0], "col", [1, 0, 2, 0, 1], [5.0, 0.0, 3.0, 4.0, 2.0f64]),
    ];
    for (format, major, majors, minor, minors, values) in formats {
        write_npy_bytes(directory.path("format"), "|S3", false, &[], format.as_bytes());
        write_npy(directory.path("shape"), &[2], &[3i64, 3]);
        write_npy::<i32>(directory.path("major"), &[majors.len()], &majors);
        write_npy::<i32>(directory.path("minor"), &[5], &minors);
        write_npy(directory.path("data"), &[5], &values);
        let write_npz = || {
            directory.write_npz(
                "m.npz",
                &[
                    ("format", "format"),
                    ("shape", "shape"),
                    (major, "major"),
                    (minor, "minor"),
                    ("data", "data"),
                ],
            )
        };
        write_npz();
        let contents = directory.ingest_contents("--edges m.npz --features m.npz");
        assert_eq!(
            Vec::from_iter(contents.values().map(|node| node.in_neighbors.join(" "))),
            ["2", "0 2", "1"],
            "{format}"
        );
        assert_eq!(
            Vec::from_iter(contents.values().flat_map(|node| node.features.clone())),
            [0.0, 2.0, 0.0, 0.0, 0.0, 3.0, 4.0, 5.0, 0.0]
        );
        write_npy::<i32>(directory.path("minor"), &[5], &[0, 1, 2, 3, 0]);
        write_npz();
        directory.ingest("--from m.npz").assert_error_contains(&["m.npz", "entry 3", "outside"]);
    }
}

#[test]
fn matrix_market_variants_give_one_based_edges() {
    let directory = TestDirectory::default();
    let write_matrix = |kind: &str, body: &str| {
        directory.write("m.mtx", format!("%%MatrixMarket matrix {kind}\n% a comment\n\n{body}"))
    };
    let list_in_neighbors = |kind, body| {
        Vec::from_iter(
            write_matrix(kind, body)
                .ingest_contents("--from m.mtx")
                .into_iter()
                .map(|(id, node)| format!("{id}<{}", node.in_neighbors.concat())),
        )
    };
    assert_eq!(
        list_in_neighbors("coordinate pattern symmetric", "4 4 3\n2 1\n3 3\n3 1\n"),
        ["1<23", "2<1", "3<13", "4<"]
    );
    assert_eq!(
        list_in_neighbors("coordinate real general", "1 2 1\n1 2 0.5\n"),
        ["1<", "2<", "3<1"]
    );
    assert_eq!(list_in_neighbors("array integer general", "2 2\n0\n7\n0\n0\n"), ["1<2", "2<"]);
    write_matrix("coordinate pattern general", "2 2 2\n1 2\n")
        .ingest("--from m.mtx")
        .assert_error_contains(&["1 entries", "size line"]);
    write_matrix("coordinate pattern general", "2 2 2\n1 2\n0 1\n")
        .ingest("--from m.mtx")
        .assert_error_contains(&["m.mtx, line 6", "outside"]);
    write_matrix("coordinate complex general", "2 2 0\n")
        .ingest("--from m.mtx")
        .assert_error_contains(&["complex"]);
}

#[test]
fn ogb_csv_and_binary_directories_give_the_same_graph() {
    let directory = TestDirectory::default();
    let reference = create_graph();
    reference.write_arrays(&directory.path("npy"));
    for form in ["csv", "binary"] {
        for (name, nodes) in ["train", "valid", "test"].into_iter().zip(&reference.splits) {
            directory.write(&format!("{form}/split/time/{name}.csv"), format_rows(nodes, 1));
        }
    }
    directory
        .write("csv/raw/edge.csv", format_rows(reference.edges.as_flattened(), 2))
        .write("csv/raw/node-feat.csv", format_rows(&reference.features, 4));
    directory
        .write("csv/raw/node-label.csv", format_rows(&reference.labels, 1).replace("-1", "nan"));
    directory
        .write("csv/raw/num-node-list.csv", "60\n")
        .write("csv/raw/num-edge-list.csv", format_rows(&[reference.edges.len()], 1));
    assert_eq!(directory.ingest_contents("--from csv --directed"), build_expected_contents());

    write_npy(directory.path("nodes"), &[1], &[60i64]);
    write_npy(directory.path("count"), &[1], &[reference.edges.len() as i64]);
    let members = [
        ("edge_index", "npy/edges.npy"),
        ("node_feat", "npy/features.npy"),
        ("num_nodes_list", "nodes"),
        ("num_edges_list", "count"),
    ];
    directory.write_npz("binary/raw/data.npz", &members);
    directory.write_npz("binary/raw/node-label.npz", &[("node_label", "npy/labels.npy")]);
    assert_eq!(directory.ingest_contents("--from binary --directed"), build_expected_contents());

    fs::rename(directory.path("binary"), directory.path("ogbn_products")).unwrap();
    assert_eq!(
        directory.ingest_contents("--from ogbn_products"),
        directory.ingest_contents("--from csv --undirected")
    );
    directory
        .write("csv/raw/num-edge-list.csv", "5\n")
        .ingest("--from csv --directed")
        .assert_error_contains(&["declares 5"]);
    directory
        .write("csv/raw/num-node-list.csv", "30\n30\n")
        .ingest("--from csv")
        .assert_error_contains(&["collection of graphs"]);
}

fn write_ogb_path_graph(directory: &TestDirectory, name: &str) {
    directory
        .write(&format!("{name}/raw/edge.csv"), "0,1\n1,2\n")
        .write(&format!("{name}/raw/num-node-list.csv"), "3\n")
        .write(&format!("{name}/raw/num-edge-list.csv"), "2\n");
}

/// Ingests `input`, and returns the note that lists what was not read.
fn list_unread(directory: &TestDirectory, input: &str) -> String {
    let stdout = directory.ingest(&format!("--from {input}")).assert_success().stdout;
    let unread = directory.inspect_dataset().notes.remove("unread").unwrap_or_default();
    assert!(stdout.contains(&unread), "{stdout}");
    unread
}

#[test]
fn ogb_direction_comes_from_the_dataset_name_or_an_option() {
    let directory = TestDirectory::default();
    let count_edges = |name: &str, option: &str| {
        write_ogb_path_graph(&directory, name);
        directory.ingest(&format!("--from {name} {option}")).assert_success();
        directory.inspect_dataset().edge_count
    };
    let undirected =
        "ogbl_ppa ogbl-ppa ppassoc ogbl_collab_pyg collab ogbl-ddi ddi products proteins";
    for name in undirected.split(' ') {
        assert_eq!(count_edges(name, ""), 4, "{name}");
    }
    for name in ["ogbn_arxiv", "arxiv", "papers100M-bin", "citation-v2", "ogbl_wikikg2", "vessel"] {
        assert_eq!(count_edges(name, ""), 2, "{name}");
    }
    assert_eq!(count_edges("ddi", "--directed"), 2);
    assert_eq!(count_edges("my_products", "--directed"), 2);
    assert_eq!(count_edges("my_products", "--undirected"), 4);
    directory.ingest("--from my_products").assert_error_contains(&["--directed", "--undirected"]);
}

#[test]
fn every_layout_lists_its_unread_inputs() {
    let directory = TestDirectory::default();
    write_ogb_path_graph(&directory, "collab");
    assert_eq!(list_unread(&directory, "collab"), "");
    for name in ["raw/node_year.csv", "raw/edge_year.csv", "split/a/train.csv", "split/b/train.csv"]
    {
        directory.write(&format!("collab/{name}"), "1\n2\n");
    }
    directory.write("collab/split/a/valid.pt", "");
    assert_eq!(
        list_unread(&directory, "collab"),
        "raw/node_year.csv, split/a/valid.pt (a pickle), split/b/"
    );
    assert_eq!(
        list_unread(&directory, "collab --split-name b --time-column none"),
        "raw/edge_year.csv, raw/node_year.csv, split/a/"
    );
    directory.ingest("--from collab --split-name c").assert_error_contains(&["\"a\", \"b\""]);
    directory
        .ingest("--from collab --separator ;")
        .assert_error_contains(&["--separator cannot apply"]);

    create_graph().write_arrays(&directory.path("npy"));
    assert_eq!(list_unread(&directory, "npy"), "");
    write_npy(directory.path("npy/years.npy"), &[60], &[0; 60]);
    assert_eq!(list_unread(&directory, "npy"), "years.npy");
    directory.ingest("--from npy --train npy/test.npy").assert_success();
    assert!(directory.inspect_dataset().notes.contains_key("unread splits"));

    write_npy_bytes(directory.path("object"), "|O", false, &[5], b"never read");
    let members = [
        ("edges", "npy/edges.npy"),
        ("features", "npy/features.npy"),
        ("x", "npy/years.npy"),
        ("class_names", "object"),
    ];
    directory.write_npz("g.npz", &members);
    assert_eq!(list_unread(&directory, "g.npz"), "g.npz[class_names], g.npz[x]");

    directory.write("linqs/g.content", "1 0 a\n2 1 b\n").write("linqs/g.cites", "1 2\n");
    assert_eq!(list_unread(directory.write("linqs/words.txt", "w"), "linqs"), "words.txt");
}

#[test]
fn collections_of_graphs_are_rejected() {
    let directory = TestDirectory::default();
    for root in ["tu", "pyg/raw"] {
        directory.write(&format!("{root}/DS_A.txt"), "1, 2\n3, 4\n");
        directory.write(&format!("{root}/DS_graph_indicator.txt"), "1\n1\n2\n2\n");
    }
    write_ogb_path_graph(&directory, "ogbg_ppa");
    directory.write("ogbg_ppa/raw/num-node-list.csv", "2\n1\n");
    for name in ["cornell", "texas"] {
        directory.write(&format!("webkb/{name}.content"), "1 0 a\n2 1 b\n");
        directory.write(&format!("webkb/{name}.cites"), "1 2\n");
    }
    directory
        .write(
            "dgl/meta.yaml",
            "edge_data: [{file_name: e.csv}]\nnode_data: [{file_name: n.csv}]\n",
        )
        .write("dgl/e.csv", "graph_id,src_id,dst_id\n0,0,1\n1,2,3\n")
        .write("dgl/n.csv", "graph_id,node_id\n0,0\n0,1\n1,2\n1,3\n");
    for input in ["tu", "tu/DS_A.txt", "pyg", "ogbg_ppa", "webkb", "dgl"] {
        directory
            .ingest(&format!("--from {input}"))
            .assert_error_contains(&["collection of graphs"]);
    }
}

/// Ingests `input`, and returns the checksums of the dataset's arrays.
fn list_checksums(directory: &TestDirectory, input: &str) -> BTreeMap<String, ArrayChecksum> {
    directory.ingest(input).assert_success();
    ManifestFile::read(&directory.path("dataset")).dataset.files
}

#[test]
fn graphbolt_attributes_get_their_roles_by_name() {
    let directory = TestDirectory::default();
    write_npy(directory.path("g/edges.npy"), &[2, 3], &[0, 1, 2, 1, 2, 0]);
    write_npy(directory.path("g/time.npy"), &[3], &[30i64, 10, 20]);
    write_npy(directory.path("g/prob.npy"), &[3], &[0.5f32, 1.0, 2.0]);
    write_npy(directory.path("g/feat.npy"), &[3, 1], &[7f32, 8.0, 9.0]);
    write_npy(directory.path("g/other.npy"), &[3], &[0, 1, 2]);
    directory.write(
        "g/metadata.yaml",
        "graph:
  nodes: [{num: 3}]
  edges: [{format: numpy, path: edges.npy}]
  feature_data:
    - {domain: edge, name: timestamp, format: numpy, path: time.npy}
    - {domain: edge, name: prob, format: numpy, path: prob.npy}
    - {domain: node, name: timestamp, format: numpy, path: other.npy}
feature_data:
  - {domain: edge, name: timestamp, format: numpy, path: time.npy}
  - {domain: edge, name: feat, format: numpy, path: feat.npy}
  - {domain: edge, name: label, format: numpy, path: other.npy}
  - {domain: node, name: user_id, format: numpy, path: other.npy}
tasks:
  - {name: first, train_set: [{data: [{name: seeds, format: numpy, path: other.npy}]}]}
  - {name: second, test_set: [{data: [{name: seeds, format: torch, path: seeds.pt}]}]}
",
    );
    let flags = "--edges g/edges.npy --edge-times g/time.npy --edge-weights g/prob.npy --edge-features g/feat.npy --train g/other.npy";
    assert_eq!(list_checksums(&directory, "--from g"), list_checksums(&directory, flags));
    assert_eq!(
        list_unread(&directory, "g"),
        r#"other.npy ("label" of feature_data), other.npy ("timestamp" of graph.feature_data), other.npy ("user_id" of feature_data), seeds.pt ("seeds" of task second)"#
    );
}

/// Returns the links of each split of the ingested dataset, under the user's ids.
fn list_links(directory: &TestDirectory) -> [Vec<[u32; 2]>; 3] {
    let graph = Graph::open(&directory.path("dataset"), Default::default()).unwrap();
    let id_column = graph.column(Role::Id).unwrap().0;
    Split::ALL.map(|split| {
        let links = graph.list_default_links(EdgeTypeId::FIRST, Some(split)).unwrap();
        let [sources, destinations] = [&links.sources, &links.nodes]
            .map(|nodes| graph.read_rows::<u32>(id_column, nodes).unwrap());
        let mut pairs = Vec::from_iter(sources.into_iter().zip(destinations).map(Into::into));
        pairs.sort_unstable();
        pairs
    })
}

#[test]
fn graphbolt_link_tasks_give_edge_splits_without_their_negative_pairs() {
    let directory = TestDirectory::default();
    write_npy(directory.path("g/edges.npy"), &[2, 4], &[0, 1, 2, 3, 1, 2, 3, 4]);
    write_npy(directory.path("g/train.npy"), &[1, 2], &[0, 1]);
    write_npy(directory.path("g/valid.npy"), &[2, 2], &[2, 3, 1, 2]);
    write_npy(directory.path("g/test.npy"), &[3, 2], &[3, 4, 4, 0, 4, 2]);
    write_npy(directory.path("g/valid-labels.npy"), &[2], &[1f32, 0.0]);
    write_npy(directory.path("g/test-labels.npy"), &[3], &[1, 1, 0]);
    let metadata = "graph:
  nodes: [{num: 5}]
  edges: [{format: numpy, path: edges.npy}]
tasks:
  - name: link_prediction
    train_set: [{data: [{name: seeds, format: numpy, path: train.npy}]}]
    validation_set:
      - data:
          - {name: seeds, format: numpy, path: valid.npy}
          - {name: labels, format: numpy, path: valid-labels.npy}
    test_set:
      - data:
          - {name: seeds, format: numpy, path: test.npy}
          - {name: labels, format: numpy, path: test-labels.npy}
";
    for seeds_name in ["seeds", "node_pairs"] {
        directory.write("g/metadata.yaml", metadata.replace("seeds", seeds_name));
        assert_eq!(
            list_unread(&directory, "g"),
            "test.npy (1 negative pairs), valid.npy (1 negative pairs)"
        );
        assert_eq!(
            list_links(&directory),
            [vec![[0, 1], [1, 2]], vec![[2, 3]], vec![[3, 4], [4, 0]]]
        );
    }
    assert!(list_unread(&directory, "g --edge-split 1,0,0").contains("train.npy"));
    assert_eq!(list_links(&directory).map(|links| links.len()), [4, 0, 0]);

    // Among the labels 0, 1 and 2, a 0 is a class of edges.
    write_npy(directory.path("g/test-labels.npy"), &[3], &[2, 1, 0]);
    assert!(list_unread(&directory, "g").contains("test-labels.npy"));
    assert_eq!(list_links(&directory).map(|links| links.len()), [1, 2, 3]);
}

#[test]
fn graphbolt_labels_follow_their_seeds_in_any_entry_order() {
    let directory = TestDirectory::default();
    let mut reference = create_graph();
    for split in reference.splits.iter_mut() {
        split.reverse();
    }
    reference.labels[59] = -1;
    reference.write_arrays(directory.as_ref());
    let get_feature_pair = |start: usize| {
        Vec::from_iter(reference.features.chunks(4).flat_map(|row| &row[start..start + 2]).copied())
    };
    write_npy(directory.path("a.npy"), &[60, 2], &get_feature_pair(0));
    write_npy(directory.path("b.npy"), &[60, 2], &get_feature_pair(2));
    let mut sets = String::new();
    for ((set, name), seeds) in [("train", "train"), ("validation", "valid"), ("test", "test")]
        .into_iter()
        .zip(&reference.splits)
    {
        write_npy(
            directory.path(&format!("{name}-y.npy")),
            &[seeds.len()],
            &Vec::from_iter(seeds.iter().map(|&seed| reference.labels[seed as usize])),
        );
        sets += &format!(
            "    {set}_set:\n      - type: null\n        data:\n          - {{name: seeds, format: numpy, path: {name}.npy}}\n"
        );
        sets += &format!("          - {{name: labels, format: numpy, path: {name}-y.npy}}\n");
    }
    let write_metadata = |order: [&str; 2], format: &str| {
        let features = order
            .map(|name| {
                format!("  - {{domain: node, name: {name}, format: {format}, path: {name}.npy}}\n")
            })
            .concat();
        let graph =
            "graph:\n  nodes:\n    - num: 60\n  edges:\n    - {format: numpy, path: edges.npy}\n";
        directory.write(
            "metadata.yaml",
            format!(
                "dataset_name: g\n{graph}feature_data:\n{features}tasks:\n  - name: node\n{sets}"
            ),
        )
    };
    for order in [["a", "b"], ["b", "a"]] {
        assert_eq!(
            write_metadata(order, "numpy").ingest_contents("--from metadata.yaml"),
            reference.to_contents(|node| node.to_string())
        );
    }
    write_metadata(["a", "b"], "torch")
        .ingest("--from .")
        .assert_error_contains(&["a.npy", "pickles"]);
}

#[test]
fn dgl_csv_dataset_parses_quoted_vectors_and_masks() {
    let directory = TestDirectory::default();
    let metadata = "dataset_name: g\nedge_data:\n- file_name: e.csv\n  dst_id_field: head\nnode_data:\n- file_name: n.csv\n";
    directory.write("meta.yaml", metadata).write("e.csv", "head,src_id,weight\n7,007,0.5\n");
    directory.write(
        "n.csv",
        "node_id,label,train_mask,feat,age\n007,1,True,\"1,250\",3\n7,0,False,\"0.5, -2\",4\n",
    );
    let contents = directory.ingest_contents("--from .");
    assert_eq!(
        [&contents["007"].features, &contents["7"].features],
        [&[1.0, 250.0, 3.0], &[0.5, -2.0, 4.0]]
    );
    assert_eq!(
        (contents["007"].split, contents["7"].split, &contents["7"].in_neighbors[..]),
        (1, 0, &["007".to_owned()][..])
    );
    directory
        .write("meta.yaml", format!("{metadata}- file_name: items.csv\n"))
        .ingest("--from .")
        .assert_error_contains(&["meta.yaml", "appears twice"]);
}

#[test]
#[cfg_attr(not(has_test_data), ignore = "needs BPB_TEST_DATA")]
fn public_graphs_ingest_to_their_published_counts() {
    let directory = TestDirectory::default();
    std::os::unix::fs::symlink(get_test_data_path(""), directory.path("data")).unwrap();
    for (arguments, node_count, edge_count) in [
        ("cora", 2708, 10556),
        ("citeseer", 3327, 9104),
        ("linqs-cora", 2708, 5429),
        ("npz/amazon_photo.npz", 7650, 143_663),
        ("npz/coauthor_cs.npz", 18333, 163_788),
        ("npz/tolokers.npz --undirected", 11758, 2 * 519_000),
        ("npz/chameleon_filtered.npz", 890, 8854),
        ("ogbl-ddi", 4267, 2 * 1_067_911),
        ("snap/soc-Epinions1.txt.gz", 75879, 508_837),
        ("snap/CollegeMsg.txt", 1899, 59835),
        ("snap/dblp-2010.tsv.gz", 300_647, 807_700),
        ("mtx/karate.mtx", 34, 156),
        ("mtx/netscience.mtx", 1589, 5484),
    ] {
        directory.ingest(&format!("--from data/{arguments}")).assert_success();
        let report = directory.inspect_dataset();
        assert_eq!([report.node_count, report.edge_count], [node_count, edge_count], "{arguments}");
    }
}

#[test]
#[cfg_attr(not(has_test_data), ignore = "needs BPB_TEST_DATA")]
fn linqs_cora_tables_train_to_the_expected_accuracy() {
    let directory = TestDirectory::default();
    std::os::unix::fs::symlink(get_test_data_path(""), directory.path("data")).unwrap();
    let tables = "--edges data/linqs-cora/cora.cites --nodes data/linqs-cora/cora.content.gz --id-column 0 --label-column -1";
    directory.ingest(&format!("{tables} --undirected --split 0.6,0.2,0.2")).assert_success();
    assert_eq!(directory.inspect_dataset().edge_count, 2 * 5278);
    assert_eq!(directory.inspect_node("31336").label, "Neural_Networks");
    let report =
        run_trainer(&directory, "dataset --fanouts 10,10 --hidden 64 --batch-size 256 --json")
            .into_training_report();
    assert!(report.get_metric("test_accuracy") > 0.83, "{report:?}");
}
