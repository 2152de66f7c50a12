//! Training: [`train`] sets a run up, and the loop in `trainer` takes its steps.
//!
//! A strategy computes the gradients: `mini_batch` on sampled batches, with `loading` and
//! `captured` for a GPU, or `full_batch` on the whole graph.

mod adam;
mod captured;
mod checkpoint;
mod config;
mod evaluate;
mod full_batch;
mod loading;
mod mini_batch;
mod source;
mod state;
mod strategy;
mod trainer;

use anyhow::{Result, ensure};
use bpb_client::{Graph, TemporalStrategy, build_workload};
use tch::Device;

pub use adam::Adam;
pub(crate) use config::DEFAULT_BATCHING;
pub use config::{
    AdamConfig, ComputeConfig, DeviceChoice, DeviceFraction, DevicePipelineConfig, FullBatchConfig,
    ModelOptions, OutputConfig, RecordedOptions, Schedule, TrainConfig,
};

use checkpoint::{Checkpointer, History};
use evaluate::Evaluator;
use full_batch::FullBatchStrategy;
use mini_batch::MiniBatchStrategy;
use state::{Task, TrainState};
use strategy::{StrategyContext, TrainingStrategy};
use trainer::{LoopState, Trainer};

use crate::data::InputBuilder;
use crate::distributed::ProcessGroup;
use crate::infer::predict::MODEL_BYTES;
use crate::ops::native::init_compute_threads;
use crate::progress::ProgressReporter;
use crate::run::{self, RunState};
use crate::signals::Signals;
use crate::summary::Summary;

/// Trains the model that `config` describes. Every rank of `group` calls it.
pub fn train(
    config: &TrainConfig,
    group: &mut ProcessGroup,
    progress: &dyn ProgressReporter,
) -> Result<Summary> {
    let device = config.compute.device.select_device(progress)?;
    let _compilations = source::compile_kernels(config, device)?;
    let checkpointer = if group.is_leader() { Checkpointer::open(config)? } else { None };
    let is_resumed = group
        .all_gather(&checkpointer.as_ref().is_some_and(Checkpointer::is_resumed))?
        .contains(&true);
    let has_output_by_rank = group.all_gather(&config.output.is_some())?;
    let output_directory =
        config.output.as_ref().map(|output| output.directory.clone()).unwrap_or_default();
    let checkpoint =
        is_resumed.then(|| run::read_checkpoint(group, &output_directory)).transpose()?;

    let core_limiter = init_compute_threads(config.batches.threads)?;
    let graph = open_graph(config, device)?.with_core_limiter(core_limiter);
    group.assign_logical_ranks(&graph)?;
    let group = &*group;
    let (task, graph) = Task::find(config, graph)?;
    // A run that has a checkpoint cannot change its --temporal.
    if !is_resumed {
        check_times(config, &graph, &task)?;
    }
    let mut state = TrainState::new(config, &graph, task, device, progress)?;

    let mut plan_options = config.recorded.plan.clone();
    if config.full_batch.is_none() {
        plan_options.insert("WORLD_SIZE".into(), group.rank.count.to_string());
    }
    let mut history =
        History { state: RunState::new(state.metadata.clone(), plan_options), best_weights: None };
    group.check_consistent(
        &history.state.list_settings()?.into_iter().chain(config.recorded.shared.clone()).collect(),
    )?;
    if let Some((saved, tensors)) = checkpoint {
        history.resume(&state, saved, &tensors, &output_directory)?;
    }

    let evaluator =
        if config.schedule.evaluates { Evaluator::new(config, group, &state)? } else { None };
    ensure!(
        config.schedule.patience.is_none()
            || evaluator.as_ref().is_some_and(Evaluator::has_validation),
        "--patience needs validation links or nodes with labels, and no --no-eval"
    );
    let completed_steps = history.state.step;
    let evaluation_nodes = evaluator.as_ref().map_or(&[][..], Evaluator::nodes);
    let context = StrategyContext { config, group, progress, evaluation_nodes, completed_steps };
    let strategy: Box<dyn TrainingStrategy> = match config.full_batch {
        Some(options) => Box::new(FullBatchStrategy::new(context, options, &mut state)?),
        None => Box::new(MiniBatchStrategy::new(context, &state)?),
    };
    let signals = if has_output_by_rank.contains(&true) {
        Signals::install_handlers(group.is_leader())?
    } else {
        Signals::default()
    };
    let loop_state =
        LoopState::new(is_resumed.then_some(completed_steps), !has_output_by_rank.contains(&false));
    Trainer {
        config,
        group,
        progress,
        signals,
        strategy,
        state,
        evaluator,
        history,
        checkpointer,
        loop_state,
    }
    .run()
}

fn open_graph(config: &TrainConfig, device: Device) -> Result<Graph> {
    let mut options = config.batches.clone();
    let mut workload = None;
    if config.full_batch.is_some() {
        // Full-batch training reads everything once, so nothing is cached, and --dram is its own.
        options.storage.dram = None;
    } else {
        let prefetch = source::choose_prefetch(config, device);
        let roles = InputBuilder::list_roles(config.model.architecture);
        workload = Some(build_workload(&options, &roles, Some(prefetch)));
    }
    Ok(Graph::open_with_options(&config.source, &options, workload, MODEL_BYTES)?)
}

/// Fails if a model of nodes would see edges that may be later than its labels.
fn check_times(config: &TrainConfig, graph: &Graph, task: &Task) -> Result<()> {
    ensure!(
        matches!(task, Task::Links { .. })
            || config.batches.temporal == TemporalStrategy::Off
            || graph.schema().get_time_scale().is_none(),
        "the graph's edges have times and its nodes have none, so the model would see edges that are later than a node's label\n  help: if the labels do not depend on time, pass --temporal off"
    );
    Ok(())
}
