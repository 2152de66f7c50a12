//! Boundary replicas, staging of remote rows, and the migration of partitions between stores.

use std::fs;

use bpb_client::{Graph, StoreChoice};
use bpb_tests::reports::{BenchReport, PlanReport, TrafficStats};
use bpb_tests::{TestCluster, TestDirectory, find_free_addresses, run_bpb};
use bpb_wire::{BatchSpec, Extent, Fanout, NodeId, Role, SamplerInput};

const WORKLOAD: &str = "--fanouts 8,8,4 --batch-size 128";

/// Runs `bpb bench` as rank 0 of 4, which takes the seeds of store 0.
fn run_bench(directory: &TestDirectory, options: &str) -> BenchReport {
    let job = format!("bench cluster {WORKLOAD} --batches 45 --digest --json {options}");
    bpb_tests::start_ranks("bpb", directory, [0], 4, &job)
        .remove(0)
        .wait_for_exit()
        .into_bench_report()
}

/// Returns the fraction of the remote rows that were fetched over the network.
fn get_fetched_fraction(report: &BenchReport) -> f64 {
    let traffic = &report.storage.traffic;
    traffic.fetched_rows as f64 / traffic.remote_rows as f64
}

#[test]
fn replica_policies_cut_fetched_rows_without_changing_batches() {
    let directory = TestDirectory::with_generated_dataset(60_000);
    let mut stores = Some(TestCluster::init(&directory, "cluster", 4));
    let mut run_with_stores = |options: &str| {
        stores = stores.take().map(|stores| stores.start_stores(&format!("{WORKLOAD} {options}")));
        run_bench(&directory, "")
    };
    let [none, degree, halo, priority] = ["none", "degree", "halo", "priority"]
        .map(|policy| run_with_stores(&format!("--staging 0 --replica-policy {policy}")));
    let window = run_with_stores("--replica-policy none");
    let both = run_with_stores("");
    for report in [&degree, &halo, &priority, &window, &both] {
        assert_eq!(report.batch_digest, none.batch_digest);
    }
    let fetched_fractions =
        [&none, &degree, &halo, &priority, &window, &both].map(get_fetched_fraction);
    let [unoptimized, by_degree, by_halo, by_priority, by_window, by_both] = fetched_fractions;
    assert!(
        unoptimized > 0.95 && by_priority < by_degree.min(by_halo).min(0.8),
        "{fetched_fractions:?}"
    );
    assert!(by_window < 0.8 && by_both < by_window.min(by_priority), "{fetched_fractions:?}");
    assert!(both.storage.traffic.replica_lists > 0 && halo.storage.traffic.replica_lists == 0);

    let store_bytes = directory.inspect_placement(4).stores[0].bytes;
    for report in [&degree, &halo, &priority] {
        let replica_fraction = report.storage.traffic.replica_bytes as f64 / store_bytes as f64;
        assert!((0.2..=0.25).contains(&replica_fraction), "{report:?}");
    }
    let plan: PlanReport =
        run_bpb(&directory, &format!("plan dataset --stores 4 {WORKLOAD} --staging 0 --json"))
            .parse_report();
    let error = plan.stores[0].fetched_rows / plan.stores[0].remote_rows / by_priority - 1.0;
    assert!(error.abs() < 0.05, "{plan:?}, measured fraction: {by_priority}");
}

#[test]
fn plan_command_names_the_bottleneck() {
    let directory = TestDirectory::with_generated_dataset(20_000);
    for (options, bottleneck) in [("", "compute"), ("--link 1mbit", "network")] {
        let plan =
            run_bpb(&directory, &format!("plan dataset --stores 4 {WORKLOAD} {options} --json"));
        assert_eq!(plan.parse_report::<PlanReport>().bottleneck, bottleneck);
    }
    run_bpb(&directory, "plan dataset --stores 4 --link fast")
        .assert_error_contains(&["such as 100mbit"]);
}

#[test]
fn disk_replicas_within_their_cap_are_reused_after_a_restart() {
    let directory = TestDirectory::with_generated_dataset(400_000);
    let store_options =
        format!("{WORKLOAD} --dram 48MiB --threads 1 --cold-replicas disk --nvme 4MiB");
    let stores = TestCluster::init(&directory, "cluster", 4).start_stores(&store_options);
    let report = run_bench(&directory, "--threads 1");
    assert_eq!(report.batch_digest, run_bench(&directory, "--store none").batch_digest);
    let traffic = &report.storage.traffic;
    assert!(traffic.replica_rows_from_disk > 0, "{report:?}");
    assert!((3.9..=4.0).contains(&(traffic.replica_bytes as f64 / f64::from(1 << 20))));

    let stores = stores.start_stores(&store_options);
    assert!(!stores.processes[0].read_output().contains("replicated"));
    let store_directory =
        fs::read_dir(directory.path("cluster/data0")).unwrap().next().unwrap().unwrap().path();
    fs::write(store_directory.join("replicas/rows.ids"), "corrupt").unwrap();
    let stores = stores.start_stores(&store_options);
    assert!(stores.processes[0].read_output().contains("copying the replicas again"));
    assert_eq!(run_bench(&directory, "--threads 1").batch_digest, report.batch_digest);
}

