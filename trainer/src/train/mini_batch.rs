//! Training on sampled batches. A step that exceeds `--batch-memory` is split into micro-batches,
//! whose gradients are accumulated.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bpb_client::{Batch, BatchOptions, BatchSizeStats, MicroBatch, Plan, Profile, ThroughputMeter};
use bpb_gpu::DeviceLoader;
use bpb_wire::NodeId;
use tch::{Device, Kind, Tensor};

use super::TrainConfig;
use super::config::DEFAULT_BATCHING;
use super::loading::{DeviceSource, build_input};
use super::source::{BatchSource, repeats_steps};
use super::state::{Task, TrainState};
use super::strategy::{
    CancellationCheck, StepOutput, StrategyContext, StrategyStats, Totals, TrainingStrategy, Update,
};
use crate::data::{DegreeSource, PairEmbeddings};
use crate::distributed::{GradientReducer, ProcessGroup};
use crate::infer::sampled::SampledInference;
use crate::infer::{InferenceBudget, LayerwiseInference, NodeSelection, Sink, Topology};
use crate::model::parameters::{NamedTensors, assign_tensors};
use crate::model::{DropoutConfig, Model, ModelInput};
use crate::ops::{BackendKind, Precision, create_backend};
use crate::torch::{Buffer, Download, PeakMemoryTracker, get_free_bytes, upload_slice};

/// The strategy of sampled training.
pub struct MiniBatchStrategy<'a> {
    config: &'a TrainConfig,
    group: &'a ProcessGroup,
    plan: Plan,
    source: BatchSource,
    meter: ThroughputMeter,
    memory_tracker: Option<PeakMemoryTracker>,
    /// The peak device memory of the pipeline's buffers, including its caches.
    peak_pipeline_bytes: u64,
    /// Sums gradients over the ranks during the backward pass.
    all_reduce: Option<GradientReducer>,
    evaluation: NodeEvaluation,
}

/// How the outputs of the evaluation nodes are computed.
enum NodeEvaluation {
    /// On a homogeneous graph, with a copy of the model where that runs.
    Layerwise(LayerwiseInference, Box<Model>),
    /// On batches of these nodes.
    Sampled(Vec<NodeId>),
}

/// The sums over a step's micro-batches so far.
struct StepSums {
    dropout: DropoutConfig,
    gradients: Vec<Tensor>,
    /// One `f64`.
    loss: Tensor,
    sizes: BatchSizeStats,
}

impl StepSums {
    /// Adds `losses` to the total, and returns their weighted sum, which is differentiated.
    fn add_losses(&mut self, losses: &Tensor, weights: &[f32]) -> Result<Tensor> {
        self.loss = self.loss.f_add(&losses.f_detach()?.f_sum(None)?)?;
        Ok(losses.f_dot(&upload_slice(weights, losses.device())?)?)
    }
}

/// Returns the output rows of the seeds of each node type, and the bytes of the adjacencies.
fn run_model(
    model: &Model,
    input: ModelInput,
    dropout: DropoutConfig,
) -> Result<(Vec<Option<Tensor>>, u64)> {
    let adjacency_bytes = input.adjacencies.iter().map(|adjacency| adjacency.memory_bytes()).sum();
    Ok((model.forward(input, model.config.layer_count, dropout)?, adjacency_bytes))
}

/// The same for a `batch` from the host, whose bytes it includes.
fn run_on_batch(
    state: &TrainState,
    batch: Batch,
    dropout: DropoutConfig,
) -> Result<(Vec<Option<Tensor>>, u64)> {
    let batch_bytes = batch.memory_bytes();
    let (rows, adjacency_bytes) =
        run_model(&state.model, state.inputs.build_input(&state.model, batch, dropout)?, dropout)?;
    Ok((rows, batch_bytes + adjacency_bytes))
}

fn compute_node_losses(
    state: &TrainState,
    rows: &[Option<Tensor>],
    labels: &[f32],
) -> Result<Tensor> {
    let outputs = rows[state.graph().node_type()].as_ref().expect("the type has seeds");
    state.target().compute_losses(outputs, labels)
}

