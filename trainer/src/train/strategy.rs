//! The interface between the training loop and the source of its gradients.

use std::sync::Arc;

use anyhow::Result;
use bpb_client::{BatchSizeStats, Profile, ThroughputReport};
use bpb_gpu::runtime::{Event, PinnedBuffer};
use bpb_wire::NodeId;
use tch::{Device, Tensor};

use super::TrainConfig;
use super::state::TrainState;
use crate::distributed::{Communicator, ProcessGroup};
use crate::infer::Sink;
use crate::model::parameters::NamedTensors;
use crate::progress::ProgressReporter;
use crate::summary::{DeviceLoaderStats, FullBatchStats};
use crate::torch::Download;

/// Fails if the run must stop.
pub type CancellationCheck<'a> = &'a dyn Fn() -> Result<()>;

/// What a strategy is created from, besides the model.
#[derive(Clone, Copy)]
pub struct StrategyContext<'a, 'setup> {
    pub config: &'a TrainConfig,
    pub group: &'a ProcessGroup,
    pub progress: &'setup dyn ProgressReporter,
    /// The validation and test nodes.
    pub evaluation_nodes: &'setup [NodeId],
    /// The number of steps that an earlier process has taken.
    pub completed_steps: usize,
}
impl StrategyContext<'_, '_> {
    /// Connects the ranks for sending the tensors of `device`, or returns `None` if there is one
    /// rank. Every rank calls it at the same point.
    pub fn create_communicator(&self, device: Device) -> Result<Option<Box<dyn Communicator>>> {
        let compute = self.config.compute;
        self.group.create_communicator(compute.collective_backend, device, compute.cpu_backend)
    }
}

/// Computes gradients and outputs: on sampled batches, or on the whole graph.
pub trait TrainingStrategy {
    /// Returns the number of steps in an epoch, which is the same on every rank.
    fn steps_per_epoch(&self) -> usize;

    /// Returns a clause for the log that says where the work is done.
    fn describe(&self, state: &TrainState) -> String;

    /// Computes the gradients of step `step_number`, summed over the ranks. If `may_update`,
    /// nothing reads the weights before the update, so it may be applied at once.
    fn compute_gradients(
        &mut self,
        state: &TrainState,
        step_number: usize,
        may_update: bool,
    ) -> Result<(Update, StepOutput)>;

    /// Applies the `update` of step `step_number`, whose gradients were the last to be computed.
    fn apply_update(
        &mut self,
        state: &mut TrainState,
        step_number: usize,
        update: &Update,
    ) -> Result<()>;

    /// Waits for `totals`, and counts that time as the last step's.
    fn wait_for_totals(&mut self, totals: &Totals) -> Result<[f64; 2]>;

    /// Gives `sink` the outputs of this rank's part of the evaluation nodes. `weights` are those
    /// of `state`, on the CPU.
    fn infer_outputs(
        &self,
        state: &TrainState,
        weights: &NamedTensors,
        check_cancelled: CancellationCheck<'_>,
        sink: Sink<'_>,
    ) -> Result<()>;

    /// Returns the total time of each stage so far.
    fn get_profile(&self) -> Profile;

    /// Returns the statistics for the run's summary.
    fn get_stats(&self) -> StrategyStats;
}

/// A strategy's part of the summary.
pub struct StrategyStats {
    pub speed: ThroughputReport,
    /// The peak memory of libtorch's tensors and of the device pipeline, if it is measured.
    pub peak_device_bytes: Option<u64>,
    pub full_batch: Option<FullBatchStats>,
    pub device_loader: Option<DeviceLoaderStats>,
}

/// What remains to be done to the weights.
pub enum Update {
    /// There is a gradient for each parameter.
    Gradients(Vec<Tensor>),
    /// The gradients of a captured step are in its packed layout.
    Packed(Tensor),
    /// The step has updated the weights itself.
    Applied,
}

/// A step's summed loss and its seed count, which its graph writes to pinned memory.
pub struct PinnedTotals {
    /// The summed loss and the seed count.
    pub values: PinnedBuffer<f64>,
    /// Completes when `values` has been written.
    pub written: Event,
}

impl PinnedTotals {
    /// Blocks until the step has written its summed loss and its seed count, and returns them.
    pub fn wait(&self) -> Result<[f64; 2]> {
        self.written.wait()?;
        Ok([self.values[0], self.values[1]])
    }
}

/// The summed loss and the seed count of all ranks, while they are copied to the host.
pub enum Totals {
    /// A tensor of two `f64` values.
    Tensor(Download),
    /// The output of a captured step.
    Pinned(Arc<PinnedTotals>),
}

impl Totals {
    /// Waits for the loss and the seed count.
    pub fn wait(&self) -> Result<[f64; 2]> {
        match self {
            Self::Tensor(download) => Ok(download.wait_for_values()?.as_slice().try_into()?),
            Self::Pinned(totals) => totals.wait(),
        }
    }
}

/// The results of a step whose gradients have been computed, or enqueued on the device.
pub struct StepOutput {
    pub sizes: BatchSizeStats,
    pub totals: Totals,
    /// The time that this rank waited for the others.
    pub exchange_seconds: f64,
}
