//! Setting up `bpb_gpu`'s pipeline for a run: its caches, its loader and the seeds' labels.

mod input;
mod labels;
mod stats;

use std::sync::Arc;

use anyhow::{Result, ensure};
use bpb_client::{Plan, Rank, Stopwatch, build_spec};
use bpb_gpu::runtime::{Counters, Stream};
use bpb_gpu::{
    CacheOptions, DeviceBatch, DeviceLoader, GraphCache, LoaderConfig, WorkloadProfiler,
};
use bpb_wire::{BatchSpec, EdgeAttributeSet, EdgeTypeId, Role};
use tch::Cuda;

pub use input::build_input;
use labels::SeedLabels;

use super::state::TrainState;
use super::{DeviceFraction, TrainConfig};
use crate::summary::DeviceLoaderStats;
use crate::torch::get_current_stream;

/// The index of the features among the cache's columns.
pub const FEATURE_COLUMN: usize = 0;
/// The index of the degrees, which only GCN has.
pub const DEGREE_COLUMN: usize = 1;
/// What the default cache leaves for libraries' workspaces and NCCL, besides twice a step.
const RESERVE_BYTES: u64 = 2 << 30;

/// A run's batches in device memory.
pub struct DeviceSource {
    loader: Option<DeviceLoader>,
    pub cache: Arc<GraphCache>,
    /// The loader's configuration as the options give it, without a memory limit.
    pub config: LoaderConfig,
    /// libtorch's stream, on which the batches are consumed.
    pub stream: Stream,
    /// The device memory that should stay free for the steps.
    pub reserve_bytes: u64,
    plan: Plan,
    labels: SeedLabels,
    total_steps: usize,
    planner_count: usize,
    idle_stopwatch: Stopwatch,
    initial_counters: Counters,
}

/// What the consumer of a batch needs besides the batch.
pub struct BatchContext<'a> {
    pub stream: &'a Stream,
    pub plan: &'a Plan,
    pub labels: &'a SeedLabels,
}

impl DeviceSource {
    /// Fills the caches. `step_bytes` estimates the model's memory in one step.
    pub fn new(
        train_config: &TrainConfig,
        plan: &Plan,
        trial: &WorkloadProfiler<'_>,
        state: &TrainState,
        step_bytes: u64,
    ) -> Result<Self> {
        let graph = state.graph();
        let options = train_config.device_pipeline;
        let spec = BatchSpec {
            max_step_bytes: None,
            ..build_spec(graph.schema(), &train_config.batches, Vec::new())?
        };
        let is_gpu = state.device().is_cuda();
        let can_sample = LoaderConfig::can_sample_on_device(&train_config.batches, &spec);
        let device_fraction = match options.device_fraction {
            DeviceFraction::Default => (!is_gpu && options.is_requested).then_some(0.0),
            DeviceFraction::Auto => None,
            DeviceFraction::Fixed(fraction) => Some(fraction),
        };
        ensure!(
            can_sample || device_fraction.is_none_or(|fraction| fraction == 0.0),
            "the device samples only uniformly, as --sampler neighbor does\n  help: leave out --device-share"
        );

        let mut columns = vec![graph.column(Role::Features)?.0];
        if train_config.model.architecture.needs_degrees() {
            columns.push(graph.column(Role::Degree(EdgeTypeId::FIRST))?.0);
        }
        let stream = get_current_stream(state.device())?;
        let staged_bytes =
            trial.estimate_capacity().staged_rows * graph.get_row_bytes(columns[0])?;
        let limit_bytes = train_config.get_batch_memory_bytes().unwrap_or(u64::MAX);
        let reserve_bytes =
            2 * (step_bytes + 2 * staged_bytes as u64).min(limit_bytes) + RESERVE_BYTES;
        let device_bytes = match options.cache_bytes {
            Some(bytes) => bytes,
            None if is_gpu => {
                let ranks_per_gpu =
                    Rank::read_local_rank().count.div_ceil(Cuda::device_count() as usize);
                (stream.device().get_free_bytes()? / ranks_per_gpu as u64)
                    .saturating_sub(reserve_bytes)
            }
            None => 0,
        };
        let cache_options = CacheOptions {
            columns,
            edge_data: EdgeAttributeSet::NONE,
            has_lists: can_sample && device_fraction != Some(0.0),
            device_bytes,
            list_fraction: options.list_fraction,
            has_pinned_tier: options.has_pinned_tier,
        };
        let cache = Arc::new(GraphCache::new(stream.device(), trial, &cache_options)?);
        let mut config = LoaderConfig::new(trial, cache.clone(), &spec);
        config.device_fraction = device_fraction.or(config.device_fraction);
        config.pins_slots = options.has_pinned_tier;
        Ok(Self {
            loader: None,
            cache,
            config,
            stream,
            reserve_bytes,
            plan: plan.clone(),
            labels: SeedLabels::fetch(graph, plan.seeds())?,
            total_steps: train_config.count_loaded_steps(plan.steps_per_epoch()),
            planner_count: train_config.count_planner_threads(),
            idle_stopwatch: Stopwatch::default(),
            initial_counters: Counters::read_current_thread(),
        })
    }

