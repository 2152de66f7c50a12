//! Time per pipeline stage, and the builder count derived from it (BGL's resource isolation).

use std::fmt;
use std::time::Instant;

use bpb_wire::BuildTimings;
use serde::Serialize;

/// Target ratio of build throughput to the caller's, so that one slow batch causes no stall.
const THROUGHPUT_HEADROOM: f64 = 1.25;
/// If the caller waits for at most this fraction of its time, compute is the bottleneck.
const NEGLIGIBLE_WAIT_FRACTION: f64 = 0.1;

/// Cumulative seconds per stage. Planning, sampling and fetching run concurrently with the caller.
#[derive(Clone, Copy, Debug, Default, Serialize, serde::Deserialize)]
pub struct Profile {
    /// Number of completed steps.
    #[serde(rename = "steps")]
    pub step_count: usize,
    /// Time spent choosing the steps' seeds.
    #[serde(rename = "planning")]
    pub planning_seconds: f64,
    /// Time spent sampling neighbors.
    #[serde(rename = "sampling")]
    pub sampling_seconds: f64,
    /// Time spent reading rows.
    #[serde(rename = "fetching")]
    pub fetching_seconds: f64,
    /// Wall-clock time of the builds, summed over the builder threads.
    #[serde(rename = "building")]
    pub building_seconds: f64,
    /// The CPU time within `building_seconds`.
    #[serde(rename = "busy")]
    pub cpu_seconds: f64,
    /// Time that the caller spent using batches.
    #[serde(rename = "compute")]
    pub compute_seconds: f64,
    /// Time that the caller spent waiting for a batch.
    #[serde(rename = "waiting")]
    pub waiting_seconds: f64,
}

/// Mean milliseconds per step in each stage.
#[derive(Clone, Copy, Debug, Serialize, serde::Deserialize)]
pub struct StageTimings {
    /// Time spent choosing the step's seeds.
    pub planning_ms: f64,
    /// Time spent sampling neighbors.
    pub sampling_ms: f64,
    /// Time spent reading rows.
    pub fetching_ms: f64,
    /// Time that the caller spent using the batch.
    pub compute_ms: f64,
    /// Time that the caller spent waiting for the batch.
    pub waiting_ms: f64,
}

impl Profile {
    /// Adds the `timings` of one build.
    pub fn add_build_timings(&mut self, timings: BuildTimings) {
        self.sampling_seconds += f64::from(timings.sampling_seconds);
        self.fetching_seconds += f64::from(timings.fetching_seconds);
        self.building_seconds += f64::from(timings.building_seconds);
        self.cpu_seconds += f64::from(timings.cpu_seconds);
    }

    /// Returns the difference between this profile and the `earlier` one.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            step_count: self.step_count - earlier.step_count,
            planning_seconds: self.planning_seconds - earlier.planning_seconds,
            sampling_seconds: self.sampling_seconds - earlier.sampling_seconds,
            fetching_seconds: self.fetching_seconds - earlier.fetching_seconds,
            building_seconds: self.building_seconds - earlier.building_seconds,
            cpu_seconds: self.cpu_seconds - earlier.cpu_seconds,
            compute_seconds: self.compute_seconds - earlier.compute_seconds,
            waiting_seconds: self.waiting_seconds - earlier.waiting_seconds,
        }
    }

    /// Returns whether builds mostly run on a core, as opposed to waiting for a disk or a peer.
    pub(crate) fn is_build_cpu_bound(&self) -> bool {
        2.0 * self.cpu_seconds > self.building_seconds
    }

    /// Returns the builder count that matches the caller's throughput, capped at the count that
    /// saturates `core_count` cores.
    pub(crate) fn compute_builder_count(&self, core_count: usize) -> usize {
        let required_count =
            (THROUGHPUT_HEADROOM * self.building_seconds / self.compute_seconds).ceil();
        required_count.min((core_count as f64 * self.building_seconds / self.cpu_seconds).round())
            as usize
    }

    /// Returns the mean time per step in each stage.
    pub fn to_stage_timings(&self) -> StageTimings {
        let to_ms_per_step =
            |seconds: f64| (seconds * 1e6 / self.step_count.max(1) as f64).round() / 1e3;
        StageTimings {
            planning_ms: to_ms_per_step(self.planning_seconds),
            sampling_ms: to_ms_per_step(self.sampling_seconds),
            fetching_ms: to_ms_per_step(self.fetching_seconds),
            compute_ms: to_ms_per_step(self.compute_seconds),
            waiting_ms: to_ms_per_step(self.waiting_seconds),
        }
    }
}

