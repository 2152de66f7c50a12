//! The throughput and memory statistics that `bpb bench` and `bpb-train` report.

use std::fmt;

use serde::Serialize;

use crate::{Profile, StageTimings};

/// Number of initial steps excluded from timing, because they incur page faults on new memory.
pub const WARM_UP_STEPS: usize = 3;

/// Size statistics of a sequence of steps. A split step's size is the sum over its micro-batches.
#[derive(Clone, Copy, Debug, Default, Serialize, serde::Deserialize)]
pub struct BatchSizeStats {
    /// Number of completed steps.
    #[serde(rename = "steps")]
    pub step_count: usize,
    /// Number of micro-batches. An unsplit step counts as one.
    #[serde(rename = "parts")]
    pub micro_batch_count: usize,
    /// Total number of seeds.
    #[serde(rename = "seeds")]
    pub seed_count: usize,
    /// Total number of rows in the completed steps.
    #[serde(rename = "rows")]
    pub row_count: usize,
    /// Sum of the squares of the steps' row counts.
    #[serde(rename = "rows_squared")]
    pub squared_row_sum: f64,
    /// Row count of the largest step.
    #[serde(rename = "rows_max")]
    pub max_row_count: usize,
    /// Rows recorded so far for the step that has micro-batches remaining.
    #[serde(rename = "open_rows")]
    pending_row_count: usize,
}

/// The size of one micro-batch, or of an unsplit step.
#[derive(Clone, Copy, Debug)]
pub struct MicroBatch {
    /// Number of seeds, or of supervised examples if the batch has them.
    pub seed_count: usize,
    /// Number of sampled nodes, seeds included.
    pub row_count: usize,
    /// Whether this is the last micro-batch of its step.
    pub ends_step: bool,
}

impl BatchSizeStats {
    /// Adds `micro_batch` to the statistics.
    pub fn record_micro_batch(&mut self, micro_batch: MicroBatch) {
        self.micro_batch_count += 1;
        self.seed_count += micro_batch.seed_count;
        self.pending_row_count += micro_batch.row_count;
        if micro_batch.ends_step {
            let row_count = std::mem::take(&mut self.pending_row_count);
            self.step_count += 1;
            self.row_count += row_count;
            self.squared_row_sum += (row_count as f64).powi(2);
            self.max_row_count = self.max_row_count.max(row_count);
        }
    }

    /// Adds the statistics of `other`. Neither may have a step with micro-batches remaining.
    pub fn merge(&mut self, other: &Self) {
        self.step_count += other.step_count;
        self.micro_batch_count += other.micro_batch_count;
        self.seed_count += other.seed_count;
        self.row_count += other.row_count;
        self.squared_row_sum += other.squared_row_sum;
        self.max_row_count = self.max_row_count.max(other.max_row_count);
    }

    /// Returns the mean row count per step.
    pub fn mean_rows(&self) -> f64 {
        self.row_count as f64 / self.step_count.max(1) as f64
    }

    /// Returns the coefficient of variation of the steps' row counts.
    pub fn compute_rows_cv(&self) -> f64 {
        compute_coefficient_of_variation(
            self.step_count as f64,
            self.row_count as f64,
            self.squared_row_sum,
        )
    }
}

/// Returns the standard deviation of `count` values divided by their mean.
fn compute_coefficient_of_variation(count: f64, sum: f64, sum_of_squares: f64) -> f64 {
    let mean = sum / count.max(1.0);
    let mean_square = sum_of_squares / count.max(1.0);
    (mean_square - mean * mean).max(0.0).sqrt() / mean.max(1.0)
}

/// Measures the throughput of a loader and its caller, excluding the warm-up steps.
#[derive(Default)]
pub struct ThroughputMeter {
    sizes: BatchSizeStats,
    /// The loader's profile at the end of the warm-up.
    start_profile: Option<Profile>,
    end_profile: Profile,
    peak_step_bytes: u64,
    /// The count, sum and sum of squares of the batches' memory use in bytes since the warm-up.
    memory_moments: [f64; 3],
}

