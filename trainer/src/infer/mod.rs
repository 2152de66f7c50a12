//! Computes a model's outputs without gradients.
//!
//! Layer-wise inference is exact: it uses every visible edge, and computes each node once for each
//! layer. Sampled inference runs the model on batches like those of training.

mod aggregate;
mod assignment;
mod budget;
mod device;
mod host;
mod layerwise;
mod node_set;
pub(crate) mod predict;
pub(crate) mod sampled;
mod table;
mod topology;

use anyhow::Result;
use bpb_wire::NodeId;
use tch::Tensor;

pub use budget::{InferenceBudget, InferenceConfig};
pub use layerwise::{LayerwiseInference, NodeSelection};
pub(crate) use node_set::LayerNodeSet;
pub use topology::Topology;

/// Receives some nodes of one type with their output rows, which are contiguous and on the CPU.
pub type Sink<'a> = &'a mut dyn FnMut(&[NodeId], Tensor) -> Result<()>;
