//! Full-batch training, as real processes. After one step, Adam's first moment is a tenth of the
//! gradient.

mod reference;
mod report;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bpb_tests::{
    Fixture, ReferenceGraph, TestCluster, TestDirectory, run_trainer, start_ranks, wait_for_all,
};
use bpb_trainer::model::parameters::assign_tensors;
use bpb_trainer::model::{Architecture, Model, ModelConfig};
use bpb_trainer::ops::{BackendKind, Precision, create_backend};
use reference::{WIDTH, assert_within, compute_dense_outputs, count_all_edges, list_model_configs};
use report::{TrainReport, run_ranks};
use rustix::process::Signal;
use tch::{Device, Tensor};

const COMMON_FLAGS: &str = "--threads 1 --device cpu --json";

fn train_on(
    rank_count: usize,
    directory: impl AsRef<std::path::Path>,
    arguments: &str,
) -> TrainReport {
    TrainReport::parse(run_ranks(rank_count, directory, &format!("{arguments} {COMMON_FLAGS}")))
}

fn format_flags(config: ModelConfig) -> String {
    let ModelConfig { architecture, hidden_width, head_count, has_norm, has_residual, .. } = config;
    format!(
        "--model {architecture:?} --hidden {hidden_width} --heads {head_count} --norm={has_norm} --residual={has_residual}"
    )
}

/// Returns the report and the checkpoint's tensors of one step that changes no weight.
fn run_first_step(
    fixture: &Fixture,
    ranks: usize,
    arguments: &str,
) -> (TrainReport, Vec<(String, Tensor)>) {
    let summary = train_on(
        ranks,
        fixture,
        &format!("{arguments} --lr 0 --max-steps 1 --out run --overwrite"),
    );
    (summary, Tensor::read_safetensors(fixture.path("run/checkpoint.safetensors")).unwrap())
}

#[track_caller]
fn assert_gradients(
    tensors: Vec<(String, Tensor)>,
    expected: impl Iterator<Item = (String, Tensor)>,
    context: &str,
) {
    let tensors = HashMap::<_, _>::from_iter(tensors);
    for (name, gradient) in expected {
        // A target's score shifts its whole softmax, so only the leaky ReLU gives it a gradient.
        let tolerance = if name.ends_with("att_dst") { 1e-3 } else { 1e-5 };
        assert_within(
            tolerance,
            &(&tensors[&format!("exp_avg.{name}")] * 10.0),
            &gradient,
            &format!("{context}: {name}"),
        );
    }
}

/// The graph is directed, and sparse enough that each layer leaves some nodes out.
fn create_fixture() -> Fixture {
    let mut reference_graph = ReferenceGraph::random(700, WIDTH as usize, 3);
    reference_graph.edges.truncate(2000);
    reference_graph.splits[0] = (1..90).collect();
    reference_graph.edges.push([ReferenceGraph::HUB, 7]);
    Fixture::new(reference_graph)
}

#[test]
fn loss_and_gradients_equal_the_dense_reference_on_any_number_of_ranks() {
    let fixture = create_fixture();
    let reference_graph = &fixture.reference;
    let _stores = TestCluster::start(&fixture, "cluster", 2);
    let variants = [
        (1, "dataset"),
        (4, "cluster"),
        (2, "dataset --kernels portable"),
        (2, "dataset --pipeline false"),
    ];
    let all = list_model_configs()
        .enumerate()
        .flat_map(|(index, config)| [index, index + 1].map(|flags| (config, variants[flags % 4])));
    for (config, (ranks, flags)) in all {
        let job = format!(
            "{flags} {} --full-batch --layers {} --dropout 0",
            format_flags(config),
            config.layer_count
        );
        let (summary, tensors) = run_first_step(&fixture, ranks, &job);
        let backend = create_backend(BackendKind::NativeCpu, Device::Cpu, Precision::F32);
        let model = Model::new(config, None, backend).unwrap();
        assign_tensors(model.parameters.named(), &tensors, "weights.").unwrap();
        let (outputs, parameters) =
            compute_dense_outputs(&model, &count_all_edges(reference_graph), reference_graph);
        let labels = Tensor::from_slice(&reference_graph.labels);
        let of_split = |split: usize| {
            let known = Vec::from_iter(
                reference_graph.splits[split]
                    .iter()
                    .copied()
                    .filter(|&node| reference_graph.labels[node as usize] >= 0),
            );
            [&outputs, &labels].map(|all| all.index_select(0, &Tensor::from_slice(&known)))
        };
        let [[outputs, labels], [tested, truth]] = [0, 2].map(of_split);
        let loss = outputs.cross_entropy_for_logits(&labels);
        assert_within(1e-5, &Tensor::from(summary.last_loss), &loss, &job);
        let accuracy =
            tested.argmax(1, false).eq_tensor(&truth).mean(tch::Kind::Double).double_value(&[]);
        assert!((summary.test_accuracy.unwrap() - accuracy).abs() < 1e-9, "{job}");
        assert!(summary.rows_per_batch < 690.0, "unreachable nodes are skipped");
        let names = model.parameters.named().iter().map(|(name, _)| name.clone());
        assert_gradients(
            tensors,
            names.zip(Tensor::run_backward(&[loss], &parameters, false, false)),
            &job,
        );
    }
}

