//! Ingestion of node and edge types, timestamps, weights and edge features.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, TimestampMillisecondArray};
use bpb_client::{Graph, StoreChoice};
use bpb_tests::reports::{ManifestFile, TypeReport};
use bpb_tests::{HeteroFixture, TestDirectory, run_bpb, write_npy};
use bpb_wire::EdgeTypeId;
use serde_json::json;

fn ingest_and_hash(directory: &TestDirectory, arguments: &str) -> String {
    directory.ingest(arguments).assert_success();
    run_bpb(directory, "verify dataset").assert_success();
    directory.inspect_dataset().content_hash
}

#[test]
fn dataset_is_independent_of_schema_key_order_or_budget() {
    let HeteroFixture { directory, .. } = HeteroFixture::new(9000, 0);
    directory
        .write("tags.txt", "1000001 red\n1000004 blue\n1000001 blue\n")
        .write("more.txt", "green 3\nred 7\n");
    let mut sections = Vec::from_iter(HeteroFixture::SCHEMA.split('[').skip(1).map(String::from));
    sections.extend(
        [
            "nodes.tag]\n",
            "edges.'item:has:tag']\nheader = false\nfile = 'tags.txt'\n",
            "edges.'tag:suits:user']\nfile = 'more.txt'\nheader = false\n",
        ]
        .map(String::from),
    );
    let reversed_sections = sections.iter().rev().map(|section| {
        let (name, keys) = section.split_once('\n').unwrap();
        format!("[{name}\n{}\n", Vec::from_iter(keys.lines().rev()).join("\n"))
    });
    directory
        .write("a.toml", format!("[{}", sections.join("[")))
        .write("b.toml", String::from_iter(reversed_sections));
    assert_eq!(
        ingest_and_hash(&directory, "--from a.toml"),
        ingest_and_hash(&directory, "--schema b.toml --memory 48MiB --threads 1")
    );

    let report = directory.inspect_dataset();
    let list_counts = |types: &[TypeReport]| {
        json!(Vec::from_iter(types.iter().map(|entry| (&entry.name, entry.count))))
    };
    assert_eq!(
        list_counts(&report.node_types),
        json!([["item", 4500], ["tag", 3], ["user", 9000]])
    );
    assert_eq!(
        list_counts(&report.edge_types),
        json!([
            ["item:has:tag", 3],
            ["tag:suits:user", 2],
            ["user:buys:item", 54000],
            ["user:follows:user", 27000],
            ["item:rev_buys:user", 54000]
        ])
    );
    assert_eq!(
        directory.inspect_node("blue --node-type tag").neighbors,
        json!(["item:1000001", "item:1000004"])
    );
}

#[test]
fn invalid_heterogeneous_input_is_named_by_file_and_line() {
    let HeteroFixture { directory, .. } = HeteroFixture::new(20, 0);
    for (row, fragment) in [
        ("3,1000001,5,NaN", "the weight \"NaN\""),
        ("3,1000001,5,", "the weight (empty"),
        ("3,1000001,,1", "time is missing"),
        ("3,1000001,null,1", "time is missing"),
        ("3,1000001,1/2/2020,1", "--time-format"),
        ("3,1000001,1700000000.000000001,1", "more digits"),
        ("1000001,3,5,1", "should be of type \"user\", and type \"item\" has it"),
        ("3,4,5,1", "should be of type \"item\", and type \"user\" has it"),
    ] {
        directory.write(
            "buys.csv",
            format!("source,target,time,weight\n1,1000000,4,1\n2,1000000,4,1\n{row}\n"),
        );
        directory.ingest("--from shop.toml").assert_error_contains(&["buys.csv, line 4", fragment]);
    }
    for (extra_section, line, fragment) in [
        ("[edges.'user:sells:shop']\nfile = 'buys.csv'", 10, "no node type \"shop\""),
        ("[edges.sells]\nfile = 'buys.csv'", 10, "SOURCE:NAME:DESTINATION"),
        ("[edges.'user:sells:item']", 10, "no file"),
        ("[nodes.shop]\nfeature = 'x.npy'", 11, "unknown key"),
        ("[nodes.shop]\n\nsplit = [0.9, 0.9, 0]", 12, "three fractions"),
    ] {
        directory.write("bad.toml", format!("{}{extra_section}\n", HeteroFixture::SCHEMA));
        directory
            .ingest("--from bad.toml")
            .assert_error_contains(&[&format!("bad.toml, line {line}"), fragment]);
    }
    directory
        .ingest("--from shop.toml --time-column when")
        .assert_error_contains(&["its section of the schema"]);
    directory
        .write("people.csv", "id\nann\nbo\n")
        .write("likes.csv", "src,dst\nann,jazz\nbo,ann\n");
    directory.write("open.toml", "nodes = { person = { file = 'people.csv' }, tag = {} }\nedges.'person:likes:tag'.file = 'likes.csv'");
    directory
        .ingest("--from open.toml")
        .assert_error_contains(&["likes.csv, line 3", "type \"person\" has it"]);
    directory.write("a.csv", "src,dst,time\n1,2,5\n").write("b.csv", "src,dst\n2,3\n");
    directory.ingest("--edges a.csv b.csv").assert_error_contains(&["2 edges, but 1 times"]);
    directory
        .ingest("--edges b.csv --edge-split 1,0,0 --edge-split-by time")
        .assert_error_contains(&["no times"]);
    directory.ingest("--edges b.csv").assert_success();
    for (flags, fragment) in [
        ("--weighted", "no weights"),
        ("--task link --edge-type buys", "no edge type \"buys\""),
        ("--node-type user", "no node type \"user\""),
    ] {
        run_bpb(&directory, &format!("bench dataset {flags}")).assert_error_contains(&[fragment]);
    }
}

