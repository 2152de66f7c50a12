//! Full-batch training: every step is exact, over the whole graph, on one rank or many.
//!
//! All ranks in this module are logical ranks, which are ordered by locality.

mod balance;
mod context;
mod edges;
mod exchange;
mod memory;
mod partitions;
mod passes;
mod plan;
mod receptive_field;
mod table_plan;

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use bpb_client::{BatchSizeStats, MicroBatch, Profile, Rank, ThroughputMeter};
use bpb_engine::memory_pool::read_available_memory;
use bpb_wire::NodeTypeId;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use balance::{Balancer, PartitionTimes};
use context::PassContext;
use memory::CostModel;
use partitions::{MIN_PARTITIONS, Mapping, Partitioning};
use plan::{PlanInputs, RankPlan};
use receptive_field::ReceptiveField;

use super::FullBatchConfig;
use super::state::{Task, TrainState};
use super::strategy::{
    CancellationCheck, StepOutput, StrategyContext, StrategyStats, Totals, TrainingStrategy, Update,
};
use crate::distributed::{Communicator, ProcessGroup};
use crate::infer::{LayerNodeSet, Sink, Topology};
use crate::model::DropoutConfig;
use crate::model::parameters::NamedTensors;
use crate::summary::FullBatchStats;
use crate::torch::{Buffer, Download, PeakMemoryTracker};

/// The part of the available memory that is left for the program and its network buffers.
const RESERVE_BYTES: u64 = 128 << 20;
/// Ranks are first compared over this much compute time. Each remapping makes the window longer.
const FIRST_WINDOW_SECONDS: f64 = 0.5;
const WINDOW_GROWTH: f64 = 1.5;
/// A remapping must be predicted to shorten the slowest rank's compute time by this fraction.
const MIN_GAIN: f64 = 0.04;

/// The strategy of training on the whole graph.
pub struct FullBatchStrategy<'a> {
    problem: Problem<'a>,
    /// The rank of each partition.
    ranks: Vec<usize>,
    /// It is `None` only after a remapping has failed.
    local_data: Option<LocalData>,
    /// The times since the mapping was last examined, and since it last changed.
    window_times: StepTimes,
    mapping_times: StepTimes,
    remapping_count: usize,
    step_count: usize,
    meter: ThroughputMeter,
    memory_tracker: Option<PeakMemoryTracker>,
    profile: Profile,
}

/// What no remapping changes.
struct Problem<'a> {
    options: FullBatchConfig,
    group: &'a ProcessGroup,
    communicator: Option<Box<dyn Communicator>>,
    partitioning: Partitioning,
    degrees: Vec<f32>,
    training: ReceptiveField,
    evaluation: Option<ReceptiveField>,
    has_constant_sums: bool,
    /// The memory limit of each rank.
    budget_bytes: Vec<u64>,
}

/// What this rank holds under one mapping.
struct LocalData {
    training: RankPlan,
    evaluation: Option<RankPlan>,
    /// The labels of each local partition's training nodes.
    labels: Vec<Vec<f32>>,
    /// The time that the slowest rank took to load its data.
    loading_seconds: f64,
    /// The first step touches fresh memory, and is not timed.
    is_warm: bool,
}

/// What one rank tells the others about a step.
#[derive(Serialize, Deserialize)]
struct RankReport {
    /// JSON has no NaN, so the loss is sent as bits.
    loss_bits: u64,
    /// For each of its partitions.
    compute_seconds: Vec<f64>,
    waiting_seconds: f64,
    sent_bytes: u64,
}

/// The totals of some steps.
#[derive(Default)]
struct StepTimes {
    step_count: usize,
    /// For each partition.
    compute_seconds: Vec<f64>,
    /// For each rank.
    waiting_seconds: Vec<f64>,
    sent_bytes: u64,
}

