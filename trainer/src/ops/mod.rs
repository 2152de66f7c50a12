//! The operations that layers are composed of, each with its backward pass.
//!
//! [`Backend`] declares them. The native backend implements them in Rust for the CPU, and the
//! libtorch backend with libtorch's operations and two kernels for any device.

mod adjacency;
pub(crate) mod layout;
pub(crate) mod libtorch;
pub(crate) mod native;

use std::sync::Arc;

use anyhow::Result;
use bpb_wire::NodeId;
use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

pub use adjacency::{Adjacency, EdgeKey, StaticCsr};

/// The negative slope of GAT's leaky ReLU.
const NEGATIVE_SLOPE: f32 = 0.2;
/// The constant that layer norm adds to the variance.
pub(crate) const NORM_EPSILON: f32 = 1e-5;

/// One implementation of the operations, bound to a device and a precision.
pub trait Backend: Send + Sync {
    /// Returns which implementation this is.
    fn kind(&self) -> BackendKind;

    /// Returns the device that holds the operands and the results.
    fn device(&self) -> Device;

    /// Returns the precision of matrix products.
    fn precision(&self) -> Precision;

    /// Returns the parameters of this backend's memory use.
    fn get_memory_model(&self) -> MemoryModel;

    /// Applies `linear` to `input`, which is `[nodes, in]`.
    fn apply_linear(&self, linear: &Linear<'_>, input: &Tensor) -> Result<Tensor>;

    /// Returns `[targets, heads · width]`: each head's attention-weighted sum of `values`.
    fn apply_attention(&self, attention: &Attention<'_>, values: &Tensor) -> Result<Tensor>;

    /// Applies `activation` to `input`, which has one row for each of its `node_ids`.
    fn apply_activation(&self, activation: &Activation<'_>, input: &Tensor) -> Result<Tensor>;

    /// Applies `dropout` to `input`, which has one row for each of `node_ids` and needs no
    /// gradient.
    fn apply_dropout(
        &self,
        input: &Tensor,
        dropout: Dropout,
        node_ids: &[NodeId],
    ) -> Result<Tensor>;

    /// Returns `[initial + adjacency · table | root]`, without recording it for autograd.
    fn aggregate(
        &self,
        adjacency: &Adjacency,
        table: &Tensor,
        initial: Option<&Tensor>,
        root: Option<&Tensor>,
    ) -> Result<Tensor>;

    /// Computes one direction of attention over a static graph, without recording it for autograd.
    fn apply_static_attention(&self, input: &AttentionInput<'_>) -> Result<AttentionOutput>;

    /// Returns `input · weight`, where `weight` is `[in, out]`.
    fn multiply(&self, input: &Tensor, weight: Tensor) -> Result<Tensor> {
        let operand = Operand::Rows { group_count: 1 };
        self.apply_linear(&Linear { operand, weight, bias: None, activation: None }, input)
    }
}

/// The implementations of [`Backend`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendKind {
    /// Rust kernels that process one tile of rows at a time, on the CPU only.
    NativeCpu,
    /// libtorch's operations and CUDA kernels, which the CPU can emulate.
    Torch,
}

/// Returns a backend for `device`: of `cpu_kind` on the CPU, and libtorch on a GPU.
pub fn create_backend(
    cpu_kind: BackendKind,
    device: Device,
    precision: Precision,
) -> Arc<dyn Backend> {
    match (cpu_kind, device) {
        (BackendKind::NativeCpu, Device::Cpu) => Arc::new(native::NativeBackend { precision }),
        _ => Arc::new(libtorch::TorchBackend { device, precision }),
    }
}

/// The input format of matrix products. Weights, gradients and optimizer state are always `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// TF32 on a GPU, and `f32` on a CPU.
    Auto,
    /// Full single precision.
    F32,
    /// On a GPU, products round their inputs to 10 bits of mantissa.
    Tf32,
    /// Products take bfloat16.
    Bf16,
}

impl Precision {
    /// Returns the precision that [`create_backend`] can provide with these arguments. It is never
    /// `Auto`.
    pub fn resolve(self, cpu_kind: BackendKind, device: Device) -> Self {
        let supports_bf16 =
            device.is_cuda() || cpu_kind == BackendKind::Torch || has_bf16_instructions();
        match self {
            Self::Auto | Self::Tf32 if device.is_cuda() => Self::Tf32,
            Self::Bf16 if supports_bf16 => Self::Bf16,
            _ => Self::F32,
        }
    }

    /// Returns the name that flags and reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::F32 => "f32",
            Self::Tf32 => "tf32",
            Self::Bf16 => "bf16",
        }
    }
}

