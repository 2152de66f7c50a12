//! A greedy knapsack over rows and adjacency lists, ranked by value per byte as in DUCATI. It
//! selects both a store's boundary replicas and the contents of a device's caches.

use bpb_wire::NodeId;

use crate::storage::ReplicaSelection;

/// A node's row or adjacency list that may be selected.
#[derive(Clone, Copy)]
pub struct ReplicaCandidate {
    /// The node that the row or list belongs to.
    pub node: NodeId,
    /// The probability that a batch accesses the row or list.
    pub access_probability: f32,
    /// The expected saving from selecting it, divided by `bytes`.
    pub value_per_byte: f32,
    /// The space that it occupies.
    pub bytes: u64,
    /// Whether it is an adjacency list. Otherwise it is a row.
    pub is_list: bool,
}

/// Selects `candidates` by descending value per byte, within `budget_bytes`. The total value is
/// below the optimum by less than the value of one candidate.
pub fn select_candidates(
    mut candidates: Vec<ReplicaCandidate>,
    mut budget_bytes: u64,
) -> ReplicaSelection {
    candidates.sort_unstable_by(|a, b| {
        b.value_per_byte.total_cmp(&a.value_per_byte).then(a.node.cmp(&b.node))
    });
    let mut selection = ReplicaSelection::default();
    for ReplicaCandidate { node, access_probability, bytes, is_list, .. } in candidates {
        if let Some(remaining_bytes) = budget_bytes.checked_sub(bytes) {
            budget_bytes = remaining_bytes;
            if is_list { &mut selection.lists } else { &mut selection.rows }
                .push((node, access_probability));
        }
    }
    selection.rows.sort_unstable_by_key(|&(node, _)| node);
    selection.lists.sort_unstable_by_key(|&(node, _)| node);
    selection
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::ScoredNodes;
    use bpb_sampling::random::uniform_index;

    fn compute_total_value(candidate: &ReplicaCandidate) -> f64 {
        f64::from(candidate.value_per_byte) * candidate.bytes as f64
    }

    /// Returns the optimal total value for every budget, by dynamic programming.
    fn solve_knapsack(candidates: &[ReplicaCandidate]) -> Vec<f64> {
        let mut best =
            vec![
                0.0f64;
                candidates.iter().map(|candidate| candidate.bytes as usize).sum::<usize>() + 1
            ];
        for candidate in candidates {
            for bytes in (candidate.bytes as usize..best.len()).rev() {
                best[bytes] = best[bytes]
                    .max(best[bytes - candidate.bytes as usize] + compute_total_value(candidate));
            }
        }
        best
    }

    #[test]
    fn greedy_selection_is_within_five_percent_of_optimum() {
        for (rng_key, list_cost) in (0..).zip([0.01, 0.1, 0.5, 1.0, 3.0, 20.0, 100.0]) {
            // Degrees have a heavy tail, and a node's access probability grows with its degree.
            let candidates = Vec::from_iter((0..400).map(|index| {
                let node = index / 2;
                let is_list = index % 2 == 1;
                let degree = 600 / (1 + uniform_index(rng_key, node, 200));
                let access_probability =
                    (degree * (1 + uniform_index(rng_key, 1000 + index, 50))) as f32 / 30_000.0;
                let (bytes, cost) = if is_list { (4 + degree, list_cost) } else { (25, 1.0) };
                ReplicaCandidate {
                    node: NodeId(node),
                    access_probability,
                    value_per_byte: access_probability * cost / bytes as f32,
                    bytes,
                    is_list,
                }
            }));
            let best = solve_knapsack(&candidates);
            for percent in [10, 20, 35, 50, 80, 100] {
                let budget = (best.len() - 1) * percent / 100;
                let ReplicaSelection { rows, lists } =
                    select_candidates(candidates.clone(), budget as u64);
                let to_indices = |selected: ScoredNodes, kind| {
                    selected.into_iter().map(move |entry| 2 * entry.0.0 as usize + kind)
                };
                let selected = Vec::from_iter(
                    to_indices(rows, 0).chain(to_indices(lists, 1)).map(|index| candidates[index]),
                );
                assert!(
                    selected.iter().map(|candidate| candidate.bytes).sum::<u64>() <= budget as u64
                );
                let ratio = selected.iter().map(compute_total_value).sum::<f64>() / best[budget];
                assert!(ratio >= 0.95, "{ratio} with a list cost of {list_cost} and {percent}%");
            }
        }
    }
}
