//! The forward and backward passes of full-batch training.
//!
//! Stage `s` takes a partition from the sums of layer `s - 1` to the messages of layer `s`. That is
//! dense, and autograd differentiates it. Between stages, each node sums its neighbors' messages,
//! and in the backward pass the gradients of the sums that its message entered. Both directions
//! are therefore pipelined alike, and nothing is stale or dropped.

use std::sync::Arc;

use anyhow::Result;
use bpb_wire::{EdgeTypeId, NodeTypeId};
use parking_lot::Mutex;
use tch::{Kind, Tensor};

use super::context::PassContext;
use super::exchange::MessageTable;
use super::plan::RankPlan;
use crate::model::{DropoutConfig, Layer, Model};
use crate::ops::{
    ATTENTION_COLUMNS_PER_HEAD, AttentionInput, AttentionOutput, Dropout, NodeDropout,
};
use crate::torch::{is_grad_enabled, needs_gradient, set_backward};

/// What the backward pass needs of one stage of one partition.
struct SavedStage {
    sums: Option<SavedSums>,
    messages: Option<SavedMessages>,
}

/// The start of a stage.
struct SavedSums {
    /// The leaf of autograd's graph: the sums, followed by the root rows.
    joined: Tensor,
    attention: Option<AttentionOutput>,
}

/// The gradients of a stage's results, which later stages provide.
#[derive(Default)]
struct MessageGradients {
    messages: Option<Tensor>,
    root: Option<Tensor>,
    scores: Option<Tensor>,
}

/// The end of a stage. Only `handle` is attached to autograd's graph.
struct SavedMessages {
    width: i64,
    root: Option<Tensor>,
    /// With attention: the messages and the scores.
    attention: Option<[Tensor; 2]>,
    /// A scalar whose backward pass hands `gradients` to the stage's results.
    handle: Tensor,
    gradients: Arc<Mutex<MessageGradients>>,
}

/// The saved stages of a forward pass, by stage and then by partition.
pub struct ForwardTape(Vec<Vec<SavedStage>>);

/// Returns the width of the rows that `layer` exchanges, in both directions.
pub fn get_exchanged_width(layer: &Layer) -> usize {
    let convolution = &layer.convolutions[0];
    convolution.message_width() + ATTENTION_COLUMNS_PER_HEAD * convolution.head_count().unwrap_or(0)
}

fn get_source_scores(scores: &Tensor) -> Result<Tensor> {
    Ok(scores.f_detach()?.f_chunk(2, 1)?.swap_remove(0))
}

fn get_target_scores(scores: &Tensor, target_count: i64) -> Result<Tensor> {
    Ok(scores.f_detach()?.f_chunk(2, 1)?[1].f_narrow(0, 0, target_count)?)
}

/// Returns the `[nodes, head_count]` dot products of each head's columns of `left` and `right`.
fn compute_head_dots(left: &Tensor, right: &Tensor, head_count: i64) -> Result<Tensor> {
    Ok(left.f_mul(right)?.f_unflatten(1, [head_count, -1])?.f_sum_dim_intlist(2, false, None)?)
}