fn has_bf16_instructions() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// The memory that a backend's operations need besides their results.
#[derive(Clone, Copy, Debug)]
pub struct MemoryModel {
    /// The number of copies of each intermediate result that may exist at once.
    pub copy_count: u64,
    /// The number of partial sums of a weight's gradient that exist at once.
    pub partial_sum_count: u64,
    /// The number of rows in all threads' scratch tiles.
    pub scratch_row_count: u64,
    /// Whether the gradient of attention's values needs scratch memory for each edge.
    pub has_edge_scratch: bool,
}

/// Counter-based dropout. The mask is a function of `key`, the node id and the column, so it does
/// not depend on the device, on the node's index in a batch, or on how the batch is split.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dropout {
    /// The probability of zeroing a value, from 0 to below 1.
    pub probability: f64,
    /// The RNG key.
    pub key: u64,
}

impl Dropout {
    /// Returns the factor that kept values are multiplied by.
    pub(crate) fn get_scale(self) -> f32 {
        (1.0 / (1.0 - self.probability)) as f32
    }

    /// Returns the smallest 32-bit random number for which a value is kept.
    pub(crate) fn get_threshold(self) -> u32 {
        (self.probability * 2f64.powi(32)) as u32
    }
}

/// Dropout on the rows of some nodes.
#[derive(Clone, Copy)]
pub struct NodeDropout<'a> {
    /// The probability and the RNG key.
    pub dropout: Dropout,
    /// The node of each row.
    pub node_ids: &'a [NodeId],
}

/// The edges into the first rows of an adjacency.
#[derive(Clone, Copy)]
pub struct Edges<'a> {
    /// The weighted edges.
    pub adjacency: &'a Arc<Adjacency>,
    /// The node of each row that is used.
    pub target_ids: &'a [NodeId],
}

/// The left operand of a [`Linear`], as a function of its input `x`.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    /// `x` itself.
    Rows {
        /// The number of equal column groups of `x`. Each has its own rows of the weight, and its
        /// own columns of the result.
        group_count: usize,
    },
    /// The aggregate `A·x`, which a backend may fuse with the product.
    Aggregate {
        /// The edges of `A`.
        edges: Edges<'a>,
        /// Whether the operand is `[A·x | x]`. The targets must then be the first rows of `x`.
        with_root: bool,
    },
}

/// The operation `operand · weight + bias`.
pub struct Linear<'a> {
    /// The left operand.
    pub operand: Operand<'a>,
    /// The `[in, out]` weight.
    pub weight: Tensor,
    /// The `[out]` bias, if there is one.
    pub bias: Option<&'a Tensor>,
    /// If it is `Some`, ReLU and this dropout follow.
    pub activation: Option<NodeDropout<'a>>,
}

/// For each head, the sum of the sources' values, weighted by a softmax over each target's edges.
pub struct Attention<'a> {
    /// The edges. Their weights are ignored.
    pub edges: Edges<'a>,
    /// `[rows, 2·heads]`. Row `i` has the scores of source `i`, then those of target `i`.
    pub scores: &'a Tensor,
    /// Whether each head reads its own columns of the values, instead of all of them.
    pub is_projected: bool,
    /// The dropout on the attention weights.
    pub dropout: Dropout,
}

/// The operation `dropout(relu(norm(x + bias))) + residual`.
pub struct Activation<'a> {
    /// The `[width]` bias.
    pub bias: &'a Tensor,
    /// Layer norm's weight and bias, if it is applied.
    pub norm: Option<&'a [Tensor; 2]>,
    /// The dropout.
    pub dropout: Dropout,
    /// The node of each row.
    pub node_ids: &'a [NodeId],
    /// A contiguous matrix whose first rows are added.
    pub residual: Option<&'a Tensor>,
}

/// The number of columns for each head that follow the values in [`AttentionInput::table`].
pub(crate) const ATTENTION_COLUMNS_PER_HEAD: usize = 3;

/// Attention over a static graph, in either direction. An edge's weight in a head is
/// `exp(leaky_relu(the sum of its endpoints' scores) - its source row's shift)`.
pub struct AttentionInput<'a> {
    /// The edges from the rows of `table` to the output rows.
    pub edges: &'a StaticCsr,
    /// Each row has all heads' values, then all heads' scores, shifts and factors.
    pub table: &'a Tensor,
    /// The `[output rows, heads]` scores of the other endpoints.
    pub scores: &'a Tensor,
    /// Whether this is the forward direction, in which the weights are a softmax over each output
    /// row's edges and the shifts are ignored.
    pub is_forward: bool,
    /// The dropout on the attention weights.
    pub dropout: Dropout,
}

/// The sums over each output row's edges, for each head.
pub struct AttentionOutput {
    /// The sum of the values times their attention weights after dropout.
    pub sums: Tensor,
    /// The same sum with each term also multiplied by the derivative of the leaky ReLU.
    pub sloped_sums: Tensor,
    /// The sum of the factors times their attention weights and that derivative.
    pub sloped_factors: Tensor,
    /// The logarithm of the softmax's denominator, or zero in the backward direction.
    pub log_normalizers: Tensor,
}