impl StepTimes {
    fn add_step(&mut self, ranks: &[usize], reports: &[RankReport]) {
        self.step_count += 1;
        self.compute_seconds.resize(ranks.len(), 0.0);
        self.waiting_seconds.resize(reports.len(), 0.0);
        for (rank, report) in reports.iter().enumerate() {
            let partitions = (0..ranks.len()).filter(|&partition| ranks[partition] == rank);
            for (partition, seconds) in partitions.zip(&report.compute_seconds) {
                self.compute_seconds[partition] += seconds;
            }
            self.waiting_seconds[rank] += report.waiting_seconds;
            self.sent_bytes += report.sent_bytes;
        }
    }
}

impl Problem<'_> {
    fn start_pass<'a>(&'a self, state: &'a TrainState) -> PassContext<'a> {
        PassContext {
            group: self.group,
            communicator: self.communicator.as_deref(),
            backend: &*state.model.backend,
            is_pipelined: self.options.is_pipelined,
            compute_seconds: Vec::new(),
            waiting_seconds: 0.0,
            sent_bytes: 0,
            attributed_until: Instant::now(),
        }
    }

    fn get_cost_model<'a>(&'a self, state: &'a TrainState) -> CostModel<'a> {
        CostModel {
            schema: state.graph().schema(),
            model: &state.model,
            partitioning: &self.partitioning,
            training: &self.training,
            evaluation: self.evaluation.as_ref(),
            has_constant_sums: self.has_constant_sums,
        }
    }

    /// Fails if the mapping `ranks` exceeds the memory limit of any rank.
    fn check_memory(&self, state: &TrainState, ranks: &[usize]) -> Result<()> {
        let costs = self.get_cost_model(state);
        let required_bytes = Vec::from_iter(
            (0..self.budget_bytes.len()).map(|rank| costs.estimate_bytes(rank, ranks)),
        );
        let Some(rank) =
            (0..required_bytes.len()).find(|&rank| required_bytes[rank] > self.budget_bytes[rank])
        else {
            return Ok(());
        };
        bail!(
            "full-batch training needs {}MiB of memory on rank {}, which has {}MiB; all ranks need {}MiB\n  help: add ranks, raise --dram, lower --hidden or --layers, or leave out --full-batch",
            required_bytes[rank].div_ceil(1 << 20),
            self.group.to_launcher_rank(rank),
            self.budget_bytes[rank] >> 20,
            required_bytes.iter().sum::<u64>().div_ceil(1 << 20)
        )
    }

    /// Loads this rank's partitions under the mapping `ranks`.
    fn load_local_data(&self, state: &TrainState, ranks: &[usize]) -> Result<LocalData> {
        let start = Instant::now();
        let context = &mut self.start_pass(state);
        let inputs = PlanInputs {
            graph: state.graph(),
            model: &state.model,
            mapping: Mapping {
                partitioning: &self.partitioning,
                ranks,
                local_rank: self.group.get_logical_rank().index,
            },
            degrees: &self.degrees,
            has_constant_sums: self.has_constant_sums,
        };
        let training = RankPlan::new(inputs, &self.training, true, context)?;
        let evaluation = self
            .evaluation
            .as_ref()
            .map(|field| RankPlan::new(inputs, field, false, context))
            .transpose()?;
        let read_labels =
            |index| state.labels().read_rows(state.graph(), training.get_output_nodes(index));
        let labels = (0..training.local_count).map(read_labels).collect::<Result<_>>()?;
        let loading_seconds =
            self.group.all_gather(&start.elapsed().as_secs_f64())?.into_iter().fold(0.0, f64::max);
        Ok(LocalData { training, evaluation, labels, loading_seconds, is_warm: false })
    }

    /// Returns the gradients of the mean loss in step `step_number`, summed over the ranks, and
    /// this rank's report.
    fn run_passes(
        &self,
        state: &TrainState,
        data: &LocalData,
        step_number: usize,
    ) -> Result<(Vec<Tensor>, RankReport)> {
        let model = &state.model;
        let dropout = state.dropout.for_step(step_number);
        let seed_count = self.training.count_nodes(0);
        let mut context = self.start_pass(state);
        let (outputs, tape) = data.training.forward(model, dropout, &mut context)?;
        let mut total_loss = 0.0;
        let mut losses = Vec::new();
        for (index, (outputs, labels)) in outputs.into_iter().zip(&data.labels).enumerate() {
            let node_losses = if labels.is_empty() {
                outputs
            } else {
                state.target().compute_losses(&outputs, labels)?
            };
            let loss = node_losses.f_sum(None)?;
            total_loss += loss.f_double_value(&[])?;
            losses.push(loss.f_div_scalar(seed_count as f64)?);
            context.record_compute(index)?;
        }
        // In `f64`, the partitions' `f32` gradients almost surely add up to the same bits in any order.
        let lengths =
            Vec::from_iter(model.parameters.tensors().map(|tensor| tensor.numel() as i64));
        let mut packed = Tensor::f_zeros([lengths.iter().sum()], (Kind::Double, state.device()))?;
        let mut sums = packed.f_split_with_sizes(&lengths[..], 0)?;
        data.training.backward(model, dropout, tape, losses, &mut context, |gradients| {
            for (sum, gradient) in
                sums.iter_mut().zip(gradients).filter(|(_, gradient)| gradient.defined())
            {
                *sum = sum.f_add_(&gradient.f_flatten(0, -1)?)?;
            }
            Ok(())
        })?;
        if let Some(communicator) = &self.communicator {
            packed = communicator.all_reduce(step_number as u64, &packed)?()?;
            context.record_waiting()?;
        }
        let sums = packed.f_to_kind(Kind::Float)?.f_split_with_sizes(&lengths[..], 0)?;
        let gradients =
            sums.iter().zip(model.parameters.tensors()).map(|(sum, tensor)| sum.f_view_as(tensor));

        // The time of the halo's features is divided among the local partitions.
        let PassContext { mut compute_seconds, waiting_seconds, sent_bytes, .. } = context;
        let local_count = data.training.local_count;
        let halo_seconds =
            compute_seconds.split_off(local_count).iter().sum::<f64>() / local_count as f64;
        for seconds in &mut compute_seconds {
            *seconds += halo_seconds;
        }
        let report = RankReport {
            loss_bits: total_loss.to_bits(),
            compute_seconds,
            waiting_seconds,
            sent_bytes,
        };
        Ok((gradients.collect::<Result<_, _>>()?, report))
    }
}

