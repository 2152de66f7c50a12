//! Stores that fail during a job, and stores with many clients.

use std::time::{Duration, Instant};

use bpb_engine::remote::{fetch_manifest, fetch_stats};
use bpb_tests::{
    FaultProxy, Process, TestCluster, TestDirectory, find_free_addresses, run_bpb, start_ranks,
    wait_for_all,
};
use bpb_wire::{NodeId, NodeTypeId, PackedIds, Request, Role, StoreId};
use rustix::process::Signal;

const JOB: &str =
    "cluster --hidden 16 --fanouts 5,5 --batch-size 50 --epochs 12 --threads 1 --device cpu --json";

/// Trains on two ranks, calls `inject_fault` after the first epoch, and returns the weights digest.
fn train_with_fault(directory: &TestDirectory, inject_fault: impl FnOnce()) -> String {
    let mut ranks = start_ranks("bpb-train", directory, 0..2, 2, JOB);
    ranks[0].wait_for_output("epoch 1:");
    // The ranks are paused, so that the job cannot finish before the fault is injected.
    for rank in ranks.iter() {
        rank.send_signal(Signal::STOP);
    }
    assert!(!ranks[0].read_output().contains("epoch 9:"));
    inject_fault();
    for rank in ranks.iter() {
        rank.send_signal(Signal::CONT);
    }
    let digests = Vec::from_iter(
        wait_for_all(ranks).into_iter().map(|rank| rank.into_training_report().weights_digest),
    );
    assert_eq!(digests[0], digests[1]);
    digests[0].clone()
}

#[test]
fn replicated_cluster_gives_the_same_weights_under_any_single_store_fault() {
    let directory = TestDirectory::with_generated_dataset(20_000);
    let mut stores = TestCluster::init_with(&directory, "cluster", 4, "--copies 2 --replicas 0.05");
    let listen_address = find_free_addresses(1).remove(0);
    let proxy = FaultProxy::new(&stores.addresses[1], &listen_address);
    let get_options =
        |id| if id == 1 { format!("--listen {listen_address}") } else { String::new() };
    stores.processes = (0..4).map(|id| stores.launch_with(id, &get_options(id))).collect();
    for store in stores.processes.iter_mut() {
        store.wait_for_output("in DRAM");
    }
    let expected = train_with_fault(&directory, || {});

    for percent in [1, 100] {
        let previous_dropped_count = proxy.dropped_count();
        assert_eq!(
            train_with_fault(&directory, || proxy.set_loss_percent(percent)),
            expected,
            "{percent}% lost"
        );
        assert!(proxy.dropped_count() > previous_dropped_count);
        proxy.set_loss_percent(0);
    }
    // Store 0 builds a rank's batches, and store 3 is only a peer.
    for (id, signal) in [(0, Signal::STOP), (3, Signal::STOP), (0, Signal::KILL), (3, Signal::TERM)]
    {
        let digest = train_with_fault(&directory, || stores.processes[id].send_signal(signal));
        assert_eq!(digest, expected, "{signal:?} to store {id}");
        stores.restart_store(id);
    }
    stores.processes.remove(3);
    assert_eq!(
        train_with_fault(&directory, || {}),
        expected,
        "store 3 is down before the job starts"
    );
}

#[test]
fn unreplicated_training_survives_a_store_restart() {
    let directory = TestDirectory::with_generated_dataset(20_000);
    let mut stores = TestCluster::start(&directory, "cluster", 2);
    let expected = train_with_fault(&directory, || {});
    for id in [0, 1] {
        assert_eq!(
            train_with_fault(&directory, || stores.restart_store(id)),
            expected,
            "store {id}"
        );
    }
}

#[test]
fn every_rank_names_a_lost_unreplicated_store() {
    let directory = TestDirectory::with_generated_dataset(20_000);
    let mut stores = TestCluster::start(&directory, "cluster", 2);
    let endless_job = JOB.replace("--epochs 12", "--epochs 100000");
    let mut ranks = start_ranks("bpb-train", &directory, 0..2, 2, &endless_job);
    ranks[0].wait_for_output("epoch 1:");
    stores.processes.remove(1);
    let kill_time = Instant::now();
    let name = format!("store 1 at {}", stores.addresses[1]);
    for rank in wait_for_all(ranks) {
        rank.assert_error_contains(&[&name]);
    }
    assert!(kill_time.elapsed() < Duration::from_secs(30), "{:?}", kill_time.elapsed());
}

