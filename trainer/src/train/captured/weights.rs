//! The model's weights as the matrix products take them, their gradients, and the optimizer's kernel.
//!
//! libtorch's tensors stay the master copy, so checkpoints and evaluation need nothing from here.
#![allow(unsafe_code)]

use anyhow::Result;
use bpb_gpu::runtime::{Address, Buffer, Stream};
use tch::{Kind, Tensor};

use super::blas::Matrix;
use super::kernels::{self, Parameter, StepInputs};
use super::shape::{LayerShape, ModelShape};
use crate::torch::get_address;
use crate::train::adam::{BETAS, EPSILON};
use crate::train::state::TrainState;

/// A model's weights in the layout of the matrix products, with their gradients.
pub struct PackedWeights {
    pub shape: ModelShape,
    /// `f32`, laid out as the packed weights are.
    pub gradients: Tensor,
    /// The sum of the losses and the number of seeds, as `f64`.
    pub totals: Tensor,
    /// For each layer: the addresses of its norm's weight and bias, or null.
    pub norms: Vec<[Address; 2]>,
    /// The current step's `StepInputs`.
    pub inputs: Buffer,
    weights: Buffer,
    _parameters: Buffer,
    adam: kernels::Adam,
}

impl PackedWeights {
    /// Returns a bound on the device memory that it takes, with the copy that summing over ranks makes.
    pub fn get_max_bytes(shape: &ModelShape) -> usize {
        /// Covers the parameter table, the inputs, the totals and the allocators' rounding.
        const SMALL_ARRAY_BYTES: usize = 16 << 10;
        shape.packed_length * (shape.kernels.element_bytes + 2 * size_of::<f32>())
            + SMALL_ARRAY_BYTES
    }

    /// Packs the current weights of `state`, whose tensors must outlive the result.
    pub fn new(stream: &Stream, state: &TrainState, shape: ModelShape) -> Result<Self> {
        let tensors = state.model.parameters.named();
        let mut parameters = Vec::new();
        let mut norms = Vec::new();
        for (layer, layer_shape) in
            state.model.get_homogeneous_layers().into_iter().zip(&shape.layers)
        {
            let mut add = |tensor: &Tensor, width: usize, packed_offset: usize| {
                let values = get_address(tensor);
                let index = tensors.iter().position(|(_, other)| get_address(other) == values);
                let moments = &state.optimizer.moments[2 * index.expect("it is a parameter")..];
                parameters.push(Parameter {
                    values,
                    moments: [0, 1].map(|moment| get_address(&moments[moment].1)),
                    length: tensor.numel() as u64,
                    width: width as u64,
                    packed_offset: packed_offset as u64,
                    packed_stride: layer_shape.depth as u64,
                });
            };
            let LayerShape { weight_offset, root_offset, ones_offset, norm_offset, .. } =
                *layer_shape;
            add(&layer.convolutions[0].weight, layer.input_width, weight_offset);
            add(&layer.biases[0], 1, weight_offset + ones_offset);
            if let Some(root_weight) = layer.root_weights.first() {
                add(root_weight, layer.input_width, weight_offset + root_offset);
            }
            if let Some(([weight, bias], offset)) = layer.norm.as_ref().zip(norm_offset) {
                add(weight, layer.output_width, offset);
                add(bias, layer.output_width, offset + layer.output_width);
            }
            norms.push(layer.norm.as_ref().map_or([0; 2], |norm| norm.each_ref().map(get_address)));
        }
        assert_eq!(parameters.len(), tensors.len(), "every parameter is packed");

        let weights =
            Buffer::new(stream.device(), shape.packed_length * shape.kernels.element_bytes)?;
        let inputs = Buffer::new(stream.device(), size_of::<StepInputs>())?;
        let parameter_table = Buffer::from_slice(stream, &parameters)?;
        let packed = Self {
            gradients: Tensor::f_zeros(
                [shape.packed_length as i64],
                (Kind::Float, state.device()),
            )?,
            totals: Tensor::f_zeros([2], (Kind::Double, state.device()))?,
            adam: kernels::Adam {
                parameters: parameter_table.address(),
                total_length: parameters.iter().map(|parameter| parameter.length).sum(),
                inputs: inputs.address(),
                gradients: 0,
                packed_weights: weights.address(),
                betas: BETAS.into(),
                weight_decay: state.optimizer.config.weight_decay,
                epsilon: EPSILON,
            },
            shape,
            norms,
            inputs,
            weights,
            _parameters: parameter_table,
        };
        // SAFETY: the buffer has this size. Its padding stays zero from here on.
        unsafe { stream.zero(packed.weights.address(), packed.weights.size_bytes()) }?;
        packed.enqueue_update(stream, None)?;
        Ok(packed)
    }

    /// Applies Adam with `gradients` and the current inputs. Without gradients it only packs the weights.
    pub fn enqueue_update(&self, stream: &Stream, gradients: Option<&Tensor>) -> Result<()> {
        assert!(
            gradients.is_none_or(
                |tensor| tensor.is_contiguous() && tensor.size() == self.gradients.size()
            )
        );
        let arguments = kernels::Adam { gradients: get_address(gradients), ..self.adam };
        // SAFETY: the table lists live tensors, and libtorch frees `gradients` in stream order.
        Ok(unsafe {
            stream.launch(
                self.shape.kernels.apply_adam,
                arguments.total_length as usize,
                &arguments,
            )
        }?)
    }

    /// Returns the packed weights of `layer`.
    pub fn get_weight_matrix(&self, layer: &LayerShape) -> Matrix {
        let element_bytes = self.shape.kernels.element_bytes;
        let address = self.weights.address() + (layer.weight_offset * element_bytes) as u64;
        Matrix { address, element_bytes, stride: layer.depth, is_transposed: false }
    }

    /// Returns the address of the gradient of the packed weight at `offset`.
    pub fn get_gradient_address(&self, offset: usize) -> Address {
        get_address(&self.gradients) + (offset * size_of::<f32>()) as u64
    }
}
