//! How ingestion finds files, detects their formats, and validates its options and its output.

use std::fs;
use std::io::{Cursor, Write};
use std::sync::Arc;

use arrow_array::{ArrayRef, Float32Array, Int64Array};
use bpb_tests::{
    Process, TestDirectory, list_edges, list_files, read_contents, run_bpb, write_npy,
    write_npy_bytes,
};
use serde_json::json;

const RING: &str = "src,dst\n1,2\n2,3\n3,1\n";

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn build_zip(member: &str) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive.start_file(member, zip::write::SimpleFileOptions::default()).unwrap();
    archive.write_all(RING.as_bytes()).unwrap();
    archive.finish().unwrap().into_inner()
}

fn build_integers(values: &[i64]) -> ArrayRef {
    Arc::new(Int64Array::from(values.to_vec()))
}

#[test]
fn feature_shards_are_read_in_natural_order() {
    let directory = TestDirectory::default();
    let mut names = Vec::new();
    for index in 0..22 {
        let row = [index as f32];
        let shard = index / 11;
        let part = index % 11;
        names.push(format!("flat/shard{shard}_part{part}.npy"));
        write_npy(directory.path(&names[index]), &[1, 1], &row);
        write_npy(directory.path(&format!("nested/{}/part{part}.npy", 9 + shard)), &[1, 1], &row);
    }
    directory.write("edges.csv", "0,1\n");
    let read_features = |paths: &str| {
        let contents = directory.ingest_contents(&format!("--edges edges.csv --features {paths}"));
        Vec::from_iter(
            (0..contents.len()).map(|node| contents[&node.to_string()].features[0] as usize),
        )
    };
    // A shell passes them in this order.
    names.sort();
    for paths in ["flat", "flat/*.npy", "nested", "nested/*/*", "nested/**/*", &names.join(" ")] {
        assert_eq!(read_features(paths), Vec::from_iter(0..22), "{paths}");
    }
    assert_eq!(read_features("flat/shard0_part2.npy flat/shard0_part1.npy"), [2, 1]);
}

#[test]
fn spark_directory_matches_the_equivalent_flat_table() {
    let directory = TestDirectory::default();
    directory
        .write("edges/day=2023-03-01 10%3A00%3A00/part-00000.csv", "src,dst\n1,2\n2,3\n")
        .write("edges/day=2023-03-02/part-00000.csv", "src,dst\n3,1\n")
        .write(
            "flat.csv",
            "src,dst,day\n1,2,2023-03-01 10:00:00\n2,3,2023-03-01 10:00:00\n3,1,2023-03-02\n",
        );
    for name in [
        "_SUCCESS",
        "_metadata",
        "_common_metadata",
        "_temporary/0/part-00001.csv",
        "day=2023-03-02_$folder$",
        "day=2023-03-02/_committed_7",
        "day=2023-03-02/.part-00000.csv.crc",
    ] {
        directory.write(&format!("edges/{name}"), "src,dst\n8,9\n");
    }
    assert_eq!(list_edges(&directory.ingest_contents("--edges edges")), ["3>1", "1>2", "2>3"]);
    let get_content_hash = |input: &str| {
        let output = directory.ingest(&format!("{input} --time-column day")).assert_success();
        assert_eq!(output.stderr.matches("warning").count(), 0, "{}", output.stderr);
        directory.inspect_dataset().content_hash
    };
    let expected = get_content_hash("--edges flat.csv");
    for input in [
        "--edges edges",
        "--edges ./edges/",
        "--from edges",
        "--edges edges/*",
        "--edges edges/*/*",
        "--edges ./edges/**/*",
        "--edges edges/_SUCCESS edges/day=2023-03-01* edges/day=2023-03-02",
    ] {
        assert_eq!(get_content_hash(input), expected, "{input}");
    }

    directory.write("edges/_more.csv", "src,dst\n8,9\n");
    assert!(
        directory.ingest("--edges edges").assert_success().stderr.contains("_more.csv is not read")
    );
    directory
        .write("edges/old.csv", RING)
        .ingest("--edges edges")
        .assert_error_contains(&["old.csv", "depths"]);
}