impl RankPlan {
    /// Returns the outputs of each local partition, and what the backward pass needs if gradients
    /// are enabled.
    pub fn forward<'a>(
        &'a self,
        model: &Model,
        dropout: DropoutConfig,
        context: &mut PassContext<'a>,
    ) -> Result<(Vec<Tensor>, ForwardTape)> {
        let layers = model.get_homogeneous_layers();
        let is_recorded = is_grad_enabled();
        let mut stages = Vec::<Vec<SavedStage>>::new();
        let mut outputs = Vec::new();
        let mut incoming = None::<MessageTable<'_>>;
        for stage in 0..=layers.len() {
            let table_plans = self.layers.get(stage).and_then(Option::as_ref);
            let mut outgoing = table_plans
                .map(|table_plans| {
                    MessageTable::new(
                        &table_plans.forward,
                        get_exchanged_width(layers[stage]),
                        context,
                    )
                })
                .transpose()?;
            let partition_count = if stage == 0 {
                table_plans.map_or(0, |_| self.partitions.len())
            } else {
                self.local_count
            };
            let mut saved_stages = Vec::new();
            for (index, partition) in self.partitions[..partition_count].iter().enumerate() {
                let node_ids = partition.get_inputs(stage);
                let mut sums = None;
                let rows = match stage.checked_sub(1) {
                    None => context.backend.apply_dropout(
                        &self.inputs[index],
                        dropout.for_input(),
                        node_ids,
                    )?,
                    Some(depth) => {
                        if let Some(table) = &mut incoming {
                            let sent = stages[depth][index]
                                .messages
                                .as_mut()
                                .expect("the messages were sent");
                            sums = Some(aggregate_messages(
                                table,
                                index,
                                sent,
                                dropout.for_attention(depth, EdgeTypeId::FIRST),
                                context,
                            )?);
                        }
                        let joined =
                            sums.as_ref().map_or_else(|| &self.inputs[index], |sums| &sums.joined);
                        layers[depth].update_from_sums(
                            joined,
                            NodeDropout { dropout: dropout.for_hidden(depth), node_ids },
                        )?
                    }
                };
                let mut saved = SavedStage { sums: sums.filter(|_| is_recorded), messages: None };
                match &mut outgoing {
                    Some(table) => {
                        let target_count = partition.get_inputs(stage + 1).len();
                        saved.messages = Some(send_messages(
                            table,
                            index,
                            layers[stage],
                            rows,
                            target_count,
                            context,
                        )?);
                    }
                    None => outputs.push(rows),
                }
                saved_stages.push(saved);
                context.record_compute(index)?;
            }
            if !is_recorded && let Some(previous) = stages.last_mut() {
                previous.clear();
            }
            stages.push(saved_stages);
            incoming = outgoing;
        }
        Ok((outputs, ForwardTape(stages)))
    }

    /// Differentiates the sum of the local partitions' `losses`. For each stage and partition,
    /// `accumulate` receives a gradient for each parameter, which is undefined if it is not used.
    pub fn backward<'a>(
        &'a self,
        model: &Model,
        dropout: DropoutConfig,
        tape: ForwardTape,
        losses: Vec<Tensor>,
        context: &mut PassContext<'a>,
        mut accumulate: impl FnMut(Vec<Tensor>) -> Result<()>,
    ) -> Result<()> {
        let layers = model.get_homogeneous_layers();
        let mut stages = tape.0;
        let mut losses = losses.into_iter();
        let mut incoming = None::<MessageTable<'_>>;
        while let Some(saved_stages) =
            stages.pop().filter(|_| incoming.is_some() || losses.len() > 0)
        {
            let stage = stages.len();
            let table_plan = stage
                .checked_sub(1)
                .and_then(|depth| self.layers[depth].as_ref()?.backward.as_ref());
            let mut outgoing = table_plan
                .map(|table_plan| {
                    MessageTable::new(table_plan, get_exchanged_width(layers[stage - 1]), context)
                })
                .transpose()?;
            for (index, SavedStage { sums, messages }) in saved_stages.into_iter().enumerate() {
                let objective = match incoming.as_mut().zip(messages) {
                    Some((table, sent)) => aggregate_gradients(
                        table,
                        index,
                        sent,
                        dropout.for_attention(stage, EdgeTypeId::FIRST),
                        context,
                    )?,
                    None => losses.next().expect("each partition has a loss"),
                };
                let sums = sums.zip(outgoing.as_mut());
                let leaves = Vec::from_iter(
                    model.parameters.tensors().chain(sums.as_ref().map(|(sums, _)| &sums.joined)),
                );
                let mut gradients = Tensor::f_run_backward(&[objective], &leaves, false, false)?;
                if let Some((sums, table)) = sums {
                    let gradient = gradients.pop().expect("the sums are the last leaf");
                    let sent =
                        stages[stage - 1][index].messages.as_ref().expect("the messages were sent");
                    send_gradients(table, index, sums, &gradient, sent, context)?;
                }
                accumulate(gradients)?;
                context.record_compute(index)?;
            }
            incoming = outgoing;
        }
        Ok(())
    }
}

/// Computes the messages of `layer` from the `input` of partition `index`, whose first
/// `target_count` rows are the layer's targets, and writes them to `table`.
fn send_messages(
    table: &mut MessageTable<'_>,
    index: usize,
    layer: &Layer,
    input: Tensor,
    target_count: usize,
    context: &mut PassContext<'_>,
) -> Result<SavedMessages> {
    let convolution = &layer.convolutions[0];
    let scores = convolution
        .head_count()
        .map(|_| convolution.compute_scores(NodeTypeId::FIRST, &input))
        .transpose()?;
    let compute_root = || layer.compute_root(&input.f_narrow(0, 0, target_count as i64)?);
    let root = (layer.root_width() > 0).then(compute_root).transpose()?;
    let messages = convolution.compute_messages(&input)?;
    match scores.as_ref().map(get_source_scores).transpose()? {
        None => table.write_rows(index, &[&messages], context)?,
        Some(scores) => table.write_rows(
            index,
            &[&messages, &scores, &scores.f_zeros_like()?, &scores.f_ones_like()?],
            context,
        )?,
    }

    let handle = Tensor::f_zeros([], (Kind::Float, messages.device()))?;
    let gradients = Arc::<Mutex<MessageGradients>>::default();
    if needs_gradient(&messages) {
        let gradients = gradients.clone();
        let results =
            [&messages, root.as_ref().unwrap_or(&messages), scores.as_ref().unwrap_or(&messages)];
        set_backward(&handle, results, move |_| {
            let MessageGradients { messages, root, scores } =
                std::mem::take(&mut *gradients.lock());
            Ok([messages, root, scores])
        });
    }
    Ok(SavedMessages {
        width: messages.size2()?.1,
        root: root.as_ref().map(Tensor::detach),
        attention: scores.map(|scores| [messages.detach(), scores.detach()]),
        handle,
        gradients,
    })
}

