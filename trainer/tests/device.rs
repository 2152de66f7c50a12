//! Training through the device pipeline, as real processes, against the CPU's own kernels, which
//! `dense.rs` compares with the textbook models. The device is the emulator, or a GPU under `make test-gpu`.

mod report;

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use bpb_tests::{
    Fixture, Process, ReferenceGraph, TestCluster, TestDirectory, define_data_test,
    get_test_data_path, is_gpu_required, run_bpb, run_trainer, start_ranks_with_environment,
    wait_for_all, write_npy,
};
use report::TrainReport;
use rustix::process::Signal;
use tch::Tensor;

const JOB: &str = "--hidden 16 --batch-size 40 --max-steps 14 --threads 2 --no-eval --json";
const REFERENCE: &str = "--device cpu --kernels fused";

/// Returns the flags with which GraphSAGE and GCN steps are captured, in `f32`.
fn get_device_flags() -> String {
    format!(
        "--device {} --kernels portable --precision f32",
        if is_gpu_required() { "cuda" } else { "cpu" }
    )
}

fn create_fixture() -> Fixture {
    Fixture::new(ReferenceGraph::random(3000, 12, 5))
}

fn train_on_device(directory: impl AsRef<Path>, arguments: &str) -> TrainReport {
    TrainReport::parse(run_trainer(directory, &format!("{JOB} {} {arguments}", get_device_flags())))
}

fn train_reference(directory: impl AsRef<Path>, arguments: &str) -> TrainReport {
    TrainReport::parse(run_trainer(directory, &format!("{JOB} {arguments} {REFERENCE}")))
}

#[track_caller]
fn assert_same_weights(actual: &TrainReport, expected: &TrainReport, context: &str) {
    assert_eq!(actual.weights_digest, expected.weights_digest, "{context}");
}

#[track_caller]
fn assert_same_training(actual: &TrainReport, expected: &TrainReport, context: &str) {
    let get_sizes = |report: &TrainReport| (report.rows_per_batch, report.rows_max, report.steps);
    assert_eq!(get_sizes(actual), get_sizes(expected), "{context}");
    let [actual, expected] = [actual, expected].map(|report| report.last_loss);
    assert!(
        (actual - expected).abs() < 2e-3 * expected,
        "{actual}, not {expected}, with {context}"
    );
}

/// Compares every tensor of the checkpoints after three steps. Adam's first moments are sums of the
/// gradients, so this checks those and the update. Returns the device run's summary.
#[track_caller]
fn assert_same_checkpoint(
    directory: impl AsRef<Path>,
    job: &str,
    device_flags: &str,
    tolerance: f64,
) -> TrainReport {
    let directory = directory.as_ref();
    let job = format!("{job} --max-steps 3 --lr 0.00001 --weight-decay 0.001 --overwrite");
    train_reference(directory, &format!("{job} --out expected"));
    let summary = train_on_device(directory, &format!("{job} {device_flags} --out actual"));
    let [actual, expected] = ["actual", "expected"].map(|name| {
        let tensors = Tensor::read_safetensors(directory.join(name).join("checkpoint.safetensors"));
        HashMap::<_, _>::from_iter(tensors.unwrap())
    });
    assert!(expected.keys().any(|name| name.starts_with("exp_avg.")));
    for (name, expected) in expected {
        let error = (&actual[&name] - &expected).norm().double_value(&[]);
        let norm = expected.norm().double_value(&[]);
        assert!(
            error <= tolerance * norm + 1e-6,
            "{name} is off by {error} in {norm}, with {job} {device_flags}"
        );
    }
    summary
}

#[test]
fn captured_steps_give_the_reference_gradients_for_every_model() {
    let fixture = create_fixture();
    for model in ["sage", "gcn"] {
        for design in [
            "--fanouts 5",
            "--fanouts 4,3,2 --hidden 21 --input-dropout 0.3",
            "--fanouts=-1,-1 --norm --dropout 0 --batch-size 700",
            "--fanouts 3,0,3 --hidden 12 --residual --input-dropout 0.2",
            "--fanouts 3,3,2,2 --hidden 70 --norm --residual",
        ] {
            assert_same_checkpoint(
                &fixture,
                &format!("dataset --model {model} {design}"),
                "--device-cache 16MiB --device-share 1",
                2e-4,
            );
        }
    }
}

