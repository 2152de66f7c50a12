//! Mutated input files of every format that `bpb ingest` reads.

use std::fs;
use std::sync::Arc;

use arrow_array::types::Float32Type;
use arrow_array::{Int64Array, ListArray, StringArray};
use bpb_tests::{HeteroFixture, ReferenceGraph, TestDirectory, list_files, write_npy};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::mutation::{generate_byte_mutations, mutate_bytes};
use crate::{MAX_MEMORY_MIB, RejectionCounter, check_property, run_with_limits};

/// Writes a small input of each format. Returns each input's subdirectory and its ingest options.
fn write_inputs(directory: &TestDirectory) -> Vec<(&'static str, &'static str)> {
    let reference = ReferenceGraph::random(12, 2, 0);
    for name in ["npy", "bolt"] {
        reference.write_arrays(&directory.path(name));
    }
    let members = [
        ("edges", "npy/edges.npy"),
        ("features", "npy/features.npy"),
        ("labels", "npy/labels.npy"),
    ];
    directory.write_npz("npz/graph.npz", &members);
    write_npy(directory.path("sparse/indptr"), &[4], &[0, 1, 3, 4]);
    write_npy(directory.path("sparse/indices"), &[4], &[1, 0, 2, 1]);
    write_npy(directory.path("sparse/data"), &[4], &[1.0f32; 4]);
    write_npy(directory.path("sparse/shape"), &[2], &[3i64; 2]);
    bpb_tests::write_npy_bytes(directory.path("sparse/format"), "|S3", false, &[], b"csr");
    let edges = "source,target,time,weight\na,b,2020-01-02,1\nb,c,2020-01-03T04:05:06,0.5\nc,a,2021-01-01,2\n";
    let vectors = ListArray::from_iter_primitive::<Float32Type, _, _>(
        (0..3).map(|row| Some([Some(row as f32); 2])),
    );
    directory.write_parquet(
        "parquet/nodes.parquet",
        vec![
            ("id", Arc::new(Int64Array::from(vec![5, 6, 7]))),
            ("label", Arc::new(StringArray::from(vec!["x", "y", "x"]))),
            ("feat", Arc::new(vectors)),
        ],
    );
    directory.write_parquet(
        "parquet/edges.parquet",
        vec![
            ("src", Arc::new(Int64Array::from(vec![5, 6]))),
            ("dst", Arc::new(Int64Array::from(vec![6, 7]))),
        ],
    );
    let fixture = HeteroFixture::new(8, 0);
    for path in list_files(fixture.directory.as_ref()) {
        directory.write(
            &format!("shop/{}", path.file_name().unwrap().display()),
            fs::read(&path).unwrap(),
        );
    }
    directory
        .write("csv/edges.csv", edges)
        .write("csv/nodes.csv", "Title\nid;label;split;f;g\na;x;train;1,5;2\nb;y;valid;0;3\nc;;test;-1;4\n")
        .write("zstd/edges.txt.zst", zstd::encode_all(edges.as_bytes(), 1).unwrap())
        .write("market/graph.mtx", "%%MatrixMarket matrix coordinate real symmetric\n% note\n4 4 3\n2 1 1.5\n3 2 1\n4 4 2\n")
        .write("spark/day=2020-01-02/part-0", "src,dst\na,b\nb,c\n")
        .write("spark/day=2020-01-03/part-0", "src,dst\nc,a\n")
        .write("linqs/g.content", "31\t0\t1\tA\n7\t1\t0\tB\n")
        .write("linqs/g.cites", "31\t7\n")
        .write("ogb/raw/edge.csv", "0,1\n1,2\n")
        .write("ogb/raw/node-feat.csv", "0.5,1\n1,2\n3,4\n")
        .write("ogb/raw/node-label.csv", "0\n1\nnan\n")
        .write("ogb/raw/num-node-list.csv", "3\n")
        .write("ogb/raw/num-edge-list.csv", "2\n")
        .write("dgl/meta.yaml", "dataset_name: g\nedge_data:\n- file_name: e.csv\nnode_data:\n- file_name: n.csv\n")
        .write("dgl/e.csv", "src_id,dst_id\n7,8\n")
        .write("dgl/n.csv", "node_id,label,train_mask,feat\n8,1,True,\"1,2\"\n7,0,False,\"0.5, -2\"\n")
        .write("bolt/metadata.yaml", "dataset_name: g\ngraph:\n  nodes:\n    - num: 12\n  edges:\n    - {format: numpy, path: edges.npy}\nfeature_data:\n  - {domain: node, name: x, format: numpy, path: features.npy}\n");
    vec![
        ("npy", "--from npy"),
        ("npz", "--from npz/graph.npz"),
        ("sparse", "--edges sparse.npz --features sparse.npz"),
        ("csv", "--edges csv/edges.csv --nodes csv/nodes.csv --dtype int8"),
        ("parquet", "--edges parquet/edges.parquet --nodes parquet/nodes.parquet"),
        ("zstd", "--edges zstd/edges.txt.zst --undirected"),
        ("market", "--from market/graph.mtx"),
        ("spark", "--edges spark --time-column day"),
        ("linqs", "--from linqs"),
        ("ogb", "--from ogb --directed"),
        ("dgl", "--from dgl"),
        ("bolt", "--from bolt"),
        ("shop", "--from shop/shop.toml"),
    ]
}

/// Packs the files in `sparse/` into `sparse.npz`, ingests with `options`, and returns whether that
/// succeeded.
fn run_ingestion(directory: &TestDirectory, options: &str) -> Result<bool, TestCaseError> {
    let members = ["indptr", "indices", "data", "shape", "format"]
        .map(|name| (name, format!("sparse/{name}")));
    directory.write_npz("sparse.npz", &members.each_ref().map(|(name, path)| (*name, &path[..])));
    let limits = format!("--pieces 2 --threads 1 --memory {MAX_MEMORY_MIB}MiB");
    run_with_limits("bpb", directory, &format!("ingest dataset --overwrite {limits} {options}"))
}

#[test]
fn mutated_input_file_gives_a_valid_dataset_or_an_error() {
    let directory = TestDirectory::default();
    let inputs = write_inputs(&directory);
    for (name, options) in &inputs {
        assert!(run_ingestion(&directory, options).unwrap(), "the unmodified {name} was rejected");
    }
    let rejections = RejectionCounter::default();
    let strategy = (select(inputs), any::<Index>(), generate_byte_mutations());
    let case_count = check_property(300, strategy, |((name, options), file_index, mutations)| {
        let path = file_index.get(&list_files(&directory.path(name))).clone();
        let original = fs::read(&path)?;
        let mut bytes = original.clone();
        mutate_bytes(&mut bytes, &mutations);
        fs::write(&path, bytes)?;
        let result = run_ingestion(&directory, options);
        // Later cases and shrinking need the original file, also after a failure.
        fs::write(&path, original)?;
        let is_ingested = result?;
        rejections.record(!is_ingested);
        if is_ingested {
            let is_valid = run_with_limits("bpb", &directory, "verify dataset")?;
            prop_assert!(is_valid, "the mutated {} gave a corrupt dataset", path.display());
        }
        Ok(())
    });
    rejections.assert_both_outcomes_occur(case_count);
}
