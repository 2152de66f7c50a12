//! Text and Parquet tables in the dialects that users' tools write.

use std::io::Write;
use std::sync::Arc;

use arrow_array::types::{Float32Type, Int32Type};
use arrow_array::{ArrayRef, DictionaryArray, Float64Array, Int64Array, ListArray, StringArray};
use bpb_tests::reports::NodeReport;
use bpb_tests::{ReferenceGraph, TestCluster, TestDirectory, run_bpb, write_npy};
use serde_json::json;

const TABLES: &str = "--nodes nodes.csv --edges edges.csv";

fn create_graph() -> ReferenceGraph {
    ReferenceGraph::random(80, 3, 6)
}

fn get_split_name(reference: &ReferenceGraph, node: usize) -> &'static str {
    reference.find_split(node).map_or("", |split| ["train", "valid", "test"][split])
}

/// Returns the node table and the edge table, each with a header.
fn format_tables(reference: &ReferenceGraph, format_id: impl Fn(usize) -> String) -> [String; 2] {
    let format_node = |node: usize| {
        let label = if reference.labels[node] < 0 {
            String::new()
        } else {
            reference.labels[node].to_string()
        };
        let features =
            Vec::from_iter(reference.get_features(node).iter().map(f32::to_string)).join(",");
        format!("{},{label},{},{features}\n", format_id(node), get_split_name(reference, node))
    };
    let edges = reference.edges.iter().map(|&[source, destination]| {
        format!("{},{}\n", format_id(source as usize), format_id(destination as usize))
    });
    let names =
        Vec::from_iter((0..reference.feature_width).map(|column| format!("f{column}"))).join(",");
    [
        format!(
            "id,label,split,{names}\n{}",
            String::from_iter((0..reference.node_count).map(format_node))
        ),
        format!("source,target\n{}", String::from_iter(edges)),
    ]
}

fn map_lines(text: &str, transform: impl Fn(usize, &str) -> String) -> String {
    text.lines().enumerate().map(|(index, line)| transform(index, line) + "\n").collect()
}

