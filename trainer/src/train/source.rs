//! Selects where mini-batch training gets its batches, and what differentiates the model.

use anyhow::Result;
use bpb_client::{Loader, Plan, Prefetch, Stopwatch, build_spec, resolve_thread_count};
use bpb_gpu::runtime::Compilation;
use bpb_gpu::{CostEstimator, DeviceLoader, GraphCache, WorkloadProfiler};
use bpb_wire::NodeTypeId;
use tch::Device;

use super::TrainConfig;
use super::captured::{self, CapturedTrainer};
use super::loading::DeviceSource;
use super::state::{Task, TrainState};
use super::strategy::StrategyContext;
use crate::data::{DegreeSource, Features};
use crate::distributed::Communicator;
use crate::ops::BackendKind;
use crate::ops::layout::get_row_bytes;
use crate::torch::get_runtime_device;

/// On the CPU a step costs several times as much as its batch, so at first one thread in this many
/// builds batches.
const CORES_PER_BUILDER: usize = 6;
/// The embeddings that a pair takes: for each endpoint, its row in a micro-batch, in the whole
/// step and in the pair, and a gradient for each of those.
const ROWS_PER_PAIR: f64 = 12.0;

/// The source of a mini-batch run's batches.
pub enum BatchSource {
    /// Batches from the host, which autograd differentiates.
    Host(Box<Loader>),
    /// Batches from the device pipeline, which autograd differentiates.
    Device(Box<DeviceSource>),
    /// Batches from the device pipeline, with a step that replays as one CUDA graph.
    Captured(Box<CapturedTrainer>),
}

/// Returns the threads and the slots with which the host builds batches for `device`.
pub fn choose_prefetch(config: &TrainConfig, device: Device) -> Prefetch {
    let default = Prefetch::from_options(&config.batches);
    if device.is_cuda() || config.device_pipeline.is_requested {
        return default;
    }
    // Without attention, the first layer frees a batch's slot, and the next batch is built there
    // during the rest of the step.
    let threads = resolve_thread_count(config.batches.threads)
        .div_ceil(CORES_PER_BUILDER)
        .min(default.thread_count);
    let holds_slot =
        config.model.architecture.has_attention() && config.batches.batch_memory.is_none();
    Prefetch { thread_count: threads, slot_count: threads + usize::from(holds_slot), ..default }
}

/// Returns whether the host loads each step twice. A pair's endpoints may be in different
/// micro-batches, so a split step of links takes two passes.
pub fn repeats_steps(config: &TrainConfig, task: &Task) -> bool {
    config.batches.batch_memory.is_some() && matches!(task, Task::Links { .. })
}

impl BatchSource {
    /// Starts loading the steps of `plan`. It takes `communicator` if the steps are captured.
    pub fn start(
        context: StrategyContext<'_, '_>,
        state: &TrainState,
        plan: &Plan,
        communicator: &mut Option<Box<dyn Communicator>>,
    ) -> Result<Self> {
        let graph = state.graph();
        let is_requested = context.config.device_pipeline.is_requested;
        let is_supported = state.degree_source == DegreeSource::Stored
            && !state.metadata.structural_features
            && GraphCache::supports_schema(graph.schema());
        if is_supported && (is_requested || state.model.backend.kind() == BackendKind::Torch) {
            return Self::start_on_device(context, state, plan, communicator);
        }
        if is_requested {
            context.progress.log("the device caches and samples nothing: that needs a task on nodes with features, in a homogeneous graph of under 2^32 nodes");
        }
        Self::start_on_host(context, state, plan)
    }