#[test]
fn headerless_parts_keep_their_columns_beside_partition_columns() {
    let directory = TestDirectory::default();
    directory.write("edges/day=1/part-0", "1,2\n2,3\n").write("edges/day=2/part-0", "3,1\n");
    assert_eq!(list_edges(&directory.ingest_contents("--edges edges")), ["3>1", "1>2", "2>3"]);
    directory
        .write("by_source/src=1/part-0", "dst\n2\n3\n")
        .write("by_source/src=2/part-0", "dst\n1\n");
    assert_eq!(list_edges(&directory.ingest_contents("--edges by_source")), ["2>1", "1>2", "1>3"]);
}

#[test]
fn partition_columns_are_read_only_below_the_given_path() {
    let directory = TestDirectory::default();
    directory.write("edges.csv", RING);
    for (id, partitions) in [
        (1, "split=train/label=a%2Fb/level=5"),
        (2, "split=test/label=c/level=10"),
        (3, "split=__HIVE_DEFAULT_PARTITION__/label=__HIVE_DEFAULT_PARTITION__/level=-1"),
    ] {
        let score = Arc::new(Float32Array::from(vec![id as f32 / 2.0]));
        directory.write_parquet(
            &format!("run=7/nodes/{partitions}/part-0.snappy.parquet"),
            vec![("id", build_integers(&[id])), ("score", score)],
        );
    }
    let contents = directory.ingest_contents("--edges edges.csv --nodes run=7/nodes");
    assert_eq!(
        json!(Vec::from_iter(contents.values().map(|node| (
            &node.features,
            &node.class,
            node.split
        )))),
        json!([[[0.5, 5.0], "a/b", 1], [[1.0, 10.0], "c", 3], [[1.5, -1.0], null, 0]])
    );
    directory.write("big/key=16777217/part-0.csv", "id\n1\n2\n3\n");
    directory
        .ingest("--edges edges.csv --nodes big")
        .assert_error_contains(&["key=16777217", "f32"]);
}

