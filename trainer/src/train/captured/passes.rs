//! Enqueuing the forward and the backward pass of one batch.
//!
//! Grids and matrices have the sizes of the arrays, and kernels read the batch's real counts from
//! device memory. Padding rows are zero, so they add nothing to a gradient.
#![allow(unsafe_code)]

use anyhow::Result;
use bpb_gpu::runtime::{Address, Event, Kernel, MAX_SCAN_THREADS, Stream};
use bpb_gpu::{DeviceBatch, Rows};
use bpb_wire::Dtype;
use bytemuck::Pod;

use super::blas::{Blas, Matrix, Product};
use super::kernels::{
    self, Activation, Aggregate, Loss, LossKind, Mask, Scatter, StoredType, Transpose, Weigh,
};
use super::shape::StepArrays;
use super::weights::PackedWeights;
use crate::model::DropoutConfig;
use crate::ops::{Dropout, NORM_EPSILON};
use crate::torch::get_address;
use crate::train::loading::{DEGREE_COLUMN, FEATURE_COLUMN};

const WARP_SIZE: usize = 32;

/// A second stream, on which the edges are transposed during the forward pass.
pub struct SideStream {
    pub stream: Stream,
    pub fork: Event,
    pub join: Event,
}

/// The resources with which the forward and backward passes of one batch are enqueued.
pub struct Passes<'a> {
    pub stream: &'a Stream,
    pub batch: &'a DeviceBatch<'a>,
    /// The step's arrays, which are in the workspace of `batch` and are large enough for it.
    pub arrays: &'a StepArrays,
    pub weights: &'a PackedWeights,
    pub blas: &'a Blas,
    pub loss_kind: LossKind,
    /// Only its probabilities are read. The keys are among the inputs.
    pub dropout: DropoutConfig,
    /// The step's `StepInputs`, in pinned memory.
    pub pinned_inputs: Address,
    /// Whether the gradients and the totals are added to those of the step's earlier parts.
    pub accumulates: bool,
}

