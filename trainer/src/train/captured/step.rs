//! Running a batch's passes and its update as one captured graph.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::Result;
use bpb_gpu::runtime::{CapturedGraph, Event, Layout, PinnedBuffer, Stream};
use bpb_gpu::{Capacity, DeviceBatch};
use bytemuck::Zeroable;

use super::blas::Blas;
use super::kernels::{LossKind, StepInputs};
use super::memory_plan::MatrixSizes;
use super::passes::{Passes, SideStream};
use super::shape::{ModelShape, StepArrays};
use super::weights::PackedWeights;
use crate::model::Target;
use crate::train::config::MAX_PENDING_STEPS;
use crate::train::state::TrainState;
use crate::train::strategy::PinnedTotals;

/// One batch's part of a step.
pub struct StepPart<'a> {
    pub state: &'a TrainState,
    /// The step's number, counting from 1.
    pub step_number: usize,
    pub sizes: &'a MatrixSizes,
    /// For each seed: its decoded labels, and the weight of its loss.
    pub labels: Vec<f32>,
    pub loss_weights: Vec<f32>,
    /// Whether earlier parts of the step have left gradients.
    pub accumulates: bool,
    pub updates_weights: bool,
}

/// What the graphs of one of the loader's slots read from the host.
struct SlotInputs {
    inputs: PinnedBuffer<StepInputs>,
    /// The labels, then the loss weights.
    seed_values: PinnedBuffer<f32>,
}

#[derive(Hash, PartialEq, Eq)]
struct GraphKey {
    slot_index: usize,
    updates_weights: bool,
}

/// Captures training steps as graphs, and replays them.
pub struct StepRunner {
    pub weights: PackedWeights,
    blas: Blas,
    /// CUDA cannot capture libtorch's default stream, so graphs are captured here and launched there.
    capture_stream: Stream,
    side_stream: SideStream,
    slots: Vec<SlotInputs>,
    graphs: HashMap<GraphKey, CapturedGraph>,
    /// The loader's layout that the graphs were captured with.
    layout_version: u64,
    /// One that nothing else refers to is free.
    totals: Vec<Arc<PinnedTotals>>,
}

impl StepRunner {
    /// Creates a runner for the model of `state` on the device of `stream`.
    pub fn new(
        stream: &Stream,
        state: &TrainState,
        shape: ModelShape,
        blas_workspace_bytes: usize,
    ) -> Result<Self> {
        let device = stream.device();
        let create_totals = |_| {
            anyhow::Ok(Arc::new(PinnedTotals {
                values: PinnedBuffer::new(device, 2)?,
                written: Event::new(device)?,
            }))
        };
        Ok(Self {
            weights: PackedWeights::new(stream, state, shape)?,
            blas: Blas::new(device, state.model.backend.precision(), blas_workspace_bytes)?,
            capture_stream: Stream::new(device)?,
            side_stream: SideStream {
                stream: Stream::new(device)?,
                fork: Event::new(device)?,
                join: Event::new(device)?,
            },
            slots: Vec::new(),
            graphs: HashMap::new(),
            layout_version: 0,
            totals: (0..=MAX_PENDING_STEPS).map(create_totals).collect::<Result<_>>()?,
        })
    }

    /// Drops the graphs, whose loader is being replaced.
    pub fn clear_graphs(&mut self) {
        self.graphs.clear();
    }

