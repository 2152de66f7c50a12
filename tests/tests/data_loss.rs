//! `bpb-train` never replaces a trained model with a worse file, or an input with an output.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bpb_tests::{
    Fixture, Process, TestDirectory, list_files, run_bpb, run_trainer, start_ranks, wait_for_all,
};
use rustix::process::Signal;

const JOB: &str = "dataset --hidden 8 --threads 1 --device cpu --json";

/// Returns the path and contents of each file below `directory`.
fn read_files(directory: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let read_file = |path: PathBuf| (path.clone(), fs::read(path).unwrap());
    list_files(directory).into_iter().map(read_file).collect()
}

fn start_training(fixture: &Fixture, arguments: &str) -> Process {
    Process::start("bpb-train", fixture.as_ref(), &format!("{JOB} {arguments}"))
}

/// Returns the step that `stderr` reports as saved.
fn parse_saved_step(stderr: &str) -> u64 {
    let (before, _) = stderr.split_once(" is saved").unwrap_or_else(|| panic!("{stderr}"));
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn failed_overwrite_keeps_the_old_run() {
    let fixture = Fixture::small();
    run_trainer(&fixture, &format!("{JOB} --epochs 2 --out run")).assert_success();
    let expected = read_files(&fixture.path("run"));
    for (arguments, fragment) in [
        ("--batch-memory 1KiB", "--batch-memory"),
        ("--lr 1e30", "diverged"),
        ("--lr 1e30 --max-steps 1 --no-eval", "diverged"),
    ] {
        run_trainer(&fixture, &format!("{JOB} {arguments} --out run --overwrite"))
            .assert_error_contains(&[fragment]);
        assert!(read_files(&fixture.path("run")) == expected, "{arguments}");
    }
}

#[test]
fn killed_overwrite_keeps_the_old_run_until_it_is_resumed() {
    let fixture = Fixture::small();
    run_trainer(&fixture, &format!("{JOB} --epochs 2 --out run")).assert_success();
    let old_files = read_files(&fixture.path("run"));
    let arguments = "--seed 3 --no-eval --epochs 1000000 --checkpoint-every 1";
    let mut process = start_training(&fixture, &format!("{arguments} --out run --overwrite"));
    process.wait_for_output("epoch 4:");
    run_trainer(&fixture, &format!("{JOB} --out run --overwrite"))
        .assert_error_contains(&["in use"]);
    drop(process);
    assert!(old_files.iter().all(|(path, contents)| fs::read(path).unwrap() == *contents));

    let resumed =
        run_trainer(&fixture, "--out run --resume --max-steps 1 --json").into_training_report();
    let steps = resumed.steps;
    assert!(steps >= 3 && resumed.resumed_from_step == Some(steps), "{resumed:?}");
    assert_eq!(fs::read_dir(fixture.path("run")).unwrap().count(), 5);
    run_trainer(&fixture, &format!("{JOB} --seed 3 --no-eval --max-steps {steps} --out expected"))
        .assert_success();
    let [actual, expected] = ["run", "expected"].map(|run| {
        run_trainer(
            &fixture,
            &format!("predict dataset --model-dir {run} --logits --output out.csv"),
        )
        .assert_success();
        fs::read(fixture.path("out.csv")).unwrap()
    });
    assert!(actual == expected);
}

#[test]
fn untrained_or_diverged_weights_are_not_saved_as_a_model() {
    let fixture = Fixture::small();
    // One update at this rate leaves finite weights, whose outputs overflow.
    let diverging = "--lr 1e30 --max-steps 1";
    for (index, (arguments, fragment)) in [
        ("--batch-memory 1KiB".into(), "--batch-memory"),
        (diverging.into(), "diverged"),
        (format!("{diverging} --no-eval"), "diverged"),
        (format!("{diverging} --no-eval --full-batch"), "diverged"),
        (format!("{diverging} --no-eval --kernels portable --device-cache 1MiB"), "diverged"),
        (format!("{diverging} --no-eval --task link"), "diverged"),
        ("--lr 1e39 --max-steps 1 --no-eval".into(), "not finite"),
        ("--lr 1e30 --max-steps 9 --no-eval --checkpoint-every 1".into(), "diverged"),
    ]
    .into_iter()
    .enumerate()
    {
        run_trainer(&fixture, &format!("{JOB} {arguments} --out run{index}"))
            .assert_error_contains(&[fragment]);
        assert!(!fixture.path(&format!("run{index}/model.safetensors")).exists(), "{arguments}");
    }
}

#[test]
fn predict_does_not_replace_its_inputs() {
    let fixture = Fixture::small();
    let directory = &fixture.directory;
    run_trainer(directory, &format!("{JOB} --max-steps 1 --out run")).assert_success();
    run_bpb(directory, "cluster init cluster --dataset dataset --stores 127.0.0.1:1")
        .assert_success();
    directory.write("ids.csv", "id,note\n1,keep\n2,keep\n");
    bpb_tests::write_npy(directory.path("out.ids.npy"), &[2], &[1i64, 2]);
    symlink("ids.csv", directory.path("symlink.csv")).unwrap();
    symlink(".", directory.path("here")).unwrap();
    let partition_file = list_files(&directory.path("dataset")).pop().unwrap();
    for (original, link) in [
        (directory.path("ids.csv"), "hardlink.csv"),
        (directory.path("run/model.safetensors"), "model.npy"),
        (directory.path("dataset/manifest.json"), "manifest.csv"),
        (directory.path("cluster/keys/client.key"), "key.csv"),
        (partition_file, "partition.csv"),
    ] {
        fs::hard_link(original, directory.path(link)).unwrap();
    }
    let read_inputs = || ["ids.csv", "out.ids.npy"].map(|name| read_files(&directory.path(name)));
    let expected = read_inputs();
    for (arguments, input) in [
        ("dataset --nodes ids.csv --output ids.csv", "--nodes"),
        ("dataset --nodes symlink.csv --output run/../ids.csv", "--nodes"),
        ("dataset --nodes ids.csv --output here/hardlink.csv", "--nodes"),
        ("dataset --nodes out.ids.npy --output out.npy", "--nodes"),
        ("dataset --pairs ids.csv --output symlink.csv", "--pairs"),
        ("dataset --output model.npy", "--model-dir"),
        ("dataset --output manifest.csv", "SOURCE"),
        ("dataset --output partition.csv", "SOURCE"),
        ("cluster --output partition.csv", "SOURCE"),
        ("cluster --output key.csv", "SOURCE"),
        ("cluster --output cluster/keys/new.csv", "SOURCE"),
    ] {
        run_trainer(directory, &format!("predict {arguments} --model-dir run"))
            .assert_error_contains(&["is an input", input]);
    }
    assert_eq!(read_inputs(), expected);
    for _ in 0..2 {
        run_trainer(
            directory,
            "predict dataset --model-dir run --nodes ids.csv --output run/out.csv",
        )
        .assert_success();
    }
}

#[test]
fn training_refuses_directories_with_inputs_or_unrelated_files() {
    let directory = TestDirectory::with_generated_dataset(500);
    run_bpb(&directory, "cluster init cluster --dataset dataset --stores 127.0.0.1:1")
        .assert_success();
    symlink("dataset", directory.path("symlink")).unwrap();
    run_trainer(&directory, &format!("{JOB} --max-steps 1 --out run")).assert_success();
    directory.write("notes/todo.txt", "keep");
    directory.write("reports/report.html", "keep");
    directory.write("project/options.toml", "hidden = 4");
    directory.write("language-model/model.safetensors", b"\x02\0\0\0\0\0\0\0{}");
    let expected = read_files(directory.as_ref());
    for flag in ["--resume", "--overwrite"] {
        for (arguments, fragment) in [
            ("--out symlink", "dataset or cluster"),
            ("--out cluster", "dataset or cluster"),
            ("--out run --config ./run/options.toml", "--config"),
            ("--out notes", "todo.txt"),
            ("--out reports", "holds no run"),
            ("--out project", "holds no run"),
            ("--out language-model", "holds no run"),
        ] {
            run_trainer(&directory, &format!("{JOB} {arguments} {flag}"))
                .assert_error_contains(&[fragment]);
        }
    }
    run_trainer(&directory, &format!("{JOB} --out dataset"))
        .assert_error_contains(&["dataset or cluster"]);
    run_trainer(&directory, &format!("{JOB} --out reports"))
        .assert_error_contains(&["holds no run"]);
    assert!(read_files(directory.as_ref()) == expected);

    directory.write("run/notes.txt", "keep");
    fs::create_dir_all(directory.path("volume/lost+found")).unwrap();
    for arguments in ["run --resume", "run --overwrite", "volume --resume"] {
        run_trainer(&directory, &format!("{JOB} --max-steps 2 --out {arguments}")).assert_success();
    }
    assert!(directory.path("run/notes.txt").exists());
}

#[test]
fn repeated_sigterm_leaves_the_final_checkpoint_and_model() {
    let fixture = Fixture::small();
    for rank_count in [1, 3] {
        let job = format!("{JOB} --no-eval --checkpoint-every 100000000 --out run{rank_count}");
        let start = |arguments: &str| {
            let arguments = format!("{job} {arguments}");
            start_ranks("bpb-train", &fixture, 0..rank_count, rank_count, &arguments)
        };
        let mut ranks = start("--epochs 100000000");
        ranks[0].wait_for_output("epoch 2:");
        // The kernel merges pending signals, so a burst is needed to deliver more than one.
        for _ in 0..20 {
            for rank in &ranks {
                rank.send_signal(Signal::TERM);
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        let outputs = wait_for_all(ranks);
        for output in &outputs {
            assert_eq!(output.status.code(), Some(143), "{}", output.stderr);
        }
        assert!(fixture.path(&format!("run{rank_count}/model.safetensors")).exists());
        let resumed =
            wait_for_all(start("--resume --max-steps 1")).remove(0).into_training_report();
        assert_eq!(resumed.resumed_from_step, Some(parse_saved_step(&outputs[0].stderr)));
    }
}

#[test]
fn repeated_sigint_terminates_a_blocked_run() {
    use std::os::unix::process::ExitStatusExt;

    let fixture = Fixture::small();
    // Nothing reads this FIFO, so the run blocks when it next opens its metrics file.
    let mut process = start_training(&fixture, "--epochs 100000000 --out run");
    process.wait_for_output("epoch 1:");
    let fifo = fixture.path("fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
    fs::rename(fifo, fixture.path("run/metrics.jsonl")).unwrap();
    let start_time = Instant::now();
    while !process.has_exited() {
        assert!(start_time.elapsed() < Duration::from_secs(60), "{}", process.read_output());
        process.send_signal(Signal::INT);
        std::thread::sleep(Duration::from_millis(300));
    }
    assert_eq!(process.wait_for_exit().status.signal(), Some(Signal::INT.as_raw()));
}