#[test]
fn captured_steps_give_the_reference_gradients_for_every_dtype_and_label() {
    let fixture = Fixture::new(ReferenceGraph::random(1000, 7, 3));
    for dtype in ["f16", "bf16", "int8"] {
        run_bpb(&fixture, &format!("ingest {dtype} --from input --dtype {dtype}")).assert_success();
        assert_same_checkpoint(
            &fixture,
            &format!("{dtype} --model gcn --fanouts 4,3"),
            "--device-cache 8KiB",
            2e-4,
        );
    }
    let values = Vec::from_iter(
        (0..2000).map(|index| if index % 7 == 0 { f32::NAN } else { index as f32 / 8.0 }),
    );
    write_npy(fixture.path("input/labels.npy"), &[1000, 2], &values);
    run_bpb(&fixture, "ingest values --from input").assert_success();
    write_npy(
        fixture.path("input/labels.npy"),
        &[1000, 3],
        &Vec::from_iter((0..3000i64).map(|index| index % 5 % 2)),
    );
    run_bpb(&fixture, "ingest flags --from input").assert_success();
    for (dataset, target) in [("values", "2 numbers"), ("flags", "any of 3 classes")] {
        assert!(
            run_trainer(&fixture, &format!("{dataset} {JOB} --max-steps 1"))
                .assert_success()
                .stderr
                .contains(target)
        );
        assert_same_checkpoint(&fixture, &format!("{dataset} --fanouts 4,3"), "", 2e-4);
    }
}

#[test]
fn lower_precisions_are_near_f32_and_bf16_halves_the_activations() {
    let directory = TestDirectory::with_generated_dataset(20_000);
    for model in ["sage", "gcn --norm --residual"] {
        let job = format!("dataset --model {model} --fanouts 10,5,2 --hidden 128 --batch-size 128");
        let run = |precision, tolerance| {
            assert_same_checkpoint(
                &directory,
                &job,
                &format!("--device-cache 64MiB --device-share 1 --precision {precision}"),
                tolerance,
            )
        };
        let auto = run("auto", 0.03);
        let bf16 = run("bf16", 0.1);
        assert_eq!(auto.precision, if is_gpu_required() { "tf32" } else { "f32" });
        assert_ne!(auto.weights_digest, bf16.weights_digest);
        assert!(bf16.peak_step_mb < 0.7 * auto.peak_step_mb, "{bf16:?}, {auto:?}");
    }
}

#[test]
fn every_cache_size_and_sampling_side_trains_the_same_weights() {
    let fixture = create_fixture();
    let job = "dataset --fanouts 4,3,2";
    let first = train_on_device(&fixture, job);
    assert_same_training(&first, &train_reference(&fixture, job), job);
    let mut hit_rates = Vec::new();
    for kibibytes in [0, 8, 48, 16384] {
        for (fraction, pinned) in [(0.0, false), (0.5, true), (1.0, kibibytes != 48)] {
            let flags = format!(
                "{job} --device-cache {kibibytes}KiB --device-share {fraction} --pinned {pinned}"
            );
            let summary = train_on_device(&fixture, &flags);
            assert_same_weights(&summary, &first, &flags);
            assert_same_training(&summary, &first, &flags);
            let report = summary.get_device_loader();
            assert!((report.device_share - fraction).abs() < 0.15, "{report:?}");
            let cache_mb = report.row_cache_mb + report.list_cache_mb;
            assert!(1024.0 * cache_mb <= f64::from(kibibytes) + 0.2, "{report:?}");
            hit_rates.extend((fraction == 0.0).then_some(report.row_hit_rate));
        }
    }
    assert!(
        hit_rates.is_sorted_by(|earlier, later| earlier < later) && hit_rates[3] == 1.0,
        "{hit_rates:?}"
    );
    let mixed = train_on_device(
        &fixture,
        &format!("{job} --device-cache 64KiB --device-share 1 --list-share 0.6"),
    );
    for hit_rate in
        [mixed.get_device_loader().list_hit_rate, mixed.get_device_loader().row_hit_rate]
    {
        assert!((0.05..0.95).contains(&hit_rate), "{mixed:?}");
    }
}

#[test]
fn cpu_kernels_train_the_same_weights_from_the_emulated_pipeline() {
    let fixture = create_fixture();
    for job in ["dataset --fanouts 4,3 --input-dropout 0.3", "dataset --fanouts 4,3 --model gcn"] {
        let emulated =
            train_reference(&fixture, &format!("{job} --device-cache 48KiB --device-share 0.5"));
        assert!(emulated.get_device_loader().row_hit_rate > 0.0);
        assert_same_weights(&emulated, &train_reference(&fixture, job), job);
    }
}

