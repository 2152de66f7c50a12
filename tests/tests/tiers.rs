//! Datasets larger than `--dram`.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use bpb_client::{
    BatchOptions, DataSource, Graph, Loader, Plan, Prefetch, StoreChoice, build_workload,
};
use bpb_engine::{Error, Settings, SlotPlan, StorageOptions, Workload};
use bpb_format::{ArrayId, Dataset, Table};
use bpb_tests::reports::{BenchReport, ClusterReport, NodeReport, PolicyReport, StorageStats};
use bpb_tests::{Process, TestCluster, TestDirectory, run_bpb, run_trainer};
use bpb_wire::{BatchSpec, EdgeTypeId, Extent, Fanout, NodeId, NodeTypeId, Role};
use rustix::process::Signal;

const BATCH_OPTIONS: &str = "--fanouts 5,5 --batch-size 64";
const BENCH_OPTIONS: &str = "--fanouts 5,5 --batch-size 64 --batches 150 --digest --json";

/// Generates about 35 MB of feature rows and neighbor lists.
fn generate_dataset() -> TestDirectory {
    TestDirectory::with_generated_dataset(100000)
}

fn run_bench(directory: &TestDirectory, arguments: &str) -> BenchReport {
    run_bpb(directory, &format!("bench {arguments} {BENCH_OPTIONS}")).into_bench_report()
}

fn read_store_stats(directory: &TestDirectory) -> StorageStats {
    run_bpb(directory, "inspect cluster --json")
        .parse_report::<ClusterReport>()
        .store_stats
        .remove(0)
}

fn start_store(stores: &TestCluster, id: usize, options: &str) -> Process {
    let mut store = stores.launch_with(id, &format!("{BATCH_OPTIONS} {options}"));
    store.wait_for_output(" ready ");
    store
}

fn find_store_directory(directory: &TestDirectory) -> std::path::PathBuf {
    fs::read_dir(directory.path("cluster/data0")).unwrap().next().unwrap().unwrap().path()
}

#[test]
fn batch_digest_is_independent_of_storage_options() {
    let directory = generate_dataset();
    let resident = run_bench(&directory, "dataset");
    assert_eq!(resident.storage.description, "all in DRAM");
    for options in [
        "8MiB",
        "16MiB --io pread",
        "30MiB",
        "16MiB --policy lru",
        "16MiB --policy fifo --io pread",
    ] {
        let tiered = run_bench(&directory, &format!("dataset --threads 2 --dram {options}"));
        assert_eq!(tiered.batch_digest, resident.batch_digest, "{options}");
        let stats = &tiered.storage;
        for hits in [&stats.rows, &stats.neighbor_lists] {
            assert!(hits.dram > 0 && hits.window > 0, "{options}: {stats:?}");
        }
        assert!(!options.contains("pread") || stats.description.ends_with("pread"));
        assert!(!options.contains("policy") || stats.migrations > 0, "{options}: {stats:?}");
        let used_bytes: u64 = stats.memory_bytes.values().sum();
        assert!(used_bytes <= stats.dram_bytes, "{stats:?}");
    }

    let stores = TestCluster::init(&directory, "cluster", 2);
    let _running = [
        start_store(&stores, 0, "--dram 12MiB"),
        start_store(&stores, 1, "--dram 12MiB --policy lru --io pread"),
    ];
    for store in ["0", "1", "none"] {
        assert_eq!(
            run_bench(&directory, &format!("cluster --threads 2 --store {store}")).batch_digest,
            resident.batch_digest
        );
    }
    let row_hits = read_store_stats(&directory).rows;
    assert!(row_hits.window > 0 && row_hits.disk > 0, "{row_hits:?}");
    let inspect_node = |source: &str| {
        run_bpb(&directory, &format!("inspect {source} --node 4321 --json"))
            .parse_report::<NodeReport>()
    };
    assert_eq!(inspect_node("cluster"), inspect_node("dataset"));
}

#[test]
fn training_from_disk_matches_training_from_dram() {
    let directory = generate_dataset();
    let run_training = |options: &str| {
        run_trainer(&directory, &format!("dataset {BATCH_OPTIONS} --model gcn --hidden 16 --max-steps 100 --device cpu --json {options}")).into_training_report()
    };
    let resident = run_training("");
    let tiered = run_training("--dram 16MiB");
    assert!(tiered.storage.disk_bytes > 0);
    assert_eq!(tiered.weights_digest, resident.weights_digest);
    assert_eq!(tiered.get_metric("test_accuracy"), resident.get_metric("test_accuracy"));
}

