//! Shards the seeds among ranks, so that each rank mostly reads from the store on its host.

use bpb_sampling::random::{fold_in, shuffle};
use bpb_wire::{NodeId, SamplerInput};

use super::balance::BatchCostModel;
use crate::{Graph, Rank, Result};

/// Number of batches sampled from each shard to estimate its cost.
const PROBE_BATCH_COUNT: u64 = 3;
/// Ratio of a shard's cost to the mean above which shards are resized. A seed that moves away from
/// its store's rank costs several times as much, so a smaller imbalance is tolerated.
const MAX_COST_RATIO: f64 = 1.1;

/// Returns each rank's sorted seeds, with counts proportional to `weights`. A rank takes seeds from
/// its preferred stores first, and then from what remains of the other stores'.
pub(super) fn shard_seeds(
    graph: &Graph,
    seeds: &[NodeId],
    get_node: impl Fn(NodeId) -> NodeId,
    weights: &[f64],
) -> Vec<Vec<NodeId>> {
    let node_map = graph.node_map();
    let (owners, store_count) = graph.get_partition_owners();
    let mut seeds_by_store = vec![Vec::new(); store_count];
    for &seed in seeds.iter() {
        seeds_by_store[owners[node_map.get_partition(get_node(seed))]].push(seed)
    }
    let mut seeds_by_store = Vec::from_iter(seeds_by_store.iter().map(Vec::as_slice));

    let get_end_offset = |rank_count: usize| {
        (seeds.len() as f64
            * (weights[..rank_count].iter().sum::<f64>() / weights.iter().sum::<f64>()))
        .round() as usize
    };
    let mut shards = vec![Vec::new(); weights.len()];
    for is_local_pass in [true, false] {
        for (index, shard) in shards.iter_mut().enumerate() {
            let preferred_stores =
                Rank { index, count: weights.len() }.get_preferred_stores(store_count);
            let shard_size = get_end_offset(index + 1) - get_end_offset(index);
            for store_seeds in
                &mut seeds_by_store[if is_local_pass { preferred_stores } else { 0..store_count }]
            {
                shard.extend(
                    store_seeds
                        .split_off(..store_seeds.len().min(shard_size - shard.len()))
                        .unwrap_or_default(),
                );
            }
        }
    }
    for shard in shards.iter_mut() {
        shard.sort_unstable();
    }
    shards
}

/// Returns weights that equalize the ranks' step costs, or `None` if no shard's cost exceeds
/// `MAX_COST_RATIO` times the mean.
pub(super) fn compute_shard_weights(
    cost_model: &BatchCostModel,
    shards: &[Vec<NodeId>],
    step_count: usize,
    rng_key: u64,
) -> Result<Option<Vec<f64>>> {
    let mut estimator = cost_model.create_estimator()?;
    let mut estimate_shard_cost = |shard: &Vec<NodeId>| {
        let mut order = shard.clone();
        shuffle(&mut order, rng_key);
        let probes = (0..PROBE_BATCH_COUNT)
            .zip(order.chunks(shard.len().div_ceil(step_count).max(1)).cycle());
        let estimate_batch_cost = |(probe_index, seeds): (u64, &[NodeId])| {
            let prefix_costs = cost_model.estimate_prefix_costs(
                &mut estimator,
                &SamplerInput::new(seeds.into(), fold_in(rng_key, probe_index)),
            )?;
            Ok(prefix_costs[prefix_costs.len() - 1] as f64)
        };
        probes.map(estimate_batch_cost).sum::<Result<f64>>()
    };
    let costs = shards.iter().map(&mut estimate_shard_cost).collect::<Result<Vec<_>>>()?;
    let mean_cost = costs.iter().sum::<f64>() / costs.len() as f64;
    let is_imbalanced = costs.iter().any(|&cost| cost > MAX_COST_RATIO * mean_cost);
    Ok(is_imbalanced.then(|| costs.iter().map(|cost| (mean_cost / cost).clamp(0.5, 1.5)).collect()))
}
