//! The memory of a training step on a sampled batch, as a function of the batch's size.

use bpb_wire::{MemoryFootprint, NodeTypeId};

use super::{Layer, Model};
use crate::ops::MemoryModel;
use crate::ops::layout::{EDGE_BYTES, INDEX_BYTES, NODE_ID_BYTES, TARGET_BYTES, VALUE_BYTES};

/// A weight's transpose, its gradient and that gradient's transpose.
const WEIGHT_COPIES: u64 = 3;
/// Each head has a score as a source and as a target, and a gradient for both.
const SCORES_PER_HEAD: u64 = 4;
/// Each edge and head has an attention weight before and after dropout, and a gradient.
const EDGE_VALUES_PER_HEAD: u64 = 3;
/// Attention and the activation each save the targets' node ids.
const SAVED_ID_BYTES: u64 = 2 * NODE_ID_BYTES;
/// The gradient of `embedding_bag` sorts the edges, with three `i64` arrays.
const EDGE_SORT_BYTES: u64 = 3 * size_of::<i64>() as u64;
/// On a GPU it also keeps a row of partial sums for every ten edges. This rounds that up.
const EDGES_PER_PARTIAL_SUM: u64 = 8;

/// The bytes that all layers of one depth take. A batch's shape does not limit the count of any
/// type, so each is the maximum over the types.
struct Cost {
    fixed_bytes: u64,
    /// For each node that the layers read, each that they update, and each edge.
    source_bytes: u64,
    target_bytes: u64,
    edge_bytes: u64,
}

/// `needs_input_gradient` is false for the first layer. The gradient of an output is counted by
/// the layer that reads it.
fn estimate_cost(layers: &[Layer], memory: MemoryModel, needs_input_gradient: bool) -> Cost {
    let gradient_count = u64::from(needs_input_gradient);
    // These count `f32` values.
    let mut fixed_values = 0;
    let mut source_values = vec![0; layers.len()];
    let mut max_target_values = 0;
    let mut edge_bytes = 0;
    let mut add_product = |operand_width: u64, output_width: u64| {
        fixed_values += (memory.partial_sum_count + WEIGHT_COPIES) * operand_width * output_width
            + memory.scratch_row_count * (operand_width + output_width);
    };
    for (node_type, layer) in NodeTypeId::enumerate(layers) {
        let root_width = layer.input_width as u64;
        let output_width = layer.output_width as u64;
        // The output, a mask of one byte for each of its values, and the ids.
        let mut target_values =
            output_width + output_width.div_ceil(VALUE_BYTES) + SAVED_ID_BYTES / VALUE_BYTES;
        source_values[node_type] += gradient_count * u64::from(layer.has_residual) * root_width;
        if !layer.root_weights.is_empty() && !layer.concatenates_root() {
            add_product(root_width, output_width);
            source_values[node_type] += 2 * gradient_count * root_width;
            target_values += 2 * output_width + gradient_count * root_width;
        }
        for convolution in &layer.convolutions {
            let input_width = convolution.input_width() as u64;
            let projected_width = convolution.projected_width() as u64;
            let head_count = convolution.head_count().unwrap_or(0) as u64;
            let operand_width = input_width + u64::from(layer.concatenates_root()) * root_width;
            let is_projected = convolution.projects_sampled_sources();
            add_product(operand_width, projected_width);
            let (source, target) = match head_count {
                0 => (gradient_count * input_width, (1 + gradient_count) * operand_width),
                _ if is_projected => (2 * (projected_width + gradient_count * input_width), 0),
                _ => (2 * gradient_count * input_width, 2 * head_count * input_width),
            };
            // The reversed edges have an offset for each source.
            source_values[convolution.source_type] +=
                source + SCORES_PER_HEAD * head_count + INDEX_BYTES / VALUE_BYTES;
            target_values += target;
            if !layer.is_fused() || is_projected {
                target_values += 2 * projected_width;
            }
            if head_count > 0 && convolution.source_type != node_type {
                target_values += SCORES_PER_HEAD * head_count + gradient_count * root_width;
                source_values[node_type] += gradient_count * root_width;
            }
            let mut bytes =
                memory.copy_count * (EDGE_VALUES_PER_HEAD * head_count * VALUE_BYTES + EDGE_BYTES);
            if memory.has_edge_scratch && head_count > 0 && (needs_input_gradient || is_projected) {
                bytes += EDGE_SORT_BYTES
                    + (VALUE_BYTES * input_width.max(projected_width))
                        .div_ceil(EDGES_PER_PARTIAL_SUM);
            }
            edge_bytes = edge_bytes.max(bytes);
        }
        max_target_values = max_target_values.max(target_values);
    }
    let value_bytes = memory.copy_count * VALUE_BYTES;
    Cost {
        fixed_bytes: fixed_values * VALUE_BYTES,
        source_bytes: source_values.into_iter().max().unwrap_or(0) * value_bytes,
        target_bytes: max_target_values * value_bytes,
        edge_bytes,
    }
}

impl Model {
    /// Returns the most that a step allocates if nothing is freed before its end, including the
    /// adjacencies of its input. Each node's features take `feature_bytes` outside the batch.
    pub fn estimate_footprint(&self, feature_bytes: u64) -> MemoryFootprint {
        let hop_count = self.layers.len();
        let mut footprint = MemoryFootprint {
            // The gradients of this micro-batch, and their sum over the earlier ones.
            fixed_bytes: 2 * self.parameters.memory_bytes(),
            node_bytes: vec![feature_bytes; hop_count + 1],
            edge_bytes: vec![EDGE_BYTES; hop_count],
        };
        let incoming_type_count = self.layers[0].iter().map(|layer| layer.convolutions.len()).max();
        let further_offset_bytes =
            incoming_type_count.unwrap_or(0).saturating_sub(1) as u64 * INDEX_BYTES;
        for bytes in &mut footprint.node_bytes[..hop_count] {
            // A target may get a self-loop.
            *bytes += TARGET_BYTES + further_offset_bytes + EDGE_BYTES;
        }
        for (depth, layers) in self.layers.iter().enumerate() {
            let cost = estimate_cost(layers, self.backend.get_memory_model(), depth > 0);
            let target_hop_count = hop_count - depth;
            footprint.fixed_bytes += cost.fixed_bytes;
            for bytes in &mut footprint.node_bytes[..=target_hop_count] {
                *bytes += cost.source_bytes;
            }
            for bytes in &mut footprint.node_bytes[..target_hop_count] {
                *bytes += cost.target_bytes + cost.edge_bytes;
            }
            for bytes in &mut footprint.edge_bytes[..target_hop_count] {
                *bytes += cost.edge_bytes;
            }
        }
        footprint
    }
}