#[test]
fn insufficient_budget_error_suggests_a_sufficient_size() {
    let directory = generate_dataset();
    let parse_required_size = |stderr: &str| {
        stderr.split("at least ").nth(1).unwrap().split(' ').next().unwrap().to_owned()
    };
    for options in ["--dram 1MiB", "--dram 8MiB"] {
        let failure =
            run_bpb(&directory, &format!("bench dataset --threads 2 --batches 3 {options}"));
        run_bpb(
            &directory,
            &format!(
                "bench dataset --threads 2 --batches 3 --dram {}",
                parse_required_size(&failure.stderr)
            ),
        )
        .assert_success();
        failure.assert_error_contains(&["--dram"]);
    }
    let stores = TestCluster::init(&directory, "cluster", 1);
    let _store = start_store(
        &stores,
        0,
        &format!(
            "--dram {}",
            parse_required_size(&stores.launch_with(0, "--dram 1MiB").wait_for_exit().stderr)
        ),
    );
    run_bpb(&directory, "bench cluster --batches 3")
        .assert_error_contains(&["store 0", "of memory is needed"]);
    run_bpb(&directory, "bench cluster --batches 3 --batch-size 1 --fanouts 2").assert_success();
}

/// The default counts of a host with 16 cores.
const LARGE_HOST_PREFETCH: Prefetch =
    Prefetch { thread_count: 8, slot_count: 9, max_thread_count: 16 };

/// Opens the dataset with `--dram`, and with `--threads` if `threads` is given.
fn open_with_budget(
    directory: &TestDirectory,
    budget_bytes: u64,
    threads: Option<u16>,
    prefetch: Option<Prefetch>,
) -> bpb_engine::Result<Graph> {
    let options =
        BatchOptions { threads, ..BatchOptions::from_entries([("dram", budget_bytes)]).unwrap() };
    let workload = build_workload(&options, &Workload::DEFAULT_COLUMNS, prefetch);
    Graph::open_with_options(&directory.path("dataset"), &options, Some(workload), 0)
}

/// Loads 20 default-sized batches, and returns the builder count after the first. It then waits, so
/// that every slot is filled and its memory is reserved.
fn load_batches(graph: &Graph, prefetch: Prefetch) -> bpb_engine::Result<usize> {
    let columns = vec![(graph.column(Role::Features)?.0, Extent::AllNodes)];
    let spec = BatchSpec::new(Workload::default().fanouts, columns);
    let plan = Plan::new(graph.list_training_or_all_nodes()?, 1024, 0)?;
    let mut loader = Loader::new(graph, spec, plan.iter_steps().take(20), prefetch)?;
    let first_batch = loader.next().unwrap()?;
    let builder_count = loader.builder_count();
    std::thread::sleep(Duration::from_millis(500));
    drop(first_batch);
    for batch in loader {
        batch?;
    }
    Ok(builder_count)
}

#[test]
fn default_thread_and_slot_counts_shrink_to_fit_the_budget() {
    let directory = TestDirectory::with_generated_dataset(400_000);
    let prefetch = LARGE_HOST_PREFETCH;
    let open_graph = |budget_bytes, threads, prefetch| {
        open_with_budget(&directory, budget_bytes, threads, Some(prefetch))
    };
    // This budget is enough to estimate the batch size, but not to hold a batch.
    let get_required_bytes = |threads, prefetch| match open_graph(24 << 20, threads, prefetch) {
        Err(Error::OverBudget { needed, .. }) => needed,
        output => panic!("expected OverBudget, got {:?}", output.err()),
    };
    let min_bytes = get_required_bytes(None, prefetch);
    assert_eq!(min_bytes, get_required_bytes(Some(1), Prefetch::with_threads(1)));
    let graph = open_graph(min_bytes, None, prefetch).unwrap();
    assert_eq!(graph.engine().slot_plan(), SlotPlan::Limited(2));
    assert_eq!(load_batches(&graph, prefetch).unwrap(), 1);

    let explicit = Prefetch::with_threads(8);
    let explicit_bytes = get_required_bytes(Some(8), explicit);
    let budget_bytes = explicit_bytes * 3 / 4;
    assert!(open_graph(budget_bytes, Some(8), explicit).is_err());
    let graph = open_graph(budget_bytes, None, prefetch).unwrap();
    let builder_count = load_batches(&graph, prefetch).unwrap();
    assert!((2..8).contains(&builder_count), "builder_count = {builder_count}");

    let graph = open_graph(explicit_bytes, Some(8), explicit).unwrap();
    assert_eq!(load_batches(&graph, explicit).unwrap(), 8);
    let graph = open_graph(4 * explicit_bytes, None, prefetch).unwrap();
    assert_eq!(load_batches(&graph, prefetch).unwrap(), 8);
}

