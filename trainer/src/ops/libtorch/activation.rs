//! Bias, ReLU and dropout on a device, in one kernel. The backward pass keeps only a bit mask.
#![allow(unsafe_code)]

use anyhow::Result;
use bpb_gpu::runtime::Address;
use bpb_wire::NodeId;
use bytemuck::{Pod, Zeroable, cast_slice};
use tch::{Device, Kind, Tensor};

use super::aggregate::{VECTOR_LANES, kernel_arguments};
use crate::ops::Dropout;
use crate::ops::layout::VALUE_BYTES;
use crate::torch::{
    PROGRAM, get_address, launch_kernel, needs_gradient, set_backward, upload_slice,
};

bpb_gpu::kernels! { PROGRAM:
    FORWARD = bpb_bias_relu_dropout(ForwardArguments);
    BACKWARD = bpb_bias_relu_dropout_backward(BackwardArguments);
}

/// Mirrors `BiasReluDropout` in `kernels/gate.cpp`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ForwardArguments {
    item_count: u64,
    width: u64,
    lane_count: u64,
    has_relu: u64,
    key: u64,
    threshold: u64,
    scale_bits: u64,
    bias: Address,
    node_ids: Address,
    column_offsets: Address,
    input: Address,
    output: Address,
    masks: Address,
}
kernel_arguments!(ForwardArguments, 13);

/// Mirrors `BiasReluDropoutBackward` in `kernels/gate.cpp`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BackwardArguments {
    item_count: u64,
    lane_count: u64,
    scale_bits: u64,
    masks: Address,
    output_gradient: Address,
    input_gradient: Address,
}
kernel_arguments!(BackwardArguments, 6);

/// The operation `dropout(relu(x + bias))`. It zeroes the same values as the native backend.
#[derive(Default)]
pub struct BiasReluDropout<'a> {
    /// The `[width]` bias, if there is one.
    pub bias: Option<&'a Tensor>,
    /// Whether ReLU is applied. The operation then overwrites its input, which nothing else may
    /// read.
    pub has_relu: bool,
    /// The dropout.
    pub dropout: Dropout,
    /// For dropout: the node id of each row, as `i64`.
    pub node_ids: Option<Tensor>,
    /// For dropout: the `i32` that is added to each row's column indices.
    pub column_offsets: Option<Tensor>,
}

/// Returns `tensor` detached, contiguous, and aligned for vector loads.
fn align_tensor(tensor: &Tensor) -> Result<Tensor> {
    if tensor.is_contiguous() && get_address(tensor) % (VECTOR_LANES as u64 * VALUE_BYTES) == 0 {
        return Ok(tensor.f_detach()?);
    }
    let mut copy = Tensor::f_empty(tensor.size(), (tensor.kind(), tensor.device()))?;
    copy.f_copy_(&tensor.f_detach()?)?;
    Ok(copy)
}

impl BiasReluDropout<'_> {
    /// Returns `dropout` alone, for rows of the nodes `node_ids`.
    pub fn from_dropout(dropout: Dropout, node_ids: &[NodeId], device: Device) -> Result<Self> {
        let node_ids =
            (dropout.probability > 0.0).then(|| upload_slice::<i64>(cast_slice(node_ids), device));
        Ok(Self { dropout, node_ids: node_ids.transpose()?, ..Self::default() })
    }

    /// Applies the operation to the `f32` matrix `input`, and records it for autograd.
    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let Self { bias, has_relu, dropout, node_ids, column_offsets } = self;
        if bias.is_none() && !has_relu && dropout.probability == 0.0 {
            return Ok(input.shallow_clone());
        }
        let (row_count, width) = input.size2()?;
        let device = input.device();
        let is_vector = |tensor: &Tensor, length, kind| {
            tensor.is_contiguous()
                && tensor.size() == [length]
                && tensor.kind() == kind
                && tensor.device() == device
        };
        assert_eq!(input.kind(), Kind::Float);
        assert!(bias.is_none_or(|bias| is_vector(bias, width, Kind::Float)));
        assert!(node_ids.as_ref().is_none_or(|ids| is_vector(ids, row_count, Kind::Int64)));
        assert!(column_offsets.as_ref().is_none_or(|offsets| is_vector(
            offsets,
            row_count,
            Kind::Int
        )));

        let aligned = align_tensor(input)?;
        let output = if *has_relu { aligned.shallow_clone() } else { aligned.f_empty_like()? };
        let lane_count = if width % VECTOR_LANES == 0 { VECTOR_LANES } else { 1 };
        let item_count = row_count * width / lane_count;
        let trained_bias = bias.filter(|bias| needs_gradient(bias));
        let masks = (needs_gradient(input) || trained_bias.is_some())
            .then(|| Tensor::f_empty([item_count], (Kind::Uint8, device)))
            .transpose()?;
        let arguments = ForwardArguments {
            item_count: item_count as u64,
            width: width as u64,
            lane_count: lane_count as u64,
            has_relu: (*has_relu).into(),
            key: dropout.key,
            threshold: dropout.get_threshold().into(),
            scale_bits: dropout.get_scale().to_bits().into(),
            bias: get_address(*bias),
            node_ids: get_address(node_ids),
            column_offsets: get_address(column_offsets),
            input: get_address(&aligned),
            output: get_address(&output),
            masks: get_address(&masks),
        };
        // SAFETY: the size, dtype and device of every tensor were checked above.
        unsafe { launch_kernel(&FORWARD, device, arguments) }?;

        if let Some(masks) = masks {
            let has_bias = trained_bias.is_some();
            set_backward(&output, [input, trained_bias.unwrap_or(input)], move |gradient| {
                let output_gradient = align_tensor(gradient)?;
                let input_gradient = output_gradient.f_empty_like()?;
                let arguments = BackwardArguments {
                    item_count: arguments.item_count,
                    lane_count: arguments.lane_count,
                    scale_bits: arguments.scale_bits,
                    masks: get_address(&masks),
                    output_gradient: get_address(&output_gradient),
                    input_gradient: get_address(&input_gradient),
                };
                // SAFETY: a gradient has the shape, dtype and device of the forward pass's output.
                unsafe { launch_kernel(&BACKWARD, device, arguments) }?;
                let bias_gradient = has_bias
                    .then(|| input_gradient.f_sum_dim_intlist(0, false, None))
                    .transpose()?;
                Ok([Some(input_gradient), bias_gradient])
            });
        }
        Ok(output)
    }
}
