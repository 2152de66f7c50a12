//! Guarantees of ingestion for every format: budgets, partitioning, narrow dtypes, crash safety.

use std::collections::HashMap;
use std::fs;
use std::time::{Duration, Instant};

use bpb_sampling::random::uniform_index;
use bpb_tests::reports::DatasetReport;
use bpb_tests::{
    Fixture, Process, ReferenceGraph, TestCluster, TestDirectory, get_test_data_path,
    read_contents, run_bpb, run_trainer, write_npy,
};

/// Returns the smallest `--memory` that every stage accepts, by following the error messages.
fn find_min_memory_mib(directory: &TestDirectory, arguments: &str) -> u64 {
    let mut memory_mib = 1;
    loop {
        let output = run_bpb(directory, &format!("{arguments} --memory {memory_mib}MiB"));
        let Some(required) = output.stderr.split("need at least ").nth(1) else {
            output.assert_success();
            return memory_mib;
        };
        memory_mib = required.split("MiB").next().unwrap().parse().unwrap();
    }
}

#[test]
fn ingestion_at_the_minimum_budget_gives_the_same_dataset() {
    let directory = TestDirectory::default();
    let node_count = 200_000u64;
    // A directed graph with a hub, isolated nodes, and more edges than the partitioner can hold.
    let pick_nearby_node = |edge: u64| {
        (edge % (node_count - 5000)
            + uniform_index(edge, 0, if edge.is_multiple_of(9) { node_count } else { 300 }))
            % (node_count - 5000)
    };
    let edges = (0..1_500_000).flat_map(|edge| {
        [
            edge % (node_count - 5000),
            if edge.is_multiple_of(15) { 0 } else { pick_nearby_node(edge) },
        ]
    });
    write_npy(
        directory.path("in/edges.npy"),
        &[1_500_000, 2],
        &Vec::from_iter(edges.map(|end| end as u32)),
    );
    write_npy(
        directory.path("in/features.npy"),
        &[node_count as usize, 256],
        &Vec::from_iter((0..node_count * 256).map(|index| (index % 251) as u8)),
    );
    let arguments = "ingest dataset --overwrite --from in --undirected --split 0.1,0.1,0.1";
    let min_memory_mib = find_min_memory_mib(&directory, arguments);
    assert!(min_memory_mib < 150, "{min_memory_mib} MiB for 200 MB of features");
    let expected = directory.inspect_dataset();

    for (memory_mib, threads) in [(min_memory_mib, 1), (min_memory_mib + 20, 8), (4096, 3)] {
        let process = Process::start(
            "bpb",
            directory.as_ref(),
            &format!("{arguments} --memory {memory_mib}MiB --threads {threads}"),
        );
        let output = process.wait_for_exit().assert_success();
        assert!(
            output.peak_rss_mib > 0 && output.peak_rss_mib <= memory_mib,
            "{} MiB of {memory_mib}",
            output.peak_rss_mib
        );
        assert_eq!(directory.inspect_dataset(), expected, "{memory_mib} MiB, {threads} threads");
    }
}

#[test]
fn graph_too_large_for_memory_or_disk_is_rejected_up_front() {
    let directory = TestDirectory::default();
    run_bpb(&directory, "generate dataset --nodes 1000000000 --memory 1GiB")
        .assert_error_contains(&["need at least", "--memory", "bytes a node"]);
    run_bpb(&directory, "generate dataset --nodes 4000000000 --memory 1TiB")
        .assert_error_contains(&["of space", "is free"]);
    assert!(!directory.path("dataset").exists());
}

#[test]
fn undirected_option_adds_each_missing_reverse_edge_once() {
    let fixture = Fixture::new(ReferenceGraph::random(40, 1, 3));
    let mut symmetric = fixture.reference.clone();
    let mut counts = HashMap::new();
    for &edge in symmetric.edges.iter() {
        *counts.entry(edge).or_insert(0usize) += 1;
    }
    for (&[source, destination], &count) in &counts {
        symmetric.edges.extend(vec![
            [destination, source];
            count.saturating_sub(
                counts.get(&[destination, source]).copied().unwrap_or(0)
            )
        ]);
    }
    assert_eq!(
        fixture.directory.ingest_contents("--from input --undirected"),
        symmetric.to_contents(|node| node.to_string())
    );
    let notes = fixture.directory.inspect_dataset().notes;
    let added_count = symmetric.edges.len() - fixture.reference.edges.len();
    assert_eq!(
        notes["direction"],
        format!("undirected: {added_count} missing reverses were added")
    );
    assert_eq!(
        notes["self-loops"],
        format!("{}, kept", symmetric.edges.iter().filter(|edge| edge[0] == edge[1]).count())
    );
    let distinct_count = symmetric.edges.iter().collect::<std::collections::HashSet<_>>().len();
    assert_eq!(
        notes["duplicates"],
        format!("{} repeated edges, kept", symmetric.edges.len() - distinct_count)
    );
}