#[test]
fn loader_without_a_slot_plan_fits_its_default_counts_to_the_first_batch() {
    let directory = generate_dataset();
    let open_graph = |budget_bytes| open_with_budget(&directory, budget_bytes, None, None).unwrap();
    let small_bytes = 192 << 20;
    let builder_count = load_batches(&open_graph(small_bytes), LARGE_HOST_PREFETCH).unwrap();
    assert!(builder_count < 8, "builder_count = {builder_count}");
    assert_eq!(load_batches(&open_graph(2 << 30), LARGE_HOST_PREFETCH).unwrap(), 8);
    std::assert_matches!(
        load_batches(&open_graph(small_bytes), Prefetch::with_threads(16)),
        Err(Error::OverBudget { .. })
    );
}

#[test]
fn store_shrinks_its_cache_for_batches_to_stay_within_its_budget() {
    let directory = TestDirectory::with_generated_dataset(800000);
    let stores = TestCluster::init(&directory, "cluster", 1);
    let store = start_store(&stores, 0, "--dram 128MiB --threads 2");
    let idle_cache_bytes = read_store_stats(&directory).memory_bytes["cache"];
    let large_batch_options =
        "--fanouts 10,5 --batch-size 1024 --batches 60 --threads 2 --digest --json";
    let served =
        run_bpb(&directory, &format!("bench cluster {large_batch_options}")).into_bench_report();
    assert_eq!(
        served.batch_digest,
        run_bpb(&directory, &format!("bench dataset {large_batch_options}"))
            .into_bench_report()
            .batch_digest
    );
    assert!(served.storage.memory_bytes["cache"] + (20 << 20) < idle_cache_bytes, "{served:?}");
    store.send_signal(Signal::TERM);
    let peak_mib = store.wait_for_exit().assert_success().peak_rss_mib;
    assert!((64..=128 * 11 / 10 + 64).contains(&peak_mib), "{peak_mib} MiB");
}

#[test]
fn restarted_store_uses_its_warm_state_only_if_it_is_valid() {
    let directory = generate_dataset();
    let stores = TestCluster::init(&directory, "cluster", 1);
    let expected_digest = run_bench(&directory, "dataset").batch_digest;
    let run_store = |expected: &str, signal| {
        let mut store = start_store(&stores, 0, "--dram 16MiB --policy lru");
        store.wait_for_output(expected);
        let first_batch_report = run_bpb(
            &directory,
            &format!("bench cluster {BATCH_OPTIONS} --batches 1 --threads 1 --digest --json"),
        )
        .into_bench_report();
        let full_report = run_bench(&directory, "cluster --threads 2");
        assert_eq!(full_report.batch_digest, expected_digest);
        // LRU keeps migrating pages as long as there are reads.
        assert!(full_report.storage.migrations > 0);
        store.send_signal(signal);
        store.wait_for_exit();
        first_batch_report.storage.rows.dram as f64 / first_batch_report.storage.rows.window as f64
    };
    let cold_hit_ratio = run_store("cold start", Signal::TERM);
    assert!(run_store("warm start", Signal::KILL) > 2.0 * cold_hit_ratio);
    run_store("warm start", Signal::KILL);

    let state_directory = find_store_directory(&directory).join("priorities");
    for name in ["db", "conf"] {
        let corrupt = Vec::from_iter(
            fs::read(state_directory.join(name))
                .unwrap()
                .iter()
                .map(|byte| byte.wrapping_mul(31) ^ 0x5A),
        );
        fs::write(state_directory.join(name), corrupt).unwrap();
        run_store(" start", Signal::TERM);
    }
    fs::remove_dir_all(state_directory).unwrap();
    run_store("cold start", Signal::TERM);
}

