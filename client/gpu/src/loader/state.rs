//! The state that a loader shares with its threads.

use std::sync::Arc;

use parking_lot::Mutex;

use super::LoaderStats;
use super::scheduler::Scheduler;

/// The scheduler and the measurements, behind the mutex of [`SharedState`].
#[derive(Default)]
pub(super) struct LoaderState {
    /// Divides the steps between the host and the device.
    pub scheduler: Scheduler,
    /// The totals so far.
    pub stats: LoaderStats,
    /// The time spent planning steps.
    pub planning_seconds: f64,
}

/// The state shared between a loader and its threads.
pub(super) type SharedState = Arc<Mutex<LoaderState>>;
