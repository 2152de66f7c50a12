//! End-to-end tests of `bpb-train`, from input files to an accuracy.

use std::fs;

use bpb_tests::{Fixture, TestCluster, TestDirectory, get_test_data_path, run_bpb, run_trainer};
use tempfile::TempDir;

const COMMON_OPTIONS: &str =
    "--dropout 0.5 --lr 0.01 --weight-decay 5e-4 --threads 2 --device cpu --json";
const GCN: &str = "--model gcn --fanouts=-1,-1 --hidden 16 --epochs 200";
const SAGE: &str = "--model sage --fanouts 10,10 --hidden 64 --batch-size 64 --epochs 50";

/// `expected_percentages` are PyG's mean test accuracies over ten seeds, for GCN and GraphSAGE.
fn assert_matches_pyg_accuracy(name: &str, expected_percentages: [f64; 2]) {
    let data_path = get_test_data_path(name);
    let directory = TempDir::new().unwrap();
    std::os::unix::fs::symlink(data_path, directory.path().join("input")).unwrap();
    run_bpb(&directory, "ingest dataset --from input --normalize l1").assert_success();
    let _stores = TestCluster::start(&directory, "cluster", 2);
    for (model, expected) in [GCN, SAGE].into_iter().zip(expected_percentages) {
        let run_training = |source: &str, seed| {
            run_trainer(&directory, &format!("{source} {model} {COMMON_OPTIONS} --seed {seed}"))
                .into_training_report()
        };
        let runs = Vec::from_iter((0..10).map(|seed| run_training("dataset", seed)));
        let mean = runs.iter().map(|report| report.get_metric("test_accuracy")).sum::<f64>() * 10.0;
        assert!((mean - expected).abs() < 1.0, "{model}: {mean}%, expected {expected}%");
        let served = run_training("cluster/cluster.toml", 0);
        assert_eq!(served.weights_digest, runs[0].weights_digest);
        assert_eq!(served.get_metric("test_accuracy"), runs[0].get_metric("test_accuracy"));
    }
}

#[cfg_attr(not(has_test_data), ignore = "needs BPB_TEST_DATA")]
#[test]
fn cora_accuracy_matches_pyg() {
    assert_matches_pyg_accuracy("cora", [81.5, 80.7]);
}

#[cfg_attr(not(has_test_data), ignore = "needs BPB_TEST_DATA")]
#[test]
fn citeseer_accuracy_matches_pyg() {
    assert_matches_pyg_accuracy("citeseer", [70.8, 70.1]);
}

#[test]
fn generated_graph_trains_to_the_same_weights_from_any_source() {
    let directory = TestDirectory::with_generated_dataset(6000);
    let _stores = TestCluster::start(&directory, "cluster", 2);
    for model in ["sage", "gcn"] {
        let run_training = |source: &str| {
            let options = "--fanouts 5,5 --hidden 32 --batch-size 100 --lr 0.01 --epochs 8 --device cpu --json";
            run_trainer(&directory, &format!("{source} --model {model} {options}"))
                .into_training_report()
        };
        let embedded = run_training("dataset");
        assert_eq!(embedded.steps, 96);
        assert!(embedded.get_metric("test_accuracy") > 0.85, "{embedded:?}");
        for source in ["cluster/cluster.toml", "cluster/cluster.toml --store none"] {
            let served = run_training(source);
            assert_eq!(served.weights_digest, embedded.weights_digest);
            assert_eq!(served.get_metric("valid_accuracy"), embedded.get_metric("valid_accuracy"));
        }
        assert_ne!(run_training("dataset --seed 1").weights_digest, embedded.weights_digest);
    }
}

#[test]
fn epochs_skip_unlabeled_training_nodes() {
    let fixture = Fixture::small();
    // 17 of the 300 training nodes have no label, so an epoch is one batch of 283.
    let report = run_trainer(&fixture, "dataset --hidden 8 --batch-size 283 --json --epochs 2")
        .into_training_report();
    assert_eq!(report.steps, 2);
}

#[test]
fn max_steps_continues_into_further_epochs() {
    let arguments = "dataset --hidden 8 --batch-size 283 --json --max-steps 25 --no-eval";
    let report = run_trainer(Fixture::small(), arguments).into_training_report();
    assert_eq!(report.steps, 25);
    assert!(report.get_metric("ms_per_batch") > 0.0 && !report.has_metric("test_accuracy"));
}