    /// Starts loading the steps after `completed_steps`, in place of any current loader.
    /// `device_plan` is the run's plan, if it is balanced on the device.
    pub fn start(
        &mut self,
        config: LoaderConfig,
        device_plan: Option<&Plan>,
        completed_steps: usize,
    ) -> Result<()> {
        let numbers = completed_steps..self.total_steps;
        let steps = match device_plan.filter(|plan| plan.has_cost_estimator()) {
            Some(plan) => plan.iter_step_range(numbers, 0),
            None => self.plan.iter_step_range(numbers, self.planner_count),
        };
        self.loader = Some(match self.loader.take() {
            Some(loader) => loader.restart(config, steps)?,
            None => DeviceLoader::new(config, steps)?,
        });
        Ok(())
    }

    /// Returns the loader, which must have started.
    pub fn loader(&mut self) -> &mut DeviceLoader {
        self.loader.as_mut().expect("the source has started")
    }

    /// After a failed start, this is a stopwatch that nothing reads.
    pub fn stopwatch(&mut self) -> &mut Stopwatch {
        self.loader.as_mut().map_or(&mut self.idle_stopwatch, DeviceLoader::stopwatch_mut)
    }

    /// Returns `None` only after [`Self::start`] has failed.
    pub fn get_loader(&self) -> Option<&DeviceLoader> {
        self.loader.as_ref()
    }

    /// As [`DeviceLoader::consume`], on libtorch's stream.
    pub fn consume<T>(
        &mut self,
        enqueue: impl FnOnce(BatchContext<'_>, &DeviceBatch<'_>) -> Result<T>,
    ) -> Result<T> {
        let Self { loader, stream, plan, labels, .. } = self;
        let loader = loader.as_mut().expect("the source has started");
        loader.consume(stream, |batch| enqueue(BatchContext { stream, plan, labels }, batch))
    }

    /// Returns the memory of the pipeline's device buffers, the caches included.
    pub fn get_allocated_bytes(&self) -> u64 {
        self.stream.device().allocated_bytes()
    }

    /// Returns the same without the caches.
    pub fn get_step_bytes(&self) -> u64 {
        self.get_allocated_bytes() - self.cache.device_bytes()
    }

    /// Returns the pipeline's statistics for the run's summary.
    pub fn get_stats(&self) -> DeviceLoaderStats {
        let stats = self.loader.as_ref().map(DeviceLoader::get_stats).unwrap_or_default();
        stats::summarize_stats(
            &self.cache,
            stats,
            Counters::read_current_thread().since(self.initial_counters),
        )
    }
}