#[test]
fn narrow_feature_dtypes_save_space_at_the_same_accuracy() {
    let directory = TestDirectory::default();
    let generate = |dtype| {
        run_bpb(&directory, &format!("generate dataset --overwrite --nodes 3000 --dtype {dtype}"))
            .assert_success()
    };
    let run_training = |source: &str| {
        run_trainer(
            &directory,
            &format!("{source} --fanouts 5,5 --hidden 32 --batch-size 100 --lr 0.01 --json"),
        )
        .into_training_report()
    };
    generate("f32");
    let exact = read_contents(directory.path("dataset"));
    let bytes = directory.inspect_dataset().bytes;
    let accuracy = run_training("dataset").get_metric("test_accuracy");
    for (dtype, saved_bytes, max_error) in
        [("f16", 2, 0.002), ("bf16", 2, 0.016), ("int8", 3, 0.02)]
    {
        generate(dtype);
        assert_eq!(directory.inspect_dataset().bytes, bytes - 3000 * 64 * saved_bytes);
        for (narrow, exact) in read_contents(directory.path("dataset")).values().zip(exact.values())
        {
            assert!(
                narrow.features.iter().zip(&exact.features).all(|(a, b)| (a - b).abs() < max_error),
                "{dtype}"
            );
        }
        let _stores = TestCluster::start(&directory, dtype, 2);
        let embedded = run_training("dataset");
        assert!(
            (embedded.get_metric("test_accuracy") - accuracy).abs() < 0.03,
            "{dtype}: {embedded:?}"
        );
        assert_eq!(run_training(dtype).weights_digest, embedded.weights_digest);
    }
}

#[test]
fn lossy_feature_casts_require_an_explicit_dtype() {
    let directory = TestDirectory::default();
    directory.write("e.csv", "0,1\n");
    let read_features = |dtype| {
        Vec::from_iter(
            directory
                .ingest_contents(&format!("--edges e.csv --features x.npy {dtype}"))
                .into_values()
                .flat_map(|node| node.features),
        )
    };
    let small = [-128.0, 1000.0, 0.0, 0.3, 127.0, 1255.0, 0.7, 0.3f32];
    write_npy(directory.path("x.npy"), &[2, 4], &small);
    let stored = read_features("--dtype int8");
    assert!(
        (0..8).all(|index| stored[index] == small[index]
            || (index == 6 && (stored[index] - 0.7).abs() < 0.002)),
        "{stored:?}"
    );

    write_npy(directory.path("x.npy"), &[2], &[1i64 << 40, (1 << 24) + 1]);
    directory.ingest("--edges e.csv --features x.npy").assert_error_contains(&[
        "x.npy, row 1",
        "16777217",
        "--dtype f32",
    ]);
    assert_eq!(read_features("--dtype f32"), [2f32.powi(40), 2f32.powi(24)]);
    directory
        .ingest("--edges e.csv --features x.npy --dtype f16")
        .assert_error_contains(&["x.npy, row 0", "f16"]);
}

#[test]
fn explicit_assignment_determines_the_reported_edge_cut() {
    let fixture = Fixture::small();
    let directory = &fixture.directory;
    let edges = &fixture.reference.edges;
    let cut =
        edges.iter().filter(|edge| edge[0] % 3 != edge[1] % 3).count() as f64 / edges.len() as f64;
    let max_edge_count = (0..3)
        .map(|partition| edges.iter().filter(|edge| edge[1] % 3 == partition).count())
        .max()
        .unwrap();
    directory.write("metis.txt", String::from_iter((0..600).map(|node| format!("{}\n", node % 3))));
    directory.write(
        "by-id.csv",
        String::from_iter((0..600).rev().map(|node| format!("{node},{}\n", node % 3))),
    );
    for file in ["metis.txt", "by-id.csv"] {
        assert_eq!(
            directory.ingest_contents(&format!("--from input --assignment {file}")),
            fixture.reference.to_contents(|node| node.to_string())
        );
        let placement = directory.inspect_placement(3);
        assert_eq!((placement.dataset.partition_count, placement.stores[0].seed_count), (3, 100));
        assert!((placement.edge_cut - cut).abs() < 1e-9);
        assert!(
            (placement.imbalance - 3.0 * max_edge_count as f64 / edges.len() as f64).abs() < 1e-9
        );
    }
    directory
        .write("short.txt", "0\n1\n")
        .ingest("--from input --assignment short.txt")
        .assert_error_contains(&["2 nodes", "there are 600"]);
}

