//! The padded widths of a model's matrices, and the arrays of one step.

use bpb_gpu::Capacity;
use bpb_gpu::runtime::{Address, Layout, MAX_SCAN_THREADS, Stream};

use super::blas::Matrix;
use super::kernels::{BF16_KERNELS, F32_KERNELS, TypedKernels};
use crate::model::Model;
use crate::ops::Precision;

/// Tensor cores need every stride to be a multiple of 16 bytes, which is this many `bf16` values.
const STRIDE_MULTIPLE: usize = 8;
/// The cache pads features to this multiple.
const FEATURE_MULTIPLE: usize = 4;
/// One thread sums about this many rows of a norm's gradient.
const NORM_CHUNK_ROWS: usize = 128;

/// A joined row is `[sums | root row | 1, 0, ...]` for GraphSAGE, and `[sums | 1, 0, ...]` for GCN,
/// followed by the root row if only a residual needs it. Widths and offsets count elements.
#[derive(Clone)]
pub struct LayerShape {
    pub input_stride: usize,
    pub output_width: usize,
    pub output_stride: usize,
    /// Zero if the root row is not needed.
    pub root_offset: usize,
    pub ones_offset: usize,
    /// The columns that the weights multiply.
    pub depth: usize,
    pub joined_stride: usize,
    /// Where its `[output_stride, depth]` weights, and its norm's two vectors, start among the packed ones.
    pub weight_offset: usize,
    pub norm_offset: Option<usize>,
    pub has_residual: bool,
}

/// The dimensions of a model's layers, and their offsets in the packed weights.
#[derive(Clone)]
pub struct ModelShape {
    pub layers: Vec<LayerShape>,
    pub kernels: &'static TypedKernels,
    /// Whether a node's root row has weights of its own, as in GraphSAGE, and not a self-loop.
    pub has_root_weights: bool,
    /// Whether hidden layers' outputs are stored, and not computed from their products on each load.
    pub stores_outputs: bool,
    pub packed_length: usize,
}

impl ModelShape {
    /// Returns the shape of the homogeneous `model`, with the kernels for `precision`.
    pub fn new(model: &Model, precision: Precision) -> Self {
        let model_layers = model.get_homogeneous_layers();
        let has_root_weights = !model_layers[0].root_weights.is_empty();
        let mut layers = Vec::new();
        let mut packed_length = 0;
        for layer in model_layers {
            let multiple = if layers.is_empty() { FEATURE_MULTIPLE } else { STRIDE_MULTIPLE };
            let input_stride = layer.input_width.next_multiple_of(multiple);
            let output_stride = layer.output_width.next_multiple_of(STRIDE_MULTIPLE);
            let ones_offset = input_stride * (1 + usize::from(has_root_weights));
            let depth = (ones_offset + 1).next_multiple_of(STRIDE_MULTIPLE);
            let root_offset = match (has_root_weights, layer.has_residual) {
                (true, _) => input_stride,
                (false, true) => depth,
                (false, false) => 0,
            };
            let weight_offset = packed_length;
            packed_length += output_stride * depth;
            let norm_offset = layer.norm.as_ref().map(|_| packed_length);
            packed_length += norm_offset.map_or(0, |_| 2 * output_stride);
            layers.push(LayerShape {
                input_stride,
                output_width: layer.output_width,
                output_stride,
                root_offset,
                ones_offset,
                depth,
                joined_stride: depth
                    .max(root_offset + input_stride)
                    .next_multiple_of(STRIDE_MULTIPLE),
                weight_offset,
                norm_offset,
                has_residual: layer.has_residual,
            });
        }
        Self {
            stores_outputs: layers
                .iter()
                .any(|layer| layer.has_residual || layer.norm_offset.is_some()),
            layers,
            kernels: if precision == Precision::Bf16 { &BF16_KERNELS } else { &F32_KERNELS },
            has_root_weights,
            packed_length,
        }
    }
}

/// One layer's matrices. The backward pass writes each gradient over its value.
pub struct LayerArrays {
    /// The layer's targets, and how many of them the matrices hold at once.
    pub target_count: usize,
    pub block_rows: usize,
    pub joined: Matrix,
    /// For the last layer, these are only the gradient of the logits.
    pub products: Matrix,
    /// The products themselves, unless the model stores outputs.
    pub outputs: Address,
    pub statistics: Address,
}