impl<'a> MiniBatchStrategy<'a> {
    /// Plans the steps, and starts loading them.
    pub fn new(context: StrategyContext<'a, '_>, state: &TrainState) -> Result<Self> {
        let StrategyContext { config, group, evaluation_nodes, .. } = context;
        let graph = state.graph();
        let model = &state.model;
        let mut inference = None;
        if state.degree_source == DegreeSource::Stored && !evaluation_nodes.is_empty() {
            let selection = NodeSelection::Listed(evaluation_nodes);
            inference = Some(LayerwiseInference::new(
                &Topology::complete(graph),
                group,
                model,
                selection,
                model.config.layer_count,
            )?);
        }
        let plan = match &state.task {
            Task::Nodes { training_nodes, .. } => Plan::for_nodes(
                graph,
                &config.batches,
                training_nodes.clone(),
                DEFAULT_BATCHING,
                group.get_logical_rank(),
            )?,
            &Task::Links { edge_type } => {
                // The client refuses a memory limit for links, since it cannot split their pairs.
                let options = BatchOptions { batch_memory: None, ..config.batches.clone() };
                Plan::for_training_links(
                    graph,
                    &options,
                    edge_type,
                    DEFAULT_BATCHING,
                    group.get_logical_rank(),
                )?
            }
        };
        let mut communicator = context.create_communicator(state.device())?;
        let memory_tracker = state.create_memory_tracker()?;
        let source = BatchSource::start(context, state, &plan, &mut communicator)?;
        let evaluation = match inference {
            None => NodeEvaluation::Sampled(evaluation_nodes.into()),
            Some(inference) => {
                // The device's free memory is known only after its caches have been filled.
                let mut device = Device::Cpu;
                if let Device::Cuda(gpu) = state.device()
                    && group.is_single_process()
                {
                    let step_bytes =
                        source.get_device_source().map_or(0, |source| source.reserve_bytes);
                    let available_bytes = get_free_bytes(gpu)?
                        .saturating_sub(step_bytes)
                        .min(config.inference.memory_bytes.unwrap_or(u64::MAX));
                    if inference.estimate_device_bytes(model) <= available_bytes {
                        device = state.device();
                    }
                }
                let backend = create_backend(BackendKind::NativeCpu, device, Precision::F32);
                NodeEvaluation::Layerwise(
                    inference,
                    Model::new(model.config, None, backend)?.into(),
                )
            }
        };
        Ok(Self {
            config,
            group,
            plan,
            source,
            meter: ThroughputMeter::default(),
            memory_tracker,
            peak_pipeline_bytes: 0,
            all_reduce: communicator
                .map(|communicator| GradientReducer::new(communicator, &model.parameters)),
            evaluation,
        })
    }

    fn load_host_batch(&mut self) -> Result<Batch> {
        let BatchSource::Host(loader) = &mut self.source else {
            unreachable!("the host loads the batches")
        };
        Ok(loader.next().context("the plan ended early")??)
    }