/// Divides the caller's time into compute and waiting for batches.
#[derive(Default)]
pub struct Stopwatch {
    /// The accumulated times.
    pub profile: Profile,
    compute_start: Option<Instant>,
}

impl Stopwatch {
    /// Adds the time since the last resume or wait to compute, and stops counting.
    pub fn pause(&mut self) {
        self.profile.compute_seconds +=
            self.compute_start.take().map_or(0.0, |start_time| start_time.elapsed().as_secs_f64());
    }

    /// Resumes counting the caller's time as compute.
    pub fn resume(&mut self) {
        self.compute_start.get_or_insert_with(Instant::now);
    }

    /// Adds the time since `wait_start` to waiting, and resumes counting compute.
    pub fn record_wait(&mut self, wait_start: Instant) {
        self.profile.waiting_seconds +=
            (*self.compute_start.insert(Instant::now()) - wait_start).as_secs_f64();
    }
}

impl StageTimings {
    /// Returns the name and the milliseconds of every stage except waiting.
    pub fn list_work_stages(&self) -> [(&'static str, f64); 4] {
        [
            ("planning", self.planning_ms),
            ("sampling", self.sampling_ms),
            ("fetching", self.fetching_ms),
            ("compute", self.compute_ms),
        ]
    }

    /// Returns the name of the stage that limits throughput.
    pub fn find_bottleneck(&self) -> &'static str {
        let [loading @ .., compute] = self.list_work_stages();
        let slowest = loading.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        let is_input_bound =
            self.waiting_ms > NEGLIGIBLE_WAIT_FRACTION * (self.waiting_ms + self.compute_ms);
        slowest.filter(|_| is_input_bound).unwrap_or(compute).0
    }
}

impl fmt::Display for StageTimings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ms per step: ")?;
        for (stage, ms) in self.list_work_stages() {
            write!(f, "{stage} {ms:.1}, ")?;
        }
        write!(
            f,
            "waiting for batches {:.1}; the bottleneck is {}",
            self.waiting_ms,
            self.find_bottleneck()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn builder_count_matches_compute_and_is_capped_by_cores() {
        let profile = |building, busy, compute| Profile {
            building_seconds: building,
            cpu_seconds: busy,
            compute_seconds: compute,
            ..Profile::default()
        };
        assert_eq!(profile(30.0, 30.0, 140.0).compute_builder_count(2), 1, "a slow model");
        assert_eq!(profile(30.0, 30.0, 20.0).compute_builder_count(16), 2, "a model on many cores");
        assert_eq!(profile(30.0, 29.0, 0.001).compute_builder_count(4), 4, "no model");
        assert_eq!(profile(600.0, 60.0, 150.0).compute_builder_count(2), 5, "a slow network");
    }

    #[test]
    fn bottleneck_is_compute_unless_caller_waits_for_batches() {
        let stages = |waiting_ms| StageTimings {
            planning_ms: 1.0,
            sampling_ms: 20.0,
            fetching_ms: 300.0,
            compute_ms: 100.0,
            waiting_ms,
        };
        assert_eq!(
            [stages(2.0).find_bottleneck(), stages(60.0).find_bottleneck()],
            ["compute", "fetching"]
        );
    }
}