#[test]
fn invalid_training_input_is_named_in_the_error() {
    let fixture = Fixture::small();
    if !std::path::Path::new("/dev/nvidiactl").exists() {
        run_trainer(&fixture, "dataset --device cuda").assert_error_contains(&["no CUDA GPU"]);
    }
    run_trainer(&fixture, "dataset --dropout 1").assert_error_contains(&["--dropout"]);
    run_trainer(&fixture, "dataset --fanouts 5,-2").assert_error_contains(&["-1 for all"]);
    run_trainer(&fixture, "dataset --lr 1e30").assert_error_contains(&["diverged", "--lr"]);
    for (file, fragment) in [("train.npy", "no training node"), ("labels.npy", "no label column")] {
        fs::remove_file(fixture.path("input").join(file)).unwrap();
        run_bpb(&fixture, "ingest dataset --from input --overwrite").assert_success();
        run_trainer(&fixture, "dataset").assert_error_contains(&[fragment]);
    }
}

#[test]
fn only_the_trainer_links_libtorch() {
    let list_libraries = |binary| {
        let path = bpb_tests::find_binary(binary);
        String::from_utf8(
            std::process::Command::new("ldd")
                .arg(path)
                .env_remove("LD_LIBRARY_PATH")
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    };
    assert!(
        !list_libraries("bpb").contains("libtorch")
            && !list_libraries("bpb-store").contains("libtorch")
    );
    let trainer = list_libraries("bpb-train");
    let cpu_library =
        trainer.split_whitespace().find(|word| word.ends_with("/libtorch_cpu.so")).unwrap();
    assert_eq!(
        trainer.contains("/libtorch_cuda.so"),
        fs::exists(cpu_library.replace("_cpu.so", "_cuda.so")).unwrap()
    );
}

#[test]
fn batch_memory_limit_changes_the_loss_only_by_rounding() {
    let directory = TempDir::new().unwrap();
    run_bpb(&directory, "generate dataset --nodes 100000 --dtype f16").assert_success();
    for model in ["sage", "gcn --norm --residual", "gat --input-dropout 0.1"] {
        let run_training = |options: &str| {
            let job =
                "dataset --batch-size 512 --max-steps 4 --no-eval --threads 2 --device cpu --json";
            run_trainer(&directory, &format!("{job} --model {model} {options}"))
                .into_training_report()
        };
        let full = run_training("");
        let step_mib = full.get_metric("peak_step_mb");
        let limit_mib = (step_mib / 2.0).floor();
        let split = run_training(&format!("--batch-memory {limit_mib}MiB"));
        let context =
            format!("{model} within {limit_mib} MiB: {split:?}, without a limit: {full:?}");
        assert_eq!(full.get_metric("parts_per_batch"), 1.0, "{context}");
        assert!(split.get_metric("parts_per_batch") > 2.0, "{context}");
        assert!(split.get_metric("peak_step_mb") <= limit_mib, "{context}");
        assert!(full.peak_rss_mb - split.peak_rss_mb > 0.85 * (step_mib - limit_mib), "{context}");
        assert!((split.last_loss - full.last_loss).abs() < 1e-3 * full.last_loss, "{context}");
    }
}

#[test]
fn oversized_seed_error_suggests_a_sufficient_batch_memory() {
    let fixture = Fixture::small();
    let job =
        "dataset --fanouts=-1,-1 --hidden 8 --max-steps 1 --no-eval --threads 1 --batch-memory";
    let get_error_message = |size: &str| run_trainer(&fixture, &format!("{job} {size}")).stderr;
    let parse_required_size =
        |message: &str| message.split("alone needs ").nth(1)?.split(' ').next().map(String::from);
    let mut size = "1KiB".to_owned();
    let mut last_message = String::new();
    for _ in 0..30 {
        let message = get_error_message(&size);
        let Some(required_size) = parse_required_size(&message) else { break };
        (size, last_message) = (required_size, message);
    }
    assert!(
        last_message.contains(&format!("node {} alone needs", bpb_tests::ReferenceGraph::HUB)),
        "{last_message}"
    );
    run_trainer(&fixture, &format!("{job} {size}")).assert_success();
}

#[test]
fn every_sampling_mode_reaches_the_baseline_accuracy() {
    let directory = TestDirectory::with_generated_dataset(20000);
    let run_training = |options: &str| {
        let job = "dataset --fanouts 8,8 --hidden 32 --batch-size 200 --lr 0.01 --epochs 10 --device cpu --json";
        let report = run_trainer(&directory, &format!("{job} {options}")).into_training_report();
        assert!(report.stages["sampling_ms"] > 0.0 && !report.bottleneck.is_empty());
        report.get_metric("test_accuracy")
    };
    let baseline = run_training("--batching count");
    for options in
        ["", "--order proximity", "--sampler labor", "--sampler block --block-nodes 16000"]
    {
        let accuracy = run_training(options);
        assert!(
            baseline > 0.85 && accuracy > baseline - 0.02,
            "{options}: accuracy {accuracy}, baseline {baseline}"
        );
    }
}