impl<'a> FullBatchStrategy<'a> {
    /// Partitions the graph, and loads this rank's part. The task must be on the nodes of a
    /// homogeneous graph.
    pub fn new(
        context: StrategyContext<'a, '_>,
        options: FullBatchConfig,
        state: &mut TrainState,
    ) -> Result<Self> {
        let StrategyContext { config, group, evaluation_nodes, .. } = context;
        let has_constant_sums =
            config.dropout.input == 0.0 && !config.model.architecture.has_attention();
        if has_constant_sums {
            state.model.aggregate_inputs_first();
        }
        let graph = state.graph();
        let node_count = graph.schema().node_count();
        ensure!(
            node_count < u32::MAX.into(),
            "full-batch training takes fewer than {} nodes, not {node_count}",
            u32::MAX
        );
        let limit =
            [config.batches.storage.dram, config.batches.batch_memory].into_iter().flatten().min();
        let get_available_bytes = || {
            (read_available_memory() / Rank::read_local_rank().count as u64)
                .saturating_sub(RESERVE_BYTES)
        };
        let budget_bytes =
            group.all_gather(&limit.map_or_else(get_available_bytes, |size| size.0))?;

        let topology = &Topology::complete(graph);
        let degrees = LayerNodeSet::new(topology, NodeTypeId::FIRST, None)?.degrees;
        let partitioning = Partitioning::new(graph.schema(), group.rank.count);
        let ranks = partitioning.assign_initial_ranks(graph, group.rank.count);
        let mapping = Mapping {
            partitioning: &partitioning,
            ranks: &ranks,
            local_rank: group.get_logical_rank().index,
        };
        let find_field = |nodes| {
            ReceptiveField::new(topology, group, mapping, &degrees, nodes, config.model.layer_count)
        };
        let Task::Nodes { training_nodes, .. } = &state.task else {
            unreachable!("the task was checked")
        };
        let problem = Problem {
            training: find_field(training_nodes)?,
            evaluation: (!evaluation_nodes.is_empty())
                .then(|| find_field(evaluation_nodes))
                .transpose()?,
            options,
            group,
            communicator: context.create_communicator(state.device())?,
            partitioning,
            degrees,
            has_constant_sums,
            budget_bytes,
        };
        problem.check_memory(state, &ranks)?;
        let memory_tracker = state.create_memory_tracker()?;
        Ok(Self {
            local_data: Some(problem.load_local_data(state, &ranks)?),
            problem,
            ranks,
            window_times: StepTimes::default(),
            mapping_times: StepTimes::default(),
            remapping_count: 0,
            step_count: config.count_steps(1),
            meter: ThroughputMeter::default(),
            memory_tracker,
            profile: Profile::default(),
        })
    }

