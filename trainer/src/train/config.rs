//! The configuration of a training run.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bpb_client::{BatchOptions, BatchingMode, Rank, resolve_thread_count};
use serde::{Deserialize, Serialize};
use tch::{Cuda, Device};

use crate::distributed::CollectiveBackend;
use crate::infer::InferenceConfig;
use crate::model::{Architecture, DropoutConfig};
use crate::ops::{BackendKind, Precision};
use crate::progress::ProgressReporter;

/// How training cuts its seeds into batches, unless the batch options say otherwise.
pub(crate) const DEFAULT_BATCHING: BatchingMode = BatchingMode::Balanced;
/// A step's loss is read this many steps later, so that the device always has work queued.
pub(super) const MAX_PENDING_STEPS: usize = 2;
const DEFAULT_EPOCHS: usize = 10;
const DEFAULT_FULL_BATCH_EPOCHS: usize = 200;
/// One thread takes longer to balance a step than a GPU takes to train on it, so one thread in this
/// many plans steps.
const CORES_PER_PLANNER: usize = 4;

/// Everything that a training run depends on, besides its dataset and its ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrainConfig {
    /// A dataset directory or a cluster file.
    pub source: PathBuf,
    /// Where and in which precision the model runs.
    pub compute: ComputeConfig,
    /// The model's hyperparameters.
    pub model: ModelOptions,
    /// The dropout probabilities, with the run's RNG key.
    pub dropout: DropoutConfig,
    /// The optimizer's hyperparameters.
    pub optimizer: AdamConfig,
    /// When the run ends.
    pub schedule: Schedule,
    /// Where the run is saved, if anywhere.
    pub output: Option<OutputConfig>,
    /// `None` for training on sampled batches.
    pub full_batch: Option<FullBatchConfig>,
    /// The caches and the sampler of a GPU.
    pub device_pipeline: DevicePipelineConfig,
    /// The resources of evaluation.
    pub inference: InferenceConfig,
    /// How batches are planned, sampled and stored.
    pub batches: BatchOptions,
    /// The options above in their stored spelling.
    pub recorded: RecordedOptions,
}

/// Options by the names of their flags, as checkpoints store them and as ranks compare them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RecordedOptions {
    /// Those that determine the steps, and therefore cannot change when a run resumes.
    pub plan: BTreeMap<String, String>,
    /// Those that `predict` needs to sample batches like training's.
    pub sampling: BTreeMap<String, String>,
    /// The others that must be equal on all ranks, besides the model's.
    pub shared: BTreeMap<String, String>,
}

/// The device, the backends and the precision.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ComputeConfig {
    /// The device of the model.
    pub device: DeviceChoice,
    /// The backend if that device is the CPU.
    pub cpu_backend: BackendKind,
    /// The requested precision of matrix products.
    pub precision: Precision,
    /// The backend that transfers tensors between ranks.
    pub collective_backend: CollectiveBackend,
}

/// A request for a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceChoice {
    /// A GPU if there is one, and otherwise the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// A GPU.
    Cuda,
}

impl DeviceChoice {
    /// Returns the device of this rank, and makes it the thread's current one. If `Auto` cannot
    /// use a host's GPU for lack of the CUDA backend, the host's first rank warns on `progress`.
    pub(super) fn select_device(self, progress: &dyn ProgressReporter) -> Result<Device> {
        if self != Self::Cpu && Cuda::is_available() {
            return crate::torch::set_current_gpu(
                Rank::read_local_rank().index % Cuda::device_count() as usize,
            );
        }
        if !cfg!(has_cuda_backend) {
            ensure!(
                self != Self::Cuda,
                "--device cuda: no CUDA GPU is usable, because bpb-train was built without libtorch's CUDA backend\n  help: rebuild with `make CUDA=1`, or pass --device cpu"
            );
            if self == Self::Auto
                && Rank::read_local_rank().index == 0
                && Path::new("/dev/nvidiactl").exists()
            {
                progress.log("warning: training on the CPU although this host has an NVIDIA driver, because bpb-train was built without libtorch's CUDA backend\n  help: rebuild with `make CUDA=1`, or pass --device cpu");
            }
        }
        ensure!(
            self != Self::Cuda,
            "--device cuda: libtorch finds no CUDA GPU\n  help: check the driver with nvidia-smi, or pass --device cpu"
        );
        Ok(Device::Cpu)
    }
}

