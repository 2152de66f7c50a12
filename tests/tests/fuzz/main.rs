//! Property tests that mutate everything the product parses: input files, datasets and frames.
//!
//! Each mutated input must end in a result or an error message, never in a panic, within
//! [`TIMEOUT`] and [`MAX_MEMORY_MIB`]. Checksums are recomputed, so that the parsers are reached.

mod datasets;
mod frames;
mod input_files;
mod mutation;

use std::cell::Cell;
use std::time::{Duration, Instant};

use bpb_tests::{Process, ProcessOutput, TestDirectory, get_seed_range};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestCaseResult, TestRunner};

const MAX_MEMORY_MIB: u64 = 256;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Checks `property` on `default_case_count` values of `strategy`, and returns the case count.
///
/// `BPB_SEEDS=FIRST..END` selects `END - FIRST` cases from the RNG seed `FIRST` instead. A failing
/// value is shrunk, within a bounded number of runs, and printed.
#[track_caller]
fn check_property<S: Strategy>(
    default_case_count: u64,
    strategy: S,
    property: impl Fn(S::Value) -> TestCaseResult,
) -> u32 {
    let seed_range = get_seed_range(default_case_count);
    let case_count = u32::try_from(seed_range.end - seed_range.start).unwrap();
    let config = ProptestConfig {
        cases: case_count,
        rng_seed: RngSeed::Fixed(seed_range.start),
        failure_persistence: None,
        max_shrink_iters: 200,
        max_shrink_time: TIMEOUT.as_millis() as u32,
        ..ProptestConfig::default()
    };
    if let Err(error) = TestRunner::new(config).run(&strategy, property) {
        panic!("BPB_SEEDS={seed_range:?}: {error}");
    }
    case_count
}

/// Counts the mutated inputs that the product rejects.
#[derive(Default)]
struct RejectionCounter(Cell<u32>);

impl RejectionCounter {
    fn record(&self, is_rejected: bool) {
        self.0.update(|count| count + u32::from(is_rejected));
    }

    /// Asserts that at least a tenth of `case_count` cases were rejected, and a twentieth accepted.
    /// Otherwise the mutations either change nothing or never pass the first validation.
    #[track_caller]
    fn assert_both_outcomes_occur(&self, case_count: u32) {
        let rejected_count = self.0.get();
        let expected = case_count / 10..=case_count - case_count / 20;
        eprintln!("{rejected_count} of {case_count} cases were rejected");
        assert!(
            expected.contains(&rejected_count),
            "{rejected_count} of {case_count} cases were rejected, expected {expected:?}"
        );
    }
}

/// Runs `binary` under resource limits, and returns whether it succeeded.
///
/// Fails the test case if the process panics, exits without an error message, or exceeds
/// [`TIMEOUT`]. `bpb` must also stay within [`MAX_MEMORY_MIB`].
fn run_with_limits(
    binary: &str,
    directory: &TestDirectory,
    arguments: &str,
) -> Result<bool, TestCaseError> {
    let limits = "ulimit -t 25; ulimit -v 16000000; ulimit -f 2000000; exec \"$0\" \"$@\"";
    let start_time = Instant::now();
    let ProcessOutput { status, stderr, peak_rss_mib, .. } = Process::start_with_wrapper(
        &["/bin/sh", "-c", limits],
        binary,
        directory.as_ref(),
        arguments,
    )
    .wait_for_exit();
    let elapsed = start_time.elapsed();
    let is_clean_exit = status.success() || status.code() == Some(1) && stderr.contains("error: ");
    let is_within_memory = binary != "bpb" || peak_rss_mib <= MAX_MEMORY_MIB;
    prop_assert!(
        is_clean_exit && !stderr.contains("panicked") && elapsed <= TIMEOUT && is_within_memory,
        "{binary} {arguments}: {status} after {elapsed:?} in {peak_rss_mib} MiB: {stderr}"
    );
    Ok(status.success())
}