#[test]
fn step_with_dropout_equals_one_batch_of_every_seed_and_neighbor() {
    let fixture = create_fixture();
    for config in list_model_configs().filter(|config| config.has_norm && config.has_residual) {
        let job = format!(
            "dataset {} --fanouts=-1,-1,-1 --dropout 0.3 --input-dropout 0.2",
            format_flags(config)
        );
        let sampled = run_first_step(&fixture, 1, &job).1;
        for kernels in ["fused", "portable"]
            .iter()
            .take(if config.architecture == Architecture::Gat { 2 } else { 1 })
        {
            let gradients = sampled.iter().filter_map(|(name, mean)| {
                Some((name.strip_prefix("exp_avg.")?.into(), mean * 10.0))
            });
            assert_gradients(
                run_first_step(&fixture, 2, &format!("{job} --full-batch --kernels {kernels}")).1,
                gradients,
                &job,
            );
        }
    }
}

#[test]
fn slow_rank_loses_partitions_without_changing_the_weights() {
    let directory = TestDirectory::with_generated_dataset(70_000);
    let job = "dataset --full-batch --model gcn --layers 3 --hidden 64 --epochs 40 --lr 0.02";
    let mut ranks = start_ranks("bpb-train", &directory, 0..2, 2, &format!("{job} {COMMON_FLAGS}"));
    while !ranks[1].has_exited() {
        for (signal, milliseconds) in [(Signal::STOP, 6), (Signal::CONT, 2)] {
            ranks[1].send_signal(signal);
            std::thread::sleep(Duration::from_millis(milliseconds));
        }
    }
    let slowed = TrainReport::parse(wait_for_all(ranks).swap_remove(0));
    let alone = train_on(1, &directory, job);
    let counts = slowed.pieces_by_rank.as_ref().unwrap();
    assert!(counts[0] > counts[1] && counts[1] >= 4, "{slowed:?}");
    assert!(alone.test_accuracy > Some(0.8), "{alone:?}");
    assert_eq!(slowed.weights_digest, alone.weights_digest);
}

#[test]
fn killed_rank_is_named_and_the_run_resumes_exactly() {
    let directory = TestDirectory::with_generated_dataset(6000);
    let job = "dataset --full-batch --hidden 16";
    let unlimited = format!("{job} {COMMON_FLAGS} --epochs 1000000 --out run --checkpoint-every 3");
    let mut ranks = start_ranks("bpb-train", &directory, 0..3, 3, &unlimited);
    ranks[0].wait_for_output("epoch 9:");
    let victim = ranks.remove(1);
    let lost = Instant::now();
    victim.send_signal(Signal::KILL);
    for rank in wait_for_all(ranks) {
        rank.assert_error_contains(&["rank 1 at"]);
    }
    assert!(lost.elapsed() < Duration::from_secs(30));

    let saved = train_on(1, &directory, "--out run --resume --max-steps 1").steps;
    let limited = format!("{job} --max-steps {}", saved + 5);
    let resumed = train_on(3, &directory, &format!("{limited} --out run --resume"));
    assert!(saved >= 9 && resumed.resumed_from_step == Some(saved), "{resumed:?}");
    assert_eq!(resumed.weights_digest, train_on(3, &directory, &limited).weights_digest);
    run_trainer(&directory, "--out run --resume --full-batch=false --fanouts 5,5")
        .assert_error_contains(&["sampler is full-batch"]);
    run_trainer(&directory, "predict dataset --model-dir run --output classes.csv")
        .assert_success();
}

#[test]
fn insufficient_memory_is_refused_with_a_sufficient_size() {
    let directory = TestDirectory::with_generated_dataset(70_000);
    let job = "dataset --full-batch --layers 3 --epochs 2";
    let refusals =
        wait_for_all(start_ranks("bpb-train", &directory, 0..2, 2, &format!("{job} --dram 20MiB")));
    for rank in refusals {
        rank.assert_error_contains(&["MiB of memory on rank 0, which has 20MiB"]);
    }

    let refusal = run_trainer(&directory, &format!("{job} --dram 20MiB")).stderr;
    let required_mb: u64 =
        refusal.split("needs ").nth(1).unwrap().split("MiB").next().unwrap().parse().unwrap();
    let peak = |directory: &TestDirectory| {
        train_on(1, directory, &format!("{job} --dram {required_mb}MiB")).peak_rss_mb
    };
    let used_mb = peak(&directory) - peak(&TestDirectory::with_generated_dataset(500));
    assert!(used_mb <= required_mb && required_mb < 2 * used_mb, "{used_mb} of {required_mb}");
    run_trainer(&directory, "dataset --layers 2")
        .assert_error_contains(&["--layers is 2", "--full-batch"]);
}