#[test]
fn equivalent_timestamp_formats_give_the_same_time() {
    let directory = TestDirectory::default();
    let read_times = |arguments: &str| {
        directory.ingest(arguments).assert_success();
        let graph = Graph::open(&directory.path("dataset"), StoreChoice::None).unwrap();
        let scale = graph.schema().get_time_scale().unwrap();
        let times = graph.list_default_links(EdgeTypeId::FIRST, None).unwrap().times.into_iter();
        Vec::from_iter(times.map(|time| match scale.is_float {
            true => f64::from_bits(scale.store_time(bpb_wire::Dtype::F64, time)),
            false => time.0 as f64,
        }))
    };
    let expected = [1614556800.0, 1614643200.0 + 3.0 * 3600.0 + 240.0];
    for (later, earlier, options) in [
        ("1614654240", "1.6145568e9", ""),
        ("2021-03-02T03:04:00Z", "2021-03-01", ""),
        ("2021-03-02 05:04:00+02:00", "2021-03-01 00:00:00 UTC", ""),
        ("2021/03/02 03:04", "1 Mar 2021", ""),
        ("02.03.2021 03:04:00", "\"March 1, 2021\"", ""),
        ("3/2/2021-03:04", "3/1/2021-00:00", "--time-format %m/%d/%Y-%H:%M"),
    ] {
        directory.write("edges.csv", format!("From,To,TimeStamp\n1,0,{later}\n2,0,{earlier}\n"));
        assert_eq!(read_times(&format!("--edges edges.csv {options}")), expected, "{later}");
    }
    let build_ids = |ids: [i64; 2]| Arc::new(Int64Array::from(ids.to_vec())) as ArrayRef;
    let timestamps = Arc::new(TimestampMillisecondArray::from(vec![1614654240000, 1614556800000]));
    let batch = RecordBatch::try_from_iter([
        ("src", build_ids([1, 2])),
        ("dst", build_ids([0, 0])),
        ("time", timestamps),
    ])
    .unwrap();
    let mut writer =
        parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    directory.write("edges.parquet", writer.into_inner().unwrap());
    assert_eq!(read_times("--edges edges.parquet"), expected);
    write_npy(directory.path("times.npy"), &[2], &[0.5f64, -2.0]);
    assert_eq!(
        read_times("--edges edges.csv --time-column none --edge-times times.npy"),
        [-2.0, 0.5]
    );
}