#[test]
fn partitioner_finds_planted_communities_with_balanced_loads() {
    let directory = TestDirectory::default();
    // Twelve communities, their nodes interleaved, with 2% of the edges between them.
    let pick_neighbor = |edge: u64, node: u64| {
        if edge.is_multiple_of(50) {
            uniform_index(edge, 0, 48_000)
        } else {
            uniform_index(edge, 0, 4000) * 12 + node % 12
        }
    };
    let edges = (0..600_000)
        .flat_map(|edge| [edge / 25 * 2 + edge % 2, pick_neighbor(edge, edge / 25 * 2 + edge % 2)]);
    write_npy(directory.path("in/edges.npy"), &[600_000, 2], &Vec::from_iter(edges));
    directory.ingest("--from in --undirected --split 0.1,0,0 --pieces 48").assert_success();
    for store_count in [2, 3, 4, 6, 12] {
        let placement = directory.inspect_placement(store_count);
        assert!(
            placement.edge_cut < 0.05 && placement.imbalance < 1.05,
            "{store_count}: {placement:?}"
        );
    }
    // Training nodes that are all in one community must still be balanced over the stores.
    write_npy(
        directory.path("in/train.npy"),
        &[4000],
        &Vec::from_iter((0..4000u32).map(|node| node * 12)),
    );
    directory.ingest("--from in --undirected").assert_success();
    for store in directory.inspect_placement(4).stores {
        assert!(store.seed_count <= 1120 && store.node_count <= 14_400, "{store:?}");
    }
}

#[test]
#[cfg_attr(not(has_test_data), ignore = "needs BPB_TEST_DATA")]
fn edge_cut_of_public_graphs_is_close_to_metis() {
    for (name, max_edge_cut) in
        [("snap/dblp-2010.tsv.gz", 0.078), ("snap/soc-Epinions1.txt.gz", 0.43)]
    {
        let path = get_test_data_path(name);
        let directory = TestDirectory::default();
        std::os::unix::fs::symlink(path, directory.path("edges.gz")).unwrap();
        directory.ingest("--edges edges.gz --undirected").assert_success();
        let placement = directory.inspect_placement(4);
        assert!(placement.edge_cut <= max_edge_cut && placement.imbalance <= 1.05, "{placement:?}");
    }
}

#[test]
fn killed_ingestion_leaves_a_complete_dataset_or_none() {
    let directory = TestDirectory::default();
    let read_content_hash = |name: &str| {
        run_bpb(&directory, &format!("inspect {name} --json"))
            .parse_report::<DatasetReport>()
            .content_hash
    };
    let generate = |name: &str| format!("generate {name} --nodes 20000 --overwrite");
    let start_time = Instant::now();
    run_bpb(&directory, &generate("new")).assert_success();
    let run_duration = start_time.elapsed();
    let mut interrupted_count = 0;
    for attempt in 0..12 {
        run_bpb(&directory, "generate old --nodes 100 --overwrite").assert_success();
        let old = read_content_hash("old");
        let _ = fs::remove_dir_all(directory.path("fresh"));
        for name in ["old", "fresh"] {
            let process = Process::start("bpb", directory.as_ref(), &generate(name));
            std::thread::sleep(run_duration * attempt / 11 + Duration::from_millis(5));
            drop(process);
        }
        run_bpb(&directory, "verify old").assert_success();
        assert!([old, read_content_hash("new")].contains(&read_content_hash("old")));
        if !run_bpb(&directory, "inspect fresh").status.success() {
            interrupted_count += 1;
            run_bpb(&directory, "generate fresh --nodes 20000").assert_success();
        }
        run_bpb(&directory, "verify fresh").assert_success();
        assert_eq!(read_content_hash("fresh"), read_content_hash("new"));
    }
    assert!(interrupted_count > 0);
}

#[test]
fn failed_write_leaves_the_existing_dataset_intact() {
    let directory = TestDirectory::with_generated_dataset(100);
    let expected = directory.inspect_dataset();
    for block_count in [1, 800, 1200, 2000] {
        let process = Process::start_on_full_disk(
            block_count,
            "bpb",
            directory.as_ref(),
            "generate dataset --nodes 5000 --overwrite",
        );
        process.wait_for_exit().assert_error_contains(&["dataset", "File too large"]);
        run_bpb(&directory, "verify dataset").assert_success();
        assert_eq!(
            (directory.inspect_dataset(), fs::read_dir(directory.path("dataset")).unwrap().count()),
            (expected.clone(), 2)
        );
    }
}