#[test]
fn store_keeps_serving_after_reporting_disk_corruption() {
    let directory = generate_dataset();
    let stores = TestCluster::init(&directory, "cluster", 1);
    let expected_digest = run_bench(&directory, "dataset").batch_digest;
    for backend in ["auto", "pread"] {
        let _store = start_store(&stores, 0, &format!("--dram 12MiB --io {backend}"));
        let store_dataset = Dataset::open(&find_store_directory(&directory)).unwrap();
        let features =
            store_dataset.schema().find_node_column(NodeTypeId::FIRST, Role::Features).unwrap().0;
        for array in [
            ArrayId::Values(Table::Nodes(NodeTypeId::FIRST), features.0 as usize),
            ArrayId::Sources(EdgeTypeId::FIRST),
        ] {
            let path = store_dataset.array_path(9, array);
            let original = fs::read(&path).unwrap();
            let flipped = Vec::from_iter(
                original
                    .iter()
                    .enumerate()
                    .map(|(offset, byte)| byte ^ u8::from(offset % 4096 == 77)),
            );
            for (bytes, fragment) in
                [(&flipped[..], "checksum mismatch"), (&original[..5000], "truncated")]
            {
                fs::write(&path, bytes).unwrap();
                for store in ["0", "none"] {
                    run_bpb(
                        &directory,
                        &format!("bench cluster --threads 2 --store {store} {BENCH_OPTIONS}"),
                    )
                    .assert_error_contains(&[
                        "store 0",
                        &array.file_name(9),
                        fragment,
                    ]);
                }
            }
            fs::write(&path, original).unwrap();
        }
        assert_eq!(run_bench(&directory, "cluster --threads 2").batch_digest, expected_digest);
        assert!(read_store_stats(&directory).disk_errors > 0);
    }
}

#[test]
fn cache_converges_after_the_seed_distribution_shifts() {
    let directory = generate_dataset();
    let workload =
        Workload { fanouts: vec![Fanout::AtMost(5); 2], batch_size: 64, ..Workload::default() };
    let settings = Settings {
        storage: StorageOptions { dram: "16MiB".parse().ok(), ..Default::default() },
        workload: Some(workload.clone()),
        ..Settings::default()
    };
    let graph = Graph::from_source(
        DataSource::open(&directory.path("dataset")).unwrap(),
        StoreChoice::None,
        &settings,
    )
    .unwrap();
    let spec = BatchSpec::new(
        workload.fanouts,
        vec![(graph.column(Role::Features).unwrap().0, Extent::AllNodes)],
    );
    let plan = Plan::new((50_000..53_000).map(NodeId).collect(), 64, 0).unwrap();
    let run_epoch = |epoch_index| {
        let before = graph.engine().get_stats();
        for batch in
            Loader::new(&graph, spec.clone(), plan.epoch(epoch_index), Prefetch::with_threads(1))
                .unwrap()
        {
            batch.unwrap();
            std::thread::sleep(Duration::from_millis(2));
        }
        let after = graph.engine().get_stats();
        let hits = after.rows.dram - before.rows.dram;
        let misses = after.rows.window + after.rows.disk - before.rows.window - before.rows.disk;
        (hits as f64 / (hits + misses) as f64, after.migrations - before.migrations)
    };
    let epochs = Vec::from_iter((0..40).map(run_epoch));
    let stable_epoch_count = epochs[20..].iter().filter(|(_, migrations)| *migrations == 0).count();
    assert!(
        epochs[39].0 > epochs[0].0 + 0.1 && epochs[39].0 > 0.75 && stable_epoch_count >= 15,
        "{epochs:?}"
    );
}

#[test]
fn priority_policy_misses_between_belady_and_lru() {
    let arguments = format!("policies dataset --cache 6MiB {BATCH_OPTIONS} --epochs 2 --json");
    let report: PolicyReport = run_bpb(generate_dataset(), &arguments).parse_report();
    let count_misses = |policy: &str| report.get_miss_count(policy, 1);
    assert!(
        count_misses("belady") < count_misses("priority")
            && count_misses("priority") < count_misses("lru")
            && count_misses("lru") <= count_misses("fifo"),
        "{report:?}"
    );
}