/// Throughput and memory statistics of a run. The field names are keys of the JSON report.
#[derive(Debug, Serialize)]
pub struct ThroughputReport {
    /// Seeds processed per second.
    pub seeds_per_s: f64,
    /// Mean wall-clock time per step, in milliseconds.
    pub ms_per_batch: f64,
    /// Mean row count per step.
    pub rows_per_batch: f64,
    /// Coefficient of variation of the steps' row counts.
    pub rows_cv: f64,
    /// Row count of the largest step.
    pub rows_max: usize,
    /// Mean number of micro-batches per step.
    pub parts_per_batch: f64,
    /// Peak memory use of one step, in MiB.
    pub peak_step_mb: f64,
    /// Coefficient of variation of the batches' memory use.
    pub step_memory_cv: f64,
    /// Peak resident memory of the process, in MiB.
    pub peak_rss_mb: u64,
    /// Mean time per step in each stage.
    pub stages: StageTimings,
    /// Name of the stage that limits throughput.
    pub bottleneck: &'static str,
    /// Number of builder threads.
    pub builders: usize,
}

impl ThroughputMeter {
    /// Records `micro_batch`. Call it before the batch is used.
    pub fn begin_batch(&mut self, micro_batch: MicroBatch) {
        // Discard the warm-up only once a later step begins, so that a short run still reports it.
        if self.start_profile.is_none() && self.sizes.step_count == WARM_UP_STEPS {
            self.start_profile = Some(self.end_profile);
            self.sizes = BatchSizeStats::default();
            self.memory_moments = [0.0; 3];
        }
        self.sizes.record_micro_batch(micro_batch);
    }

    /// Records that the batch has been used. `profile` is the loader's cumulative profile, and
    /// `step_bytes` is the step's memory use, including the batch.
    pub fn end_batch(&mut self, profile: Profile, step_bytes: u64) {
        self.end_profile = profile;
        self.peak_step_bytes = self.peak_step_bytes.max(step_bytes);
        for (power, sum) in (0..).zip(&mut self.memory_moments).filter(|_| step_bytes > 0) {
            *sum += (step_bytes as f64).powi(power);
        }
    }

    /// Returns the statistics so far, for a run with `builder_count` builder threads.
    pub fn create_report(&self, builder_count: usize) -> ThroughputReport {
        let profile = self.end_profile.since(&self.start_profile.unwrap_or_default());
        let sizes = self.sizes;
        let seconds = (profile.compute_seconds + profile.waiting_seconds).max(1e-9);
        let step_count = sizes.step_count.max(1) as f64;
        let round_to = |value: f64, scale: f64| (value * scale).round() / scale;
        ThroughputReport {
            seeds_per_s: round_to(sizes.seed_count as f64 / seconds, 10.0),
            ms_per_batch: round_to(seconds * 1e3 / step_count, 1e3),
            rows_per_batch: round_to(sizes.mean_rows(), 10.0),
            rows_cv: sizes.compute_rows_cv(),
            rows_max: sizes.max_row_count,
            parts_per_batch: round_to(sizes.micro_batch_count as f64 / step_count, 100.0),
            peak_step_mb: round_to(self.peak_step_bytes as f64 / f64::from(1 << 20), 100.0),
            step_memory_cv: compute_coefficient_of_variation(
                self.memory_moments[0],
                self.memory_moments[1],
                self.memory_moments[2],
            ),
            peak_rss_mb: read_peak_rss_mb(),
            stages: profile.to_stage_timings(),
            bottleneck: profile.to_stage_timings().find_bottleneck(),
            builders: builder_count,
        }
    }
}

impl fmt::Display for ThroughputReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            seeds_per_s,
            ms_per_batch,
            rows_per_batch,
            rows_max,
            peak_step_mb,
            peak_rss_mb,
            ..
        } = self;
        writeln!(
            f,
            "{ms_per_batch:.2} ms per batch, {seeds_per_s:.0} seeds/s, peak memory {peak_rss_mb} MiB, {peak_step_mb:.1} MiB per step"
        )?;
        write!(
            f,
            "{rows_per_batch:.0} rows per batch ± {:.1}%, at most {rows_max}",
            100.0 * self.rows_cv
        )?;
        if self.parts_per_batch > 1.0 {
            write!(f, ", in {:.1} micro-batches", self.parts_per_batch)?;
        }
        write!(f, "\n{}", self.stages)
    }
}

/// Returns this process's peak resident memory in MiB, including shared slots, or 0 without
/// `/proc`.
pub fn read_peak_rss_mb() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kibibytes = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok()
    });
    kibibytes.unwrap_or(0) / 1024
}
