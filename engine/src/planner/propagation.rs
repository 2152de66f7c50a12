//! The propagation of access probabilities from the seeds through the hops, as in SALIENT++.

use bpb_core::Result;
use bpb_wire::{Fanout, HopSamplingParams, Schema};

use crate::config::Workload;

/// The per-node state of an estimate: the probability that the latest hop was the first to reach a
/// node, which makes it part of the frontier, and the probability that any hop so far reached it.
pub(super) trait AccessAccumulator {
    /// The per-node sums of one hop.
    type Sums;

    /// Records that a hop with `params` expands the frontier, and sums
    /// [`compute_log_miss_probability`] over the frontier's edges by source.
    fn expand_frontier(&mut self, params: &HopSamplingParams) -> Result<Self::Sums>;

    /// Replaces the frontier. `discover` takes a node's sum and its visit probability, which it
    /// updates, and returns the node's probability in the new frontier.
    fn advance_frontier(&mut self, sums: Self::Sums, discover: impl Fn(f32, &mut f32) -> f32);
}

/// Returns the parameters of each hop of `workload`. Fails if they do not match `schema`.
pub(super) fn list_hop_params(
    schema: &Schema,
    workload: &Workload,
) -> Result<Vec<HopSamplingParams>> {
    let options = workload.task_options.resolve_sampling_options(schema, workload.fanouts.len())?;
    let create_params = |(hop, &fanout)| HopSamplingParams {
        options: options.select_hop(hop),
        ..HopSamplingParams::new(fanout, 0)
    };
    Ok(workload.fanouts.iter().enumerate().map(create_params).collect())
}

/// Propagates the seeds in `accumulator` through `hops`. As in the sampler, a hop expands only the
/// nodes that the previous one reached first.
pub(super) fn propagate_accesses(
    accumulator: &mut impl AccessAccumulator,
    hops: &[HopSamplingParams],
) -> Result<()> {
    for params in hops {
        let sums = accumulator.expand_frontier(params)?;
        accumulator.advance_frontier(sums, |log_miss, visit_probability| {
            let discovery_probability = -(-log_miss).exp_m1() * (1.0 - *visit_probability);
            *visit_probability += discovery_probability;
            discovery_probability
        });
    }
    Ok(())
}

/// Returns `-ln(1 - p)`, where `p` is the probability that a hop samples one given edge of a node
/// that it expands with `probability`. These values add up over the edges from one neighbor.
pub(super) fn compute_log_miss_probability(probability: f32, fanout: Fanout, degree: u64) -> f32 {
    -(-(probability * fanout.get_sample_size(degree) as f32 / degree as f32).min(0.999_999)).ln_1p()
}