    fn get_local_data(&self) -> &LocalData {
        self.local_data.as_ref().expect("the data is loaded")
    }

    /// Moves partitions if that pays off within `remaining_steps`. Every rank has the same times,
    /// and therefore computes the same mapping.
    fn rebalance(&mut self, state: &TrainState, remaining_steps: usize) -> Result<()> {
        let problem = &self.problem;
        let rank_count = problem.group.rank.count;
        let mean_seconds =
            self.window_times.compute_seconds.iter().sum::<f64>() / rank_count as f64;
        if self.window_times.step_count < 2
            || mean_seconds < FIRST_WINDOW_SECONDS * WINDOW_GROWTH.powi(self.remapping_count as i32)
        {
            return Ok(());
        }
        let window = std::mem::take(&mut self.window_times);
        let costs = problem.get_cost_model(state);
        let times = PartitionTimes {
            seconds: window
                .compute_seconds
                .iter()
                .map(|seconds| seconds / window.step_count as f64)
                .collect(),
            work: (0..self.ranks.len()).map(|partition| costs.estimate_work(partition)).collect(),
        };
        let count_edges =
            |source, target| problem.partitioning.estimate_edge_count(costs.schema, source, target);
        let balancer = Balancer {
            count_edges: &|first, second| count_edges(first, second) + count_edges(second, first),
            fits_memory: &|rank, ranks| {
                costs.estimate_bytes(rank, ranks) <= problem.budget_bytes[rank]
            },
            rank_count,
            min_partitions: MIN_PARTITIONS,
        };
        let slowest_seconds =
            times.sum_by_rank(&self.ranks, rank_count).into_iter().fold(0.0, f64::max);
        let (ranks, predicted_seconds) = balancer.improve_mapping(&self.ranks, &times);
        let gain_seconds = slowest_seconds - predicted_seconds;
        if gain_seconds > MIN_GAIN * slowest_seconds
            && gain_seconds * remaining_steps as f64 > self.get_local_data().loading_seconds
        {
            // The old data is freed first.
            self.local_data = None;
            self.local_data = Some(problem.load_local_data(state, &ranks)?);
            self.ranks = ranks;
            self.mapping_times = StepTimes::default();
            self.remapping_count += 1;
        }
        Ok(())
    }

    /// Counts the time since `start` as the last step's.
    fn record_time(&mut self, start: Instant, step_bytes: u64) {
        self.profile.compute_seconds += start.elapsed().as_secs_f64();
        self.meter.end_batch(self.profile, step_bytes);
    }

    fn summarize_mapping(&self) -> FullBatchStats {
        let group = self.problem.group;
        let times = &self.mapping_times;
        let to_mean_ms =
            |seconds: f64| (1e6 * seconds / times.step_count.max(1) as f64).round() / 1e3;
        // The report is in the launcher's order of the ranks.
        let ranks = || (0..group.rank.count).map(|rank| group.to_logical_rank(rank));
        let list_partitions =
            |rank| (0..self.ranks.len()).filter(move |&partition| self.ranks[partition] == rank);
        let get_compute_seconds = |rank| {
            list_partitions(rank).filter_map(|partition| times.compute_seconds.get(partition)).sum()
        };
        FullBatchStats {
            partitions_by_rank: ranks().map(|rank| list_partitions(rank).count()).collect(),
            compute_ms_by_rank: ranks().map(|rank| to_mean_ms(get_compute_seconds(rank))).collect(),
            waiting_ms_by_rank: ranks()
                .map(|rank| to_mean_ms(times.waiting_seconds.get(rank).copied().unwrap_or(0.0)))
                .collect(),
            sent_mb_per_step: to_mean_ms(times.sent_bytes as f64 / 1e3 / f64::from(1 << 20)),
            remapping_count: self.remapping_count,
        }
    }
}