#[test]
fn attention_and_host_only_samplers_use_the_cache_too() {
    let fixture = create_fixture();
    for (job, device_flags) in [
        ("--fanouts 100,1 --model gat --input-dropout 0.3", "--device-share 0.7 --list-share 0.9"),
        ("--fanouts 4,4 --sampler labor", ""),
        ("--fanouts 4,4 --sampler block --block-nodes 600", ""),
    ] {
        let summary = train_on_device(
            &fixture,
            &format!("dataset {job} --device-cache 100KiB {device_flags}"),
        );
        assert_same_training(&summary, &train_reference(&fixture, &format!("dataset {job}")), job);
        assert!(summary.get_device_loader().row_hit_rate > 0.0);
    }
    let flags = get_device_flags();
    run_trainer(&fixture, &format!("dataset {JOB} --sampler labor --device-share 0.5 {flags}"))
        .assert_error_contains(&["the device samples only uniformly"]);
    run_trainer(&fixture, &format!("dataset {JOB} --device-cache 900TiB {flags}"))
        .assert_error_contains(&["--device-cache is", "free"]);
}

#[test]
fn stores_send_only_the_rows_that_the_device_lacks() {
    let fixture = create_fixture();
    let stores = TestCluster::init_with(&fixture, "cluster", 2, "--replicas 0").start_stores("");
    let expected = train_on_device(&fixture, "dataset --fanouts 4,3");
    let count_remote_rows = |size: &str| {
        let graph = bpb_client::Graph::open(&stores.config_path(), Default::default()).unwrap();
        let earlier_count = graph.fetch_builder_stats().traffic.remote_rows;
        let job =
            format!("cluster --fanouts 4,3 --device-share 0 --pinned false --device-cache {size}");
        assert_same_weights(&train_on_device(&fixture, &job), &expected, &job);
        graph.fetch_builder_stats().traffic.remote_rows - earlier_count
    };
    let [uncached, cached] = ["0", "16MiB"].map(count_remote_rows);
    assert!(10 * cached < uncached, "{cached} of {uncached}");
}

#[test]
fn steady_step_has_two_launches_and_no_allocation_or_synchronization() {
    let directory = TestDirectory::with_generated_dataset(20_000);
    for (model, size) in [("sage", "64MiB"), ("gcn --norm --residual", "64MiB"), ("sage", "1MiB")] {
        let job =
            format!("dataset --model {model} --fanouts 5,4 --device-cache {size} --device-share 1");
        let [short, long] = [10, 40]
            .map(|steps| train_on_device(&directory, &format!("{job} --max-steps {steps}")));
        let [short_stats, long_stats] = [&short, &long].map(TrainReport::get_device_loader);
        let increases = [
            long_stats.launches - short_stats.launches,
            long_stats.allocations - short_stats.allocations,
            long_stats.synchronizations - short_stats.synchronizations,
        ];
        assert_eq!(increases, [60.0, 0.0, 0.0], "{job}: {long:?}");
        assert!(long.step_memory_cv < 1e-6, "{long:?}");
    }
}

/// The hub is in one batch of each epoch, which is then far larger than the others.
const OVERFLOWING_JOB: &str = "dataset --fanouts=-1,2 --batching count --batch-size 10 --max-steps 160 --device-cache 16MiB --device-share 1";

#[test]
fn oversized_batches_are_complete_and_resuming_around_them_is_exact() {
    let fixture = create_fixture();
    let job = OVERFLOWING_JOB;
    let unbroken = train_on_device(&fixture, job);
    assert!(unbroken.get_device_loader().overflows > 0.0, "{unbroken:?}");
    assert_same_training(&unbroken, &train_reference(&fixture, job), job);
    for steps in [5, 145] {
        train_on_device(
            &fixture,
            &format!("{job} --out run --overwrite --max-steps {steps} --checkpoint-every 4"),
        );
        let resumed = train_on_device(&fixture, &format!("{job} --out run --resume"));
        assert_eq!(resumed.resumed_from_step, Some(steps));
        assert_same_weights(&resumed, &unbroken, job);
    }
}

#[test]
fn batch_that_exceeds_the_memory_limit_in_blocks_is_split_by_the_host() {
    // The hub's rows fit the limit once, but not in each of the two slots that unsplit batches have.
    const LIMIT_MB: f64 = 1.7;
    let fixture = Fixture::new(ReferenceGraph::random(3000, 100, 5));
    let job = format!("{OVERFLOWING_JOB} --model gcn --device-cache 0");
    let limited = train_on_device(&fixture, &format!("{job} --batch-memory {LIMIT_MB}MiB"));
    assert!(limited.peak_step_mb <= LIMIT_MB, "{limited:?}");
    assert!((0.98..1.0).contains(&limited.get_device_loader().device_share), "{limited:?}");
    assert_same_training(&limited, &train_on_device(&fixture, &job), &job);
}

