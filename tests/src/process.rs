//! Runs the built binaries as child processes.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::reports::{BenchReport, TrainingReport};

/// The maximum wait for a child. Only a hung process reaches it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(180);

/// The environment variables that a child inherits in GPU tests.
const GPU_VARIABLES: [&str; 2] = ["LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"];

/// A child process that is killed on drop.
pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// The result of a process that has exited.
pub struct ProcessOutput {
    /// The exit status.
    pub status: ExitStatus,
    /// The complete standard output.
    pub stdout: String,
    /// The complete standard error.
    pub stderr: String,
    /// The peak resident memory, as last sampled before the exit.
    pub peak_rss_mib: u64,
}

fn read_capture(file: &NamedTempFile) -> String {
    std::fs::read_to_string(file.path()).unwrap()
}

/// Returns the path of the binary `name` in the nearest ancestor directory of the test executable.
pub fn find_binary(name: &str) -> PathBuf {
    let test_path = std::env::current_exe().unwrap();
    let binary =
        test_path.ancestors().map(|directory| directory.join(name)).find(|path| path.is_file());
    binary.unwrap_or_else(|| panic!("{name} is missing: run `make test`"))
}

impl Process {
    /// Starts `binary` in `directory`, with an empty environment except in GPU tests.
    /// `arguments` is split at whitespace.
    pub fn start(binary: &str, directory: &Path, arguments: &str) -> Self {
        Self::start_with_wrapper(&[], binary, directory, arguments)
    }

    /// Like [`Self::start`], but runs `binary` through the command `wrapper`, such as `prlimit`.
    pub fn start_with_wrapper(
        wrapper: &[&str],
        binary: &str,
        directory: &Path,
        arguments: &str,
    ) -> Self {
        let binary = find_binary(binary);
        let is_gpu_required = crate::is_gpu_required();
        let mut command_line = wrapper
            .iter()
            .copied()
            .chain([binary.to_str().unwrap()])
            .chain(arguments.split_whitespace());
        let stdout = NamedTempFile::new().unwrap();
        let stderr = NamedTempFile::new().unwrap();
        let mut command = Command::new(command_line.next().unwrap());
        command.args(command_line).current_dir(directory).env_clear().stdin(Stdio::null());
        command.envs(std::env::vars_os().filter(|(name, _)| {
            is_gpu_required && GPU_VARIABLES.iter().any(|variable| name == variable)
        }));
        let child = command
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap();
        Self { child, stdout, stderr }
    }

    /// Like [`Self::start`], but limits each file to `block_count` blocks of 512 bytes. Writes then
    /// fail as on a full disk, without a mount.
    pub fn start_on_full_disk(
        block_count: u64,
        binary: &str,
        directory: &Path,
        arguments: &str,
    ) -> Self {
        let limit = format!("trap '' XFSZ; ulimit -f {block_count}; exec \"$0\" \"$@\"");
        Self::start_with_wrapper(&["/bin/sh", "-c", &limit], binary, directory, arguments)
    }

    /// Returns the field `name` of `/proc/PID/status`, such as `VmRSS`, or `None` after the exit.
    pub fn read_memory_mib(&self, name: &str) -> Option<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).ok()?;
        let kibibytes = status.split(&format!("{name}:")).nth(1)?.split_whitespace().next()?;
        Some(kibibytes.parse::<f64>().ok()? / 1024.0)
    }

    /// Returns the process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends `signal` to the process.
    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns whether the process has exited, without blocking.
    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    fn wait_until(&mut self, description: &str, is_done: impl Fn(&mut Self) -> bool) {
        let start = Instant::now();
        while !is_done(self) {
            assert!(
                start.elapsed() < WAIT_TIMEOUT,
                "timed out waiting for {description}:\n{}",
                read_capture(&self.stderr)
            );
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Returns the standard output so far, followed by the standard error.
    pub fn read_output(&self) -> String {
        read_capture(&self.stdout) + &read_capture(&self.stderr)
    }

    /// Waits until either output contains `text`. Panics if the process exits first.
    pub fn wait_for_output(&mut self, text: &str) {
        self.wait_until(text, |process| {
            let has_ended = process.has_exited();
            let output = process.read_output();
            assert!(
                output.contains(text) || !has_ended,
                "the process exited without printing {text:?}:\n{output}"
            );
            output.contains(text)
        });
    }

    /// Waits for the process to exit, sampling its peak memory meanwhile.
    pub fn wait_for_exit(mut self) -> ProcessOutput {
        let peak_mib = std::cell::Cell::new(0);
        self.wait_until("process exit", |process| {
            peak_mib.set(process.read_memory_mib("VmHWM").map_or(peak_mib.get(), |mib| mib as u64));
            process.has_exited()
        });
        ProcessOutput {
            status: self.child.wait().unwrap(),
            stdout: read_capture(&self.stdout),
            stderr: read_capture(&self.stderr),
            peak_rss_mib: peak_mib.get(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl ProcessOutput {
    /// Asserts that the exit status is 0.
    #[track_caller]
    pub fn assert_success(self) -> Self {
        assert!(self.status.success(), "{}:\n{}", self.status, self.stderr);
        self
    }

    /// Asserts success, and returns the last output line as untyped JSON.
    ///
    /// Prefer [`Self::parse_report`]: indexing a `Value` with a missing key yields `Null`.
    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        self.parse_report()
    }

    /// Asserts success, and deserializes the last output line. Panics on a missing key.
    #[track_caller]
    pub fn parse_report<T: DeserializeOwned>(self) -> T {
        let stdout = self.assert_success().stdout;
        let line = stdout.lines().last().expect("the process printed no report");
        match serde_json::from_str(line) {
            Ok(report) => report,
            Err(error) => panic!("invalid {}: {error}:\n{line}", std::any::type_name::<T>()),
        }
    }

    /// Parses the report of `bpb bench --digest --json`.
    #[track_caller]
    pub fn into_bench_report(self) -> BenchReport {
        self.parse_report()
    }

    /// Parses the report of `bpb-train --json`.
    #[track_caller]
    pub fn into_training_report(self) -> TrainingReport {
        self.parse_report()
    }

    /// Asserts that the exit code is 1 or 2, and that standard error contains all `fragments`.
    #[track_caller]
    pub fn assert_error_contains(self, fragments: &[&str]) {
        std::assert_matches!(
            self.status.code(),
            Some(1 | 2),
            "{}:\n{}{}",
            self.status,
            self.stdout,
            self.stderr
        );
        for fragment in fragments {
            assert!(self.stderr.contains(fragment), "no {fragment:?} in:\n{}", self.stderr);
        }
    }
}

/// Runs `binary` in `directory` until it exits.
pub fn run_binary(binary: &str, directory: impl AsRef<Path>, arguments: &str) -> ProcessOutput {
    Process::start(binary, directory.as_ref(), arguments).wait_for_exit()
}

/// Runs `bpb` in `directory` until it exits.
pub fn run_bpb(directory: impl AsRef<Path>, arguments: &str) -> ProcessOutput {
    run_binary("bpb", directory, arguments)
}

/// Runs `bpb-train` in `directory` until it exits.
pub fn run_trainer(directory: impl AsRef<Path>, arguments: &str) -> ProcessOutput {
    run_binary("bpb-train", directory, arguments)
}
