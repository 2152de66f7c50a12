//! Decides when a run is saved, and which weights become its model.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::run::Inputs;
use anyhow::{Context, Result, ensure};

use super::TrainConfig;
use super::evaluate::NotFinite;
use super::state::TrainState;
use crate::model::parameters::{NamedTensors, are_finite, assign_tensors};
use crate::progress::ProgressReporter;
use crate::run::{self, ExistingRunPolicy, MetricsRecord, RunDirectory, RunState};
use crate::summary::Summary;

/// By default, the time between checkpoints is this many times their duration, and at least
/// [`MIN_INTERVAL`].
const INTERVAL_FACTOR: u32 = 50;
const MIN_INTERVAL: Duration = Duration::from_secs(1);

/// What a checkpoint has besides the current weights and the optimizer.
pub struct History {
    /// The position in the plan, and the metrics so far.
    pub state: RunState,
    /// The weights of the best epoch, on the CPU.
    pub best_weights: Option<NamedTensors>,
}

impl History {
    /// Continues the run of a checkpoint, whose `tensors` it assigns to `train_state`. It fails
    /// unless that run has the same dataset, model and plan as this one.
    pub fn resume(
        &mut self,
        train_state: &TrainState,
        mut saved: RunState,
        tensors: &NamedTensors,
        directory: &Path,
    ) -> Result<()> {
        let parameters = &train_state.model.parameters;
        let restore = || {
            saved.check_resumable(&self.state)?;
            assign_tensors(parameters.named(), tensors, run::WEIGHTS_PREFIX)?;
            assign_tensors(&train_state.optimizer.moments, tensors, "")?;
            let best_weights =
                saved.best_epoch.as_ref().map(|_| parameters.copy_to_cpu()).transpose()?;
            if let Some(weights) = &best_weights {
                assign_tensors(weights, tensors, run::BEST_WEIGHTS_PREFIX)?;
            }
            anyhow::Ok(best_weights)
        };
        self.best_weights = restore()
            .with_context(|| format!("cannot resume the run in {}", directory.display()))?;
        // The dataset is the same, and an older checkpoint lacks its features' names.
        saved.metadata.features = self.state.metadata.features.take();
        self.state = saved;
        Ok(())
    }
}

/// Returns the error for a run that has diverged, as `symptom` shows.
pub fn create_divergence_error(symptom: String) -> anyhow::Error {
    anyhow::Error::new(NotFinite).context(symptom)
}

/// Returns a copy of the weights after `step` on the CPU, or an error if they are not finite.
pub fn copy_finite_weights(state: &TrainState, step: usize) -> Result<NamedTensors> {
    let weights = state.model.parameters.copy_to_cpu()?;
    ensure!(
        are_finite(&weights),
        create_divergence_error(format!("the weights are not finite after step {step}"))
    );
    Ok(weights)
}

/// Writes the files of a run. Only rank 0 has one.
pub struct Checkpointer {
    directory: RunDirectory,
    interval_steps: Option<NonZeroUsize>,
    /// Without `interval_steps`: when the next checkpoint is due.
    deadline: Instant,
}

impl Checkpointer {
    /// Opens the output directory, if `config` has one, after checking it against the inputs.
    pub fn open(config: &TrainConfig) -> Result<Option<Self>> {
        let Some(output) = &config.output else { return Ok(None) };
        let mut inputs = Inputs::default();
        inputs.add_source(&config.source)?;
        inputs.add_paths("--config", &output.config_path);
        let existing = match (output.resumes, output.overwrites) {
            (true, _) => ExistingRunPolicy::Resume,
            (_, true) => ExistingRunPolicy::Replace,
            _ => ExistingRunPolicy::Refuse,
        };
        let directory =
            RunDirectory::open(&output.directory, existing, &inputs, &output.options_text)?;
        Ok(Some(Self {
            directory,
            interval_steps: output.checkpoint_interval,
            deadline: Instant::now(),
        }))
    }

    /// Returns whether the directory has a checkpoint that this run continues.
    pub fn is_resumed(&self) -> bool {
        self.directory.is_resumed
    }

    /// Returns the directory that is written to, for messages.
    pub fn display_path(&self) -> std::path::Display<'_> {
        self.directory.get_path().display()
    }

    /// Returns whether a checkpoint is due after `step`.
    pub fn is_due(&self, step: usize) -> bool {
        match self.interval_steps {
            Some(interval) => step > 0 && step % interval == 0,
            None => Instant::now() >= self.deadline,
        }
    }

    /// Brings the metrics file up to date with `records`.
    pub fn write_metrics(&mut self, records: &[MetricsRecord]) -> Result<()> {
        self.directory.write_metrics(records)
    }

    /// Writes the HTML report.
    pub fn write_report(&self, history: &History, summary: &Summary) -> Result<()> {
        self.directory.write_report(&history.state, summary)
    }

    /// Writes the checkpoint, and then the model. The model has the best weights, or else
    /// the latest ones if they are trained and `are_verified` to give a finite loss.
    pub fn save(
        &mut self,
        train_state: &TrainState,
        history: &History,
        are_verified: bool,
    ) -> Result<()> {
        let History { state, best_weights } = history;
        let weights = copy_finite_weights(train_state, state.step)?;
        self.directory.write_checkpoint(
            state,
            &weights,
            &train_state.optimizer.moments,
            best_weights.as_ref(),
        )?;
        if let Some(weights) =
            best_weights.as_ref().or((are_verified && state.step > 0).then_some(&weights))
        {
            self.directory.write_model(&state.metadata, weights)?;
        }
        Ok(())
    }

    /// Schedules the next checkpoint, given that saving the last one took `duration`.
    pub fn schedule_next(&mut self, duration: Duration) {
        self.deadline = Instant::now() + MIN_INTERVAL.max(INTERVAL_FACTOR * duration);
    }

    /// Makes this run replace an earlier one in the directory.
    pub fn commit(&mut self) -> Result<()> {
        self.directory.commit()
    }

    /// Removes a model whose weights gave a finite loss, but were never evaluated and then diverged.
    pub fn remove_unevaluated_model(&self, history: &History) -> Result<()> {
        if history.best_weights.is_none() && !self.is_resumed() {
            self.directory.remove_model()?;
        }
        Ok(())
    }

    /// Tells the user what a failed run leaves. `saved_step` is `None` if its end was not saved.
    pub fn log_saved_state(&self, saved_step: Option<usize>, progress: &dyn ProgressReporter) {
        if self.directory.has_checkpoint() {
            let saved = saved_step.map_or("the last good checkpoint is kept".into(), |step| {
                format!("step {step} is saved")
            });
            progress
                .log(&format!("{saved} in {}; --resume goes on from there", self.display_path()));
        }
        if self.directory.is_pending() {
            progress.log("the earlier run in --out and its model are unchanged");
        }
    }
}