#[test]
fn batch_memory_limit_holds_on_the_device() {
    let directory = TestDirectory::with_generated_dataset(20_000);
    for (model, fraction, is_split) in [
        ("sage", 0.67, false),
        ("gcn --norm --residual", 0.67, false),
        ("sage", 0.15, true),
        ("gat", 0.5, true),
    ] {
        let job = format!("dataset --model {model} --hidden 64 --fanouts 5,8,3 --batch-size 256");
        let flags = "--device-cache 64MiB --device-share 1";
        let unsplit = train_on_device(&directory, &format!("{job} {flags} --max-steps 3"));
        let limit_mb = fraction * unsplit.peak_step_mb;
        assert!(unsplit.peak_device_mb.unwrap() >= unsplit.peak_step_mb);
        let flags = format!("{flags} --batch-memory {}KiB", (1024.0 * limit_mb) as u64);
        let limited = assert_same_checkpoint(&directory, &job, &flags, 1e-3);
        let min_mb = if model == "gat" { 0.0 } else { 0.5 * limit_mb };
        assert!((min_mb..=limit_mb).contains(&limited.peak_step_mb), "{limit_mb}: {limited:?}");
        assert_eq!(limited.parts_per_batch >= 2.0, is_split, "{limited:?}");
    }
    run_trainer(&directory, &format!("dataset {JOB} {} --batch-memory 20KiB", get_device_flags()))
        .assert_error_contains(&["alone needs"]);
}

define_data_test!(
    fn cora_reaches_the_reference_accuracy() {
        let cora = get_test_data_path("cora");
        let directory = TestDirectory::default();
        directory.ingest(&format!("--from {}", cora.display())).assert_success();
        let job =
            "dataset --hidden 32 --fanouts 10,10 --batch-size 70 --epochs 20 --threads 2 --json";
        let get_accuracy = |flags: &str| {
            TrainReport::parse(run_trainer(&directory, &format!("{job} {flags}")))
                .test_accuracy
                .unwrap()
        };
        let expected = get_accuracy(REFERENCE);
        let actual = get_accuracy(&format!("{} --precision auto", get_device_flags()));
        assert!(expected > 0.75 && (actual - expected).abs() <= 0.005, "{actual}, not {expected}");
    }
);

/// On a GPU, NCCL takes ranks that claim to be on different hosts for having one each.
fn start_with_nccl(directory: &Path, count: usize, arguments: &str) -> Vec<Process> {
    let library = directory.join("nccl.so");
    let variables = if is_gpu_required() {
        "NCCL_HOSTID=host{rank} NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 LOCAL_RANK={rank} LOCAL_WORLD_SIZE=4".into()
    } else {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nccl.cpp");
        let compile = || {
            Command::new("c++")
                .args(["-std=c++17", "-shared", "-fPIC", source, "-o"])
                .arg(&library)
                .status()
        };
        assert!(library.exists() || compile().unwrap().success());
        format!("LD_PRELOAD={}", library.display())
    };
    start_ranks_with_environment(
        &variables,
        "bpb-train",
        directory,
        0..count,
        count,
        &format!("{arguments} --exchange nccl {}", get_device_flags()),
    )
}

#[test]
fn nccl_carries_gradients_and_halos_as_quic_does() {
    let mut graph = ReferenceGraph::random(2000, 6, 5);
    for label in graph.labels.iter_mut() {
        *label = label.abs();
    }
    // A rank has no seed in the last step of each epoch.
    graph.splits = [0..4, 4..50, 50..90].map(Vec::from_iter);
    let fixture = Fixture::new(graph);
    for job in [
        "--fanouts 5,5 --batch-size 1",
        "--full-batch --layers 3 --balance false",
        "--full-batch --model gat --pipeline false --balance false",
    ] {
        let job = format!("dataset {job} --hidden 8 --epochs 3 --threads 1 --json");
        let over_quic = format!("{job} --exchange quic --kernels portable --device cpu");
        let expected = TrainReport::parse(
            wait_for_all(start_ranks_with_environment(
                "",
                "bpb-train",
                &fixture,
                0..3,
                3,
                &over_quic,
            ))
            .remove(0),
        );
        let outcome = wait_for_all(start_with_nccl(fixture.as_ref(), 3, &job)).remove(0);
        assert!(
            is_gpu_required() || outcome.stderr.contains("the stand-in has joined"),
            "{}",
            outcome.stderr
        );
        let summary = TrainReport::parse(outcome);
        assert_same_training(&summary, &expected, &job);
        if !is_gpu_required() {
            assert_same_weights(&summary, &expected, &job);
        }
    }
}

#[test]
fn dead_rank_stops_the_others_inside_nccl() {
    let fixture = create_fixture();
    let mut ranks = start_with_nccl(
        fixture.as_ref(),
        2,
        "dataset --hidden 8 --fanouts 3 --epochs 100000 --no-eval --threads 1",
    );
    ranks[0].wait_for_output("epoch 2");
    ranks[1].send_signal(Signal::KILL);
    ranks.remove(0).wait_for_exit().assert_error_contains(&["rank 1"]);
}
