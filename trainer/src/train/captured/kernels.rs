//! The kernels of a captured step, and their arguments. The sources in `kernels/` document each field.
#![allow(unsafe_code)]

use bpb_gpu::runtime::{Address, Kernel, Program};
use bpb_gpu::{Rows, Subgraph};
use bpb_wire::limits::MAX_HOPS;
use bytemuck::{Pod, Zeroable};

/// The sources of the kernels of a captured step.
pub static PROGRAM: Program = Program {
    sources: &[
        include_str!("../../../kernels/step.h"),
        include_str!("../../../kernels/edges.cpp"),
        include_str!("../../../kernels/aggregate.cpp"),
        include_str!("../../../kernels/activation.cpp"),
        include_str!("../../../kernels/loss.cpp"),
        include_str!("../../../kernels/adam.cpp"),
    ],
};

bpb_gpu::kernels! { PROGRAM:
    pub WEIGH_EDGES = bpb_weigh_edges(Weigh);
    pub COUNT_SOURCE_EDGES = bpb_count_source_edges(Transpose);
    pub SUM_SOURCE_DEGREES = bpb_sum_source_degrees(Transpose);
    pub WRITE_SOURCE_OFFSETS = bpb_write_source_offsets(Transpose);
    pub GROUP_EDGES_BY_SOURCE = bpb_group_edges_by_source(Transpose);
    pub ORDER_REVERSED_EDGES = bpb_order_reversed_edges(Transpose);
    pub SUM_NORM_GRADIENTS = bpb_sum_norm_gradients(Activation);
    pub SUM_LOSSES = bpb_sum_losses(Loss);
    AGGREGATE_FEATURES_F32 = bpb_aggregate_features_f32(Aggregate);
    AGGREGATE_FEATURES_BF16 = bpb_aggregate_features_bf16(Aggregate);
    AGGREGATE_HIDDEN_F32 = bpb_aggregate_hidden_f32(Aggregate);
    AGGREGATE_HIDDEN_BF16 = bpb_aggregate_hidden_bf16(Aggregate);
    SCATTER_GRADIENTS_F32 = bpb_scatter_gradients_f32(Scatter);
    SCATTER_GRADIENTS_BF16 = bpb_scatter_gradients_bf16(Scatter);
    ACTIVATE_F32 = bpb_activate_f32(Activation);
    ACTIVATE_BF16 = bpb_activate_bf16(Activation);
    SUM_NORM_CHUNKS_F32 = bpb_sum_norm_chunks_f32(Activation);
    SUM_NORM_CHUNKS_BF16 = bpb_sum_norm_chunks_bf16(Activation);
    ACTIVATE_BACKWARD_F32 = bpb_activate_backward_f32(Activation);
    ACTIVATE_BACKWARD_BF16 = bpb_activate_backward_bf16(Activation);
    COMPUTE_LOSSES_F32 = bpb_compute_losses_f32(Loss);
    COMPUTE_LOSSES_BF16 = bpb_compute_losses_bf16(Loss);
    APPLY_ADAM_F32 = bpb_apply_adam_f32(Adam);
    APPLY_ADAM_BF16 = bpb_apply_adam_bf16(Adam);
}

/// The kernels for one type of activations.
pub struct TypedKernels {
    pub element_bytes: usize,
    pub aggregate_features: &'static Kernel<Aggregate>,
    pub aggregate_hidden: &'static Kernel<Aggregate>,
    pub scatter_gradients: &'static Kernel<Scatter>,
    pub activate: &'static Kernel<Activation>,
    pub sum_norm_chunks: &'static Kernel<Activation>,
    pub activate_backward: &'static Kernel<Activation>,
    pub compute_losses: &'static Kernel<Loss>,
    pub apply_adam: &'static Kernel<Adam>,
}

/// The kernels for `f32` activations.
pub static F32_KERNELS: TypedKernels = TypedKernels {
    element_bytes: 4,
    aggregate_features: &AGGREGATE_FEATURES_F32,
    aggregate_hidden: &AGGREGATE_HIDDEN_F32,
    scatter_gradients: &SCATTER_GRADIENTS_F32,
    activate: &ACTIVATE_F32,
    sum_norm_chunks: &SUM_NORM_CHUNKS_F32,
    activate_backward: &ACTIVATE_BACKWARD_F32,
    compute_losses: &COMPUTE_LOSSES_F32,
    apply_adam: &APPLY_ADAM_F32,
};

/// The kernels for bfloat16 activations.
pub static BF16_KERNELS: TypedKernels = TypedKernels {
    element_bytes: 2,
    aggregate_features: &AGGREGATE_FEATURES_BF16,
    aggregate_hidden: &AGGREGATE_HIDDEN_BF16,
    scatter_gradients: &SCATTER_GRADIENTS_BF16,
    activate: &ACTIVATE_BF16,
    sum_norm_chunks: &SUM_NORM_CHUNKS_BF16,
    activate_backward: &ACTIVATE_BACKWARD_BF16,
    compute_losses: &COMPUTE_LOSSES_BF16,
    apply_adam: &APPLY_ADAM_BF16,
};

