//! Trains graph neural networks on BPB's batches, and predicts with them.
//!
//! libtorch holds the parameters and runs autograd. On the CPU, the layers are Rust kernels.
//!
//! Each module imports only modules that are listed before it:
//!
//! | Module | Contents |
//! |---|---|
//! | `torch` | zero-copy tensors, autograd callbacks, streams and kernel launches |
//! | [`ops`] | the backend trait, with a native CPU and a libtorch implementation |
//! | [`model`] | layers, parameters, and the forward pass on a sampled subgraph |
//! | [`data`] | features, labels and batches as tensors |
//! | `distributed` | the process group, collectives and the halo exchange |
//! | `metrics` | evaluation metrics |
//! | `run` | the files of a run |
//! | [`infer`] | layer-wise and sampled inference, and `predict` |
//! | [`train`] | the training loop, with mini-batch and full-batch strategies |
//! | [`cli`] | flags, and their conversion to configuration |

pub mod cli;
pub mod data;
mod distributed;
pub mod infer;
mod metrics;
pub mod model;
pub mod ops;
mod progress;
mod run;
mod scratch;
mod signals;
pub mod summary;
mod torch;
pub mod train;

// This empty crate is a dependency only for the features that it enables.
use bpb_features as _;
pub use distributed::{CollectiveBackend, ProcessGroup};
pub use infer::predict::{OutputKind, PredictConfig, PredictionReport, predict};
pub use progress::ProgressReporter;
pub use signals::Interrupted;