    fn start_on_host(
        context: StrategyContext<'_, '_>,
        state: &TrainState,
        plan: &Plan,
    ) -> Result<Self> {
        let config = context.config;
        let mut spec =
            build_spec(state.graph().schema(), &config.batches, state.inputs.columns().into())?;
        spec.is_layered = state.inputs.counts_degrees();
        spec.footprint = state.inputs.estimate_footprint(&state.model, config.dropout.input);
        let step_indices =
            context.completed_steps..config.count_loaded_steps(plan.steps_per_epoch());
        let mut steps = plan.iter_step_range(step_indices, config.count_planner_threads());
        if repeats_steps(config, &state.task) {
            let pair_count =
                config.batches.batch_size.get() as f64 * (1.0 + config.batches.negatives);
            spec.footprint.fixed_bytes +=
                (ROWS_PER_PAIR * pair_count) as u64 * get_row_bytes(state.target().output_width());
            steps =
                Box::new(steps.flat_map(|step| {
                    step.as_ref().ok().cloned().map(Ok).into_iter().chain([step])
                }));
        }
        Ok(Self::Host(
            Loader::new(state.graph(), spec, steps, choose_prefetch(config, state.device()))?
                .into(),
        ))
    }

    fn start_on_device(
        context: StrategyContext<'_, '_>,
        state: &TrainState,
        plan: &Plan,
        communicator: &mut Option<Box<dyn Communicator>>,
    ) -> Result<Self> {
        let StrategyContext { config, completed_steps, .. } = context;
        let trial = WorkloadProfiler::run(state.graph(), &config.batches, plan)?;
        let limit_bytes = config.get_batch_memory_bytes();
        if state.model.backend.kind() == BackendKind::Torch
            && !config.model.architecture.has_attention()
        {
            let step_bytes = captured::estimate_step_bytes(state, &trial);
            let source = DeviceSource::new(config, plan, &trial, state, step_bytes)?;
            let trainer = CapturedTrainer::new(
                source,
                &trial,
                state,
                limit_bytes,
                communicator.take(),
                completed_steps,
            )?;
            return Ok(Self::Captured(trainer.into()));
        }
        let mut footprint = state.inputs.estimate_footprint(&state.model, config.dropout.input);
        // These are the gathered rows, which a host batch would contain itself.
        for bytes in &mut footprint.node_bytes {
            *bytes += get_row_bytes(Features::get_input_width(state.graph(), NodeTypeId::FIRST));
        }
        let step_bytes = trial.estimate_capacity().get_footprint_bytes(&footprint);
        let mut source = DeviceSource::new(config, plan, &trial, state, step_bytes)?;
        let mut loader_config = source.config.clone();
        let mut device_plan = None;
        match limit_bytes {
            Some(limit_bytes) => loader_config.split_batches(limit_bytes, &footprint),
            None => device_plan = Some(CostEstimator::attach(&trial, &source.cache)?),
        }
        source.start(loader_config, device_plan.as_ref(), completed_steps)?;
        Ok(Self::Device(source.into()))
    }

    /// Returns the device pipeline, if it is used.
    pub fn get_device_source(&self) -> Option<&DeviceSource> {
        match self {
            Self::Host(_) => None,
            Self::Device(source) => Some(source),
            Self::Captured(trainer) => Some(&trainer.source),
        }
    }

    /// Returns the loader of the device pipeline, if it is running.
    pub fn get_device_loader(&self) -> Option<&DeviceLoader> {
        self.get_device_source()?.get_loader()
    }

    /// Returns the loader's clock for the consumer's time.
    pub fn stopwatch(&mut self) -> &mut Stopwatch {
        match self {
            Self::Host(loader) => loader.stopwatch_mut(),
            Self::Device(source) => source.stopwatch(),
            Self::Captured(trainer) => trainer.source.stopwatch(),
        }
    }
}

/// Starts compiling the GPU kernels that a run with `config` may use.
pub fn compile_kernels(config: &TrainConfig, device: Device) -> Result<Vec<Compilation>> {
    let uses_pipeline =
        config.full_batch.is_none() && config.batches.task_options.task == bpb_engine::Task::Node;
    let programs = [
        (&crate::torch::PROGRAM, true),
        (&bpb_gpu::PROGRAM, uses_pipeline),
        (&captured::PROGRAM, uses_pipeline && !config.model.architecture.has_attention()),
    ];
    let runtime_device = get_runtime_device(device)?;
    let needed = programs.into_iter().filter(|&(_, is_used)| is_used && device.is_cuda());
    needed.map(|(program, _)| Ok(runtime_device.compile_in_background(program)?)).collect()
}
