//! The parts of `bpb-train --json` that tests read. A missing key fails the deserialization.
#![allow(dead_code, reason = "each test binary reads some of the fields")]

use std::path::Path;

use bpb_tests::{ProcessOutput, start_ranks, wait_for_all};
use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct TrainReport {
    pub steps: u64,
    pub last_loss: f64,
    pub weights_digest: String,
    pub precision: String,
    pub rows_per_batch: f64,
    pub rows_max: u64,
    pub parts_per_batch: f64,
    pub peak_step_mb: f64,
    pub step_memory_cv: f64,
    pub peak_rss_mb: u64,
    pub resumed_from_step: Option<u64>,
    pub peak_device_mb: Option<f64>,
    pub test_accuracy: Option<f64>,
    pub pieces_by_rank: Option<Vec<u64>>,
    feeding: Option<DeviceLoaderReport>,
}

#[derive(Debug, Deserialize)]
pub struct DeviceLoaderReport {
    pub row_cache_mb: f64,
    pub list_cache_mb: f64,
    pub row_hit_rate: f64,
    pub list_hit_rate: f64,
    pub device_share: f64,
    pub overflows: f64,
    pub launches: f64,
    pub allocations: f64,
    pub synchronizations: f64,
}

impl TrainReport {
    /// Parses the report of a run that must have succeeded.
    #[track_caller]
    pub fn parse(outcome: ProcessOutput) -> Self {
        serde_json::from_value(outcome.json()).unwrap()
    }

    /// Returns the statistics of the device pipeline, which must have been used.
    #[track_caller]
    pub fn get_device_loader(&self) -> &DeviceLoaderReport {
        self.feeding.as_ref().expect("the report has no key feeding")
    }
}

/// Runs `bpb-train` as `rank_count` ranks, which must all succeed, and returns the outcome of rank 0.
#[track_caller]
pub fn run_ranks(rank_count: usize, directory: impl AsRef<Path>, arguments: &str) -> ProcessOutput {
    let ranks = start_ranks("bpb-train", directory, 0..rank_count, rank_count, arguments);
    Vec::from_iter(wait_for_all(ranks).into_iter().map(ProcessOutput::assert_success))
        .swap_remove(0)
}
