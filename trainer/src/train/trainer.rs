//! The training loop.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use bpb_client::Profile;

use super::TrainConfig;
use super::checkpoint::{Checkpointer, History, copy_finite_weights, create_divergence_error};
use super::config::MAX_PENDING_STEPS;
use super::evaluate::{Evaluator, NotFinite};
use super::state::TrainState;
use super::strategy::{StepOutput, TrainingStrategy};
use crate::distributed::ProcessGroup;
use crate::model::parameters::NamedTensors;
use crate::ops::Precision;
use crate::progress::ProgressReporter;
use crate::run::{EpochRecord, LossAccumulator, MetricsRecord};
use crate::signals::{Interrupted, Signals};
use crate::summary::{Evaluation, Summary};
use crate::torch::set_tf32;

/// The approximate number of step records in a run's metrics.
const STEP_RECORD_COUNT: usize = 500;

/// Takes the steps of a run, evaluates after each epoch, and saves.
pub struct Trainer<'a> {
    pub config: &'a TrainConfig,
    pub group: &'a ProcessGroup,
    pub progress: &'a dyn ProgressReporter,
    pub signals: Signals,
    /// It is dropped before `state`, whose tensors its device work may still use.
    pub strategy: Box<dyn TrainingStrategy + 'a>,
    pub state: TrainState,
    pub evaluator: Option<Evaluator>,
    pub history: History,
    pub checkpointer: Option<Checkpointer>,
    pub loop_state: LoopState,
}

/// The state of the loop that no checkpoint has.
#[derive(Default)]
pub struct LoopState {
    resumed_from_step: Option<usize>,
    /// Whether every rank has an output directory, and so loads a batch after the last step.
    can_verify: bool,
    /// The last step whose weights are known to give a finite loss.
    verified_step: Option<usize>,
    /// The latest steps, until their losses are read.
    pending_steps: VecDeque<StepOutput>,
    /// Whether a step that was applied turned out to have failed.
    has_failed_step: bool,
    exchange_seconds: f64,
    /// The strategy's profile at the end of the last epoch.
    epoch_start_profile: Profile,
}

impl LoopState {
    /// Returns the state at the start of a process.
    pub fn new(resumed_from_step: Option<usize>, can_verify: bool) -> Self {
        Self { resumed_from_step, can_verify, ..Self::default() }
    }
}