impl LayerArrays {
    /// Returns the number of row chunks over which a block's layer norm gradients are summed.
    pub fn get_norm_chunk_count(&self) -> usize {
        self.block_rows.div_ceil(NORM_CHUNK_ROWS)
    }
}

/// Every array that one step writes before it reads it.
pub struct StepArrays {
    pub layers: Vec<LayerArrays>,
    pub logits: Matrix,
    pub losses: Address,
    pub edge_weights: Address,
    pub self_weights: Address,
    pub partial_norm_gradients: Address,
    /// For the edges that gradients flow along: those of every hop but the last.
    pub reversed_edge_count: usize,
    pub source_degrees: Address,
    pub source_offsets: Address,
    pub arrival_indices: Address,
    pub unordered_edges: Address,
    pub reversed_edges: Address,
    pub segment_sums: Address,
}

impl StepArrays {
    /// The first layer, which has most of the rows, is computed `block_rows` at a time unless it is
    /// also the last.
    pub fn new(
        layout: &mut Layout,
        shape: &ModelShape,
        capacity: &Capacity,
        block_rows: usize,
    ) -> Self {
        let layer_count = shape.layers.len();
        let element_bytes = shape.kernels.element_bytes;
        let add_matrix =
            |layout: &mut Layout, row_count: usize, stride: usize, element_bytes| Matrix {
                address: layout.add_array::<u8>(row_count * stride * element_bytes),
                element_bytes,
                stride,
                is_transposed: false,
            };
        let mut layers = Vec::new();
        for (index, layer) in shape.layers.iter().enumerate() {
            // cuBLAS takes no empty matrix.
            let target_count = capacity.nodes[layer_count - 1 - index].max(1);
            let is_hidden = index + 1 < layer_count;
            let block_rows =
                if index == 0 && is_hidden { block_rows.min(target_count) } else { target_count };
            let products = add_matrix(layout, block_rows, layer.output_stride, element_bytes);
            let stores_outputs = shape.stores_outputs && is_hidden;
            layers.push(LayerArrays {
                target_count,
                block_rows,
                joined: add_matrix(layout, block_rows, layer.joined_stride, element_bytes),
                products,
                outputs: match stores_outputs {
                    true => {
                        add_matrix(layout, block_rows, layer.output_stride, element_bytes).address
                    }
                    false => products.address,
                },
                statistics: layout.add_array_if::<[f32; 2]>(stores_outputs, block_rows),
            });
        }
        let seed_count = layers[layer_count - 1].target_count;
        let source_count = layers[0].target_count;
        let reversed_edge_count = capacity.edges[layer_count - 1];
        let chunk_count = layers.iter().map(LayerArrays::get_norm_chunk_count).max().unwrap_or(0);
        let first = &shape.layers[0];
        Self {
            logits: add_matrix(layout, seed_count, shape.layers[layer_count - 1].output_stride, 4),
            losses: layout.add_array::<f32>(seed_count),
            edge_weights: layout.add_array::<f32>(capacity.edges[layer_count]),
            self_weights: layout.add_array_if::<f32>(!shape.has_root_weights, source_count),
            partial_norm_gradients: layout.add_array_if::<[f32; 2]>(
                first.norm_offset.is_some(),
                chunk_count * first.output_width,
            ),
            reversed_edge_count,
            source_degrees: layout.add_array::<u32>(source_count),
            source_offsets: layout.add_array::<u32>(source_count + 1),
            arrival_indices: layout.add_array::<u32>(reversed_edge_count),
            unordered_edges: layout.add_array::<u32>(reversed_edge_count),
            reversed_edges: layout.add_array::<[u32; 2]>(reversed_edge_count),
            segment_sums: layout.add_array::<u64>(Stream::get_block_count(MAX_SCAN_THREADS)),
            layers,
        }
    }

    /// Returns the size in bytes of the arrays for `shape`, `capacity` and `block_rows`.
    pub fn measure(shape: &ModelShape, capacity: &Capacity, block_rows: usize) -> usize {
        Layout::measure_bytes(|layout| Self::new(layout, shape, capacity, block_rows))
    }
}
