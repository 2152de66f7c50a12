//! Divides an epoch's seeds into batches of equal cost.
//!
//! A per-seed cost cannot account for the neighbors that a seed shares with the rest of its batch.
//! The candidate seeds are therefore sampled with the batch's RNG key, and the batch ends at the
//! prefix whose distinct node count is closest to a target.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bpb_engine::RoutingSource;
use bpb_sampling::BatchCostEstimator;
use bpb_wire::limits::MAX_REQUEST_NODES;
use bpb_wire::{BatchSpec, NodeId, SamplerInput};

use super::items::EdgeSeedExpander;
use crate::{Graph, Result};

/// The target cost is calibrated on one discarded batch per this many steps.
const STEPS_PER_CALIBRATION_BATCH: usize = 8;
/// Maximum number of calibration batches.
const MAX_CALIBRATION_BATCHES: usize = 32;

/// Planning samples the last hop only if that hop has at most this many edges, because planning is
/// single-threaded and reads adjacency lists without prefetching.
const MAX_LAST_HOP_EDGES: f64 = (1 << 18) as f64;
/// Planning samples the last hop only in a graph with at most this many edges, whose adjacency
/// lists fit in any host's DRAM.
const MAX_GRAPH_EDGES: u64 = 1 << 27;

/// Returns the same values as [`BatchCostEstimator::estimate_prefix_costs`] for a step and
/// [`Plan::cost_spec`](super::Plan::cost_spec).
pub type PrefixCostEstimator = dyn Fn(&SamplerInput) -> Result<Vec<u64>> + Send + Sync;

/// Measures the cost of a step by sampling the hops in `spec`.
#[derive(Clone)]
pub(super) struct BatchCostModel {
    graph: Graph,
    /// The hops that are sampled during planning.
    pub spec: BatchSpec,
    expander: Option<Arc<EdgeSeedExpander>>,
    /// Replaces the engine's estimator.
    pub custom_estimator: Option<Arc<PrefixCostEstimator>>,
}

impl BatchCostModel {
    /// Creates a model for `spec`. An expensive last hop is omitted: it is most of the sampling
    /// work, and the earlier hops largely determine its size.
    pub fn new(
        graph: &Graph,
        spec: &BatchSpec,
        expander: Option<Arc<EdgeSeedExpander>>,
        batch_size: usize,
    ) -> Self {
        let schema = graph.schema();
        let hop_count = spec.fanouts.len();
        let max_edges_per_hop = (0..hop_count).map(|hop| {
            spec.sampling_options.compute_max_edges_per_node(schema, hop, spec.fanouts[hop]) as f64
        });
        let last_hop_edges = (batch_size as f64 * max_edges_per_hop.product::<f64>())
            .min(schema.edge_count() as f64);
        let is_cheap =
            last_hop_edges <= MAX_LAST_HOP_EDGES && schema.edge_count() <= MAX_GRAPH_EDGES;
        let fanouts = spec.fanouts[..hop_count - usize::from(hop_count > 1 && !is_cheap)].into();
        let spec = BatchSpec {
            sampling_options: spec.sampling_options.clone(),
            ..BatchSpec::new(fanouts, Vec::new())
        };
        Self { graph: graph.clone(), spec, expander, custom_estimator: None }
    }

    /// Creates an estimator that samples through the graph's engine.
    pub fn create_estimator(&self) -> Result<BatchCostEstimator<RoutingSource>> {
        BatchCostEstimator::new(self.graph.engine().source().clone())
    }

    /// Returns the cost of each prefix of the seeds of `step`.
    pub fn estimate_prefix_costs(
        &self,
        estimator: &mut BatchCostEstimator<RoutingSource>,
        step: &SamplerInput,
    ) -> Result<Vec<u64>> {
        if let Some(estimate) = &self.custom_estimator {
            return estimate(step);
        }
        let Some(expander) = &self.expander else {
            return estimator.estimate_prefix_costs(&self.spec, step);
        };
        let (step, item_end_offsets) = expander.expand_in_item_order(step);
        let prefix_costs = estimator.estimate_prefix_costs(&self.spec, &step)?;
        Ok(item_end_offsets.into_iter().map(|end| prefix_costs[end - 1]).collect())
    }
}

/// Chooses the batch boundaries within one segment of an epoch.
#[derive(Default)]
pub(super) struct Balancer {
    estimator: Option<BatchCostEstimator<RoutingSource>>,
    /// Number of batches so far. The sums below are over these batches.
    batch_count: f64,
    seed_sum: f64,
    cost_sum: f64,
    /// Sum of each batch's cost of one additional seed.
    marginal_cost_sum: f64,
    /// Sum of each batch's absolute deviation from the mean seed count.
    deviation_sum: f64,
}