    /// Adds the next micro-batch to `sums`, or all of a step of links.
    fn add_micro_batch(&mut self, state: &TrainState, sums: &mut StepSums) -> Result<()> {
        let dropout = sums.dropout;
        if let BatchSource::Device(source) = &mut self.source {
            ensure!(source.loader().wait_for_next_batch()?, "the plan ended early");
            let (input, labels, weights, micro_batch) = source.consume(|context, batch| {
                let input = build_input(context.stream, batch, &state.model, dropout)?;
                Ok((
                    input,
                    context.labels.decode(state.labels(), batch.seeds),
                    context.plan.compute_loss_weights(batch.seeds),
                    batch.to_micro_batch(),
                ))
            })?;
            return self.accumulate_gradients(state, micro_batch, sums, |sums| {
                let (rows, input_bytes) = run_model(&state.model, input, dropout)?;
                Ok((
                    sums.add_losses(&compute_node_losses(state, &rows, &labels)?, &weights)?,
                    input_bytes,
                ))
            });
        }
        let batch = self.load_host_batch()?;
        let weights = self.plan.compute_batch_loss_weights(&batch);
        let edge_type = match &state.task {
            Task::Nodes { labels, .. } => {
                return self.accumulate_gradients(state, batch.to_micro_batch(), sums, |sums| {
                    let labels = state.inputs.decode_labels(labels, &batch);
                    let (rows, input_bytes) = run_on_batch(state, batch, dropout)?;
                    Ok((
                        sums.add_losses(&compute_node_losses(state, &rows, &labels)?, &weights)?,
                        input_bytes,
                    ))
                });
            }
            &Task::Links { edge_type } => &state.graph().schema().edge_types[edge_type],
        };
        let examples = batch.supervision().expect("the step has links").clone();
        let negative_ratio = self.config.batches.negatives;
        let compute_objective = |rows: &[Option<Tensor>], sums: &mut StepSums| {
            sums.add_losses(
                &PairEmbeddings::new(rows, edge_type, examples.clone())?
                    .compute_losses(negative_ratio)?,
                &weights,
            )
        };
        if !batch.ends_step() {
            return self.add_split_link_step(state, batch, sums, compute_objective);
        }
        self.accumulate_gradients(state, batch.to_micro_batch(), sums, |sums| {
            let (rows, input_bytes) = run_on_batch(state, batch, dropout)?;
            Ok((compute_objective(&rows, sums)?, input_bytes))
        })?;
        if repeats_steps(self.config, &state.task) {
            // The step was not split, so its second copy is not needed.
            self.load_host_batch()?;
            self.pause_timing(0);
        }
        Ok(())
    }

    /// Adds a step of links whose first micro-batch is `batch`, by gradient caching: one pass
    /// computes all seeds' embeddings and the objective's gradient for them, and a second pass
    /// backpropagates that through each micro-batch.
    fn add_split_link_step(
        &mut self,
        state: &TrainState,
        mut batch: Batch,
        sums: &mut StepSums,
        compute_objective: impl FnOnce(&[Option<Tensor>], &mut StepSums) -> Result<Tensor>,
    ) -> Result<()> {
        let dropout = sums.dropout;
        let mut chunks_by_type =
            Vec::from_iter(state.graph().schema().node_types.iter().map(|_| Vec::new()));
        loop {
            let is_last = batch.ends_step();
            let (rows, _) = tch::no_grad(|| run_on_batch(state, batch, dropout))?;
            for (chunks, rows) in chunks_by_type.iter_mut().zip(rows) {
                chunks.extend(rows);
            }
            if is_last {
                break;
            }
            batch = self.load_host_batch()?;
        }
        let mut embeddings = Vec::new();
        for chunks in chunks_by_type {
            let concatenate = || Tensor::f_cat(&chunks, 0)?.f_set_requires_grad(true);
            embeddings.push((!chunks.is_empty()).then(concatenate).transpose()?);
        }
        let objective = compute_objective(&embeddings, sums)?;
        let leaves = Vec::from_iter(embeddings.iter().flatten());
        let mut gradients =
            Tensor::f_run_backward(&[objective], &leaves, false, false)?.into_iter();
        let gradients =
            Vec::from_iter(embeddings.into_iter().map(|rows| rows.and_then(|_| gradients.next())));

        let mut offsets = vec![0; gradients.len()];
        while sums.sizes.step_count == 0 {
            let batch = self.load_host_batch()?;
            // Every micro-batch refers to all of the step's links, which count only once.
            let micro_batch = batch.to_micro_batch();
            let seed_count = if micro_batch.ends_step { micro_batch.seed_count } else { 0 };
            self.backpropagate(state, MicroBatch { seed_count, ..micro_batch }, sums, |_| {
                let (rows, input_bytes) = run_on_batch(state, batch, dropout)?;
                let mut terms = Vec::new();
                for ((rows, gradient), offset) in rows.iter().zip(&gradients).zip(&mut offsets) {
                    let Some((rows, gradient)) = rows.as_ref().zip(gradient.as_ref()) else {
                        continue;
                    };
                    let row_count = rows.size2()?.0;
                    terms
                        .push(rows.f_mul(&gradient.f_narrow(0, *offset, row_count)?)?.f_sum(None)?);
                    *offset += row_count;
                }
                Ok((Tensor::f_stack(&terms, 0)?.f_sum(None)?, input_bytes))
            })?;
        }
        Ok(())
    }

