//! A store's lifecycle, and its behavior when it or its clients fail.

use std::fs;
use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use bpb_format::{ArrayId, Dataset};
use bpb_net::cluster::Cluster;
use bpb_net::frames;
use bpb_tests::{Fixture, Process, ProcessOutput, TestCluster, run_binary, run_bpb};
use bpb_wire::frame::Message;
use bpb_wire::limits::MAX_REQUEST_NODES;
use bpb_wire::{
    BatchSpec, ColumnId, EdgeTypeId, Fanout, HopSamplingParams, NodeId, PackedIds, Request,
    SamplerInput, SamplingMethod, StoreId,
};
use rustix::process::Signal;

const BENCH_OPTIONS: &str = "--batch-size 32 --batches 5 --digest --json";

#[track_caller]
fn assert_serves(fixture: &Fixture) {
    let compute_digest = |source: &str| {
        run_bpb(fixture, &format!("bench {source} {BENCH_OPTIONS}"))
            .into_bench_report()
            .batch_digest
    };
    assert_eq!(compute_digest("cluster/cluster.toml"), compute_digest("dataset"));
}

/// Calls `run`, and asserts that it returns within the 30 s that are guaranteed for any failure.
#[track_caller]
fn run_within_timeout(run: impl FnOnce() -> ProcessOutput) -> ProcessOutput {
    let start_time = Instant::now();
    let output = run();
    assert!(
        start_time.elapsed() < Duration::from_secs(30),
        "the failure took {:?}",
        start_time.elapsed()
    );
    output
}