/// The element type of the stored features that the first layer reads.
#[derive(Clone, Copy)]
pub enum StoredType {
    F32,
    F16,
    Bf16,
    I8,
}

/// The loss function. `loss.cpp` has the same variants in the same order.
#[derive(Clone, Copy)]
pub enum LossKind {
    CrossEntropy,
    BinaryCrossEntropy,
    SquaredError,
}

/// The values that change between steps, which the first kernel copies from pinned memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct StepInputs {
    pub dropout_keys: [u64; MAX_HOPS],
    pub labels: Address,
    pub loss_weights: Address,
    pub totals: Address,
    pub step_size: f64,
    pub correction_root: f64,
}

/// The parameters of a fused ReLU and dropout.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Mask {
    pub key: Address,
    pub has_relu: u64,
    pub threshold: u64,
    pub scale_bits: u64,
}

/// The arguments of the kernel that computes a batch's edge weights.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Weigh {
    pub subgraph: Subgraph,
    pub rows: Rows,
    pub node_rows: Address,
    pub edge_rows: Address,
    pub hop_count: u64,
    pub degree_offset: u64,
    pub edge_weights: Address,
    pub self_weights: Address,
    pub pinned_inputs: Address,
    pub inputs: Address,
}

/// The arguments of the kernels that sort a batch's edges by source.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Transpose {
    pub subgraph: Subgraph,
    pub hop_count: u64,
    pub edge_weights: Address,
    pub degrees: Address,
    pub arrival_indices: Address,
    pub unordered_edges: Address,
    pub source_offsets: Address,
    pub segment_sums: Address,
    pub reversed_edges: Address,
}

/// The arguments of the kernel that sums gradients along the reversed edges.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Scatter {
    pub subgraph: Subgraph,
    pub source_offsets: Address,
    pub reversed_edges: Address,
    pub self_weights: Address,
    pub hop_count: u64,
    pub first_source: u64,
    pub source_capacity: u64,
    pub width: u64,
    pub joined: Address,
    pub joined_stride: u64,
    pub root_offset: u64,
    pub residual: Address,
    pub mask: Mask,
    pub values: Address,
}

/// The arguments of the kernels that aggregate each target's source rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Aggregate {
    pub subgraph: Subgraph,
    pub rows: Rows,
    pub edge_rows: Address,
    pub node_rows: Address,
    pub edge_weights: Address,
    pub self_weights: Address,
    pub stored_type: u64,
    pub scaling: [Address; 2],
    pub mask: Mask,
    pub hop_count: u64,
    pub first_target: u64,
    pub target_capacity: u64,
    pub first_source: u64,
    pub source_capacity: u64,
    pub width: u64,
    pub joined_stride: u64,
    pub root_offset: u64,
    pub ones_offset: u64,
    pub ones_end: u64,
    pub joined: Address,
}

/// The arguments of the kernels for layer norm, ReLU, dropout and residuals, in both passes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Activation {
    pub subgraph: Subgraph,
    pub hop_count: u64,
    pub first_row: u64,
    pub row_capacity: u64,
    pub width: u64,
    pub stride: u64,
    pub norm: [Address; 2],
    pub epsilon: f64,
    pub mask: Mask,
    pub residual: Address,
    pub residual_stride: u64,
    pub products: Address,
    pub outputs: Address,
    pub statistics: Address,
    pub chunk_count: u64,
    pub partial_gradients: Address,
    pub norm_gradients: Address,
    pub accumulates: u64,
}

/// The arguments of the kernels that compute and sum the losses.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Loss {
    pub counts: Address,
    pub inputs: Address,
    pub kind: u64,
    pub row_capacity: u64,
    pub width: u64,
    pub stride: u64,
    pub logits: Address,
    pub gradients: Address,
    pub losses: Address,
    pub totals: Address,
    pub accumulates: u64,
}

/// A parameter in PyG's shape, with the position of its rows in the packed weights.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Parameter {
    pub values: Address,
    pub moments: [Address; 2],
    pub length: u64,
    pub width: u64,
    pub packed_offset: u64,
    pub packed_stride: u64,
}

/// The arguments of the kernel that applies Adam to every parameter.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Adam {
    pub parameters: Address,
    pub total_length: u64,
    pub inputs: Address,
    pub gradients: Address,
    pub packed_weights: Address,
    pub betas: [f64; 2],
    pub weight_decay: f64,
    pub epsilon: f64,
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_program_compiles_to_a_cubin_without_local_memory() {
        for program in [&super::PROGRAM, &crate::torch::PROGRAM, &bpb_gpu::PROGRAM] {
            let (cubin, report) = bpb_gpu::runtime::compile_cubin(program, 90).unwrap();
            assert!(cubin.starts_with(b"\x7fELF"));
            let frames = Vec::from_iter(report.lines().filter(|line| line.contains("stack frame")));
            let is_empty =
                |line: &&str| line.contains(" 0 bytes stack frame, 0 bytes spill stores");
            assert!(frames.len() >= 3 && frames.iter().all(is_empty), "{report}");
        }
    }
}