type Variant = (&'static str, fn(&str) -> Vec<u8>);

const VARIANTS: &[Variant] = &[
    ("semicolons and decimal commas", |text| text.replace(',', ";").replace('.', ",").into()),
    ("tabs and decimal commas", |text| text.replace(',', "\t").replace('.', ",").into()),
    ("pipes", |text| text.replace(',', "|").into()),
    ("a byte-order mark", |text| format!("\u{feff}{text}").into()),
    ("UTF-16", |text| {
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
    }),
    ("CRLF", |text| text.replace('\n', "\r\n").into()),
    ("CR", |text| text.replace('\n', "\r").into()),
    ("no last line break", |text| text.trim_end().into()),
    ("titles", |text| format!("Export of the graph\nMade on,2 January\n\n{text}").into()),
    ("a title padded with separators", |text| format!("Export,,,,,\n,,,,,\n{text}").into()),
    ("comments", |text| {
        format!("# made by a script\n% and, another\n{}", text.replacen("\n", "\n# a note\n", 3))
            .into()
    }),
    ("Excel's hint", |text| format!("sep=;\r\n{}", text.replace(',', ";")).into()),
    ("blank lines", |text| format!("\n{}  \n,,\n", text.replace('\n', "\n\n")).into()),
    ("padded cells", |text| {
        map_lines(text, |_, line| format!(" {}\u{a0}", line.replace(',', " ,  "))).into()
    }),
    ("quoted cells", |text| {
        map_lines(text, |_, line| format!("\"{}\"", line.replace(',', "\",\""))).into()
    }),
    ("a separator at each end", |text| map_lines(text, |_, line| format!("{line},")).into()),
    ("pandas' row numbers", |text| {
        map_lines(text, |index, line| {
            format!("{},{line}", index.checked_sub(1).map_or_default(|row| row.to_string()))
        })
        .into()
    }),
    ("a repeated header", |text| {
        map_lines(text, |index, line| {
            if index == 9 {
                format!("{}\n{line}", text.lines().next().unwrap())
            } else {
                line.into()
            }
        })
        .into()
    }),
];

#[test]
fn every_csv_dialect_gives_the_same_dataset() {
    let directory = TestDirectory::default();
    let reference = create_graph();
    for format_id in [|node: usize| node.to_string(), |node: usize| format!("user {node}")] {
        let [nodes, edges] = format_tables(&reference, format_id);
        assert_eq!(
            directory.write("nodes.csv", &nodes).write("edges.csv", &edges).ingest_contents(TABLES),
            reference.to_contents(format_id)
        );
        let expected = directory.inspect_dataset();
        for (name, variant) in VARIANTS {
            let output = directory
                .write("nodes.csv", variant(&nodes))
                .write("edges.csv", variant(&edges))
                .ingest(TABLES);
            assert!(output.status.success(), "{name}: {}", output.stderr);
            assert_eq!(directory.inspect_dataset(), expected, "{name}");
        }
        // Feature names are stored as they are spelled, so only the contents are the same.
        let capitalize = |text: &str| {
            map_lines(
                text,
                |index, line| if index == 0 { line.to_uppercase() } else { line.into() },
            )
        };
        directory.write("nodes.csv", capitalize(&nodes)).write("edges.csv", capitalize(&edges));
        assert_eq!(directory.ingest_contents(TABLES), reference.to_contents(format_id));
    }
}

#[test]
fn edge_lists_with_or_without_a_header_keep_every_edge() {
    let directory = TestDirectory::default();
    let expected = directory.write("e.txt", "1,2\n2,3\n30,1\n").ingest_contents("--edges e.txt");
    assert_eq!(expected["1"].in_neighbors, ["30"]);
    for text in [
        "1 2\n2 3\n30 1",
        "  1   2\n  2 \t 3\n 30   1 \n",
        "# Nodes: 4 Edges: 3\r\n# FromNodeId\tToNodeId\r\n1\t2\r\n2\t3\r\n30\t1\r\n",
        "follower;followed\n1;2\n2;3\n30;1\n",
        "My small graph\n1,2\n2,3\n30,1\n",
        ",0,1\n0,1,2\n1,2,3\n2,30,1\n",
        "when,to,from\n9,2,1\n9,3,2\n9,1,30\n",
        "1 2 0.5 1082040961\n2 3 0.5 1082155839\n30 1 1 1082414391\n",
    ] {
        assert_eq!(
            directory.write("e.txt", text).ingest_contents("--edges e.txt"),
            expected,
            "{text}"
        );
    }
    for (text, edge_count) in [
        ("ann,bo\nbo,cy\n", 2),
        ("u1,u2\nu3,u4\n", 2),
        ("node_1,node_2\nnode_3,node_4\n", 2),
        ("from,the\nthe,sea\n", 2),
        ("node1,node2\n5,6\n", 1),
        ("fan,idol\nu1,u2\nu3,u4\n", 2),
        ("#a,#b\n#b,#c\n", 2),
        ("a,b\n1,2\n2,a\n", 3),
    ] {
        directory.write("e.txt", text).ingest("--edges e.txt").assert_success();
        assert_eq!(directory.inspect_dataset().edge_count, edge_count, "{text}");
    }
}

#[test]
fn ambiguous_table_requires_an_explicit_option() {
    let directory = TestDirectory::default();
    directory
        .write("edges.csv", "ann,bo\ncy,di\n")
        .ingest("--edges edges.csv")
        .assert_error_contains(&["edges.csv, line 1", "--header"]);
    directory
        .write("title.txt", "Report 2024\n1 2\n2 3\n")
        .ingest("--edges title.txt")
        .assert_error_contains(&["line 1", "--header"]);
    assert_eq!(directory.ingest_contents("--edges edges.csv --header no").len(), 4);
    assert_eq!(directory.ingest_contents("--edges edges.csv --header yes").len(), 2);

    directory
        .write("edges.csv", "1,2\n")
        .write("nodes.csv", "id;f\n1;1,250\n2;3,500\n")
        .ingest(TABLES)
        .assert_error_contains(&["nodes.csv", "1,250", "--decimal"]);
    assert_eq!(
        directory.ingest_contents(&format!("{TABLES} --decimal comma"))["1"].features,
        [1.25]
    );
    assert_eq!(
        directory.ingest_contents(&format!("{TABLES} --decimal point"))["1"].features,
        [1250.0]
    );

    directory
        .write("edges.csv", "1.5,2\n1,2\n")
        .ingest("--edges edges.csv")
        .assert_error_contains(&["edges.csv, line 1", "decimals"]);
    directory.write("edges.csv", "1.0,2\n1,2\n");
    assert_eq!(
        directory.write("nodes.csv", "id\n1\n2\n").ingest_contents(TABLES)["2"].in_neighbors,
        ["1", "1"]
    );
    directory
        .write("nodes.csv", "id,f\n1,3\n2,4\nTotal,7\n")
        .ingest(TABLES)
        .assert_error_contains(&["nodes.csv", "Total"]);
    directory
        .write("nodes.csv", "id,label,day\n1,Gold,02.01.2024\n2,gold,13.01.2024\n")
        .ingest(TABLES)
        .assert_error_contains(&["\"Gold\" and \"gold\""]);
    assert_eq!(
        directory.ingest_contents(&format!("{TABLES} --label-kind name"))["1"].class.as_deref(),
        Some("Gold")
    );
}

#[test]
fn user_ids_round_trip_through_every_source() {
    let directory = TestDirectory::default();
    let reference = create_graph();
    let id_formats: [fn(usize) -> String; 4] = [
        |node| format!("{}{}", "00".repeat(node % 2), node / 2),
        |node| (u64::MAX - 977 * node as u64).to_string(),
        |node| (i64::MIN + (node as i64) * (1 << 56)).to_string(),
        |node| format!("é {node} =x"),
    ];
    for id in id_formats {
        let [nodes, edges] = format_tables(&reference, id);
        assert_eq!(
            directory.write("nodes.csv", nodes).write("edges.csv", edges).ingest_contents(TABLES),
            reference.to_contents(id)
        );
    }
    directory
        .write("edges.csv", "source,target\n007,7\n\"a,\"\"b\",7\n7,007\n")
        .ingest("--edges edges.csv")
        .assert_success();
    let _stores = TestCluster::start(&directory, "cluster", 2);
    for source in ["dataset", "cluster"] {
        let node: NodeReport =
            run_bpb(&directory, &format!("inspect {source} --node 7 --json")).parse_report();
        assert_eq!([node.id, node.neighbors], [json!("7"), json!(["007", "a,\"b"])]);
    }
    directory
        .write("edges.csv", "18446744073709551615,7\n")
        .ingest("--edges edges.csv")
        .assert_success();
    assert_eq!(directory.inspect_node("7").neighbors, json!([u64::MAX]));
    run_bpb(&directory, "inspect dataset --node 007").assert_error_contains(&["no node"]);
}

#[test]
fn compressed_parts_are_concatenated_in_order() {
    let directory = TestDirectory::default();
    let reference = create_graph();
    let [nodes, edges] = format_tables(&reference, |node| node.to_string());
    directory.write("nodes.csv", &nodes).write("edges.csv", &edges).ingest(TABLES).assert_success();
    let expected = directory.inspect_dataset();
    for (name, text) in [("nodes", nodes), ("edges", edges)] {
        let lines = Vec::from_iter(text.lines());
        for (part, rows) in lines[1..].chunks(lines.len().div_ceil(11)).enumerate() {
            let text = format!("{}\n{}\n", lines[0], rows.join("\n"));
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            gzip.write_all(text.as_bytes()).unwrap();
            directory.write(&format!("{name}/part-{part}.csv.gz"), gzip.finish().unwrap());
            directory.write(
                &format!("{name}-{part}.zst"),
                zstd::encode_all(text.as_bytes(), 1).unwrap(),
            );
        }
        directory
            .write(&format!("{name}/_SUCCESS"), "done")
            .write(&format!("{name}/part-99.csv"), "");
    }
    for arguments in
        ["--nodes nodes --edges edges", "--nodes nodes-*.zst --edges edges-?.zst edges-1?.zst"]
    {
        directory.ingest(arguments).assert_success();
        assert_eq!(directory.inspect_dataset(), expected);
    }
    let compressed = std::fs::read(directory.path("edges/part-0.csv.gz")).unwrap();
    directory
        .write("cut.csv.gz", &compressed[..compressed.len() - 12])
        .ingest("--edges cut.csv.gz")
        .assert_error_contains(&["cut.csv.gz"]);
    directory.ingest("--edges none-*.csv").assert_error_contains(&["none-*.csv", "no such file"]);
}

#[test]
fn invalid_row_deep_in_a_file_is_named_by_file_and_line() {
    let directory = TestDirectory::default();
    let format_table = |header: &str, row: &dyn Fn(usize) -> String| {
        format!("A title\r\n\r\n{header}\r\n{}", String::from_iter((0..60_000).map(row)))
    };
    // A quoted line break in each row, so that blocks must be cut between records.
    let nodes = format_table("id,note,f", &|node| format!("{node},\"two\r\nlines\",0.5\r\n"));
    let edges = format_table("source,target", &|edge| format!("{edge},{}\r\n", edge / 2));
    directory.write("nodes.csv", &nodes);
    for (row, fragment) in [
        ("5,70000", "node 70000"),
        ("NaN,5", "\"NaN\""),
        ("5,", "empty"),
        ("5,1.5", "\"1.5\""),
        ("5", "ragged"),
        ("5,6,7", "ragged"),
    ] {
        directory
            .write("edges.csv", format!("{edges}{row}\r\n1,2\r\n"))
            .ingest(TABLES)
            .assert_error_contains(&["edges.csv, line 60004", fragment]);
    }
    directory.write("edges.csv", &edges);
    for (row, fragment) in [
        ("7,x,1", "duplicate node id 7"),
        ("a,x,inf", "finite"),
        ("a,x,", "finite"),
        ("a,x,1e99", "finite"),
        ("a,x,12%", "12%"),
        (",x,1", "cannot be a node's id"),
    ] {
        directory
            .write("nodes.csv", format!("{nodes}{row}\r\n"))
            .ingest(TABLES)
            .assert_error_contains(&["nodes.csv, line 120004", fragment]);
    }
    directory
        .write("e.txt", "1 2\nnan 2\n")
        .ingest("--edges e.txt")
        .assert_error_contains(&["e.txt, line 2", "missing value"]);
    directory
        .write("e.txt", "7\n1,2\n2,3\n")
        .ingest("--edges e.txt")
        .assert_error_contains(&["e.txt, line 1", "ragged"]);
    directory
        .write("e.txt", "1 2\n2 1.5\n")
        .ingest("--edges e.txt")
        .assert_error_contains(&["e.txt, line 2", "1.5"]);
    directory.write("e.pt", "").ingest("--edges e.pt").assert_error_contains(&["pickles"]);
    assert!(!directory.path("dataset").exists());
}

#[test]
fn dangling_edges_are_dropped_only_with_drop_dangling() {
    let directory = TestDirectory::default();
    directory.write("nodes.csv", "id\na\nb\n").write("edges.csv", "a,b\nc,a\nb,\nb,a\n");
    directory.ingest(TABLES).assert_error_contains(&[
        "edges.csv, line 2",
        "node \"c\" is not in nodes.csv",
        "--drop-dangling",
    ]);
    let output = directory.ingest(&format!("{TABLES} --drop-dangling")).assert_success();
    assert!(output.stdout.contains("2 edges with a missing or unknown end"));
    assert_eq!(directory.inspect_dataset().edge_count, 2);
}

#[test]
fn every_label_kind_is_parsed() {
    let directory = TestDirectory::default();
    directory.write("edges.csv", "0,1\n1,2\n");
    for (cells, options, expected) in [
        (["dog", "", "cat"], "", json!(["dog", null, "cat"])),
        (["3.0", "NA", "-1"], "", json!([3, null, null])),
        (["0.5", "nan", "-1"], "", json!([0.5, null, -1.0])),
        (["True", "false", "TRUE"], "", json!([1, 0, 1])),
        (["-1", "1", "007"], "--label-kind name", json!(["-1", "1", "007"])),
        (["1999", "-5", ""], "--label-kind value", json!([1999.0, -5.0, null])),
        (["b|a", "", "c"], "--label-separator |", json!([["a", "b"], null, ["c"]])),
        (["\"[1, 0]\"", "\"[0, 0]\"", "\"[1, 1]\""], "", json!([[1, 0], [0, 0], [1, 1]])),
    ] {
        let rows = String::from_iter(
            cells.iter().enumerate().map(|(id, cell)| format!("{id},{cell},1\n")),
        );
        directory
            .write("nodes.csv", format!("id,kind,f\n{rows}"))
            .ingest(&format!("{TABLES} --label-column kind {options}"))
            .assert_success();
        assert_eq!(
            json!([0, 1, 2].map(|id| directory.inspect_node(&id.to_string()).label)),
            expected
        );
    }
    directory
        .write("nodes.csv", "id,label\n0,-100\n1,1\n2,1\n")
        .ingest(TABLES)
        .assert_error_contains(&["-100", "--label-kind"]);
    let by_id = directory
        .write("labels.txt", "2 x\n0 y\n5 x\n")
        .ingest_contents("--edges edges.csv --labels labels.txt");
    assert_eq!(
        Vec::from_iter(by_id.values().map(|node| node.class.as_deref())),
        [Some("y"), None, Some("x"), Some("x")]
    );
    write_npy(directory.path("labels.npy"), &[3, 2], &[1u8, 0, 0, 1, 1, 1]);
    directory.ingest("--edges edges.csv --labels labels.npy").assert_success();
    assert_eq!(directory.inspect_node("1").label, json!([0, 1]));
    assert_eq!(directory.inspect_dataset().class_count, 2);
}

#[test]
fn splits_from_ids_masks_or_fractions_are_disjoint() {
    let directory = TestDirectory::default();
    directory.write("edges.csv", "a,b\n").write("nodes.csv", "id,label\na,0\nb,1\nc,\nd,0\n");
    directory
        .write("train.txt", "b\na\nb\n")
        .write("valid.txt", "0\n0\n0\n1\n")
        .write("test.txt", "id\nc\na\n");
    let read_splits = |options: &str| {
        Vec::from_iter(
            directory
                .ingest_contents(&format!("{TABLES} {options}"))
                .values()
                .map(|node| node.split),
        )
    };
    assert_eq!(read_splits("--train train.txt --valid valid.txt"), [1, 1, 0, 2]);
    directory
        .ingest(&format!("{TABLES} --train train.txt --test test.txt"))
        .assert_error_contains(&["test.txt, line 3", "\"a\" is in both"]);
    let mut random_splits = read_splits("--split 0.67,0,0.33");
    assert_eq!(random_splits.remove(2), 0, "an unlabeled node is in no split");
    random_splits.sort_unstable();
    assert_eq!(random_splits, [1, 1, 3]);
    directory
        .ingest(&format!("{TABLES} --split 0.8,0.2,0.2"))
        .assert_error_contains(&["at most 1"]);

    directory.write("nodes.csv", "id,train_mask,val_mask\na,True,False\nb,0,1\n");
    assert_eq!((read_splits(""), directory.inspect_dataset().feature_width), (vec![1, 2], 0));
}

#[test]
fn parquet_node_table_supports_lists_dictionaries_and_nulls() {
    let directory = TestDirectory::default();
    let reference = create_graph();
    let get_id = |node: usize| (node as i64 - 5) * 1_000_000_000_007;
    let write_nodes = |last: Option<f64>| {
        let vectors =
            (0..80).map(|node| Some(reference.get_features(node)[..2].iter().copied().map(Some)));
        directory.write_parquet(
            "nodes.parquet",
            vec![
                (
                    "name",
                    Arc::new(StringArray::from_iter_values((0..80).map(|node| format!("n{node}")))),
                ),
                ("vector", Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(vectors))),
                ("node_id", Arc::new(Int64Array::from_iter_values((0..80).map(get_id)))),
                (
                    "label",
                    Arc::new(Int64Array::from_iter(
                        reference.labels.iter().map(|&label| (label >= 0).then_some(label)),
                    )),
                ),
                (
                    "split",
                    Arc::new(DictionaryArray::<Int32Type>::from_iter(
                        (0..80).map(|node| get_split_name(&reference, node)),
                    )),
                ),
                (
                    "single",
                    Arc::new(Float64Array::from_iter(
                        (0..79)
                            .map(|node| Some(reference.get_features(node)[2].into()))
                            .chain([last]),
                    )),
                ),
            ],
        );
    };
    let build_endpoints = |end: usize| {
        Arc::new(Int64Array::from_iter_values(
            reference.edges.iter().map(|edge| get_id(edge[end] as usize)),
        )) as ArrayRef
    };
    directory.write_parquet(
        "edges.parquet",
        vec![("dst", build_endpoints(1)), ("src", build_endpoints(0))],
    );
    let arguments = "--nodes nodes.parquet --edges edges.parquet";
    write_nodes(Some(reference.get_features(79)[2].into()));
    assert_eq!(
        directory.ingest_contents(arguments),
        reference.to_contents(|node| get_id(node).to_string())
    );
    write_nodes(None);
    directory.ingest(arguments).assert_error_contains(&[
        "nodes.parquet, row 79",
        "\"single\"",
        "null",
    ]);
    directory
        .write("edges.parquet", "PAR1 and no more")
        .ingest("--edges edges.parquet")
        .assert_error_contains(&["edges.parquet"]);
}