fn flip_first_bit(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    bytes[0] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn cluster_init_creates_owner_only_keys() {
    let fixture = Fixture::small();
    TestCluster::init(&fixture, "cluster", 2);
    let keys = Vec::from_iter(
        fs::read_dir(fixture.path("cluster/keys")).unwrap().map(|entry| entry.unwrap().path()),
    );
    assert_eq!(keys.len(), 4);
    for path in keys.into_iter().chain([fixture.path("cluster/keys")]) {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
    }
}

#[test]
fn cluster_init_rejects_an_existing_cluster_or_invalid_addresses() {
    let fixture = Fixture::small();
    TestCluster::init(&fixture, "cluster", 2);
    let init =
        |arguments: &str| run_bpb(&fixture, &format!("cluster init {arguments} --dataset dataset"));
    init("cluster --stores 127.0.0.1:1").assert_error_contains(&["cluster.toml", "exists"]);
    init("other --stores localhost").assert_error_contains(&["HOST:PORT"]);
    init("other --stores 127.0.0.1:1,127.0.0.1:1").assert_error_contains(&["two stores"]);
}

#[test]
fn wrong_key_is_reported_by_either_endpoint() {
    let fixture = Fixture::small();
    let mut stores = TestCluster::start(&fixture, "cluster", 1);
    TestCluster::init(&fixture, "untrusted", 1);
    let copy_file = |name: &str| {
        fs::copy(fixture.path("cluster").join(name), fixture.path("untrusted").join(name)).unwrap()
    };
    copy_file("cluster.toml");
    run_within_timeout(|| run_bpb(&fixture, "bench untrusted/cluster.toml"))
        .assert_error_contains(&["store 0", "wrong key", "not trusted here"]);
    copy_file("keys/authority.crt");
    run_within_timeout(|| run_bpb(&fixture, "bench untrusted/cluster.toml"))
        .assert_error_contains(&["store 0", "wrong key", "does not trust our"]);
    stores.processes[0].wait_for_output("wrong key");
    fs::write(fixture.path("untrusted/keys/client.key"), "not a key").unwrap();
    run_bpb(&fixture, "bench untrusted/cluster.toml")
        .assert_error_contains(&["client.key", "not a key"]);
    assert_serves(&fixture);
}

#[test]
fn handshake_rejects_another_dataset_or_placement() {
    let fixture = Fixture::small();
    let stores = TestCluster::start(&fixture, "cluster", 1);
    let text = fs::read_to_string(stores.config_path()).unwrap();
    let content_hash = Cluster::open(&stores.config_path()).unwrap().dataset_id;
    for (original, replacement, fragment) in [
        ("generation = 1", "generation = 2", "another placement"),
        (&content_hash, &"0".repeat(32), "serves dataset"),
    ] {
        fs::write(fixture.path("cluster/edited.toml"), text.replace(original, replacement))
            .unwrap();
        run_bpb(&fixture, "bench cluster/edited.toml")
            .assert_error_contains(&["store 0", fragment]);
    }
    assert_serves(&fixture);
}

/// Returns frames that no BPB client sends, each with a fragment of the expected error message.
fn build_invalid_frames() -> Vec<(Vec<u8>, &'static str)> {
    let valid_frame = Request::Manifest.to_frame();
    vec![
        (b"GET / HTTP/1.1\r\n\r\n".into(), "malformed frame"),
        (b"BP\x05\0\xff\xff\xff\xff".into(), "oversized frame"),
        (b"BP\x07\0\0\0\0\0".into(), "protocol version 7"),
        ([&valid_frame[..8], &vec![0xEE; valid_frame.len() - 8]].concat(), "not a valid record"),
        (valid_frame[..valid_frame.len() - 1].into(), "ends before its stated length"),
    ]
}

#[test]
fn store_keeps_serving_after_invalid_quic_requests() {
    let fixture = Fixture::small();
    let mut stores = TestCluster::start(&fixture, "cluster", 2);
    let runtime = bpb_net::build_runtime().unwrap();
    let peers = stores.connect_peers(&runtime);
    let build_rows_frame = |nodes, column| {
        Request::Rows { nodes: PackedIds::U64(nodes), column: ColumnId(column) }.to_frame()
    };
    let mut cases = build_invalid_frames();
    cases.extend([
        (build_rows_frame(vec![u64::MAX], 0), "there is no node"),
        (build_rows_frame((0..600).collect(), 0), "belongs to another store"),
        (build_rows_frame(vec![], 99), "no column 99"),
        (build_rows_frame(vec![0; MAX_REQUEST_NODES + 1], 0), "the limit is"),
        (
            Request::Texts { nodes: PackedIds::U32(vec![]), column: ColumnId(0) }.to_frame(),
            "not text",
        ),
        (Request::Attach { secret: [0; 32] }.to_frame(), "store's host"),
        (Request::File { partition: 9999, array: 0 }.to_frame(), "no array 0 of partition 9999"),
        (
            Request::PropagateProbabilities {
                nodes: PackedIds::U32(vec![0]),
                probabilities: vec![],
                params: HopSamplingParams::ALL.into(),
            }
            .to_frame(),
            "expected one per node",
        ),
        (
            Request::Sample {
                hops: vec![(
                    PackedIds::U32(vec![0]),
                    HopSamplingParams {
                        method: SamplingMethod::Block { blocks: vec![5..9, 2..3] },
                        ..HopSamplingParams::ALL
                    },
                )],
                columns: vec![],
            }
            .to_frame(),
            "ascend",
        ),
    ]);
    for (bytes, fragment) in cases {
        let error_message = runtime.block_on(async {
            let (mut sender, mut receiver) =
                peers.get_connection(StoreId(0)).open_stream().await.unwrap();
            sender.write_all(&bytes).await.unwrap();
            drop(sender);
            frames::read_reply(&mut receiver).await.unwrap_err().to_string()
        });
        assert!(error_message.contains(fragment), "{error_message}");
        stores.processes[0].wait_for_output(fragment);
    }
    assert_serves(&fixture);
}

#[test]
fn store_keeps_serving_after_invalid_local_requests() {
    let fixture = Fixture::small();
    let stores = TestCluster::start(&fixture, "cluster", 1);
    let runtime = bpb_net::build_runtime().unwrap();
    let endpoint =
        stores.connect_peers(&runtime).get_connection(StoreId(0)).get_local_endpoint().unwrap();
    let attach = Request::Attach { secret: endpoint.secret }.to_frame();
    let build_batch_frame = |hop_count, seed, first_seed| {
        let spec = BatchSpec::new(vec![Fanout::All; hop_count], vec![]);
        let step = SamplerInput::new(vec![NodeId(seed)], 0);
        Request::Build { spec: spec.into(), step: Box::new((&step).into()), first_seed }.to_frame()
    };
    let mut cases = build_invalid_frames();
    cases.extend(
        build_invalid_frames()
            .into_iter()
            .map(|(bytes, fragment)| ([attach.clone(), bytes].concat(), fragment)),
    );
    cases.extend([
        (Request::Attach { secret: [0; 32] }.to_frame(), "wrong key"),
        (build_batch_frame(1, 0, 0), "wrong key"),
        ([attach.clone(), build_batch_frame(1, 600, 0)].concat(), "no node 600"),
        ([attach.clone(), build_batch_frame(17, 0, 0)].concat(), "at most 16 hops"),
        ([attach.clone(), build_batch_frame(1, 0, 1)].concat(), "no seed 1"),
    ]);
    for (bytes, fragment) in cases {
        let mut stream = UnixStream::connect_addr(
            &SocketAddr::from_abstract_name(&endpoint.socket_name).unwrap(),
        )
        .unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        stream.write_all(&bytes).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        let mut replies = Vec::new();
        // A store that closes the socket with unread bytes resets the connection.
        let _ = stream.read_to_end(&mut replies);
        assert!(String::from_utf8_lossy(&replies).contains(fragment), "{fragment}: {replies:?}");
    }
    assert_serves(&fixture);
}

#[test]
fn client_waits_for_an_absent_store_until_the_timeout() {
    let fixture = Fixture::small();
    let stores = TestCluster::init(&fixture, "cluster", 2);
    let mut first = stores.launch(0);
    first.wait_for_output(" ready ");
    run_within_timeout(|| run_bpb(&fixture, "bench cluster/cluster.toml"))
        .assert_error_contains(&["store 1", &stores.addresses[1], "no answer"]);
    let early_client = Process::start(
        "bpb",
        fixture.as_ref(),
        &format!("bench cluster/cluster.toml {BENCH_OPTIONS}"),
    );
    std::thread::sleep(Duration::from_millis(500));
    let _second = stores.launch(1);
    early_client.wait_for_exit().assert_success();
}

/// Sends `signal` to store `victim` during a benchmark. Asserts that the error names the store, and
/// that the cluster serves again once the store restarts.
fn assert_lost_store_is_named(victim: usize, signal: Signal, options: &str) {
    let fixture = Fixture::small();
    let mut stores = TestCluster::start(&fixture, "cluster", 2);
    let mut bench = Process::start(
        "bpb",
        fixture.as_ref(),
        &format!("bench cluster/cluster.toml --batches 1000000 {options}"),
    );
    bench.wait_for_output("batches are built");
    std::thread::sleep(Duration::from_millis(300));
    stores.processes[victim].send_signal(signal);
    run_within_timeout(|| bench.wait_for_exit())
        .assert_error_contains(&[&format!("store {victim} at {}", stores.addresses[victim])]);

    stores.processes[victim].send_signal(Signal::KILL);
    stores.processes.remove(victim).wait_for_exit();
    let mut restarted = stores.launch(victim);
    restarted.wait_for_output(" ready ");
    assert_serves(&fixture);
}

#[test]
fn killed_peer_store_is_named_in_the_error() {
    assert_lost_store_is_named(1, Signal::KILL, "--store 0");
}

#[test]
fn paused_local_store_is_named_in_the_error() {
    assert_lost_store_is_named(0, Signal::STOP, "--store 0");
}

#[test]
fn terminated_store_is_named_in_the_error() {
    assert_lost_store_is_named(1, Signal::TERM, "--store none");
}

#[test]
fn killed_client_leaves_no_shared_memory_in_the_store() {
    let fixture = Fixture::small();
    let stores = TestCluster::start(&fixture, "cluster", 1);
    let has_slots = || {
        fs::read_to_string(format!("/proc/{}/maps", stores.processes[0].id()))
            .unwrap()
            .contains("bpb-batch")
    };
    let wait_for_slots = |expected| {
        (0..3000).any(|_| {
            has_slots() == expected || {
                std::thread::sleep(Duration::from_millis(10));
                false
            }
        })
    };
    let bench =
        Process::start("bpb", fixture.as_ref(), "bench cluster/cluster.toml --batches 1000000");
    assert!(wait_for_slots(true));
    drop(bench);
    assert!(wait_for_slots(false));
    assert_serves(&fixture);
}

#[test]
fn restarted_store_repairs_its_partitions_from_the_dataset() {
    let fixture = Fixture::small();
    let mut stores = TestCluster::start(&fixture, "cluster", 1);
    let restart = |stores: &mut TestCluster| {
        let old = stores.processes.remove(0);
        old.send_signal(Signal::TERM);
        old.wait_for_exit().assert_success();
        stores.processes.push(stores.launch(0));
        stores.processes[0].wait_for_output(" ready ");
    };
    let store_directory =
        fs::read_dir(fixture.path("cluster/data0")).unwrap().next().unwrap().unwrap().path();
    flip_first_bit(
        &Dataset::open(&store_directory)
            .unwrap()
            .array_path(3, ArrayId::Sources(EdgeTypeId::FIRST)),
    );
    restart(&mut stores);
    stores.processes[0].wait_for_output("0003.edges0.sources is damaged");

    fs::rename(fixture.path("dataset"), fixture.path("away")).unwrap();
    restart(&mut stores);
    fs::rename(fixture.path("away"), fixture.path("dataset")).unwrap();
    assert_serves(&fixture);
}

#[test]
fn corrupt_dataset_is_named_by_every_command() {
    let fixture = Fixture::small();
    let stores = TestCluster::init(&fixture, "cluster", 1);
    let path = Dataset::open(&fixture.path("dataset"))
        .unwrap()
        .array_path(5, ArrayId::Sources(EdgeTypeId::FIRST));
    run_bpb(&fixture, "verify dataset").assert_success();
    let assert_all_fail_with = |fragment| {
        let expected = ["0005.edges0.sources", fragment];
        run_bpb(&fixture, "verify dataset").assert_error_contains(&expected);
        run_bpb(&fixture, "bench dataset").assert_error_contains(&expected);
        run_binary("bpb-train", &fixture, "dataset").assert_error_contains(&expected);
        stores.launch(0).wait_for_exit().assert_error_contains(&expected);
    };
    flip_first_bit(&path);
    assert_all_fail_with("checksum mismatch");
    fs::File::options().write(true).open(&path).unwrap().set_len(10).unwrap();
    assert_all_fail_with("truncated");
    fs::remove_file(&path).unwrap();
    assert_all_fail_with("No such file");
}

#[test]
fn store_startup_failure_names_its_cause() {
    let fixture = Fixture::small();
    let stores = TestCluster::start(&fixture, "cluster", 1);
    stores
        .launch(0)
        .wait_for_exit()
        .assert_error_contains(&["cannot listen on", &stores.addresses[0]]);
    stores.launch(1).wait_for_exit().assert_error_contains(&["there is no store 1"]);
    run_bpb(&fixture, "bench cluster/cluster.toml --store 1")
        .assert_error_contains(&["there is no store 1"]);
}
