//! Distributed training with several ranks in one job.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use bpb_client::{Graph, Plan, Rank, StoreChoice};
use bpb_sampling::random::uniform_index;
use bpb_tests::reports::TrainingReport;
use bpb_tests::{
    Fixture, Process, ReferenceGraph, TestCluster, TestDirectory, run_bpb, run_trainer,
    start_ranks, start_ranks_with_environment, wait_for_all, write_npy,
};
use bpb_wire::{Fanout, Split};
use rustix::process::Signal;

const JOB: &str = "--hidden 32 --fanouts 5,5 --lr 0.01 --threads 1 --device cpu --json";

/// Trains on `world_size` ranks, asserts that their reports agree, and returns rank 0's.
#[track_caller]
fn train_on_ranks(
    world_size: usize,
    directory: impl AsRef<std::path::Path>,
    arguments: &str,
) -> TrainingReport {
    let ranks = wait_for_all(start_ranks(
        "bpb-train",
        directory,
        (0..world_size).rev(),
        world_size,
        arguments,
    ));
    let mut reports = Vec::from_iter(ranks.into_iter().map(|rank| rank.into_training_report()));
    let leader = reports.pop().unwrap();
    for report in &reports {
        assert_eq!(report.weights_digest, leader.weights_digest);
        assert_eq!(report.steps, leader.steps);
        assert_eq!(report.last_loss, leader.last_loss);
        for key in ["valid_accuracy", "test_accuracy"] {
            assert_eq!(report.get_metric(key), leader.get_metric(key), "{key}");
        }
    }
    leader
}

fn create_fixture_with_splits(node_count: usize, sizes: [i64; 3]) -> Fixture {
    let mut reference = ReferenceGraph::random(node_count, 7, 3);
    for label in reference.labels.iter_mut() {
        *label = label.abs();
    }
    let [train, valid, test] = sizes;
    reference.splits =
        [0..train, train..train + valid, train + valid..train + valid + test].map(Vec::from_iter);
    Fixture::new(reference)
}

#[test]
fn ranks_partition_the_seeds_by_locality_in_equal_step_counts() {
    let fixture = create_fixture_with_splits(9000, [4097, 3, 100]);
    let stores = TestCluster::start(&fixture, "cluster", 4);
    let graph = Graph::open(&stores.config_path(), StoreChoice::None).unwrap();
    let seeds = graph.split(Split::Train).unwrap();
    let node_map = graph.node_map();
    let owners = graph.get_partition_owners().0;
    for (world_size, step_count, is_balanced) in
        [(4, 2, false), (4, 2, true), (3, 2, true), (8, 1, false)]
    {
        let mut visited_seeds = Vec::new();
        let mut local_seed_count = 0;
        for index in 0..world_size {
            let mut plan = Plan::new(seeds.clone(), 1024, 0).unwrap();
            let rank = Rank { index, count: world_size };
            if is_balanced {
                plan = plan.balanced(
                    &graph,
                    &bpb_wire::BatchSpec::new(vec![Fanout::AtMost(5); 2], vec![]),
                );
            }
            let epoch = Vec::from_iter(
                plan.shard_by_locality(&graph, rank).unwrap().epoch(1).map(Result::unwrap),
            );
            assert_eq!(epoch.len(), step_count);
            for seed in epoch.into_iter().flat_map(|step| step.seeds) {
                local_seed_count += usize::from(
                    rank.get_preferred_stores(4).contains(&owners[node_map.get_partition(seed)]),
                );
                visited_seeds.push(seed);
            }
        }
        visited_seeds.sort_unstable();
        assert_eq!(visited_seeds, seeds);
        assert!(
            local_seed_count * 100 > seeds.len() * if world_size == 3 { 70 } else { 90 },
            "{local_seed_count} local seeds on {world_size} ranks"
        );
    }
    let report = train_on_ranks(4, &fixture, &format!("cluster {JOB} --epochs 2"));
    assert_eq!(report.steps, 4);
}

