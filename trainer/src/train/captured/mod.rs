//! GraphSAGE and GCN on a GPU without the host: a step's forward pass, loss, backward pass and
//! update replay as one graph, while the loader samples the next batches on its own stream.

mod blas;
mod kernels;
mod memory_plan;
mod passes;
mod shape;
mod step;
mod weights;

use std::time::Instant;

use anyhow::{Result, ensure};
use bpb_client::{BatchSizeStats, Error, MicroBatch, Plan};
use bpb_gpu::{CostEstimator, WorkloadProfiler};
use tch::Tensor;

pub use kernels::PROGRAM;
use memory_plan::{MemoryPlan, StepConfig};
use shape::{ModelShape, StepArrays};
use step::{StepPart, StepRunner};

use super::loading::DeviceSource;
use super::state::TrainState;
use super::strategy::{StepOutput, Totals, Update};
use crate::distributed::Communicator;
use crate::torch::Download;

/// Takes the steps of a run as captured graphs.
pub struct CapturedTrainer {
    /// It is dropped first, which waits for the work that uses the runner's memory.
    pub source: DeviceSource,
    runner: StepRunner,
    memory_plan: MemoryPlan,
    /// The plan with its costs measured on the device, which unsplit batches use.
    device_plan: Option<Plan>,
    /// Whether the source now splits its batches.
    is_splitting: bool,
    exchange: Option<Box<dyn Communicator>>,
    sum_count: u64,
}

/// Returns the memory of a step's matrices for the plan of `trial`, without a limit.
pub fn estimate_step_bytes(state: &TrainState, trial: &WorkloadProfiler<'_>) -> u64 {
    let shape = ModelShape::new(&state.model, state.model.backend.precision());
    StepArrays::measure(&shape, &trial.estimate_capacity(), usize::MAX) as u64
}

impl CapturedTrainer {
    /// `source` has not started. Training goes on after `completed_steps`.
    pub fn new(
        mut source: DeviceSource,
        trial: &WorkloadProfiler<'_>,
        state: &TrainState,
        limit_bytes: Option<u64>,
        exchange: Option<Box<dyn Communicator>>,
        completed_steps: usize,
    ) -> Result<Self> {
        let shape = ModelShape::new(&state.model, state.model.backend.precision());
        source.config.reads_rows_by_edge = true;
        let estimator_bytes = CostEstimator::get_max_bytes(trial);
        let memory_plan =
            MemoryPlan::new(source.config.clone(), &shape, limit_bytes, estimator_bytes);
        let mut trainer = Self {
            runner: StepRunner::new(
                &source.stream,
                state,
                shape,
                memory_plan.blas_workspace_bytes,
            )?,
            device_plan: None,
            is_splitting: memory_plan.unsplit.is_none(),
            source,
            memory_plan,
            exchange,
            sum_count: 0,
        };
        if !trainer.is_splitting {
            trainer.device_plan = Some(CostEstimator::attach(trial, &trainer.source.cache)?);
        }
        trainer.start_loader(trainer.is_splitting, completed_steps)?;
        Ok(trainer)
    }

    fn get_config(&self) -> &StepConfig {
        let config =
            if self.is_splitting { &self.memory_plan.split } else { &self.memory_plan.unsplit };
        config.as_ref().expect("the memory plan has it")
    }

    fn start_loader(&mut self, is_splitting: bool, completed_steps: usize) -> Result<()> {
        self.is_splitting = is_splitting;
        self.runner.clear_graphs();
        let config = self.get_config().loader.clone();
        self.source.start(config, self.device_plan.as_ref(), completed_steps)
    }

    /// Waits for the next batch of step `step_number`. An unsplit batch that exceeds the limit
    /// even in blocks is made again by the host, in parts.
    fn wait_for_batch(&mut self, step_number: usize) -> Result<()> {
        let has_batch = match self.source.loader().wait_for_next_batch() {
            Err(Error::OverDeviceLimit { .. }) if !self.is_splitting => {
                self.start_loader(true, step_number - 1)?;
                self.source.loader().wait_for_next_batch()?
            }
            outcome => outcome?,
        };
        ensure!(has_batch, "the plan ended before step {step_number}");
        Ok(())
    }

    /// Enqueues the passes of step `step_number`, and its update too if `may_update` and there is one
    /// rank. `on_batch` receives each batch once it is enqueued.
    pub fn compute_gradients(
        &mut self,
        state: &TrainState,
        step_number: usize,
        may_update: bool,
        mut on_batch: impl FnMut(&mut DeviceSource, MicroBatch) -> Result<()>,
    ) -> Result<(Update, StepOutput)> {
        if self.is_splitting && self.memory_plan.unsplit.is_some() {
            self.start_loader(false, step_number - 1)?;
        }
        let is_fused = may_update && self.exchange.is_none();
        let mut sizes = BatchSizeStats::default();
        let totals = loop {
            self.wait_for_batch(step_number)?;
            let matrix_sizes = self.get_config().sizes.clone();
            let (totals, micro_batch) = self.source.consume(|source, batch| {
                let part = StepPart {
                    state,
                    step_number,
                    sizes: &matrix_sizes,
                    labels: source.labels.decode(state.labels(), batch.seeds),
                    loss_weights: source.plan.compute_loss_weights(batch.seeds),
                    accumulates: sizes.micro_batch_count > 0,
                    updates_weights: is_fused && batch.ends_step,
                };
                Ok((self.runner.enqueue(source.stream, batch, &part)?, batch.to_micro_batch()))
            })?;
            sizes.record_micro_batch(micro_batch);
            on_batch(&mut self.source, micro_batch)?;
            if micro_batch.ends_step {
                break totals;
            }
        };
        let weights = &self.runner.weights;
        let Some(exchange) = &self.exchange else {
            let update = if is_fused {
                Update::Applied
            } else {
                Update::Packed(weights.gradients.shallow_clone())
            };
            return Ok((
                update,
                StepOutput { sizes, totals: Totals::Pinned(totals), exchange_seconds: 0.0 },
            ));
        };
        let start = Instant::now();
        self.source.stopwatch().resume();
        let gradients = exchange.all_reduce(self.sum_count, &weights.gradients)?;
        let totals = exchange.all_reduce(self.sum_count + 1, &weights.totals)?;
        self.sum_count += 2;
        let update = Update::Packed(gradients()?);
        let totals = Totals::Tensor(Download::start(&totals()?)?);
        self.source.stopwatch().pause();
        Ok((update, StepOutput { sizes, totals, exchange_seconds: start.elapsed().as_secs_f64() }))
    }

    /// Enqueues the update of the last step, whose packed gradients are `gradients`.
    pub fn apply_update(&self, gradients: &Tensor) -> Result<()> {
        self.runner.weights.enqueue_update(&self.source.stream, Some(gradients))
    }
}
