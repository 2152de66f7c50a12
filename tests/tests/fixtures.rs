//! Datasets and checkpoints of each released format, which every later version must open.
//! The files in `fixtures/` are never rewritten: a new format gets a new directory.

use std::fs;
use std::path::Path;

use bpb_tests::{TestDirectory, list_files, read_contents, run_bpb, run_trainer};

/// Copies the fixtures of the format `version` to a temporary directory.
fn copy_fixtures(version: &str) -> TestDirectory {
    let directory = TestDirectory::default();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(version);
    for path in list_files(&fixtures) {
        directory.write(
            path.strip_prefix(&fixtures).unwrap().to_str().unwrap(),
            fs::read(&path).unwrap(),
        );
    }
    directory
}

fn read_numbers(directory: &TestDirectory, name: &str) -> Vec<f64> {
    fs::read_to_string(directory.path(name))
        .unwrap()
        .split([',', '\n'])
        .filter_map(|cell| cell.parse().ok())
        .collect()
}

#[test]
fn version_1_datasets_contain_their_input_graph() {
    let directory = copy_fixtures("v1");
    assert_eq!(
        read_contents(directory.path("plain")),
        directory.ingest_contents("--edges input/edges.csv --nodes input/nodes.csv --dtype int8")
    );
    for name in ["plain", "typed"] {
        run_bpb(&directory, &format!("verify {name}")).assert_success();
    }
}

#[test]
fn version_1_models_reproduce_their_recorded_logits() {
    let directory = copy_fixtures("v1");
    for name in ["plain", "typed"] {
        run_trainer(
            &directory,
            &format!("predict {name} --model-dir {name}-run --logits --output out.csv"),
        )
        .assert_success();
        let actual = read_numbers(&directory, "out.csv");
        let expected = read_numbers(&directory, &format!("{name}-logits.csv"));
        assert!(
            actual.len() == expected.len()
                && actual.len() >= 12
                && actual
                    .iter()
                    .zip(&expected)
                    .all(|(actual, expected)| (actual - expected).abs() < 1e-4),
            "{name}: {actual:?}, expected {expected:?}"
        );
    }
}

#[test]
fn version_1_checkpoints_resume() {
    let directory = copy_fixtures("v1");
    for name in ["plain", "typed"] {
        let options = "--resume --hidden 4 --fanouts=-1,-1 --epochs 5 --json";
        let resumed = run_trainer(&directory, &format!("{name} --out {name}-run {options}"))
            .into_training_report();
        assert_eq!((resumed.resumed_from_step, resumed.steps), (Some(3), 5), "{name}");
    }
}

#[test]
fn version_1_heterogeneous_link_batches_match_the_recorded_digest() {
    let arguments =
        "bench typed --task link --edge-type buys --weighted --batches 1 --digest --json";
    assert_eq!(
        run_bpb(copy_fixtures("v1"), arguments).into_bench_report().batch_digest,
        "b12228f0e048548d76940772219c5d4a7c989b36cfeb8cdf14da1f1cfde05530"
    );
}

#[test]
fn version_1_options_with_retired_keys_resume_and_predict() {
    /// The loss at step 5 of an uninterrupted run, in the release that wrote the fixture.
    const RELEASED_LOSS: f64 = 6.713712056477864;
    let directory = copy_fixtures("v1");
    let read_options = || fs::read_to_string(directory.path("device-run/options.toml")).unwrap();
    assert!(read_options().contains("device-sampler") && read_options().contains("recent-share"));
    run_trainer(&directory, "predict plain --model-dir device-run --output classes.csv")
        .assert_success();
    let repeated =
        run_trainer(&directory, "plain --config device-run/options.toml --epochs 5 --json")
            .into_training_report();
    let resumed = run_trainer(&directory, "plain --out device-run --resume --epochs 5 --json")
        .into_training_report();
    assert_eq!(resumed.resumed_from_step, Some(3));
    for report in [repeated, resumed] {
        assert!((report.last_loss - RELEASED_LOSS).abs() < 1e-3, "{report:?}");
    }
    let options = read_options();
    assert!(options.contains("precision = \"f32\"") && options.contains("device-share = 0.5"));
    assert!(!options.contains("device-sampler") && !options.contains("recent-share"));
}