#[test]
fn four_ranks_match_one_rank_even_with_fewer_nodes_than_ranks() {
    // With three training nodes, one rank has no seed and one store owns no seed.
    for sizes in [[300, 3, 200], [3, 3, 1]] {
        let fixture = create_fixture_with_splits(600, sizes);
        let _stores = TestCluster::start(&fixture, "cluster", 4);
        for model in ["sage --norm", "gcn", "gat"] {
            let job = format!(
                "--model {model} --fanouts=-1,-1 --hidden 8 --epochs 4 --threads 1 --device cpu --json"
            );
            let single_rank =
                run_trainer(&fixture, &format!("dataset {job}")).into_training_report();
            let four_ranks = train_on_ranks(4, &fixture, &format!("cluster {job}"));
            let losses = [&single_rank, &four_ranks].map(|report| report.last_loss);
            assert!((losses[0] - losses[1]).abs() < 1e-4 * losses[0], "{model}: {losses:?}");
            assert_eq!(four_ranks.steps, single_rank.steps, "{model}");
            for key in ["best_epoch", "valid_accuracy", "test_accuracy"] {
                assert_eq!(
                    four_ranks.get_metric(key),
                    single_rank.get_metric(key),
                    "{model}: {key}"
                );
            }
        }
    }
}

#[test]
fn four_ranks_match_one_rank_in_accuracy_and_predictions() {
    let directory = TestDirectory::with_generated_dataset(20_000);
    let _stores = TestCluster::start(&directory, "cluster", 4);
    let job = format!("cluster {JOB} --epochs 10");
    let [single_rank, four_ranks] = [
        run_trainer(&directory, &format!("{job} --batch-size 200")).into_training_report(),
        train_on_ranks(4, &directory, &format!("{job} --batch-size 50 --out run")),
    ]
    .map(|report| report.get_metric("test_accuracy"));
    assert!(
        single_rank > 0.85 && (single_rank - four_ranks).abs() < 0.01,
        "{four_ranks} on four ranks, {single_rank} on one"
    );

    let predict = "predict cluster --model-dir run --logits --output";
    run_trainer(&directory, &format!("{predict} one.csv")).assert_success();
    let ranks = start_ranks("bpb-train", &directory, 0..4, 4, &format!("{predict} four.csv"));
    for rank in wait_for_all(ranks) {
        drop(rank.assert_success());
    }
    let [single_rank, four_ranks] = ["one.csv", "four.csv"].map(|name| {
        let text = fs::read_to_string(directory.path(name)).unwrap();
        let cells = text.lines().skip(1).flat_map(|line| line.split(','));
        Vec::from_iter(cells.map(|cell| cell.parse::<f64>().unwrap()))
    });
    assert!(single_rank.len() == four_ranks.len() && single_rank.len() > 16 * 20_000);
    assert!(
        single_rank
            .iter()
            .zip(&four_ranks)
            .all(|(single_rank, four_ranks)| (single_rank - four_ranks).abs() < 1e-4)
    );
}

#[test]
fn run_resumes_exactly_after_a_rank_is_killed() {
    let directory = TestDirectory::with_generated_dataset(6000);
    let job = format!("dataset {JOB} --batch-size 20");
    for (victim, signal) in [(2, Signal::KILL), (0, Signal::TERM)] {
        let endless_job =
            format!("{job} --epochs 100000 --out run --overwrite --checkpoint-every 7");
        let mut ranks = start_ranks("bpb-train", &directory, 0..3, 3, &endless_job);
        ranks[0].wait_for_output("epoch 1:");
        let victim_process = ranks.remove(victim);
        let kill_time = Instant::now();
        victim_process.send_signal(signal);
        for rank in wait_for_all(ranks) {
            rank.assert_error_contains(&[&format!("rank {victim} at")]);
        }
        assert!(kill_time.elapsed() < Duration::from_secs(30), "{:?}", kill_time.elapsed());
        victim_process.wait_for_exit();

        run_trainer(&directory, "--out run --resume").assert_error_contains(&["WORLD_SIZE"]);
        let saved_step =
            train_on_ranks(3, &directory, &format!("{job} --out run --resume --max-steps 1")).steps;
        let limited_job = format!("{job} --max-steps {}", saved_step + 30);
        let resumed = train_on_ranks(3, &directory, &format!("{limited_job} --out run --resume"));
        assert!(saved_step >= 20 && resumed.resumed_from_step == Some(saved_step), "{resumed:?}");
        assert_eq!(
            resumed.weights_digest,
            train_on_ranks(3, &directory, &limited_job).weights_digest
        );
    }
}