/// The hyperparameters of a model that do not follow from the dataset.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ModelOptions {
    /// The kind of convolution.
    pub architecture: Architecture,
    /// The number of layers. With sampling it equals the number of fanouts.
    pub layer_count: usize,
    /// The width of the hidden layers.
    pub hidden_width: i64,
    /// The number of attention heads.
    pub head_count: i64,
    /// Whether layer norm precedes each ReLU.
    pub has_norm: bool,
    /// Whether hidden layers have residual connections.
    pub has_residual: bool,
}

/// The hyperparameters of Adam.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AdamConfig {
    /// The learning rate.
    pub learning_rate: f64,
    /// The L2 penalty, which is added to the gradient instead of being decoupled from it.
    pub weight_decay: f64,
}

/// The limits of a run. The first that is reached ends it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Schedule {
    /// The maximum number of epochs.
    pub max_epochs: Option<NonZeroUsize>,
    /// The maximum number of steps.
    pub max_steps: Option<NonZeroUsize>,
    /// The number of epochs without a better validation metric after which the run stops.
    pub patience: Option<NonZeroUsize>,
    /// Whether the validation and test splits are evaluated after each epoch.
    pub evaluates: bool,
}

/// The output directory of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutputConfig {
    /// The directory.
    pub directory: PathBuf,
    /// Whether a run in it is continued.
    pub resumes: bool,
    /// Whether a run in it is replaced.
    pub overwrites: bool,
    /// The number of steps between checkpoints. By default they take 2% of the time.
    pub checkpoint_interval: Option<NonZeroUsize>,
    /// The file that the options were read from, which the run must not overwrite.
    pub config_path: Option<PathBuf>,
    /// The contents of the run's `options.toml`.
    pub options_text: String,
}

/// The options of full-batch training.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FullBatchConfig {
    /// Whether each partition's halo rows are sent while the next partition is computed.
    pub is_pipelined: bool,
    /// Whether partitions move away from ranks that stay slower.
    pub rebalances: bool,
}

/// The options of the device pipeline.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DevicePipelineConfig {
    /// Whether the pipeline was requested explicitly, in which case the CPU emulates it.
    pub is_requested: bool,
    /// The device memory for rows and adjacency lists. The default is what the steps leave free.
    pub cache_bytes: Option<u64>,
    /// The adjacency lists' fraction of that memory, or `None` to choose it automatically.
    pub list_fraction: Option<f64>,
    /// The fraction of the steps that the device samples.
    pub device_fraction: DeviceFraction,
    /// Whether the data that the device lacks is kept in pinned host memory.
    pub has_pinned_tier: bool,
}

/// The fraction of the steps that the device samples.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceFraction {
    /// `Auto`, except that a requested emulation samples nothing.
    Default,
    /// The scheduler decides.
    Auto,
    /// This fraction, from 0 to 1.
    Fixed(f64),
}

impl TrainConfig {
    /// Returns the number of the last step.
    pub(super) fn count_steps(&self, steps_per_epoch: usize) -> usize {
        let Schedule { max_epochs, max_steps, .. } = self.schedule;
        let epoch_limit = max_epochs.map(|epochs| epochs.get().saturating_mul(steps_per_epoch));
        let limits = epoch_limit.into_iter().chain(max_steps.map(NonZeroUsize::get));
        let default_epochs =
            if self.full_batch.is_some() { DEFAULT_FULL_BATCH_EPOCHS } else { DEFAULT_EPOCHS };
        limits.min().unwrap_or(default_epochs * steps_per_epoch)
    }

    /// Returns the number of steps whose batches are loaded. A saved run needs one more than
    /// [`Self::count_steps`], to check the loss of its final weights.
    pub(super) fn count_loaded_steps(&self, steps_per_epoch: usize) -> usize {
        self.count_steps(steps_per_epoch).saturating_add(self.output.is_some().into())
    }

    /// Returns the number of threads that plan steps ahead.
    pub(super) fn count_planner_threads(&self) -> usize {
        resolve_thread_count(self.batches.threads) / CORES_PER_PLANNER
    }

    /// Returns the limit of one step's memory.
    pub(super) fn get_batch_memory_bytes(&self) -> Option<u64> {
        self.batches.batch_memory.map(|size| size.0)
    }

    /// Returns the output directory if it exists on this host, as evaluation's scratch directory.
    pub(super) fn find_default_scratch_directory(&self) -> Option<PathBuf> {
        self.output.as_ref().map(|output| output.directory.clone()).filter(|path| path.is_dir())
    }
}