impl TrainingStrategy for FullBatchStrategy<'_> {
    fn steps_per_epoch(&self) -> usize {
        1
    }

    fn describe(&self, _: &TrainState) -> String {
        format!("each takes the whole graph, in {} partitions", self.ranks.len())
    }

    fn compute_gradients(
        &mut self,
        state: &TrainState,
        step_number: usize,
        _: bool,
    ) -> Result<(Update, StepOutput)> {
        let start = Instant::now();
        if self.problem.options.rebalances && !self.problem.group.is_single_process() {
            self.rebalance(state, self.step_count + 1 - step_number)?;
        }
        let field = &self.problem.training;
        let micro_batch = MicroBatch {
            seed_count: field.count_nodes(0),
            row_count: field.count_nodes(state.model.config.layer_count),
            ends_step: true,
        };
        self.meter.begin_batch(micro_batch);
        Buffer::take_peak_bytes();

        let data = self.local_data.as_mut().expect("the data is loaded");
        let (gradients, report) = self.problem.run_passes(state, data, step_number)?;
        let reports = self.problem.group.all_gather(&report)?;
        if std::mem::replace(&mut data.is_warm, true) {
            self.window_times.add_step(&self.ranks, &reports);
            self.mapping_times.add_step(&self.ranks, &reports);
        }
        let loss = reports.iter().map(|report| f64::from_bits(report.loss_bits)).sum();
        let totals = Totals::Tensor(Download::start(&Tensor::f_from_slice(&[
            loss,
            micro_batch.seed_count as f64,
        ])?)?);
        let mut sizes = BatchSizeStats::default();
        sizes.record_micro_batch(micro_batch);
        self.profile.step_count += 1;
        let tensor_bytes =
            self.memory_tracker.as_mut().map_or(Ok(0), PeakMemoryTracker::take_step_bytes)?;
        self.record_time(start, tensor_bytes + Buffer::take_peak_bytes());
        Ok((
            Update::Gradients(gradients),
            StepOutput { sizes, totals, exchange_seconds: report.waiting_seconds },
        ))
    }

    fn apply_update(
        &mut self,
        state: &mut TrainState,
        step_number: usize,
        update: &Update,
    ) -> Result<()> {
        let start = Instant::now();
        if let Update::Gradients(gradients) = update {
            state.apply_gradients(step_number, gradients)?;
        }
        self.record_time(start, 0);
        Ok(())
    }

    fn wait_for_totals(&mut self, totals: &Totals) -> Result<[f64; 2]> {
        let start = Instant::now();
        totals.wait().inspect(|_| self.record_time(start, 0))
    }

    fn infer_outputs(
        &self,
        state: &TrainState,
        _: &NamedTensors,
        check_cancelled: CancellationCheck<'_>,
        sink: Sink<'_>,
    ) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        let plan = self.get_local_data().evaluation.as_ref().expect("there are evaluation nodes");
        check_cancelled()?;
        let (outputs, _) = plan.forward(
            &state.model,
            DropoutConfig::default(),
            &mut self.problem.start_pass(state),
        )?;
        for (index, outputs) in outputs.into_iter().enumerate() {
            sink(plan.get_output_nodes(index), outputs.f_to_device(Device::Cpu)?.f_contiguous()?)?;
        }
        Ok(())
    }

    fn get_profile(&self) -> Profile {
        self.profile
    }

    fn get_stats(&self) -> StrategyStats {
        StrategyStats {
            speed: self.meter.create_report(0),
            peak_device_bytes: self.memory_tracker.as_ref().map(|tracker| tracker.peak_bytes),
            full_batch: Some(self.summarize_mapping()),
            device_loader: None,
        }
    }
}