/// Returns the sums of partition `index`, joined with the root rows that it takes from `sent`.
fn aggregate_messages(
    table: &mut MessageTable<'_>,
    index: usize,
    sent: &mut SavedMessages,
    dropout: Dropout,
    context: &mut PassContext<'_>,
) -> Result<SavedSums> {
    let input = table.read_rows(index, context)?;
    let mut attention = None;
    if let Some([_, scores]) = &sent.attention {
        let edges = input.outer_edges;
        let scores = &get_target_scores(scores, edges.adjacency.row_count() as i64)?;
        attention = Some(context.backend.apply_static_attention(&AttentionInput {
            edges,
            table: input.table,
            scores,
            is_forward: true,
            dropout,
        })?);
    }
    let joined = match (&attention, sent.root.take()) {
        (None, root) => input.aggregate(context.backend, root.as_ref())?,
        (Some(attention), None) => attention.sums.f_detach()?,
        (Some(attention), Some(root)) => Tensor::f_cat(&[&attention.sums, &root], 1)?,
    };
    Ok(SavedSums { joined: joined.f_set_requires_grad(true)?, attention })
}

/// Writes the part of `gradient` that belongs to the sums of partition `index` to `table`, and
/// leaves the rest with the previous stage's `sent`.
fn send_gradients(
    table: &mut MessageTable<'_>,
    index: usize,
    sums: SavedSums,
    gradient: &Tensor,
    sent: &SavedMessages,
    context: &mut PassContext<'_>,
) -> Result<()> {
    let (target_count, joined_width) = gradient.size2()?;
    let sum_gradient = gradient.f_narrow(1, 0, sent.width)?;
    if joined_width > sent.width {
        sent.gradients.lock().root =
            Some(gradient.f_narrow(1, sent.width, joined_width - sent.width)?);
    }
    let Some((attention, [_, scores])) = sums.attention.zip(sent.attention.as_ref()) else {
        return table.write_rows(index, &[&sum_gradient], context);
    };
    // A logit's gradient is its weight times the difference between that weight's gradient and
    // the weighted mean of those at its target.
    let scores = get_target_scores(scores, target_count)?;
    let head_count = scores.size2()?.1;
    let means = compute_head_dots(&sum_gradient, &attention.sums, head_count)?;
    let dots = compute_head_dots(&sum_gradient, &attention.sloped_sums, head_count)?;
    sent.gradients.lock().scores = Some(dots.f_sub(&attention.sloped_factors.f_mul(&means)?)?);
    table.write_rows(index, &[&sum_gradient, &scores, &attention.log_normalizers, &means], context)
}

/// Completes the gradients of `sent` from `table`, and returns the scalar that backpropagates them.
fn aggregate_gradients(
    table: &mut MessageTable<'_>,
    index: usize,
    sent: SavedMessages,
    dropout: Dropout,
    context: &mut PassContext<'_>,
) -> Result<Tensor> {
    let input = table.read_rows(index, context)?;
    let mut gradients = sent.gradients.lock();
    let Some([messages, scores]) = &sent.attention else {
        gradients.messages = Some(input.aggregate(context.backend, None)?);
        return Ok(sent.handle);
    };
    let scores = &get_source_scores(scores)?;
    let input = AttentionInput {
        edges: input.outer_edges,
        table: input.table,
        scores,
        is_forward: false,
        dropout,
    };
    let AttentionOutput { sums, sloped_sums, sloped_factors, .. } =
        context.backend.apply_static_attention(&input)?;
    let source_gradient =
        compute_head_dots(messages, &sloped_sums, scores.size2()?.1)?.f_sub(&sloped_factors)?;
    let target_gradient = scores.f_zeros_like()?;
    if let Some(gradient) = &gradients.scores {
        target_gradient.f_narrow(0, 0, gradient.size2()?.0)?.f_copy_(gradient)?;
    }
    gradients.messages = Some(sums);
    gradients.scores = Some(Tensor::f_cat(&[source_gradient, target_gradient], 1)?);
    Ok(sent.handle)
}