#[test]
fn transactional_tables_are_rejected_by_name() {
    for (log, name) in [
        ("_delta_log/00000000000000000000.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ] {
        let directory = TestDirectory::default();
        directory.write(&format!("table/{log}"), "{}");
        directory.write("table/day=1/old.csv", RING).write("table/day=1/new.csv", RING);
        for input in [
            "--from table",
            "--edges table",
            "--edges table/day=1",
            "--edges table/*/*.csv",
            "--edges table/day=1/new.csv table/day=1/old.csv",
        ] {
            directory.ingest(input).assert_error_contains(&[name]);
        }
    }
}

#[test]
fn removed_or_uncommitted_databricks_parts_are_skipped_with_a_warning() {
    let directory = TestDirectory::default();
    for transaction in 1..=3 {
        directory
            .write(&format!("edges/part-0-tid-{transaction}-c0.csv"), format!("{transaction},0\n"));
        directory.write(&format!("edges/_started_{transaction}"), "");
    }
    directory
        .write("edges/_committed_1", r#"{"added":["part-0-tid-1-c0.csv"],"removed":[]}"#)
        .write(
            "edges/_committed_2",
            r#"{"added":["part-0-tid-2-c0.csv"],"removed":["part-0-tid-1-c0.csv"]}"#,
        );
    let stderr = directory.ingest("--edges edges").assert_success().stderr;
    assert!(stderr.contains("tid-1-") && stderr.contains("tid-3-"), "{stderr}");
    assert_eq!(list_edges(&read_contents(directory.path("dataset"))), ["2>0"]);
}

#[test]
fn file_format_is_detected_by_content() {
    let directory = TestDirectory::default();
    let columns = vec![("src", build_integers(&[1, 2, 3])), ("dst", build_integers(&[2, 3, 1]))];
    directory.write_parquet("parquet", columns);
    write_npy(directory.path("npy"), &[2, 3], &[1, 2, 3, 2, 3, 1]);
    directory.write_npz("npz", &[("edges", "npy")]);
    directory
        .write("gzip", compress_gzip(RING.as_bytes()))
        .write("zstd", zstd::encode_all(RING.as_bytes(), 1).unwrap())
        .write("text", RING)
        .write(
            "market",
            "%%MatrixMarket matrix coordinate pattern general\n3 3 3\n1 2\n2 3\n3 1\n",
        );
    for format in ["parquet", "npy", "npz", "gzip", "zstd", "text", "market"] {
        for name in ["000000_0", "edges.csv", "edges.gz"] {
            fs::copy(directory.path(format), directory.path(name)).unwrap();
            let actual = directory.ingest_contents(&format!("--from {name}"));
            assert_eq!(list_edges(&actual), ["3>1", "1>2", "2>3"], "{format} as {name}");
        }
    }
    let pipe = ["/bin/sh", "-c", "/bin/cat gzip | \"$0\" \"$@\""];
    Process::start_with_wrapper(
        &pipe,
        "bpb",
        directory.as_ref(),
        "ingest piped --edges /dev/stdin",
    )
    .wait_for_exit()
    .assert_success();
    assert_eq!(list_edges(&read_contents(directory.path("piped"))), ["3>1", "1>2", "2>3"]);
}

#[test]
fn unsupported_formats_are_named_in_the_error() {
    let directory = TestDirectory::default();
    let mut tar = vec![0; 1024];
    tar[257..262].copy_from_slice(b"ustar");
    let json_lines = b"{\"src\":1,\"dst\":2}\n{\"src\":2,\"dst\":3}\n{\"src\":3,\"dst\":1}\n";
    let long_json = format!("[{}[0, 1]]", "[0, 1], ".repeat(20_000));
    let cases: &[(&[u8], &str)] = &[
        (json_lines, "JSON"),
        (&compress_gzip(json_lines), "JSON"),
        (b"[[1, 2], [2, 3]]", "JSON"),
        (b"[1,2]\n[2,3]\n", "JSON"),
        (b"\xef\xbb\xbf{\n  \"nodes\": [{\"id\": NaN}]\n}", "JSON"),
        (long_json.as_bytes(), "JSON"),
        (b"<?xml version='1.0'?>\n<graphml xmlns=\"x\">\n", "GraphML"),
        (b"<?xml version='1.0'?>\n<gexf version=\"1.2\">\n", "GEXF"),
        (b"graph [\n  node [\n    id 0\n", "GML"),
        (b"digraph g {\n1 -> 2;\n}\n", "DOT"),
        (b"*Vertices 2\n*Edges\n1 2\n", "Pajek"),
        (b"c roads\np sp 2 1\na 1 2 5\n", "DIMACS"),
        (b"<a:1> <a:knows> <a:2> .\n", "RDF"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 5\n", "Git LFS"),
        (b"\x80\x04\x95\x05\0\0\0\0\0\0\0]\x94K\x01a.", "pickle"),
        (&build_zip("graph/data.pkl"), "pickle"),
        (&build_zip("xl/workbook.xml"), "Excel"),
        (&build_zip("edges.csv"), "zip archive"),
        (&compress_gzip(&tar), "tar archive"),
        (&compress_gzip(b"PAR1\x15\0"), "compressed Parquet"),
        (b"BZh91AY&SY\0\0", "bzip2"),
        (b"\xfd7zXZ\0\0", "xz"),
        (b"ORC\x11\0\0", "ORC"),
        (b"\x89HDF\r\n\x1a\n\0", "HDF5"),
        (b"1 2 3 4\n2 3\n3 1\n4\n", "adjacency list"),
        (b"1 2 3 4\n2 3\n3 1\n", "adjacency list"),
        (b"a b c\nb c\nc a\n", "adjacency list"),
        (b"1: 2 3\n2: 3 1\n3: 1 2\n", "adjacency list"),
        (b"1\t2,3\n2\t3\n3\t1\n", "adjacency list"),
        (b"node,neighbours\n1,\"[2, 3]\"\n2,\"[3]\"\n", "adjacency list"),
        (b"0 1 2 3\n1 2 3 0\n2 3 0 1\n3 0 1 2\n", "adjacency list"),
        (b"0,1,1\n1,0,0\n1,0,0\n", "adjacency matrix"),
    ];
    for (bytes, name) in cases {
        directory
            .write("input", bytes)
            .ingest("--from input")
            .assert_error_contains(&["input", name]);
    }
    directory
        .write("edges.csv", RING)
        .write("genres.json", r#"{"1": ["folk", "jazz"], "2": ["jazz"]}"#);
    directory
        .ingest("--edges edges.csv --labels genres.json")
        .assert_error_contains(&["genres.json", "is JSON"]);
    directory.write("planetoid/raw/ind.cora.x", b"\x80\x02cscipy\n\0");
    directory.ingest("--from planetoid").assert_error_contains(&["ind.cora.x", "pickle"]);
}

#[test]
fn edge_lists_that_resemble_other_formats_are_read() {
    let directory = TestDirectory::default();
    for text in [
        "PAR1,ORC1\nORC1,BZh\nBZh,PAR1\n",
        "graph,tree\ntree,path\npath,graph\n",
        "1 2 1\n2 3 2\n3 1 3\n",
        "1,2,3\n2,3,\n3,1,1\n",
        "src,dst,note\n1,2,to 3\n2,3,x\n3,1,\n",
        "New York,Boston\nBoston,Austin\nAustin,New York\n",
    ] {
        let contents = directory.write("edges", text).ingest_contents("--edges edges");
        assert_eq!([contents.len(), list_edges(&contents).len()], [3, 3], "{text}");
    }
}

#[test]
fn pickled_matrix_in_an_npz_file_is_named_in_the_error() {
    let directory = TestDirectory::default();
    write_npy_bytes(directory.path("object"), "|O", false, &[], b"\x80\x04");
    directory.write_npz("graph.npz", &[("adj_matrix", "object")]);
    for flag in ["--from", "--edges"] {
        directory
            .ingest(&format!("{flag} graph.npz"))
            .assert_error_contains(&["[adj_matrix]", "is a pickle"]);
    }
}

#[test]
fn empty_edge_files_give_an_error_or_a_warning() {
    let directory = TestDirectory::default();
    directory.write("nodes.csv", "id,age\n1,30\n2,40\n");
    for bytes in [Vec::new(), b"\n \r\n".to_vec(), compress_gzip(b"")] {
        directory.write("edges.csv", bytes);
        for input in ["--nodes nodes.csv --edges edges.csv", "--from edges.csv"] {
            directory.ingest(input).assert_error_contains(&["edges.csv", "empty"]);
        }
    }
    directory.write("edges.csv", "src,dst\n");
    write_npy::<i64>(directory.path("edges.npy"), &[2, 0], &[]);
    for name in ["edges.csv", "edges.npy"] {
        let stderr =
            directory.ingest(&format!("--nodes nodes.csv --edges {name}")).assert_success().stderr;
        assert!(stderr.contains(&format!("{name} is empty")), "{stderr}");
    }
}

#[test]
fn inapplicable_options_are_rejected() {
    let directory = TestDirectory::default();
    directory.write("edges.csv", RING);
    directory.write(
        "schema.toml",
        "[nodes.a]\nlabel-column = 'y'\n[edges.'a:to:a']\nfile = 'edges.csv'\n",
    );
    write_npy(directory.path("arrays/edges.npy"), &[2, 3], &[0, 1, 2, 1, 2, 0]);
    write_npy(directory.path("labels.npy"), &[3], &[0, 1, 0]);
    directory.write_npz("graph.npz", &[("edge_index", "arrays/edges.npy")]);
    let assert_rejected = |input: &str, option: &str| {
        let flag = option.split(' ').next().unwrap();
        directory
            .ingest(&format!("{input} {option}"))
            .assert_error_contains(&[&format!("{flag} cannot apply")]);
    };
    for option in [
        "--label-column missing",
        "--id-column id",
        "--feature-columns a",
        "--ignore-columns a",
        "--label-kind name",
        "--label-separator |",
        "--split-name time",
        "--time-format %Y",
        "--normalize l1",
        "--dtype f16",
        "--seed 3",
    ] {
        for input in ["--edges edges.csv", "--from edges.csv", "--from arrays"] {
            assert_rejected(input, option);
        }
    }
    let arrays = "--edges arrays/edges.npy --labels labels.npy";
    for option in [
        "--label-column 0",
        "--time-column 2",
        "--weight-column 2",
        "--edge-feature-columns 2",
        "--separator ;",
        "--header no",
        "--decimal comma",
    ] {
        assert_rejected(arrays, option);
        assert_rejected("--from graph.npz", option);
    }
    assert_rejected("--from graph.npz", "--edge-layout rows");
    assert_rejected("--from graph.npz", "--source-column 1");
    directory.ingest("--from schema.toml").assert_error_contains(&["--label-column cannot apply"]);
    directory.write("nodes.csv", "id,label\n1,a|b\n2,b\n3,a\n");
    directory.write(
        "schema.toml",
        "[nodes.a]\nfile = 'nodes.csv'\n[edges.'a:to:a']\nfile = 'edges.csv'\n",
    );
    directory.ingest("--from schema.toml --label-separator |").assert_success();
    assert_eq!(directory.inspect_node("1").label, json!(["a", "b"]));
    let array_schema = "[nodes.a]\n[edges.'a:to:a']\nfile = 'arrays/edges.npy'\n";
    directory.write("arrays.toml", array_schema);
    for option in ["--separator ;", "--header no", "--decimal comma"] {
        assert_rejected("--from arrays.toml", option);
    }
    directory.ingest("--from schema.toml --separator ,").assert_success();
    directory.write("arrays.toml", format!("{array_schema}header = false\n"));
    directory
        .ingest("--from arrays.toml")
        .assert_error_contains(&["arrays.toml, line 2", "--header cannot apply"]);
    let applicable = "--edge-layout columns --label-kind value --time-column none";
    directory.ingest(&format!("{arrays} {applicable}")).assert_success();
    assert_eq!(directory.inspect_node("1").label, 1.0);
}

#[test]
fn overwriting_a_dataset_keeps_unrelated_files_inside_it() {
    let directory = TestDirectory::with_generated_dataset(50);
    directory.write("dataset/edges.csv", RING).write("dataset/notes/todo.txt", "keep");
    let commands = ["ingest dataset --edges dataset/edges.csv", "generate dataset --nodes 60"];
    let read = |name: &str| fs::read_to_string(directory.path(name)).unwrap();
    for command in commands {
        run_bpb(&directory, &format!("{command} --overwrite")).assert_success();
        assert_eq!([read("dataset/edges.csv"), read("dataset/notes/todo.txt")], [RING, "keep"]);
    }

    directory.write("dataset/.bpb-staging/edges.csv", RING);
    directory
        .ingest("--edges dataset/.bpb-staging/*.csv")
        .assert_error_contains(&["scratch directory"]);
    assert_eq!(read("dataset/.bpb-staging/edges.csv"), RING);

    let arrays = list_files(&directory.path("dataset"));
    let array = arrays.iter().find(|path| path.ends_with("0000.edges0.ends")).unwrap();
    let input = array.with_file_name("input.csv");
    fs::write(&input, RING).unwrap();
    for command in [&format!("ingest dataset --edges {}", input.display()), commands[1]] {
        run_bpb(&directory, &format!("{command} --overwrite"))
            .assert_error_contains(&["input.csv", "would delete"]);
        assert_eq!(fs::read_to_string(&input).unwrap(), RING);
    }
    run_bpb(&directory, "verify dataset").assert_success();
}