    /// Fills the inputs of the slot of `batch`, whose previous graph is complete.
    fn write_inputs(
        &mut self,
        batch: &DeviceBatch<'_>,
        part: &StepPart<'_>,
        totals_index: usize,
    ) -> Result<()> {
        let device = self.capture_stream.device();
        while self.slots.len() <= batch.slot_index {
            let inputs = PinnedBuffer::new(device, 1)?;
            self.slots.push(SlotInputs { inputs, seed_values: PinnedBuffer::new(device, 0)? });
        }
        let SlotInputs { inputs, seed_values } = &mut self.slots[batch.slot_index];
        let label_length = batch.capacity.nodes[0] * part.state.labels().width;
        if seed_values.len() < label_length + batch.capacity.nodes[0] {
            *seed_values = PinnedBuffer::new(device, label_length + batch.capacity.nodes[0])?;
        }
        let (labels, loss_weights) = seed_values.split_at_mut(label_length);
        labels[..part.labels.len()].copy_from_slice(&part.labels);
        loss_weights[..part.loss_weights.len()].copy_from_slice(&part.loss_weights);
        if let Target::Values { mean, deviation } = part.state.target() {
            let moments = mean.iter().zip(deviation).cycle();
            for (label, (mean, deviation)) in labels[..part.labels.len()].iter_mut().zip(moments) {
                *label = (*label - mean) / deviation;
            }
        }
        let (step_size, correction_root) =
            part.state.optimizer.get_bias_corrections(part.step_number);
        inputs[0] = StepInputs {
            labels: seed_values.address(),
            loss_weights: seed_values.address() + (label_length * size_of::<f32>()) as u64,
            totals: self.totals[totals_index].values.address(),
            step_size,
            correction_root,
            ..StepInputs::zeroed()
        };
        let dropout = part.state.dropout.for_step(part.step_number);
        for (index, key) in inputs[0].dropout_keys.iter_mut().enumerate() {
            *key = index
                .checked_sub(1)
                .map_or(dropout.for_input(), |layer| dropout.for_hidden(layer))
                .key;
        }
        Ok(())
    }

    /// Enqueues `part` on `stream`, and returns the step's totals up to and including it.
    pub fn enqueue(
        &mut self,
        stream: &Stream,
        batch: &DeviceBatch<'_>,
        part: &StepPart<'_>,
    ) -> Result<Arc<PinnedTotals>> {
        let totals_index = self.totals.iter().position(|totals| Arc::strong_count(totals) == 1);
        let totals_index = totals_index.expect("the pending steps are bounded");
        self.write_inputs(batch, part, totals_index)?;
        if std::mem::replace(&mut self.layout_version, batch.layout_version) != batch.layout_version
        {
            self.graphs.clear();
        }
        // No matrix has a row for a node of the last hop.
        let mut size = Capacity::from_shape(&batch.shape);
        size.nodes[batch.shape.hop_count()] = 0;
        let capacity = part.sizes.capacity.union(&size);
        let block_rows = part.sizes.get_block_rows(batch.capacity);
        let Self { weights, blas, capture_stream, side_stream, slots, graphs, .. } = self;
        let mut enqueue_on = |stream: &Stream| {
            let passes = Passes {
                stream,
                batch,
                arrays: &StepArrays::new(
                    &mut Layout::new(batch.workspace),
                    &weights.shape,
                    &capacity,
                    block_rows,
                ),
                weights,
                blas,
                loss_kind: match part.state.target() {
                    Target::Class { .. } => LossKind::CrossEntropy,
                    Target::Classes { .. } | Target::Link { .. } => LossKind::BinaryCrossEntropy,
                    Target::Values { .. } => LossKind::SquaredError,
                },
                dropout: part.state.dropout.for_step(part.step_number),
                pinned_inputs: slots[batch.slot_index].inputs.address(),
                accumulates: part.accumulates,
            };
            // SAFETY: `capacity` holds the batch, and is within the loader's, for which the workspace
            // was measured. The loader keeps its memory until this stream has passed the work.
            unsafe { passes.enqueue(side_stream) }?;
            if part.updates_weights {
                weights.enqueue_update(stream, Some(&weights.gradients))?;
            }
            anyhow::Ok(())
        };
        if capacity == part.sizes.capacity && !part.accumulates {
            let key =
                GraphKey { slot_index: batch.slot_index, updates_weights: part.updates_weights };
            let graph = match graphs.entry(key) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert(capture_stream.capture(|| enqueue_on(capture_stream))?)
                }
            };
            // SAFETY: the graph was captured with this slot and this layout.
            unsafe { stream.launch_graph(graph) }?;
        } else {
            enqueue_on(stream)?;
        }
        let totals = &mut self.totals[totals_index];
        stream.record_event(&mut Arc::get_mut(totals).expect("it is free").written)?;
        Ok(totals.clone())
    }
}
