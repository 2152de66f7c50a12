//! Peak resident memory under `--dram`, and the default budget.

use std::path::Path;

use bpb_client::{DataSource, Graph, StoreChoice};
use bpb_engine::Settings;
use bpb_sampling::AdjacencyLists;
use bpb_tests::reports::{ClusterReport, StorageStats};
use bpb_tests::{
    Fixture, Process, ProcessOutput, ReferenceGraph, TestCluster, TestDirectory, run_bpb, write_npy,
};
use bpb_wire::{NodeId, Role};

/// The memory of the executable itself, which the budget does not count.
const PROCESS_OVERHEAD_MIB: u64 = 24;
const HUB_DEGREE: i64 = 2_000_000;

/// Creates 100,000 nodes with 100 MiB of features. Every node has an edge from the hub.
fn create_hub_fixture() -> Fixture {
    let node_count = 100_000;
    let incoming = (0..HUB_DEGREE).map(|index| [1 + index % (node_count - 1), ReferenceGraph::HUB]);
    let outgoing = (1..node_count).map(|node| [ReferenceGraph::HUB, node]);
    Fixture::new(ReferenceGraph {
        node_count: node_count as usize,
        edges: incoming.chain(outgoing).collect(),
        feature_width: 256,
        features: (0..node_count * 256).map(|index| (index % 251) as f32).collect(),
        labels: (0..node_count).map(|node| node % 2).collect(),
        splits: [0..50_000, 50_000..75_000, 75_000..node_count].map(Vec::from_iter),
    })
}

/// Runs `work` in `client_count` concurrent clients, each with its own connection.
fn run_clients(stores: &TestCluster, client_count: usize, work: impl Fn(&Graph) + Sync) {
    let open_graph = |_| {
        let source = DataSource::open(&stores.config_path()).unwrap();
        Graph::from_source(source, StoreChoice::None, &Settings::for_lookups()).unwrap()
    };
    let graphs = Vec::from_iter((0..client_count).map(open_graph));
    std::thread::scope(|scope| {
        for graph in &graphs {
            scope.spawn(|| work(graph));
        }
    });
}

#[track_caller]
fn assert_peak_within(stores: &TestCluster, budget_mib: u64) {
    let peak_mib = stores.processes[0].read_memory_mib("VmHWM").unwrap() as u64;
    assert!(
        peak_mib <= budget_mib + PROCESS_OVERHEAD_MIB,
        "{peak_mib} MiB under --dram {budget_mib}MiB"
    );
}

#[test]
fn labor_on_a_hub_stays_within_the_budget() {
    let fixture = create_hub_fixture();
    let job = "bench dataset --sampler labor --fanouts 5,5 --batch-size 64 --batches 40 --threads 8 --digest --json";
    let mut digests = Vec::new();
    for (budget_mib, is_resident) in [(48, false), (150, true)] {
        let output = run_bpb(&fixture, &format!("{job} --dram {budget_mib}MiB")).assert_success();
        let peak_mib = output.peak_rss_mib;
        assert!(
            peak_mib <= budget_mib + PROCESS_OVERHEAD_MIB,
            "{peak_mib} MiB under --dram {budget_mib}MiB"
        );
        let report = output.into_bench_report();
        assert_eq!(report.storage.description == "all in DRAM", is_resident);
        digests.push(report.batch_digest.clone());
    }
    assert_eq!(digests[0], digests[1]);
}

#[test]
fn weighted_and_link_sampling_on_a_hub_stay_within_the_budget() {
    let fixture = create_hub_fixture();
    let edge_count = HUB_DEGREE as usize + 99_999;
    let weights = Vec::from_iter((0..edge_count).map(|index| (index % 7) as f32));
    write_npy(fixture.path("weights.npy"), &[edge_count], &weights);
    // So few edges are visible that a sample of the hub's list finds none of them.
    let options = "--edge-weights weights.npy --edge-split 0.002,0,0.998";
    fixture.directory.ingest(&format!("--from input {options}")).assert_success();
    for flags in ["--weighted", "--task link", "--task link --sampler labor"] {
        let job =
            "bench dataset --fanouts 5,5 --batch-size 64 --batches 16 --threads 8 --dram 64MiB";
        let peak_mib = run_bpb(&fixture, &format!("{job} {flags}")).assert_success().peak_rss_mib;
        assert!(peak_mib <= 64 + PROCESS_OVERHEAD_MIB, "{peak_mib} MiB with {flags}");
    }
}

#[test]
fn neighbor_lists_above_the_budget_are_rejected_before_they_are_read() {
    let fixture = create_hub_fixture();
    let stores =
        TestCluster::init(&fixture, "cluster", 1).start_stores("--dram 48MiB --batch-size 64");
    // Every node has an edge from the hub, so each batch reads all its neighbors at the second hop.
    let job = "bench cluster --fanouts=1,-1 --batch-size 64 --batches 16 --threads 8";
    for client in [job; 4].map(|job| Process::start("bpb", fixture.as_ref(), job)) {
        client.wait_for_exit().assert_error_contains(&["--dram"]);
    }
    assert_peak_within(&stores, 48);
}

#[test]
fn concurrent_hub_reads_keep_a_store_within_its_budget() {
    let fixture = create_hub_fixture();
    let hub = fixture.read_id_maps(&fixture.open()).1[ReferenceGraph::HUB as usize];
    let stores =
        TestCluster::init(&fixture, "cluster", 1).start_stores("--dram 80MiB --batch-size 64");
    run_clients(&stores, 8, |graph| {
        let mut adjacency = AdjacencyLists::default();
        graph.read_neighbors(&[hub], &mut adjacency).unwrap();
        assert_eq!(adjacency.neighbors.len(), HUB_DEGREE as usize);
    });
    assert_peak_within(&stores, 80);
}

