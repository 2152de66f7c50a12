//! Extreme sizes and environments at which other systems have failed.

use bpb_client::{DataSource, Graph, StoreChoice};
use bpb_engine::{Settings, StorageOptions};
use bpb_sampling::AdjacencyLists;
use bpb_tests::{
    CorruptDatasetBuilder, Process, TestCluster, TestDirectory, run_trainer, write_npy,
};
use bpb_wire::{EdgeAttributeSet, Fanout, HopSamplingParams, NodeId};
use bytemuck::{cast_slice, pod_collect_to_vec};

#[test]
fn edge_offsets_above_u32_max_preserve_sources_and_ids() {
    /// The number of added edges from node 0. Each of the first three nodes receives a third.
    const ADDED_EDGE_COUNT: u64 = 3 << 31;
    let directory = TestDirectory::default();
    directory.write(
        "e.csv",
        String::from_iter((0..40).map(|edge| format!("{},{}\n", edge % 7, edge % 9))),
    );
    // Wide rows make the pages large, and therefore the cache index small.
    write_npy(directory.path("f.npy"), &[9, 4096], &[0.0f32; 9 * 4096]);
    directory.ingest("--edges e.csv --features f.npy --pieces 1").assert_success();
    let mut builder =
        CorruptDatasetBuilder::new(&directory.path("dataset"), &directory.path("huge"));
    let mut offsets: Vec<u64> = pod_collect_to_vec(&builder.read_array("0000.edges0.ends"));
    for (node_count, offset) in (1..).zip(&mut offsets) {
        *offset += ADDED_EDGE_COUNT / 3 * node_count.min(3);
    }
    let ids = Vec::from_iter((0..40).map(|edge| ADDED_EDGE_COUNT + edge));
    builder.write_array("0000.edges0.ends", 0, cast_slice(&offsets));
    builder.write_array(
        "0000.edges0.sources",
        ADDED_EDGE_COUNT as usize / 1024,
        &builder.read_array("0000.edges0.sources"),
    );
    builder.write_array("0000.edges0.column0", ADDED_EDGE_COUNT as usize / 512, cast_slice(&ids));
    *builder.get_schema_mut("/edge_types/0/links/0/0") = (ADDED_EDGE_COUNT + 40).into();
    *builder.get_schema_mut("/edge_types/0/max_degree") = (ADDED_EDGE_COUNT / 3 + 40).into();
    *builder.get_schema_mut("/edge_types/0/columns/0/dtype") = "u64".into();
    builder.publish();

    let sample_neighbors = |name: &str, nodes: std::ops::Range<u64>, fanout| {
        let settings = Settings {
            storage: StorageOptions { dram: Some("2GiB".parse().unwrap()), ..Default::default() },
            workload: None,
            ..Settings::default()
        };
        let graph = Graph::from_source(
            DataSource::open(&directory.path(name)).unwrap(),
            StoreChoice::None,
            &settings,
        )
        .unwrap();
        let params = HopSamplingParams {
            edge_attribute_set: EdgeAttributeSet::IDS,
            ..HopSamplingParams::new(fanout, 1)
        };
        let mut adjacency = AdjacencyLists::default();
        graph
            .sample_neighbors(&Vec::from_iter(nodes.map(NodeId)), &params, &mut adjacency)
            .unwrap();
        adjacency
    };
    let huge = sample_neighbors("huge", 3..9, Fanout::All);
    let small = sample_neighbors("dataset", 3..9, Fanout::All);
    assert_eq!((&huge.neighbors, &huge.end_offsets), (&small.neighbors, &small.end_offsets));
    assert_eq!(huge.edge_attributes, ids[40 - small.neighbors.len()..]);
    assert_eq!(sample_neighbors("huge", 0..3, Fanout::AtMost(50)).neighbors, [NodeId(0); 150]);
}

#[test]
fn compressed_npz_member_larger_than_the_budget_is_streamed() {
    let directory = TestDirectory::default();
    let node_count = 2000;
    let width = 16_000;
    write_npy(directory.path("edges.npy"), &[2, 3], &[0, 1, 2, 1, 2, 0]);
    write_npy(
        directory.path("features.npy"),
        &[node_count, width],
        &Vec::from_iter((0..node_count * width).map(|index| (index / width) as f32)),
    );
    directory.write_npz("graph.npz", &[("edges", "edges.npy"), ("features", "features.npy")]);
    let output = directory.ingest("--from graph.npz --memory 64MiB --threads 1").assert_success();
    assert!(output.peak_rss_mib <= 64, "{} MiB for 122 MiB of features", output.peak_rss_mib);
    assert_eq!(directory.inspect_node("1999").features, serde_json::json!(vec![1999.0; width]));
}

#[test]
fn features_ten_times_the_budget_train_from_a_store_without_dev_shm() {
    let directory = TestDirectory::default();
    let node_count = 60_000;
    let width = 1024;
    write_npy(
        directory.path("in/edges.npy"),
        &[node_count * 3, 2],
        &Vec::from_iter(
            (0..node_count as u64 * 6)
                .map(|index| bpb_sampling::random::uniform_index(0, index, node_count as u64)),
        ),
    );
    write_npy(
        directory.path("in/features.npy"),
        &[node_count, width],
        &Vec::from_iter((0..node_count * width).map(|index| (index % 101) as u8)),
    );
    write_npy(
        directory.path("in/labels.npy"),
        &[node_count],
        &Vec::from_iter((0..node_count as i32).map(|node| node % 3)),
    );
    directory.ingest("--from in --split 0.1,0,0 --normalize l1").assert_success();
    let mut stores = TestCluster::init(&directory, "cluster", 1);
    let batch_options = "--fanouts 3,3 --batch-size 16 --threads 1";
    stores = stores.start_stores(&format!("--dram 23MiB {batch_options}"));
    let job =
        format!("cluster {batch_options} --hidden 8 --max-steps 30 --no-eval --device cpu --json");
    let mut trainer =
        Process::start("bpb-train", directory.as_ref(), &job.replace("30", "100000000"));
    trainer.wait_for_output("epoch 1");
    for process in [&trainer, &stores.processes[0]] {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", process.id())).unwrap();
        assert!(maps.contains("memfd:bpb-batch") && !maps.contains("/dev/shm/"), "{maps}");
    }
    drop(trainer);
    let [served, embedded] = [&job, &job.replace("cluster", "dataset")]
        .map(|job| run_trainer(&directory, job).into_training_report());
    assert_eq!(served.weights_digest, embedded.weights_digest);
    assert!(served.storage.disk_bytes > 0);
}
