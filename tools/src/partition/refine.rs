//! Refines partitions by moving single nodes, in sweeps over the edges.
//!
//! An edge costs its weight times the distance between its endpoints' partitions in the bisection
//! tree. Stores get adjacent partitions, so this lowers the cut for any number of stores.

use anyhow::Result;

use super::accumulator::WeightAccumulator;
use super::edge::Edge;
use super::graph::Graph;
use super::load::{self, TotalLoad};
use super::recursive::compute_tree_distance;

const MAX_SWEEPS: usize = 4;
/// While a partition has too many edges, extra sweeps let nodes leave it at these cost increases,
/// as fractions of the maximum cost of a move.
const REBALANCE_LOSSES: [f64; 4] = [0.02, 0.1, 0.3, 1.0];

struct RefinementState<'a> {
    assignment: &'a mut [u32],
    loads: Vec<TotalLoad>,
    limit: TotalLoad,
    move_count: usize,
}

impl RefinementState<'_> {
    fn is_overloaded(&self, partition: u32) -> bool {
        self.loads[partition as usize][0] > self.limit[0]
    }

    /// Returns whether `load` fits in `partition`. If `is_rebalancing`, which means that the move
    /// relieves an overloaded partition, only the limit on edges applies.
    fn has_capacity(&self, partition: u32, load: load::Load, is_rebalancing: bool) -> bool {
        let new_load = load::add_load(self.loads[partition as usize], load);
        (0..if is_rebalancing { 1 } else { 3 })
            .all(|kind| load[kind] == 0.0 || new_load[kind] <= self.limit[kind])
    }
}

/// Rebalances `assignment`, which has each node's partition below `partition_count`, and lowers
/// its cut.
pub fn refine_partitions(
    graph: &Graph,
    assignment: &mut [u32],
    partition_count: usize,
) -> Result<()> {
    let mut loads = vec![[0.0; 3]; partition_count];
    for (&partition, &load) in assignment.iter().zip(&graph.loads) {
        loads[partition as usize] = load::add_load(loads[partition as usize], load)
    }
    let mut state = RefinementState {
        assignment,
        loads,
        limit: load::compute_limits(load::sum_loads(&graph.loads), partition_count),
        move_count: 0,
    };
    let partitions = 0..partition_count as u32;
    let distances = Vec::from_iter(partitions.clone().flat_map(|a| {
        partitions.clone().map(move |b| compute_tree_distance(partition_count as u32, a, b) as u8)
    }));
    let max_distance = f64::from(distances.iter().copied().max().unwrap_or(0));

    // With a `loss`, only nodes of overloaded partitions move.
    let sweep = |state: &mut RefinementState<'_>, loss: Option<f64>| {
        let propose = |state: &RefinementState<'_>,
                       node: usize,
                       edges: &[Edge],
                       accumulator: &mut WeightAccumulator| {
            let current_partition = state.assignment[node];
            let load = graph.loads[node];
            let mut total_weight = 0;
            let mut internal_weight = 0;
            for edge in edges {
                total_weight += u64::from(edge.weight);
                internal_weight += u64::from(edge.weight)
                    * u64::from(state.assignment[edge.target as usize] == current_partition);
            }
            // No move lowers the cost of a node with half of its edge weight in its own partition.
            if if loss.is_some() {
                !state.is_overloaded(current_partition) || load[0] == 0.0
            } else {
                2 * internal_weight >= total_weight
            } {
                return None;
            }
            let sums = accumulator.sum_by_label(edges, state.assignment);
            let cost = |partition: u32| {
                let distances = &distances[partition as usize * partition_count..];
                sums.iter()
                    .map(|sum| u64::from(sum.weight) * u64::from(distances[sum.target as usize]))
                    .sum::<u64>()
            };
            let max_weight = sums.iter().map(|sum| sum.weight).max().unwrap_or(0);
            let adjacent =
                sums.iter().filter(|sum| sum.weight >= max_weight / 4).map(|sum| sum.target);
            let fallback = partitions.clone().take(loss.map_or(0, |_| partition_count));
            let candidates = adjacent.chain(fallback).filter(|&partition| {
                partition != current_partition
                    && state.has_capacity(partition, load, loss.is_some())
            });
            let (new_cost, partition) =
                candidates.map(|partition| (cost(partition), partition)).min()?;
            let max_cost = cost(current_partition) as f64
                + loss.map_or(0.0, |loss| loss * max_distance * total_weight as f64 + 1.0);
            ((new_cost as f64) < max_cost).then_some(partition)
        };
        state.move_count = 0;
        graph.run_sweep(state, propose, |state, node, partition| {
            let current_partition = state.assignment[node];
            let load = graph.loads[node];
            if state.has_capacity(partition, load, loss.is_some())
                && (loss.is_none() || state.is_overloaded(current_partition))
            {
                state.loads[current_partition as usize] =
                    load::subtract_load(state.loads[current_partition as usize], load);
                state.loads[partition as usize] =
                    load::add_load(state.loads[partition as usize], load);
                state.assignment[node] = partition;
                state.move_count += 1;
            }
        })
    };

    for loss in REBALANCE_LOSSES {
        if partitions.clone().any(|partition| state.is_overloaded(partition)) {
            sweep(&mut state, Some(loss))?;
        }
    }
    for _ in 0..MAX_SWEEPS {
        sweep(&mut state, None)?;
        if state.move_count * 1000 < graph.node_count() {
            break;
        }
    }
    Ok(())
}