impl Passes<'_> {
    fn launch<A: Pod>(
        &self,
        kernel: &'static Kernel<A>,
        thread_count: usize,
        arguments: &A,
    ) -> Result<()> {
        // SAFETY: `enqueue` requires that the arrays hold the batch and outlive the work.
        Ok(unsafe { self.stream.launch(kernel, thread_count, arguments) }?)
    }

    fn multiply(&self, product: Product) -> Result<()> {
        // SAFETY: as for `launch`. Every product is on the one stream.
        unsafe { self.blas.enqueue(self.stream, product) }
    }

    fn layer_count(&self) -> usize {
        self.arrays.layers.len()
    }

    /// Returns the activation that produces the input of layer `index`.
    fn get_mask(&self, index: usize) -> Mask {
        let probability = if index == 0 { self.dropout.input } else { self.dropout.hidden };
        let dropout = Dropout { probability, key: 0 };
        Mask {
            key: self.weights.inputs.address() + (index * size_of::<u64>()) as u64,
            has_relu: (index > 0).into(),
            threshold: dropout.get_threshold().into(),
            scale_bits: dropout.get_scale().to_bits().into(),
        }
    }

    /// Returns what layer `index` applies to its input as it loads it.
    fn get_load_mask(&self, index: usize) -> Mask {
        match index > 0 && self.weights.shape.stores_outputs {
            true => Mask { key: 0, has_relu: 0, threshold: 0, scale_bits: 1f32.to_bits().into() },
            false => self.get_mask(index),
        }
    }

    /// Returns the first row of each block of layer `index`. Only the first block may be short: the
    /// backward pass recomputes every block but the last.
    fn get_blocks(&self, index: usize) -> Vec<usize> {
        let layer = &self.arrays.layers[index];
        let later_blocks =
            (self.get_block_rows(index, 0)..layer.target_count).step_by(layer.block_rows);
        [0].into_iter().chain(later_blocks).collect()
    }

    fn get_block_rows(&self, index: usize, first_row: usize) -> usize {
        let layer = &self.arrays.layers[index];
        if first_row == 0 {
            (layer.target_count - 1) % layer.block_rows + 1
        } else {
            layer.block_rows
        }
    }

    fn weigh_edges(&self) -> Result<()> {
        let degrees = self.batch.cache.columns().get(DEGREE_COLUMN);
        let arguments = Weigh {
            subgraph: self.batch.subgraph(),
            rows: self.batch.rows(),
            node_rows: self.batch.node_rows(),
            edge_rows: self.batch.edge_rows(),
            hop_count: self.layer_count() as u64,
            degree_offset: degrees.map_or(0, |column| column.offset as u64),
            edge_weights: self.arrays.edge_weights,
            self_weights: self.arrays.self_weights,
            pinned_inputs: self.pinned_inputs,
            inputs: self.weights.inputs.address(),
        };
        self.launch(&kernels::WEIGH_EDGES, self.arrays.layers[0].target_count, &arguments)
    }

    fn transpose_edges(&self) -> Result<()> {
        let arrays = self.arrays;
        let arguments = Transpose {
            subgraph: self.batch.subgraph(),
            hop_count: self.layer_count() as u64 - 1,
            edge_weights: arrays.edge_weights,
            degrees: arrays.source_degrees,
            arrival_indices: arrays.arrival_indices,
            unordered_edges: arrays.unordered_edges,
            source_offsets: arrays.source_offsets,
            segment_sums: arrays.segment_sums,
            reversed_edges: arrays.reversed_edges,
        };
        let source_count = arrays.layers[0].target_count;
        let scan_threads = source_count.min(MAX_SCAN_THREADS);
        // SAFETY: the array has a `u32` for each source.
        unsafe { self.stream.zero(arrays.source_degrees, 4 * source_count) }?;
        self.launch(&kernels::COUNT_SOURCE_EDGES, arrays.reversed_edge_count, &arguments)?;
        self.launch(&kernels::SUM_SOURCE_DEGREES, scan_threads, &arguments)?;
        self.launch(&kernels::WRITE_SOURCE_OFFSETS, scan_threads, &arguments)?;
        self.launch(&kernels::GROUP_EDGES_BY_SOURCE, arrays.reversed_edge_count, &arguments)?;
        self.launch(&kernels::ORDER_REVERSED_EDGES, arrays.reversed_edge_count, &arguments)
    }

    /// Makes the joined rows of layer `index`. `first_row` starts the block of its targets for the
    /// first layer, and the block of its sources for any other.
    fn aggregate(&self, index: usize, first_row: usize) -> Result<()> {
        let shape = &self.weights.shape;
        let layer = &shape.layers[index];
        let features = &self.batch.cache.columns()[FEATURE_COLUMN];
        let stored_type = match features.column.dtype {
            Dtype::F32 => StoredType::F32,
            Dtype::F16 => StoredType::F16,
            Dtype::Bf16 => StoredType::Bf16,
            Dtype::I8 => StoredType::I8,
            dtype => anyhow::bail!("the features are {}, not f32, f16, bf16 or i8", dtype.name()),
        };
        let mut arguments = Aggregate {
            subgraph: self.batch.subgraph(),
            rows: self.batch.rows(),
            edge_rows: self.batch.edge_rows(),
            node_rows: self.batch.node_rows(),
            edge_weights: self.arrays.edge_weights,
            self_weights: self.arrays.self_weights,
            stored_type: stored_type as u64,
            scaling: features.get_scaling(),
            mask: self.get_load_mask(index),
            hop_count: (self.layer_count() - index) as u64,
            first_target: 0,
            target_capacity: self.arrays.layers[index].target_count as u64,
            first_source: 0,
            source_capacity: u32::MAX.into(),
            width: layer.input_stride as u64,
            joined_stride: layer.joined_stride as u64,
            root_offset: layer.root_offset as u64,
            ones_offset: layer.ones_offset as u64,
            ones_end: layer.depth as u64,
            joined: self.arrays.layers[index].joined.address,
        };
        if index == 0 {
            let row_count = self.get_block_rows(0, first_row);
            arguments.first_target = first_row as u64;
            arguments.target_capacity = row_count as u64;
            return self.launch(
                shape.kernels.aggregate_features,
                row_count * layer.input_stride / 4,
                &arguments,
            );
        }
        let row_bytes = layer.input_stride * shape.kernels.element_bytes;
        arguments.rows = Rows::from_array(self.arrays.layers[index - 1].outputs, row_bytes);
        arguments.edge_rows = arguments.subgraph.sources;
        arguments.node_rows = 0;
        arguments.first_source = first_row as u64;
        arguments.source_capacity = self.get_block_rows(index - 1, first_row) as u64;
        self.launch(
            shape.kernels.aggregate_hidden,
            arguments.target_capacity as usize * row_bytes / 16,
            &arguments,
        )
    }

    fn get_activation(&self, index: usize, first_row: usize, accumulates: bool) -> Activation {
        let layer = &self.weights.shape.layers[index];
        let arrays = &self.arrays.layers[index];
        let root_rows =
            arrays.joined.address + (layer.root_offset * arrays.joined.element_bytes) as u64;
        Activation {
            subgraph: self.batch.subgraph(),
            hop_count: (self.layer_count() - index) as u64,
            first_row: first_row as u64,
            row_capacity: self.get_block_rows(index, first_row) as u64,
            width: layer.output_width as u64,
            stride: layer.output_stride as u64,
            norm: self.weights.norms[index],
            epsilon: NORM_EPSILON.into(),
            mask: self.get_mask(index + 1),
            residual: if layer.has_residual { root_rows } else { 0 },
            residual_stride: layer.joined_stride as u64,
            products: arrays.products.address,
            outputs: arrays.outputs,
            statistics: arrays.statistics,
            chunk_count: arrays.get_norm_chunk_count() as u64,
            partial_gradients: self.arrays.partial_norm_gradients,
            norm_gradients: layer
                .norm_offset
                .map_or(0, |offset| self.weights.get_gradient_address(offset)),
            accumulates: accumulates.into(),
        }
    }

    /// Computes one block of the outputs of layer `index`. Any layer but the first needs its joined rows.
    fn forward_block(&self, index: usize, first_row: usize) -> Result<()> {
        let shape = &self.weights.shape;
        let layer = &shape.layers[index];
        let arrays = &self.arrays.layers[index];
        let row_count = self.get_block_rows(index, first_row);
        let is_last = index + 1 == self.layer_count();
        if index == 0 {
            self.aggregate(0, first_row)?;
        }
        self.multiply(Product {
            left: arrays.joined,
            right: self.weights.get_weight_matrix(layer).transpose(),
            output: if is_last { self.arrays.logits } else { arrays.products },
            row_count,
            column_count: layer.output_stride,
            depth: layer.depth,
            accumulates: false,
        })?;
        if shape.stores_outputs && !is_last {
            self.launch(
                shape.kernels.activate,
                WARP_SIZE * row_count,
                &self.get_activation(index, first_row, false),
            )?;
        }
        Ok(())
    }

    fn compute_losses(&self) -> Result<()> {
        let shape = &self.weights.shape;
        let layer = &shape.layers[self.layer_count() - 1];
        let arrays = &self.arrays.layers[self.layer_count() - 1];
        let arguments = Loss {
            counts: self.batch.subgraph().counts,
            inputs: self.weights.inputs.address(),
            kind: self.loss_kind as u64,
            row_capacity: arrays.target_count as u64,
            width: layer.output_width as u64,
            stride: layer.output_stride as u64,
            logits: self.arrays.logits.address,
            gradients: arrays.products.address,
            losses: self.arrays.losses,
            totals: get_address(&self.weights.totals),
            accumulates: self.accumulates.into(),
        };
        self.launch(shape.kernels.compute_losses, WARP_SIZE * arrays.target_count, &arguments)?;
        self.launch(&kernels::SUM_LOSSES, WARP_SIZE, &arguments)
    }

    /// Turns the gradient of the joined rows of layer `index + 1` into that of one block of the
    /// products of layer `index`.
    fn propagate_gradients(&self, index: usize, first_row: usize, accumulates: bool) -> Result<()> {
        let shape = &self.weights.shape;
        let next = &shape.layers[index + 1];
        let next_arrays = &self.arrays.layers[index + 1];
        let row_count = self.get_block_rows(index, first_row);
        let arguments = Scatter {
            subgraph: self.batch.subgraph(),
            source_offsets: self.arrays.source_offsets,
            reversed_edges: self.arrays.reversed_edges,
            self_weights: self.arrays.self_weights,
            hop_count: (self.layer_count() - index - 1) as u64,
            first_source: first_row as u64,
            source_capacity: row_count as u64,
            width: next.input_stride as u64,
            joined: next_arrays.joined.address,
            joined_stride: next.joined_stride as u64,
            root_offset: if shape.has_root_weights { next.root_offset as u64 } else { 0 },
            residual: if next.has_residual { next_arrays.outputs } else { 0 },
            mask: self.get_load_mask(index + 1),
            values: self.arrays.layers[index].outputs,
        };
        let thread_count = row_count * next.input_stride * shape.kernels.element_bytes / 16;
        self.launch(shape.kernels.scatter_gradients, thread_count, &arguments)?;
        if !shape.stores_outputs {
            return Ok(());
        }
        let activation = self.get_activation(index, first_row, accumulates);
        if shape.layers[index].norm_offset.is_some() {
            let width = activation.width as usize;
            self.launch(
                shape.kernels.sum_norm_chunks,
                activation.chunk_count as usize * width,
                &activation,
            )?;
            self.launch(&kernels::SUM_NORM_GRADIENTS, WARP_SIZE * 2 * width, &activation)?;
        }
        self.launch(shape.kernels.activate_backward, WARP_SIZE * row_count, &activation)
    }

    /// Computes the gradients of one block of layer `index`, whose forward values must be in place.
    fn backward_block(&self, index: usize, first_row: usize, accumulates: bool) -> Result<()> {
        let layer = &self.weights.shape.layers[index];
        let arrays = &self.arrays.layers[index];
        let row_count = self.get_block_rows(index, first_row);
        if index + 1 < self.layer_count() {
            self.propagate_gradients(index, first_row, accumulates)?;
        }
        let weights = self.weights.get_weight_matrix(layer);
        let address = self.weights.get_gradient_address(layer.weight_offset);
        self.multiply(Product {
            left: arrays.products.transpose(),
            right: arrays.joined,
            output: Matrix { address, element_bytes: size_of::<f32>(), ..weights },
            row_count: layer.output_stride,
            column_count: layer.depth,
            depth: row_count,
            accumulates,
        })?;
        if index == 0 {
            return Ok(());
        }
        self.multiply(Product {
            left: arrays.products,
            right: weights,
            output: arrays.joined,
            row_count,
            column_count: layer.ones_offset,
            depth: layer.output_stride,
            accumulates: false,
        })
    }

    /// Enqueues both passes, which leave the gradients and the totals in the packed weights.
    ///
    /// # Safety
    /// The arrays hold the batch, and all memory outlives the work.
    pub unsafe fn enqueue(&self, side: &mut SideStream) -> Result<()> {
        self.weigh_edges()?;
        self.stream.record_event(&mut side.fork)?;
        side.stream.wait_for_event(&side.fork)?;
        Passes { stream: &side.stream, ..*self }.transpose_edges()?;
        side.stream.record_event(&mut side.join)?;

        for index in 0..self.layer_count() {
            for first_row in self.get_blocks(index) {
                self.forward_block(index, first_row)?;
                if index + 1 < self.layer_count() {
                    self.aggregate(index + 1, first_row)?;
                }
            }
        }
        self.compute_losses()?;
        self.stream.wait_for_event(&side.join)?;
        for index in (0..self.layer_count()).rev() {
            for (position, first_row) in self.get_blocks(index).into_iter().rev().enumerate() {
                if position > 0 {
                    self.forward_block(index, first_row)?;
                }
                self.backward_block(index, first_row, self.accumulates || position > 0)?;
            }
        }
        Ok(())
    }
}
