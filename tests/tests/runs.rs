//! A run's output directory: stopping, resuming, and the files that it records.

use std::fs;
use std::time::Duration;

use bpb_sampling::random::uniform_index;
use bpb_tests::reports::MetricsRecord;
use bpb_tests::{Fixture, Process, TestCluster, TestDirectory, run_binary, run_bpb, run_trainer};
use rustix::process::Signal;

const JOB: &str = "dataset --model gat --norm --hidden 16 --fanouts 4,4 --batch-size 50 --threads 2 --device cpu --json";

fn read_text(directory: &TestDirectory, name: &str) -> String {
    fs::read_to_string(directory.path(name)).unwrap()
}

/// Returns the records of `run`'s metrics file, without their timings.
fn read_metrics(directory: &TestDirectory, run: &str) -> Vec<MetricsRecord> {
    let text = read_text(directory, &format!("{run}/metrics.jsonl"));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn run_killed_at_random_points_matches_an_uninterrupted_run() {
    let directory = TestDirectory::with_generated_dataset(6000);
    let job = format!("{JOB} --epochs 20");
    let uninterrupted =
        run_trainer(&directory, &format!("{job} --out uninterrupted")).into_training_report();
    let job = format!("{job} --out interrupted --resume --checkpoint-every 5");
    for round in 0..12 {
        let mut process = Process::start("bpb-train", directory.as_ref(), &job);
        match round {
            0 => {}
            // However busy the machine is, one run gets past a checkpoint.
            1 => process.wait_for_output("epoch "),
            _ => process.wait_for_output("training on"),
        }
        std::thread::sleep(Duration::from_micros(uniform_index(5, round, 60_000)));
    }
    let resumed = run_trainer(&directory, &job).into_training_report();
    assert!((1..480).contains(&resumed.resumed_from_step.unwrap()), "{resumed:?}");
    assert_eq!(resumed.weights_digest, uninterrupted.weights_digest);
    assert_eq!(resumed.steps, uninterrupted.steps);
    assert_eq!(resumed.last_loss, uninterrupted.last_loss);
    for key in ["best_epoch", "test_accuracy"] {
        assert_eq!(resumed.get_metric(key), uninterrupted.get_metric(key), "{key}");
    }
    assert_eq!(read_metrics(&directory, "interrupted"), read_metrics(&directory, "uninterrupted"));
    assert_eq!(fs::read_dir(directory.path("interrupted")).unwrap().count(), 5);
    let predictions = ["interrupted", "uninterrupted"].map(|run| {
        run_trainer(
            &directory,
            &format!("predict dataset --model-dir {run} --output out.csv --logits"),
        )
        .assert_success();
        read_text(&directory, "out.csv")
    });
    assert!(predictions[0] == predictions[1]);
}

#[test]
fn run_stopped_by_a_signal_resumes_with_its_saved_options() {
    let directory = TestDirectory::with_generated_dataset(6000);
    for (signal, exit_code, options) in
        [(Signal::INT, 130, "--sampler labor"), (Signal::TERM, 143, "--order proximity")]
    {
        let mut process = Process::start(
            "bpb-train",
            directory.as_ref(),
            &format!("{JOB} {options} --epochs 100000 --out run --overwrite"),
        );
        process.wait_for_output("epoch 1:");
        run_trainer(&directory, "dataset --out run --resume").assert_error_contains(&["in use"]);
        process.send_signal(signal);
        let stopped = process.wait_for_exit();
        assert_eq!(stopped.status.code(), Some(exit_code));
        let saved_step: u64 = stopped
            .stderr
            .split(" is saved")
            .next()
            .unwrap()
            .rsplit(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        let limit = format!("--max-steps {}", saved_step + 30);
        let resumed = run_trainer(&directory, &format!("--out run --resume {limit} --json"))
            .into_training_report();
        assert_eq!(resumed.resumed_from_step, Some(saved_step));
        assert_eq!(
            resumed.weights_digest,
            run_trainer(&directory, &format!("{JOB} {options} {limit} --no-eval"))
                .into_training_report()
                .weights_digest
        );
    }
}

#[test]
fn run_saves_a_checkpoint_when_its_store_is_lost() {
    let directory = TestDirectory::with_generated_dataset(6000);
    let mut stores = TestCluster::start(&directory, "cluster", 1);
    let mut process = Process::start(
        "bpb-train",
        directory.as_ref(),
        &format!("{} --epochs 100000 --out run", JOB.replace("dataset", "cluster")),
    );
    process.wait_for_output("epoch 1:");
    stores.processes.clear();
    process.wait_for_exit().assert_error_contains(&["store 0", "is saved in run"]);
    assert!(
        run_trainer(&directory, "dataset --out run --resume --max-steps 1 --json")
            .into_training_report()
            .steps
            >= 24
    );
}

#[test]
fn existing_run_rejects_incompatible_or_corrupt_resumes() {
    let directory = TestDirectory::with_generated_dataset(6000);
    run_bpb(&directory, "generate other --nodes 6000 --seed 1").assert_success();
    run_trainer(&directory, &format!("{JOB} --max-steps 3 --out run")).assert_success();
    let read_files = || {
        ["checkpoint.safetensors", "model.safetensors", "options.toml"]
            .map(|name| fs::read(directory.path("run").join(name)).unwrap())
    };
    let original_files = read_files();
    for (arguments, fragment) in [
        ("dataset", "already holds a run"),
        ("other --resume", "its dataset is"),
        ("dataset --resume --model sage", "its model is gat, not sage"),
        (
            "dataset --resume --hidden 32 --norm=false",
            "its hidden is 16, not 32; its norm is true, not false",
        ),
        ("dataset --resume --fanouts 4,4,4", "its layers is 2, not 3"),
        ("dataset --resume --batch-size 7", "its batch-size is 50, not 7"),
        ("missing --overwrite", "missing"),
    ] {
        run_trainer(&directory, &format!("{arguments} --out run"))
            .assert_error_contains(&[fragment]);
    }
    assert!(read_files() == original_files);
    run_trainer(&directory, "dataset --resume").assert_error_contains(&["--out"]);

    let mut flipped = original_files[0].clone();
    *flipped.last_mut().unwrap() ^= 1;
    for corrupt in [&flipped[..], &flipped[..flipped.len() / 2], &[]] {
        directory.write("run/checkpoint.safetensors", corrupt);
        run_trainer(&directory, "dataset --out run --resume")
            .assert_error_contains(&["checkpoint.safetensors", "damaged"]);
    }
    assert_eq!(
        run_trainer(&directory, "other --max-steps 2 --hidden 4 --out run --overwrite --json")
            .into_training_report()
            .steps,
        2
    );
}

#[test]
fn non_finite_loss_keeps_the_last_good_checkpoint() {
    let fixture = Fixture::small();
    let job = "dataset --hidden 8 --batch-size 20 --device cpu --json";
    run_trainer(&fixture, &format!("{job} --max-steps 5 --out run")).assert_success();
    run_trainer(
        &fixture,
        "dataset --out run --resume --max-steps 12 --lr 1e30 --checkpoint-every 1",
    )
    .assert_error_contains(&["the loss became", "lower --lr", "last good checkpoint"]);
    let recovered = run_trainer(&fixture, "dataset --out run --resume --lr 0.003 --json")
        .into_training_report();
    assert_eq!(recovered.resumed_from_step, Some(5));
    assert_eq!(
        recovered.weights_digest,
        run_trainer(&fixture, &format!("{job} --max-steps 12"))
            .into_training_report()
            .weights_digest
    );
}

#[test]
fn early_stopping_ends_a_run_after_patience_epochs() {
    let fixture = Fixture::small();
    let report = run_trainer(&fixture, "dataset --hidden 8 --epochs 5000 --patience 7 --json")
        .into_training_report();
    assert!(report.stopped_early);
    assert_eq!(report.steps as f64, report.get_metric("best_epoch") + 7.0);
    run_trainer(&fixture, "dataset --patience 7 --no-eval")
        .assert_error_contains(&["--patience needs"]);
}

#[test]
fn config_file_gives_the_same_weights_as_flags() {
    let directory = TestDirectory::with_generated_dataset(6000);
    let compute_digest = |arguments: &str| {
        run_trainer(&directory, &format!("{arguments} --json"))
            .into_training_report()
            .weights_digest
    };
    directory.write("job.toml", "source = 'dataset'\nModel = 'GCN'\nfanouts = [3, -1]\nweight_decay = 1e-3\nhidden = 8\nnorm = true\nepochs = 50\ndevice = 'cpu'\n");
    let flags = "dataset --model gcn --fanouts=3,-1 --weight-decay 0.001 --hidden 12 --norm --max-steps 4 --device cpu --seed 18446744073709551615";
    let expected = compute_digest(flags);
    assert_eq!(
        compute_digest(
            "--config job.toml --hidden 12 --max-steps 4 --seed 18446744073709551615 --out run"
        ),
        expected
    );
    assert_eq!(compute_digest("--config run/options.toml"), expected);
}

#[test]
fn invalid_config_file_is_named_in_the_error() {
    let directory = TestDirectory::with_generated_dataset(100);
    for (contents, fragment) in [
        ("hiden = 3", "--hidden"),
        ("dropout = 2", "below 1"),
        ("[model]\nhidden = 3", "[model] is a table"),
        ("hidden 3", "line 1"),
    ] {
        directory.write("bad.toml", contents);
        run_trainer(&directory, "dataset --config bad.toml")
            .assert_error_contains(&["bad.toml", fragment]);
    }
}

#[test]
fn html_report_is_self_contained_with_escaped_user_text() {
    let directory = TestDirectory::with_generated_dataset(6000);
    std::os::unix::fs::symlink("dataset", directory.path("<script>")).unwrap();
    run_trainer(&directory, "<script> --hidden 8 --epochs 3 --out run").assert_success();
    let page = read_text(&directory, "run/report.html").replace("http://www.w3.org/2000/svg", "");
    assert!(
        page.contains("&lt;script&gt;")
            && !page.contains("<script")
            && !page.contains("http")
            && !page.contains("src=")
    );
    for title in [
        "Training loss",
        "Accuracy",
        "Seeds in a batch",
        "Rows in a batch",
        "Time in a step",
        "rows in DRAM",
        "the bottleneck is",
    ] {
        assert!(page.contains(title), "{title}");
    }
    assert_eq!(page.matches("<svg").count(), 4);
    let has_accuracy = |record: &&MetricsRecord| matches!(record, MetricsRecord::Epoch { valid, .. } if valid.contains_key("accuracy"));
    assert_eq!(read_metrics(&directory, "run").iter().filter(has_accuracy).count(), 3);
}

#[test]
fn each_binary_prints_examples_in_its_help() {
    let directory = TestDirectory::default();
    for binary in ["bpb", "bpb-store", "bpb-train"] {
        let help = run_binary(binary, &directory, "--help").assert_success().stdout;
        assert!(help.contains(&format!("Examples:\n  {binary} ")), "{help}");
    }
}

#[test]
fn each_binary_generates_shell_completions() {
    let directory = TestDirectory::default();
    for (binary, flag) in
        [("bpb", "label-column"), ("bpb-store", "dram"), ("bpb-train", "model-dir")]
    {
        for shell in ["bash", "zsh", "fish"] {
            assert!(
                run_binary(binary, &directory, &format!("--completions {shell}"))
                    .assert_success()
                    .stdout
                    .contains(flag)
            );
        }
    }
}