    /// Like [`Self::backpropagate`], but a `micro_batch` without seeds is an empty step.
    fn accumulate_gradients(
        &mut self,
        state: &TrainState,
        micro_batch: MicroBatch,
        sums: &mut StepSums,
        forward: impl FnOnce(&mut StepSums) -> Result<(Tensor, u64)>,
    ) -> Result<()> {
        if micro_batch.seed_count > 0 {
            return self.backpropagate(state, micro_batch, sums, forward);
        }
        self.meter.begin_batch(micro_batch);
        sums.sizes.record_micro_batch(micro_batch);
        sums.gradients =
            state.model.parameters.tensors().map(Tensor::f_zeros_like).collect::<Result<_, _>>()?;
        self.pause_timing(0);
        Ok(())
    }

    /// Adds the gradients of one micro-batch to `sums`. `forward` returns the objective, and the
    /// host memory of the model's input.
    fn backpropagate(
        &mut self,
        state: &TrainState,
        micro_batch: MicroBatch,
        sums: &mut StepSums,
        forward: impl FnOnce(&mut StepSums) -> Result<(Tensor, u64)>,
    ) -> Result<()> {
        self.meter.begin_batch(micro_batch);
        sums.sizes.record_micro_batch(micro_batch);
        if let Some(all_reduce) = self.all_reduce.as_ref().filter(|_| micro_batch.ends_step) {
            all_reduce.begin_last_micro_batch(&sums.gradients);
        }
        let (objective, input_bytes) = forward(sums)?;
        for (index, gradient) in
            state.model.parameters.compute_gradients(&objective)?.into_iter().enumerate()
        {
            match sums.gradients.get_mut(index) {
                Some(sum) => *sum = sum.f_add_(&gradient)?,
                None if micro_batch.ends_step => sums.gradients.push(gradient),
                None => {
                    // A copy, so that no buffer of this micro-batch fragments the next one's memory.
                    let mut sum =
                        Tensor::f_empty(gradient.size(), (gradient.kind(), gradient.device()))?;
                    sum.f_copy_(&gradient)?;
                    sums.gradients.push(sum);
                }
            }
        }
        let source = self.source.get_device_source();
        self.peak_pipeline_bytes =
            self.peak_pipeline_bytes.max(source.map_or(0, DeviceSource::get_allocated_bytes));
        let model_bytes = match &mut self.memory_tracker {
            Some(tracker) => tracker.take_step_bytes()?,
            None => input_bytes + Buffer::take_peak_bytes(),
        };
        self.pause_timing(model_bytes + source.map_or(0, DeviceSource::get_step_bytes));
        Ok(())
    }

    /// Counts the time up to now as the step's, and none until the next batch.
    fn pause_timing(&mut self, step_bytes: u64) {
        self.source.stopwatch().pause();
        self.meter.end_batch(self.get_profile(), step_bytes);
    }
}