#[test]
fn heterogeneous_dgl_graphbolt_and_ogb_layouts_match_a_schema_file() {
    let directory = TestDirectory::default();
    let features = [0.5f32, 1.0, 1.5, 2.0, 2.5, 3.0];
    let labels = [1i64, 0, 1];
    let writes = [0i64, 1, 1, 2, 0, 1];
    let cites = [0i64, 2, 1, 1];
    write_npy(directory.path("x.npy"), &[3, 2], &features);
    write_npy(directory.path("y.npy"), &[3], &labels);
    write_npy(directory.path("writes.npy"), &[2, 3], &writes);
    write_npy(directory.path("cites.npy"), &[2, 2], &cites);
    write_npy(directory.path("feat.npy"), &[3, 1], &[7f32, 8.0, 9.0]);
    write_npy(directory.path("train.npy"), &[1], &[2i64]);
    write_npy(directory.path("two.npy"), &[1], &[2i64]);
    write_npy(directory.path("three.npy"), &[1], &[3i64]);
    let read_manifest = |source: &str| {
        directory.ingest(&format!("--from {source} --pieces 2")).assert_success();
        let mut dataset = ManifestFile::read(&directory.path("dataset")).dataset;
        // Only tables with a header name their features.
        for pointer in ["/node_types", "/edge_types"] {
            for entry in dataset.schema.pointer_mut(pointer).unwrap().as_array_mut().unwrap() {
                for column in entry.get_mut("columns").unwrap().as_array_mut().unwrap() {
                    column.as_object_mut().unwrap().remove("inputs");
                }
            }
        }
        (dataset.schema, dataset.files)
    };
    directory.write("g.toml", "[nodes]\npaper = { features = 'x.npy', labels = 'y.npy', train = 'train.npy' }\nauthor = { count = 2 }\n[edges]\n\
        'paper:cites:paper' = { file = 'cites.npy', layout = 'columns' }\n'author:writes:paper' = { file = 'writes.npy', features = 'feat.npy' }");
    let expected = read_manifest("g.toml");
    assert_eq!(expected.0.pointer("/edge_types/0/columns/1/role").unwrap(), "features");

    directory.write(
        "metadata.yaml",
        "graph:
  nodes: [{type: paper, num: 3}, {type: author, num: 2}]
  edges:
    - {type: 'paper:cites:paper', format: numpy, path: cites.npy}
    - {type: 'author:writes:paper', format: numpy, path: writes.npy}
feature_data:
  - {domain: node, type: paper, name: feat, format: numpy, path: x.npy}
  - {domain: node, type: paper, name: label, format: numpy, path: y.npy}
  - {domain: edge, type: 'author:writes:paper', name: feat, format: numpy, path: feat.npy}
tasks:
  - train_set: [{type: paper, data: [{name: seeds, format: numpy, path: train.npy}]}]
",
    );
    assert_eq!(read_manifest("metadata.yaml"), expected);

    let meta = "node_data: [{file_name: p.csv, ntype: paper}, {file_name: a.csv, ntype: author}]
edge_data:
  - {file_name: c.csv, etype: [paper, cites, paper]}
  - {file_name: w.csv, etype: [author, writes, paper]}
";
    directory
        .write("dgl/meta.yaml", meta)
        .write("dgl/a.csv", "node_id\n0\n1\n")
        .write("dgl/c.csv", "src_id,dst_id\n0,1\n2,1\n");
    directory.write("dgl/p.csv", "node_id,label,train_mask,feat\n0,1,False,\"0.5,1\"\n1,0,False,\"1.5,2\"\n2,1,True,\"2.5,3\"\n");
    directory.write("dgl/w.csv", "src_id,dst_id,feat\n0,2,7\n1,0,8\n1,1,9\n");
    assert_eq!(read_manifest("dgl"), expected);
    directory.write("dgl/meta.yaml", meta.replace("[author, writes", "[writer, writes"));
    directory
        .ingest("--from dgl")
        .assert_error_contains(&["meta.yaml, line 4", "no node type \"writer\""]);

    for (name, text) in [
        ("num-node-dict", "author,paper\n2,3\n"),
        ("node-feat/paper/node-feat", "0.5,1\n1.5,2\n2.5,3\n"),
        ("node-label/paper/node-label", "1\n0\n1\n"),
        ("relations/paper___cites___paper/edge", "0,1\n2,1\n"),
        ("relations/paper___cites___paper/num-edge-list", "2\n"),
        ("relations/author___writes___paper/edge", "0,2\n1,0\n1,1\n"),
        ("relations/author___writes___paper/num-edge-list", "3\n"),
        ("relations/author___writes___paper/edge-feat", "7\n8\n9\n"),
    ] {
        directory.write(&format!("mag/raw/{name}.csv"), text);
    }
    directory
        .write("mag/split/time/paper/train.csv", "2\n")
        .write("big/split/time/paper/train.csv", "2\n");
    assert_eq!(read_manifest("mag"), expected);
    directory
        .write_npz("big/raw/num_nodes_dict.npz", &[("paper", "three.npy"), ("author", "two.npy")]);
    directory.write_npz(
        "big/raw/edge_index_dict.npz",
        &[("paper___cites___paper", "cites.npy"), ("author___writes___paper", "writes.npy")],
    );
    directory.write_npz("big/raw/node_feat.npz", &[("paper", "x.npy")]);
    directory.write_npz("big/raw/node-label.npz", &[("paper", "y.npy")]);
    directory.write_npz("big/raw/edge_feat.npz", &[("author___writes___paper", "feat.npy")]);
    assert_eq!(read_manifest("big"), expected);
}

#[test]
fn label_kind_of_a_schema_section_applies_to_a_label_column() {
    let directory = TestDirectory::default();
    directory.write("edges.csv", "source,target\n0,1\n1,2\n");
    directory.write("nodes.csv", "id,label,f\n0,-1,1\n1,1,1\n2,7,1\n");
    for (kind, expected) in [("name", json!(["-1", "1", "7"])), ("value", json!([-1.0, 1.0, 7.0]))]
    {
        let schema = format!(
            "[nodes.user]\nfile = 'nodes.csv'\nlabel-kind = '{kind}'\n\
             [edges.'user:knows:user']\nfile = 'edges.csv'\n"
        );
        directory.write("schema.toml", schema).ingest("--from schema.toml").assert_success();
        assert_eq!(json!(["0", "1", "2"].map(|id| directory.inspect_node(id).label)), expected);
    }
}