#[test]
fn concurrent_id_lookups_keep_a_store_within_its_budget() {
    const NODE_COUNT: usize = 60_000;
    let directory = TestDirectory::default();
    let get_id = |node: usize| format!("n{:x>999}", node % NODE_COUNT);
    let rows =
        (0..NODE_COUNT).step_by(2).map(|node| format!("{},{}\n", get_id(node), get_id(node + 1)));
    directory.write("edges.csv", "source,target\n".to_owned() + &String::from_iter(rows));
    directory.ingest("--edges edges.csv").assert_success();
    let stores =
        TestCluster::init(&directory, "cluster", 1).start_stores("--dram 48MiB --batch-size 64");
    run_clients(&stores, 8, |graph| {
        let column = graph.column(Role::Id).unwrap().0;
        let nodes = Vec::from_iter((0..8192).map(NodeId));
        let ids = graph.read_texts(column, &nodes).unwrap();
        for index in [0, 5000, 8191] {
            assert_eq!(graph.find_nodes(column, ids[index].as_bytes()).unwrap(), [nodes[index]]);
        }
    });
    assert_peak_within(&stores, 48);
}

/// Runs `script` in new namespaces, where `$0` is `bpb`, and the cgroup v2 hierarchy is a tmpfs
/// that gives this process's cgroup a `memory.high` of `high_mib` and `shmem_mib` of shared memory.
fn run_under_memory_high(
    directory: &Path,
    high_mib: u64,
    shmem_mib: u64,
    script: &str,
) -> ProcessOutput {
    let high_bytes = high_mib << 20;
    let shmem_bytes = shmem_mib << 20;
    let script = format!(
        r#"set -e; export PATH=/usr/sbin:/usr/bin:/sbin:/bin
        ip link set lo up
        mkdir -p cgroup
        mount -t cgroup2 none cgroup
        mount -t tmpfs none cgroup
        echo max > cgroup/memory.max
        echo {high_bytes} > cgroup/memory.high
        printf 'anon 0\nfile {shmem_bytes}\nshmem {shmem_bytes}\n' > cgroup/memory.stat
        {script}"#
    );
    let wrapper =
        ["/usr/bin/unshare", "-UrnmpfC", "--kill-child", "--mount-proc", "/bin/sh", "-c", &script];
    Process::start_with_wrapper(&wrapper, "bpb", directory, "").wait_for_exit().assert_success()
}

fn get_budget_mib(stats: &StorageStats) -> u64 {
    (stats.dram_bytes as f64 / f64::from(1 << 20)).round() as u64
}

#[test]
fn default_budget_accounts_for_cgroup_limit_and_shared_memory() {
    let fixture = Fixture::small();
    let script = r#""$0" bench dataset --batches 1 --digest --json"#;
    let report = run_under_memory_high(fixture.as_ref(), 500, 200, script).into_bench_report();
    assert_eq!(get_budget_mib(&report.storage), 240);
}

#[test]
fn stores_of_a_cluster_on_one_host_share_the_default_budget() {
    let fixture = Fixture::small();
    let script = r#"
        "$0" cluster init cluster --dataset dataset --stores 127.0.0.1:7700,127.0.0.1:7701,localhost:7702
        for id in 0 1 2; do
            "$0-store" cluster/cluster.toml --id $id --data data > $id.log &
            until grep -s ready $id.log; do kill -0 $!; sleep 0.1; done
        done
        "$0" inspect cluster --json"#;
    let report: ClusterReport =
        run_under_memory_high(fixture.as_ref(), 600, 0, script).parse_report();
    let budgets = Vec::from_iter(report.store_stats.iter().map(get_budget_mib));
    assert_eq!(budgets, [160, 160, 160]);
}

#[test]
fn default_budget_leaves_an_unrelated_store_its_memory() {
    let directory = TestDirectory::with_generated_dataset(100_000);
    // The store expects to use its whole budget, and holds only its 35 MB of data so far.
    let script = r#"
        "$0" cluster init cluster --dataset dataset --stores 127.0.0.1:7700
        "$0-store" cluster/cluster.toml --id 0 --data data --dram 160MiB --batch-size 64 > store.log &
        until grep -s ready store.log; do kill -0 $!; sleep 0.1; done
        "$0" bench dataset --batch-size 64 --batches 1 --digest --json"#;
    let report = run_under_memory_high(directory.as_ref(), 300, 0, script).into_bench_report();
    let budget_mib = get_budget_mib(&report.storage);
    // The files of this cgroup do not count the store's resident part.
    assert!((112..=160).contains(&budget_mib), "budget_mib = {budget_mib}");
}

#[test]
fn unrelated_stores_that_start_together_share_the_default_budget() {
    let directory = TestDirectory::with_generated_dataset(100_000);
    let script = r#"
        for port in 7700 7701; do "$0" cluster init $port --dataset dataset --stores 127.0.0.1:$port >&2; done
        for port in 7700 7701; do
            "$0-store" $port/cluster.toml --id 0 --data data --batch-size 64 > $port.log &
        done
        for port in 7700 7701; do
            until grep -qs ready $port.log; do kill -0 $!; sleep 0.1; done
            "$0" inspect $port --json
        done"#;
    let stdout = run_under_memory_high(directory.as_ref(), 200, 0, script).stdout;
    let parse =
        |line| get_budget_mib(&serde_json::from_str::<ClusterReport>(line).unwrap().store_stats[0]);
    let budgets = Vec::from_iter(stdout.lines().map(parse));
    // They get 80 MiB each, unless the scheduler starts one much later, which then gets the rest.
    assert!(budgets.len() == 2 && budgets.iter().any(|&budget| budget <= 80), "{budgets:?}");
}