impl Balancer {
    /// Returns how many of `remaining_seeds` go into `step`, given that they are to be divided
    /// among `step_count` steps.
    pub fn choose_seed_count(
        &mut self,
        cost_model: &BatchCostModel,
        step: &SamplerInput,
        remaining_seeds: &[NodeId],
        step_count: usize,
    ) -> Result<usize> {
        if step_count == 1 || step_count == remaining_seeds.len() {
            return Ok(remaining_seeds.len() / step_count);
        }
        let even_count = remaining_seeds.len() / step_count;
        if self.estimator.is_none() {
            self.estimator = Some(cost_model.create_estimator()?);
            for calibration_index in
                1..=(step_count / STEPS_PER_CALIBRATION_BATCH).min(MAX_CALIBRATION_BATCHES)
            {
                let step = SamplerInput {
                    rng_key: step.rng_key.wrapping_add(calibration_index as u64),
                    ..step.clone()
                };
                self.choose_seed_count(
                    cost_model,
                    &step,
                    &remaining_seeds[calibration_index * even_count..],
                    step_count - calibration_index,
                )?;
            }
        }
        // The target tracks the remaining seeds, so that the last batch costs the same as the
        // others.
        let mean_count = remaining_seeds.len() as f64 / step_count as f64;
        let target_cost = (self.batch_count > 0.0).then(|| {
            (self.cost_sum
                + self.marginal_cost_sum * (mean_count - self.seed_sum / self.batch_count))
                / self.batch_count
        });
        let allowed_range = compute_allowed_counts(remaining_seeds.len(), step_count);
        // The margin is large enough that few batches need a second estimate.
        let mut margin = 1 + (2.0 * self.deviation_sum / self.batch_count.max(1.0)).ceil() as usize;
        let mut candidate_count = even_count + margin;
        let prefix_costs = loop {
            let step = SamplerInput {
                seeds: remaining_seeds[..candidate_count.min(*allowed_range.end())].into(),
                ..step.clone()
            };
            let prefix_costs = cost_model.estimate_prefix_costs(
                self.estimator.as_mut().expect("the estimator was created above"),
                &step,
            )?;
            if prefix_costs.len() == *allowed_range.end()
                || target_cost.is_none_or(|target_cost| {
                    prefix_costs[prefix_costs.len() - 1] as f64 >= target_cost
                })
            {
                break prefix_costs;
            }
            margin = (2 * margin).max(candidate_count / 16);
            candidate_count += margin;
        };

        let get_cost = |count: usize| count.checked_sub(1).map_or(0, |last| prefix_costs[last]);
        let target_cost =
            target_cost.map_or(get_cost(even_count), |target_cost| target_cost.round() as u64);
        let get_error =
            |&count: &usize| (get_cost(count).abs_diff(target_cost), count.abs_diff(even_count));
        let count = (*allowed_range.start()..=prefix_costs.len())
            .min_by_key(get_error)
            .expect("the range contains even_count");
        (self.batch_count, self.seed_sum, self.cost_sum) = (
            self.batch_count + 1.0,
            self.seed_sum + count as f64,
            self.cost_sum + get_cost(count) as f64,
        );
        self.marginal_cost_sum +=
            (get_cost(even_count) - get_cost(even_count - even_count.div_ceil(4))) as f64
                / even_count.div_ceil(4) as f64;
        self.deviation_sum += (count as f64 - mean_count).abs();
        Ok(count)
    }
}

/// Returns the range of seed counts that the next batch may have.
///
/// If a batch covers most of the graph, additional seeds barely increase its cost, so noise would
/// determine the count. The range keeps this batch and the later ones near the mean.
fn compute_allowed_counts(seed_count: usize, step_count: usize) -> RangeInclusive<usize> {
    let floor_count = seed_count / step_count;
    let ceil_count = seed_count.div_ceil(step_count);
    let later_steps = step_count - 1;
    let min_count =
        (floor_count / 4)
            .max(seed_count.saturating_sub(
                later_steps * (ceil_count + ceil_count / 4).min(MAX_REQUEST_NODES),
            ));
    min_count.max(1)
        ..=(2 * ceil_count)
            .min(seed_count - later_steps * (floor_count - floor_count / 4))
            .min(MAX_REQUEST_NODES)
}