#[test]
fn store_stays_within_its_budget_with_64_clients_including_stalled_ones() {
    const BUDGET_MIB: u64 = 96;
    /// The memory of the executable itself, which the budget does not count.
    const PROCESS_OVERHEAD_MIB: u64 = 20;
    let directory = TestDirectory::with_generated_dataset(60_000);
    let mut stores = TestCluster::init(&directory, "cluster", 2)
        .start_stores(&format!("--dram {BUDGET_MIB}MiB --batch-size 64"));
    let format_job = |source: &str, options: &str| {
        format!("bench {source} --batch-size 64 --threads 1 --dram 64MiB --digest --json {options}")
    };
    let start_client =
        |options: &str| Process::start("bpb", directory.as_ref(), &format_job("cluster", options));
    let expected = run_bpb(&directory, &format_job("dataset", "--batches 12"))
        .into_bench_report()
        .batch_digest;

    // Each of these clients requests 64 MiB on every stream that it may open, and reads nothing.
    let runtime = bpb_net::build_runtime().unwrap();
    let stalled_clients = Vec::from_iter((0..8).map(|_| {
        let peers = stores.connect_peers(&runtime);
        let partition = peers.cluster().stores[0].primary_partitions[0];
        let schema = fetch_manifest(&peers).unwrap().schema().clone();
        let node = NodeId(schema.partition_node_id_range(NodeTypeId::FIRST, partition).start);
        let column = schema.find_node_column(NodeTypeId::FIRST, Role::Features).unwrap().0;
        let request = Request::Rows { nodes: PackedIds::new(&vec![node; 1 << 18]), column };
        runtime.spawn(async move {
            let mut streams = Vec::new();
            while let Ok(stream) = peers.get_connection(StoreId(0)).send_request(&request).await {
                streams.push(stream);
            }
        })
    }));
    let get_store_option = |index: usize| ["--store 0", "--store none"][index % 2];
    let mut killed_clients = Vec::from_iter(
        (0..16)
            .map(|index| start_client(&format!("--batches 1000000 {}", get_store_option(index)))),
    );
    for client in killed_clients.iter_mut() {
        client.wait_for_output("batches are built");
    }
    for client in killed_clients[..8].iter() {
        client.send_signal(Signal::STOP);
    }
    let healthy_clients = Vec::from_iter(
        (0..40).map(|index| start_client(&format!("--batches 12 {}", get_store_option(index)))),
    );
    killed_clients.truncate(8);
    for client in wait_for_all(healthy_clients) {
        assert_eq!(client.into_bench_report().batch_digest, expected);
    }
    drop((killed_clients, stalled_clients));

    assert_eq!(
        start_client("--batches 12").wait_for_exit().into_bench_report().batch_digest,
        expected
    );
    let store = stores.processes.remove(0);
    store.send_signal(Signal::TERM);
    let store = store.wait_for_exit().assert_success();
    assert!(store.stderr.contains("had stopped reading"), "{}", store.stderr);

    assert!(
        (1..BUDGET_MIB + PROCESS_OVERHEAD_MIB).contains(&store.peak_rss_mib),
        "{}",
        store.peak_rss_mib
    );
    std::net::UdpSocket::bind(&stores.addresses[0]).expect("the store must release its port");
}

#[test]
fn store_releases_the_memory_of_exited_clients() {
    /// Threads, endpoints, and the staged rows that the clients' windows touched.
    const MAX_OVERHEAD_MIB: f64 = 32.0;
    let directory = TestDirectory::with_generated_dataset(60_000);
    let stores =
        TestCluster::init(&directory, "cluster", 2).start_stores("--dram 96MiB --batch-size 64");
    let job = "bench cluster --batch-size 64 --threads 1 --dram 64MiB --batches 12 --store 0";
    for _ in 0..3 {
        for client in
            wait_for_all((0..7).map(|_| Process::start("bpb", directory.as_ref(), job)).collect())
        {
            client.assert_success();
        }
    }
    let runtime = bpb_net::build_runtime().unwrap();
    let stats = fetch_stats(&stores.connect_peers(&runtime), StoreId(0)).unwrap();
    let (_, resident_bytes) =
        stats.memory_bytes.iter().find(|(category, _)| category == "resident").unwrap();
    let resident_mib = *resident_bytes as f64 / f64::from(1 << 20);
    let anonymous_mib = stores.processes[0].read_memory_mib("RssAnon").unwrap();
    assert!(
        anonymous_mib < resident_mib + MAX_OVERHEAD_MIB,
        "{anonymous_mib} MiB for {resident_mib} MiB of data"
    );
}
