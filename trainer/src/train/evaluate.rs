//! Computes the validation and test metrics.
#![allow(unsafe_code)]

use anyhow::{Result, ensure};
use bpb_client::{
    BatchOptions, BatchingMode, EdgeExclusion, NegativeMode, NegativeSamplingOptions, Plan,
    SeedOrder,
};
use bpb_wire::{EdgeTypeId, NodeId, Split, SplitThresholds, TargetEdgeFilter};
use tch::{Device, Tensor};

use super::TrainConfig;
use super::state::{Task, TrainState};
use super::strategy::CancellationCheck;
use crate::data::PairEmbeddings;
use crate::distributed::ProcessGroup;
use crate::infer::sampled::SampledInference;
use crate::infer::{InferenceBudget, Sink};
use crate::metrics::{MetricAccumulator, SpillOptions};
use crate::summary::Evaluation;
use crate::torch::{copy_elements, get_elements};

const SPLITS: [Split; 2] = [Split::Valid, Split::Test];
/// A link is ranked among this many random destinations.
const RANKING_NEGATIVES: usize = 100;

/// The model's outputs or weights are not finite.
#[derive(Debug, thiserror::Error)]
#[error(
    "training has diverged\n  help: lower --lr, add --norm, or scale the features with `bpb ingest --normalize`"
)]
pub struct NotFinite;

/// The held-out examples of a task.
pub enum Evaluator {
    /// The sorted validation nodes, followed by the test nodes.
    Nodes { nodes: Vec<NodeId>, validation_count: usize },
    /// This rank's plan for each of [`SPLITS`] that has links.
    Links { edge_type: EdgeTypeId, plans: Box<[Option<Plan>; 2]> },
}

impl Evaluator {
    /// Returns `None` if there is nothing to evaluate.
    pub fn new(
        config: &TrainConfig,
        group: &ProcessGroup,
        state: &TrainState,
    ) -> Result<Option<Self>> {
        let graph = state.graph();
        let edge_type = match &state.task {
            Task::Nodes { labels, .. } => {
                let mut nodes = labels.list_labeled_nodes(graph, Split::Valid)?;
                let validation_count = nodes.len();
                nodes.extend(labels.list_labeled_nodes(graph, Split::Test)?);
                return Ok((!nodes.is_empty()).then_some(Self::Nodes { nodes, validation_count }));
            }
            &Task::Links { edge_type } => edge_type,
        };
        // The links are shuffled, so that a batch's negatives are not shared only by near links.
        let inference = SampledInference::new(&state.model, &state.inputs, &config.batches);
        let options = BatchOptions { order: SeedOrder::Random, ..inference.options };
        let pairing = NegativeSamplingOptions {
            edge_type,
            mode: NegativeMode::Triplet,
            ratio: 1.0,
            min_count: RANKING_NEGATIVES,
            exclusion: EdgeExclusion::Step,
        };
        let mut plans = Box::new([None, None]);
        for (plan, split) in plans.iter_mut().zip(SPLITS) {
            let links = graph.list_links(
                edge_type,
                Some(split),
                SplitThresholds::DEFAULT,
                options.uses_times(),
            )?;
            if !links.nodes.is_empty() {
                *plan = Some(Plan::for_items(
                    graph,
                    &options,
                    links,
                    Some(pairing),
                    BatchingMode::Count,
                    group.get_logical_rank(),
                )?);
            }
        }
        Ok(plans.iter().any(Option::is_some).then_some(Self::Links { edge_type, plans }))
    }

    /// Returns whether the validation split has examples.
    pub fn has_validation(&self) -> bool {
        match self {
            Self::Nodes { validation_count, .. } => *validation_count > 0,
            Self::Links { plans, .. } => plans[0].is_some(),
        }
    }

    /// Returns the nodes whose outputs it needs, which are none for links.
    pub fn nodes(&self) -> &[NodeId] {
        if let Self::Nodes { nodes, .. } = self { nodes } else { &[] }
    }

    /// Returns the metrics over all ranks. `infer_outputs` gives its sink this rank's part of the
    /// outputs of [`Self::nodes`].
    pub fn compute_metrics(
        &self,
        config: &TrainConfig,
        group: &ProcessGroup,
        state: &TrainState,
        check_cancelled: CancellationCheck<'_>,
        infer_outputs: impl FnOnce(Sink<'_>) -> Result<()>,
    ) -> Result<Evaluation> {
        let budget =
            InferenceBudget::new(&config.inference, config.find_default_scratch_directory());
        let spill_options = SpillOptions {
            buffer_bytes: budget.get_score_bytes() / SPLITS.len() as u64,
            directory: budget.scratch_directory().into(),
        };
        let mut accumulators = SPLITS.map(|_| MetricAccumulator::new(spill_options.clone()));
        let target = state.target();
        match self {
            Self::Nodes { nodes, validation_count } => {
                let validation_nodes = &nodes[..*validation_count];
                infer_outputs(&mut |nodes: &[NodeId], outputs: Tensor| {
                    // SAFETY: this closure runs no tensor operation.
                    let outputs = unsafe { get_elements::<f32>(&outputs) };
                    ensure!(outputs.iter().all(|output| output.is_finite()), NotFinite);
                    let labels = state.labels().read_rows(state.graph(), nodes)?;
                    let rows = outputs
                        .chunks(target.output_width())
                        .zip(labels.chunks(state.labels().width));
                    for (node, (outputs, label)) in nodes.iter().zip(rows) {
                        let split_index =
                            usize::from(validation_nodes.binary_search(node).is_err());
                        accumulators[split_index].add_node(target, outputs, label)?;
                    }
                    Ok(())
                })?
            }
            &Self::Links { edge_type, ref plans } => {
                let inference = SampledInference::new(&state.model, &state.inputs, &config.batches);
                for ((accumulator, plan), split) in
                    accumulators.iter_mut().zip(&**plans).zip(SPLITS)
                {
                    let Some(plan) = plan else { continue };
                    *accumulator = MetricAccumulator::default();
                    inference.visit_batches(
                        Some(TargetEdgeFilter::for_prediction(edge_type, split)),
                        plan.epoch(0),
                        |batch| {
                            check_cancelled()?;
                            add_link_scores(
                                &inference.compute_pair_embeddings(batch, edge_type)?,
                                accumulator,
                            )
                        },
                    )?;
                }
            }
        }
        let [valid, test] = accumulators
            .map(|accumulator| accumulator.compute_metrics(target, group, &spill_options));
        Ok(Evaluation { valid: valid?, test: test? })
    }
}

/// Adds the links of `pairs` to `accumulator`, each ranked among the same negative destinations.
fn add_link_scores(pairs: &PairEmbeddings, accumulator: &mut MetricAccumulator) -> Result<()> {
    let link_count = pairs.link_count();
    let negatives = pairs.destinations.f_narrow(0, link_count as i64, RANKING_NEGATIVES as i64)?;
    let ranking_logits =
        pairs.sources.f_narrow(0, 0, link_count as i64)?.f_mm(&negatives.f_tr()?)?;
    let ranking_logits = ranking_logits.f_to_device(Device::Cpu)?.f_contiguous()?;
    let logits = copy_elements::<f32>(&pairs.compute_logits()?.f_to_device(Device::Cpu)?);
    ensure!(logits.iter().all(|logit| logit.is_finite()), NotFinite);
    let (positive_logits, negative_logits) = logits.split_at(link_count);
    // SAFETY: `ranking_logits` was computed above, and has no alias.
    let ranking_logits = unsafe { get_elements(&ranking_logits) };
    accumulator.add_links(positive_logits, negative_logits, ranking_logits);
    Ok(())
}