impl Trainer<'_> {
    /// Trains until the schedule ends or an error occurs, and saves what is sound in both cases.
    pub fn run(mut self) -> Result<Summary> {
        self.start()?;
        let outcome = self.take_steps();
        let outcome = self.record_pending_steps().and(outcome);
        // The check of the final weights is no training step, so the summary excludes it.
        let outcome = outcome.and_then(|()| self.summarize()).and_then(|summary| {
            self.verify_weights()?;
            Ok(summary)
        });
        // Ranks that were all told to stop may first find that another has stopped.
        let outcome = outcome.map_err(|error| match self.signals.get_received() {
            Some(signal) if !error.is::<NotFinite>() => signal.into(),
            _ => error,
        });
        self.progress.finish();
        match (self.finish(outcome.as_ref().err()), outcome) {
            (Ok(()), outcome) => outcome,
            (Err(save_error), Ok(_)) => Err(save_error),
            (Err(save_error), Err(error)) => {
                Err(anyhow!("{error:#}\nand nothing more could be saved: {save_error:#}"))
            }
        }
    }

    fn count_steps(&self) -> usize {
        self.config.count_steps(self.strategy.steps_per_epoch())
    }

    /// Writes the first checkpoint, and logs what the run will do.
    fn start(&mut self) -> Result<()> {
        let step = self.history.state.step;
        if let Some(checkpointer) = &self.checkpointer {
            if checkpointer.is_resumed() {
                self.progress
                    .log(&format!("resuming after step {step} in {}", checkpointer.display_path()));
            } else if self.config.output.as_ref().is_some_and(|output| output.resumes) {
                self.progress
                    .log("there is no checkpoint to resume from, so the run starts afresh");
            }
        }
        self.save()?;
        let subject = if self.group.is_single_process() {
            String::new()
        } else {
            format!("rank {} is ", self.group.rank.index)
        };
        self.progress.log(&format!(
            "{subject}training on {} for {} steps to predict {}; {}",
            self.get_device_name(),
            self.count_steps(),
            self.state.target().describe(),
            self.strategy.describe(&self.state)
        ));
        self.progress.start(self.count_steps() as u64, step as u64);
        Ok(())
    }

    fn get_device_name(&self) -> &'static str {
        if self.state.device().is_cuda() { "cuda" } else { "cpu" }
    }

    /// Trains until the end. Whenever it returns, the history matches the weights once the pending
    /// steps are recorded.
    fn take_steps(&mut self) -> Result<()> {
        loop {
            let step = self.history.state.step;
            let is_finished = step >= self.count_steps();
            let last_epoch_step =
                self.history.state.iter_epochs().next_back().map_or(0, |epoch| epoch.step);
            if (is_finished || step.is_multiple_of(self.strategy.steps_per_epoch()))
                && step > last_epoch_step
            {
                self.end_epoch()?;
            }
            if is_finished || self.should_stop_early() {
                return Ok(());
            }
            if let Err(signal) = self.signals.check_cancelled() {
                if self.history.best_weights.is_none() {
                    // The checkpoint comes first, since a launcher may not wait for another step.
                    self.record_pending_steps()?;
                    self.save()?;
                    self.verify_weights()?;
                }
                return Err(signal);
            }
            self.take_step()?;
        }
    }

    fn take_step(&mut self) -> Result<()> {
        let previous_step = self.history.state.step;
        let step_number = previous_step + 1;
        let is_checkpoint_due = self
            .checkpointer
            .as_ref()
            .is_some_and(|checkpointer| checkpointer.is_due(previous_step));
        // Evaluation stays in `f32`, as prediction does.
        set_tf32(self.state.model.backend.precision() == Precision::Tf32);
        let outcome = self.strategy.compute_gradients(&self.state, step_number, !is_checkpoint_due);
        set_tf32(false);
        let (update, output) = outcome?;
        self.loop_state.exchange_seconds += output.exchange_seconds;
        if is_checkpoint_due {
            self.record_pending_steps()?;
            // Only this step's loss shows that the current weights give a finite one.
            self.wait_for_loss(&output, step_number)?;
            self.loop_state.verified_step = Some(previous_step);
            self.save()?;
        }
        self.strategy.apply_update(&mut self.state, step_number, &update)?;
        self.history.state.step = step_number;
        self.loop_state.pending_steps.push_back(output);
        if self.loop_state.pending_steps.len() > MAX_PENDING_STEPS {
            self.record_oldest_step()?;
        }
        Ok(())
    }

    /// Computes the next step's loss without its update, if the latest weights are to be the
    /// model: an update can diverge and still leave finite weights. No step may follow.
    fn verify_weights(&mut self) -> Result<()> {
        let step = self.history.state.step;
        // A run that was resumed beyond its limit loads no batch.
        let has_batch = self.loop_state.can_verify && step <= self.count_steps();
        if has_batch && step > 0 && self.history.best_weights.is_none() {
            let (_, output) = self.strategy.compute_gradients(&self.state, step + 1, false)?;
            self.wait_for_loss(&output, step + 1)?;
        }
        self.loop_state.verified_step = Some(step);
        Ok(())
    }

    /// Waits for the loss of step `step_number`, and fails unless it is complete and finite.
    fn wait_for_loss(
        &mut self,
        output: &StepOutput,
        step_number: usize,
    ) -> Result<LossAccumulator> {
        let [loss, seed_count] = self.strategy.wait_for_totals(&output.totals)?;
        self.group.check_reductions()?;
        let mut totals = LossAccumulator { sizes: output.sizes, loss_sum: loss };
        totals.sizes.seed_count = seed_count as usize;
        let loss = totals.mean_loss();
        ensure!(
            loss.is_finite(),
            create_divergence_error(format!("the loss became {loss} at step {step_number}"))
        );
        Ok(totals)
    }

    fn record_pending_steps(&mut self) -> Result<()> {
        while !self.loop_state.pending_steps.is_empty() {
            self.record_oldest_step()?;
        }
        Ok(())
    }

    fn record_oldest_step(&mut self) -> Result<()> {
        let output = self.loop_state.pending_steps.pop_front().expect("a step is pending");
        let step_number = self.history.state.step - self.loop_state.pending_steps.len();
        let totals = self.wait_for_loss(&output, step_number).inspect_err(|_| {
            self.loop_state.has_failed_step = true;
            self.loop_state.pending_steps.clear();
        })?;
        let step_count = self.count_steps();
        let state = &mut self.history.state;
        state.last_loss = totals.mean_loss();
        state.unrecorded_steps.merge(&totals);
        state.epoch_steps.merge(&totals);
        if state.unrecorded_steps.sizes.step_count >= step_count.div_ceil(STEP_RECORD_COUNT)
            || step_number == step_count
        {
            let unrecorded = std::mem::take(&mut state.unrecorded_steps);
            let sizes = unrecorded.sizes;
            self.add_record(MetricsRecord::Steps {
                step: step_number,
                loss: unrecorded.mean_loss(),
                seeds: sizes.seed_count as f64 / sizes.step_count as f64,
                rows: sizes.mean_rows(),
                rows_max: sizes.max_row_count,
            })?;
        }
        self.progress.set_status(format!("loss {:.3}", totals.mean_loss()));
        self.progress.advance(1);
        Ok(())
    }

    fn add_record(&mut self, record: MetricsRecord) -> Result<()> {
        let records = &mut self.history.state.history;
        records.push(record);
        self.checkpointer
            .as_mut()
            .map_or(Ok(()), |checkpointer| checkpointer.write_metrics(records))
    }

    /// Returns the metrics of `weights`, which are the current ones.
    fn evaluate(&self, weights: &NamedTensors) -> Result<Evaluation> {
        let Some(evaluator) = &self.evaluator else { return Ok(Evaluation::default()) };
        self.progress.set_status("evaluating".into());
        let check_cancelled = &|| self.signals.check_cancelled();
        let outcome = evaluator.compute_metrics(
            self.config,
            self.group,
            &self.state,
            check_cancelled,
            |sink| self.strategy.infer_outputs(&self.state, weights, check_cancelled, sink),
        );
        outcome.map_err(|error| match error.is::<NotFinite>() {
            true => create_divergence_error(format!(
                "evaluation fails after step {}",
                self.history.state.step
            )),
            false => error,
        })
    }

    /// Evaluates and records an epoch, or the part of one with which the run ends.
    fn end_epoch(&mut self) -> Result<()> {
        self.record_pending_steps()?;
        let start = Instant::now();
        let step = self.history.state.step;
        let steps_per_epoch = self.strategy.steps_per_epoch();
        let weights = copy_finite_weights(&self.state, step)?;
        let evaluation = self.evaluate(&weights)?;
        let profile = self.strategy.get_profile();
        let start_profile = std::mem::replace(&mut self.loop_state.epoch_start_profile, profile);
        let History { state, best_weights } = &mut self.history;
        let epoch = EpochRecord {
            epoch: step.div_ceil(steps_per_epoch),
            step,
            loss: state.epoch_steps.mean_loss(),
            evaluation,
            evaluation_seconds: start.elapsed().as_secs_f64(),
            stages: profile.since(&start_profile).to_stage_timings(),
        };
        if step.is_multiple_of(steps_per_epoch) {
            state.epoch_steps = Default::default();
        }
        if self.group.is_leader() {
            self.progress
                .log(&format!("epoch {}: loss {:.4}{evaluation}", epoch.epoch, epoch.loss));
        }
        // Without a validation split, the last epoch is the best.
        let get_score =
            |epoch: &EpochRecord| epoch.evaluation.valid?.get_selection_score(self.state.target());
        if self.evaluator.is_none() {
            state.best_epoch = None;
            *best_weights = None;
        } else if get_score(&epoch).is_none()
            || get_score(&epoch) > state.best_epoch.as_ref().and_then(get_score)
        {
            state.best_epoch = Some(epoch.clone());
            *best_weights = Some(weights);
        }
        self.add_record(MetricsRecord::Epoch(epoch.into()))
    }

    fn should_stop_early(&self) -> bool {
        let state = &self.history.state;
        let Some((patience, best)) = self.config.schedule.patience.zip(state.best_epoch.as_ref())
        else {
            return false;
        };
        (state.step / self.strategy.steps_per_epoch()).saturating_sub(best.epoch) >= patience.get()
    }

    /// Writes the checkpoint and the model. The report is last, since it queries the store.
    fn save(&mut self) -> Result<()> {
        let Some(checkpointer) = &mut self.checkpointer else { return Ok(()) };
        let start = Instant::now();
        let are_verified = self.loop_state.verified_step == Some(self.history.state.step);
        checkpointer.save(&self.state, &self.history, are_verified)?;
        self.write_report()?;
        if let Some(checkpointer) = &mut self.checkpointer {
            checkpointer.schedule_next(start.elapsed());
        }
        Ok(())
    }

    fn write_report(&self) -> Result<()> {
        let Some(checkpointer) = &self.checkpointer else { return Ok(()) };
        checkpointer.write_report(&self.history, &self.summarize()?)
    }

    /// Writes the files of a run that has ended, with `error` if it failed, and logs what is saved.
    fn finish(&mut self, error: Option<&anyhow::Error>) -> Result<()> {
        let has_diverged = error.is_some_and(|error| error.is::<NotFinite>());
        // After a loss that is not finite, the weights are worse than the last checkpoint.
        let is_sound = !self.loop_state.has_failed_step && !has_diverged;
        if is_sound {
            self.save()?;
        } else {
            self.write_report()?;
        }
        let step = self.history.state.step;
        let Some(checkpointer) = &mut self.checkpointer else { return Ok(()) };
        let Some(error) = error else { return checkpointer.commit() };
        if has_diverged {
            checkpointer.remove_unevaluated_model(&self.history)?;
        }
        if is_sound && step >= self.strategy.steps_per_epoch() && error.is::<Interrupted>() {
            checkpointer.commit()?;
        }
        checkpointer.log_saved_state(is_sound.then_some(step), self.progress);
        Ok(())
    }

    fn summarize(&self) -> Result<Summary> {
        let state = &self.history.state;
        let stats = self.strategy.get_stats();
        let exchange_seconds =
            self.loop_state.exchange_seconds / self.strategy.get_profile().step_count.max(1) as f64;
        Ok(Summary {
            speed: stats.speed,
            rank: self.group.rank.index,
            rank_count: self.group.rank.count,
            exchange_ms: (1e6 * exchange_seconds).round() / 1e3,
            full_batch: stats.full_batch,
            step_count: state.step,
            resumed_from_step: self.loop_state.resumed_from_step,
            stopped_early: state.step < self.count_steps() && self.should_stop_early(),
            last_loss: state.last_loss,
            device: self.get_device_name(),
            precision: self.state.model.backend.precision().name(),
            peak_device_mb: stats.peak_device_bytes.map(|bytes| bytes.div_ceil(1 << 20)),
            device_loader: stats.device_loader,
            storage: self.state.graph().fetch_builder_stats(),
            weights_digest: self.state.model.parameters.compute_digest()?,
            best_epoch: state.best_epoch.as_ref().map(|best| best.epoch),
            best: state.best_epoch.as_ref().map(|best| best.evaluation).unwrap_or_default(),
        })
    }
}