impl TrainingStrategy for MiniBatchStrategy<'_> {
    fn steps_per_epoch(&self) -> usize {
        self.plan.steps_per_epoch()
    }

    fn describe(&self, state: &TrainState) -> String {
        format!("batches are built {}", state.graph().describe_builder_location())
    }

    fn compute_gradients(
        &mut self,
        state: &TrainState,
        step_number: usize,
        may_update: bool,
    ) -> Result<(Update, StepOutput)> {
        // This discards the peak memory of any evaluation since the last step.
        Buffer::take_peak_bytes();
        self.memory_tracker.as_mut().map(PeakMemoryTracker::take_step_bytes).transpose()?;
        if let Self {
            source: BatchSource::Captured(trainer),
            meter,
            memory_tracker: Some(tracker),
            peak_pipeline_bytes,
            ..
        } = self
        {
            return trainer.compute_gradients(
                state,
                step_number,
                may_update,
                |source, micro_batch| {
                    *peak_pipeline_bytes = source.get_allocated_bytes().max(*peak_pipeline_bytes);
                    let step_bytes = tracker.take_step_bytes()? + source.get_step_bytes();
                    source.stopwatch().pause();
                    meter.begin_batch(micro_batch);
                    meter.end_batch(source.loader().get_profile(), step_bytes);
                    Ok(())
                },
            );
        }
        let mut sums = StepSums {
            dropout: state.dropout.for_step(step_number),
            gradients: Vec::new(),
            loss: Tensor::f_zeros([1], (Kind::Double, state.device()))?,
            sizes: BatchSizeStats::default(),
        };
        while sums.sizes.step_count == 0 {
            self.add_micro_batch(state, &mut sums)?;
        }
        let StepSums { mut gradients, loss, sizes, .. } = sums;
        let mut totals =
            Tensor::f_cat(&[loss, upload_slice(&[sizes.seed_count as f64], state.device())?], 0)?;
        let mut exchange_seconds = 0.0;
        if let Some(all_reduce) = &self.all_reduce {
            let start = Instant::now();
            self.source.stopwatch().resume();
            (gradients, totals) = all_reduce.finish_step(&gradients, &totals)?;
            self.source.stopwatch().pause();
            exchange_seconds = start.elapsed().as_secs_f64();
        }
        let totals = Totals::Tensor(Download::start(&totals)?);
        Ok((Update::Gradients(gradients), StepOutput { sizes, totals, exchange_seconds }))
    }

    fn apply_update(
        &mut self,
        state: &mut TrainState,
        step_number: usize,
        update: &Update,
    ) -> Result<()> {
        self.source.stopwatch().resume();
        match (&self.source, update) {
            (BatchSource::Captured(trainer), Update::Packed(gradients)) => {
                trainer.apply_update(gradients)?
            }
            (_, Update::Gradients(gradients)) => state.apply_gradients(step_number, gradients)?,
            _ => {}
        }
        self.pause_timing(0);
        Ok(())
    }

    fn wait_for_totals(&mut self, totals: &Totals) -> Result<[f64; 2]> {
        self.source.stopwatch().resume();
        totals.wait().inspect(|_| self.pause_timing(0))
    }

    fn infer_outputs(
        &self,
        state: &TrainState,
        weights: &NamedTensors,
        check_cancelled: CancellationCheck<'_>,
        sink: Sink<'_>,
    ) -> Result<()> {
        match &self.evaluation {
            NodeEvaluation::Layerwise(inference, model) => {
                assign_tensors(model.parameters.named(), weights, "")?;
                let mut budget = InferenceBudget::new(
                    &self.config.inference,
                    self.config.find_default_scratch_directory(),
                );
                inference.run(self.group, model, &mut budget, &mut |_| check_cancelled(), sink)
            }
            NodeEvaluation::Sampled(nodes) => {
                let inference =
                    SampledInference::new(&state.model, &state.inputs, &self.config.batches);
                inference.visit_batches(
                    None,
                    inference.plan_nodes(nodes, self.group.get_logical_rank())?.epoch(0),
                    |batch| {
                        check_cancelled()?;
                        let seeds = batch.seeds().to_vec();
                        sink(
                            &seeds,
                            inference.compute_seed_rows(batch, state.model.config.layer_count)?,
                        )
                    },
                )
            }
        }
    }

    fn get_profile(&self) -> Profile {
        match &self.source {
            BatchSource::Host(loader) => loader.get_profile(),
            source => source.get_device_loader().map(DeviceLoader::get_profile).unwrap_or_default(),
        }
    }

    fn get_stats(&self) -> StrategyStats {
        let builder_count = match &self.source {
            BatchSource::Host(loader) => loader.builder_count(),
            source => source.get_device_loader().map_or(0, DeviceLoader::get_builder_count),
        };
        StrategyStats {
            speed: self.meter.create_report(builder_count),
            peak_device_bytes: self
                .memory_tracker
                .as_ref()
                .map(|tracker| tracker.peak_bytes + self.peak_pipeline_bytes),
            full_batch: None,
            device_loader: self.source.get_device_source().map(DeviceSource::get_stats),
        }
    }
}
