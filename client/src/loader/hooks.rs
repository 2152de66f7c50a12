//! The caller's extensions of a loader.

use std::sync::Arc;

use bpb_engine::PinFn;
use bpb_sampling::SampledSubgraph;
use bpb_wire::{BatchSpec, SamplerInput};

use crate::{Batch, PreparedData, Result};

type PrepareFn = dyn Fn(&Batch) -> Result<PreparedData> + Send + Sync;
type SampleFn = dyn Fn(&BatchSpec, &SamplerInput) -> Result<SampledSubgraph> + Send + Sync;

/// Optional extensions of a loader's work. Each function runs on the builder threads.
#[derive(Clone, Default)]
pub struct LoaderHooks {
    /// Runs on each batch. [`Batch::take_prepared`] returns its result.
    pub prepare: Option<Arc<PrepareFn>>,
    /// Replaces the engine's sampler. The batches are then built in this process.
    pub sample: Option<Arc<SampleFn>>,
    /// Page-locks each batch's slot, so that a GPU can copy from it directly.
    pub pin: Option<Arc<PinFn>>,
    /// Maximum number of steps in one prefetch window.
    pub max_window_steps: Option<usize>,
    /// Returns the number of times that the process has forked. A shared-memory slot that holds a
    /// batch during a fork is not reused, because the child may read that batch at any later time.
    pub get_fork_count: Option<fn() -> u64>,
}