#[test]
fn metrics_endpoint_serves_health_and_counters() {
    let directory = generate_dataset();
    let stores = TestCluster::init(&directory, "cluster", 1);
    let address = TcpListener::bind((stores.addresses[0].split(':').next().unwrap(), 0))
        .unwrap()
        .local_addr()
        .unwrap();
    let _store = start_store(&stores, 0, &format!("--dram 16MiB --metrics {address}"));
    let send_request = |request: &str| {
        let mut stream = TcpStream::connect(address).unwrap();
        let mut reply = String::new();
        stream.write_all(format!("{request} HTTP/1.1\r\nHost: store\r\n\r\n").as_bytes()).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply
    };
    assert!(
        send_request("GET /health").starts_with("HTTP/1.1 200")
            && send_request("GET /other").starts_with("HTTP/1.1 404")
            && send_request("no request").starts_with("HTTP/1.1 400")
    );
    run_bench(&directory, "cluster --threads 2");
    let text = send_request("GET /metrics");
    let get_metric = |name: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok())
            .unwrap_or_else(|| panic!("no {name} in {text}"))
    };
    assert!(
        get_metric("bpb_batch_latency_seconds_count") >= 153.0
            && get_metric("bpb_disk_queue_depth") >= 0.0
            && get_metric("bpb_migrations_total") >= 0.0
    );
    for name in [
        r#"bpb_hits_total{kind="rows",tier="dram"}"#,
        r#"bpb_hits_total{kind="lists",tier="window"}"#,
        "bpb_disk_bytes_total",
        r#"bpb_memory_bytes{use="cache"}"#,
    ] {
        assert!(get_metric(name) > 0.0, "{name}");
    }
    assert!(
        run_bpb(&directory, "inspect cluster").assert_success().stdout.contains("% read ahead")
    );
}

#[test]
fn concurrent_loaders_get_correct_batches_beside_a_paused_one() {
    let directory = generate_dataset();
    let open_graph = |dram: &str| {
        let storage = StorageOptions { dram: dram.parse().ok(), ..Default::default() };
        Graph::from_source(
            DataSource::open(&directory.path("dataset")).unwrap(),
            StoreChoice::None,
            &Settings { storage, ..Settings::default() },
        )
        .unwrap()
    };
    let resident = open_graph("4GiB");
    let tiered = open_graph("24MiB");
    let spec = BatchSpec::new(
        vec![Fanout::AtMost(5); 2],
        vec![(tiered.column(Role::Features).unwrap().0, Extent::AllNodes)],
    );
    let plan = Plan::new(tiered.list_training_or_all_nodes().unwrap(), 64, 0).unwrap();
    let load_features = |graph| {
        Loader::new(graph, spec.clone(), plan.epoch(0), Prefetch::with_threads(1))
            .unwrap()
            .map(|batch| batch.unwrap().column::<f32>(0).to_vec())
    };
    let mut paused = load_features(&tiered);
    paused.nth(40);
    assert!(
        load_features(&tiered)
            .zip(load_features(&tiered))
            .zip(load_features(&resident))
            .all(|((a, b), expected)| a == expected && b == expected)
    );
    assert!(paused.eq(load_features(&resident).skip(41)));
}

#[test]
fn dependent_labor_sampling_reduces_cache_misses() {
    let directory = generate_dataset();
    let count_misses = |dependency: u32| {
        let options = format!(
            "--cache 6MiB {BATCH_OPTIONS} --epochs 2 --sampler labor --dependency {dependency}"
        );
        let report: PolicyReport =
            run_bpb(&directory, &format!("policies dataset {options} --json")).parse_report();
        report.get_miss_count("priority", 1)
    };
    let independent = count_misses(1);
    let dependent = count_misses(4096);
    assert!(
        dependent * 10 < independent * 9,
        "{dependent} misses, {independent} with independent batches"
    );
}

#[test]
fn every_sampling_mode_gives_the_same_batches_from_any_storage() {
    let directory = generate_dataset();
    let stores = TestCluster::init(&directory, "cluster", 2);
    let _running = [start_store(&stores, 0, "--dram 20MiB"), start_store(&stores, 1, "")];
    let mut digests = std::collections::HashSet::new();
    for options in [
        "--batching balanced",
        "--order proximity",
        "--sampler labor --batching balanced",
        "--sampler block --block-nodes 2000",
        "--batch-memory 150KiB",
    ] {
        let compute_digest =
            |source| run_bench(&directory, &format!("{source} {options} --threads 2")).batch_digest;
        let resident = compute_digest("dataset");
        for source in ["dataset --dram 16MiB", "cluster --store 0", "cluster --store none"] {
            assert_eq!(compute_digest(source), resident, "{source} {options}");
        }
        assert!(digests.insert(resident), "{options} repeats another mode's digest");
    }
}