#[test]
fn missing_or_mismatched_ranks_are_named_in_the_error() {
    let directory = TestDirectory::with_generated_dataset(6000);
    let assert_all_fail = |ranks: &[usize], world_size, options: &str, fragments: &[&str]| {
        let job = format!("dataset {JOB} --start-timeout 5 {options}");
        let ranks = start_ranks("bpb-train", &directory, ranks.iter().copied(), world_size, &job);
        for rank in wait_for_all(ranks) {
            rank.assert_error_contains(fragments);
        }
    };
    assert_all_fail(&[0], 3, "", &["rank 1, rank 2 did not join"]);
    assert_all_fail(&[1], 2, "", &["rank 0 at", "no answer"]);
    assert_all_fail(&[0, 1], 2, "--seed {rank}", &["seed is", "the same options"]);
    assert_all_fail(&[2], 2, "", &["RANK below WORLD_SIZE"]);
}

#[test]
fn bench_ranks_load_different_batches() {
    let directory = TestDirectory::with_generated_dataset(6000);
    let outputs = wait_for_all(start_ranks(
        "bpb",
        &directory,
        0..2,
        2,
        "bench dataset --batches 2 --digest --json",
    ));
    let digests =
        Vec::from_iter(outputs.into_iter().map(|output| output.into_bench_report().batch_digest));
    assert_ne!(digests[0], digests[1]);
    assert_ne!(
        digests[0],
        run_bpb(&directory, "bench dataset --batches 2 --digest --json")
            .into_bench_report()
            .batch_digest
    );
}

#[test]
fn evaluation_of_100_binary_labels_is_exact_within_inference_memory() {
    const NODE_COUNT: usize = 120_000;
    const LABEL_COUNT: usize = 100;
    const BUDGET_MIB: f64 = 64.0;
    let mut graph = ReferenceGraph::random(NODE_COUNT, 4, 1);
    graph.edges.truncate(NODE_COUNT);
    graph.splits = [0..100, 100..110_000, 110_000..NODE_COUNT as i64].map(Vec::from_iter);
    let directory = TestDirectory::default();
    graph.write_arrays(&directory.path("input"));
    let labels = (0..NODE_COUNT * LABEL_COUNT).map(|index| uniform_index(1, index as u64, 2) as u8);
    let shape = [NODE_COUNT, LABEL_COUNT];
    write_npy(directory.path("input/labels.npy"), &shape, &Vec::from_iter(labels));
    directory.ingest("--from input").assert_success();

    let job = "dataset --hidden 8 --fanouts 2 --max-steps 1 --threads 1 --device cpu --json";
    let mut aucs = Vec::new();
    for rank_count in [1, 2] {
        let run_ranks = |arguments: &str| {
            let arguments = format!("{job} --lr 0 {arguments}");
            let ranks = start_ranks("bpb-train", &directory, 0..rank_count, rank_count, &arguments);
            Vec::from_iter(wait_for_all(ranks).into_iter().map(|rank| rank.into_training_report()))
        };
        let baselines = run_ranks("--no-eval");
        let capped = run_ranks(&format!("--inference-memory {BUDGET_MIB}MiB"));
        for (baseline, capped) in baselines.iter().zip(&capped) {
            let [baseline_mib, peak_mib] = [baseline, capped].map(|report| report.peak_rss_mb);
            eprintln!("{rank_count} ranks: {peak_mib} MiB, and {baseline_mib} without evaluation");
            assert!(peak_mib < baseline_mib + BUDGET_MIB);
            aucs.push([capped.get_metric("valid_auc"), capped.get_metric("test_auc")]);
        }
    }
    let in_memory = run_trainer(&directory, &format!("{job} --lr 0")).into_training_report();
    assert!((in_memory.get_metric("valid_auc") - 0.5).abs() < 0.01, "{in_memory:?}");
    assert_eq!(
        aucs,
        vec![[in_memory.get_metric("valid_auc"), in_memory.get_metric("test_auc")]; 3]
    );
}