#[test]
fn remote_client_staging_reduces_traffic() {
    let directory = TestDirectory::with_generated_dataset(20_000);
    let _stores = TestCluster::start(&directory, "cluster", 2);
    let run_bench = |options: &str| {
        let job = "bench cluster --store none --threads 1 --batches 60 --digest --json";
        run_bpb(&directory, &format!("{job} {options}")).into_bench_report()
    };
    let assert_staging_reduces =
        |workload: &str, get_counter: fn(&TrafficStats) -> u64, max_ratio: f64| {
            let [unstaged, staged] =
                ["--staging 0", ""].map(|options| run_bench(&format!("{workload} {options}")));
            assert_eq!(staged.batch_digest, unstaged.batch_digest);
            let ratio = get_counter(&staged.storage.traffic) as f64
                / get_counter(&unstaged.storage.traffic) as f64;
            assert!(ratio < max_ratio, "{staged:?}, without staging: {unstaged:?}");
        };
    assert_staging_reduces(WORKLOAD, |traffic| traffic.fetched_rows, 0.8);
    assert_staging_reduces("--fanouts 3,3 --batch-size 4", |traffic| traffic.requests, 0.3);

    // A single batch has no prefetch window, and gets its row in the same reply as its neighbors.
    let graph = Graph::open(&directory.path("cluster"), StoreChoice::None).unwrap();
    let features = graph.column(Role::Features).unwrap().0;
    let spec = BatchSpec::new(vec![Fanout::AtMost(0)], vec![(features, Extent::Seeds)]);
    let before = graph.fetch_builder_stats().traffic.requests;
    let batch = graph.build_batch(&spec, &SamplerInput::new(vec![NodeId(7)], 0)).unwrap();
    assert_eq!(graph.fetch_builder_stats().traffic.requests, before + 1);
    assert_eq!(batch.column::<u8>(0), graph.read_rows::<u8>(features, &[NodeId(7)]).unwrap());
}

#[test]
fn resize_moves_few_partitions_without_the_source_dataset() {
    let directory = TestDirectory::with_generated_dataset(20_000);
    let compute_digest = |source: &str| {
        let job = format!("bench {source} {WORKLOAD} --batches 20 --digest --json");
        run_bpb(&directory, &job).into_bench_report().batch_digest
    };
    let expected = compute_digest("dataset");
    let partition_count = directory.inspect_dataset().partition_count;
    let mut stores = TestCluster::start(&directory, "cluster", 3);
    fs::remove_dir_all(directory.path("dataset")).unwrap();
    let resize_cluster = |addresses: &[String]| {
        run_bpb(&directory, &format!("cluster resize cluster --stores {}", addresses.join(",")))
    };
    let parse_number_before = |text: &str, suffix: &str| -> u64 {
        let before = text.split_once(suffix).map_or("0", |(before, _)| before);
        before.rsplit([' ', '\n']).next().unwrap().parse().unwrap()
    };
    resize_cluster(&stores.addresses[1..])
        .assert_error_contains(&["is store 1, and would become store 0"]);

    stores.addresses.extend(find_free_addresses(1));
    let grown = resize_cluster(&stores.addresses).assert_success();
    let moved_count = parse_number_before(&(grown.stdout + &grown.stderr), " partitions move");
    assert!(
        (partition_count / 5..=partition_count * 2 / 5).contains(&moved_count),
        "{moved_count} of {partition_count} partitions moved"
    );
    let stores = stores.start_stores("");
    let copied =
        stores.processes.iter().map(|store| parse_number_before(&store.read_output(), " of "));
    assert_eq!(copied.sum::<u64>(), moved_count);
    assert_eq!(compute_digest("cluster"), expected);

    resize_cluster(&stores.addresses[..2]).assert_success();
    let mut stores = stores.start_stores("");
    for mut removed_store in stores.processes.drain(2..) {
        removed_store.wait_for_output("may be stopped");
    }
    assert_eq!(compute_digest("cluster"), expected);
}