#[test]
fn asynchronous_nccl_error_stops_all_ranks() {
    let fixture = Fixture::small();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../trainer/tests/nccl.cpp");
    let library = fixture.path("nccl.so");
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-shared", "-fPIC", source, "-o"]).arg(&library);
    assert!(compiler.status().unwrap().success());
    let variables = format!("LD_PRELOAD={}", library.display());
    let job =
        format!("dataset {JOB} --epochs 1000000 --no-eval --exchange nccl --kernels portable");
    let mut ranks = start_ranks_with_environment(&variables, "bpb-train", &fixture, 0..2, 2, &job);
    ranks[0].wait_for_output("epoch 2");
    fixture.directory.write("async-error-1", "");
    let failed = ranks.remove(1).wait_for_exit();
    failed.assert_error_contains(&[
        "asynchronous error",
        "remote process",
        "the communicator was aborted",
    ]);
    ranks.remove(0).wait_for_exit().assert_error_contains(&["rank 1", "asynchronous error"]);
}

/// Runs three ranks in new namespaces. Ranks 0 and 1 share a host whose own name resolves to
/// 127.0.1.1. On the other host, that name is first unknown, then stale, and then correct.
const TWO_HOSTS_SCRIPT: &str = r#"
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
export WORLD_SIZE=3 MASTER_ADDR=leader MASTER_PORT=29500 BPB_SECRET=secret
echo 'hosts: files' > nsswitch.conf
mount --bind nsswitch.conf /etc/nsswitch.conf
echo '127.0.1.1 leader' > first-hosts
mount --bind first-hosts /etc/hosts
: > second-hosts
ip link set lo up
ip link add name first type veth peer name second
ip address add 10.0.0.1/24 dev first
ip link set first up
RANK=2 unshare --net --mount sh -ec '
    mount --bind second-hosts /etc/hosts
    touch has-namespace
    until ip link set second up 2> /dev/null; do sleep 0.1; done
    ip address add 10.0.0.2/24 dev second
    exec "$@"' sh "$@" &
remote=$!
until [ -e has-namespace ]; do sleep 0.1; done
ip link set second netns $remote
RANK=1 "$@" &
sibling=$!
RANK=0 "$@" &
leader=$!
sleep 2
echo '10.0.0.99 leader' > second-hosts
# The remote rank has used the stale address once it has a neighbor entry for it.
until grep -q 10.0.0.99 /proc/$remote/net/arp; do sleep 0.1; done
echo '10.0.0.1 leader' > second-hosts
wait $remote
wait $sibling
wait $leader
"#;

#[test]
fn ranks_reach_a_leader_whose_name_resolves_late_or_to_loopback() {
    let fixture = Fixture::small();
    // The PID namespace ends every rank with the script.
    let unshare = "unshare --map-root-user --net --mount --pid --kill-child --mount-proc";
    let mut wrapper = Vec::from_iter(unshare.split(' '));
    wrapper.extend(["sh", "-c", TWO_HOSTS_SCRIPT, "sh"]);
    let job = format!("dataset {JOB} --max-steps 2 --start-timeout 60");
    let output =
        Process::start_with_wrapper(&wrapper, "bpb-train", fixture.as_ref(), &job).wait_for_exit();
    assert_eq!(output.assert_success().stdout.matches(r#""ranks":3"#).count(), 3);
}
