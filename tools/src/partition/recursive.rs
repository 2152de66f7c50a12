//! Partitions an in-memory graph by recursive bisection.

use anyhow::Result;
use bpb_sampling::random::fold_in;

use super::bisection::{Bisection, Score};
use super::coarsen::compute_clusters;
use super::edge::Edge;
use super::graph::Graph;
use super::load::{self, TotalLoad};

/// Coarsening stops at about this many nodes.
const COARSEST_NODES: usize = 128;
/// A cluster's size limit, in average nodes. On social graphs, a lower limit cuts more edges.
const MAX_CLUSTER_NODES: f32 = 32.0;
const INITIAL_ATTEMPTS: u64 = 8;
/// The number of multilevel bisections tried at each depth. The first cuts separate stores.
const ATTEMPTS_BY_DEPTH: [u64; 3] = [4, 3, 2];

/// Returns each node's part. Parts `0..part_count / 2` form the first side, recursively.
pub fn bisect_recursively(graph: &Graph, part_count: usize) -> Result<Vec<u32>> {
    RecursiveBisector { limit: load::compute_limits(load::sum_loads(&graph.loads), part_count) }
        .divide_graph(graph, part_count, 0, 0)
}

struct RecursiveBisector {
    /// The maximum load of a final part.
    limit: TotalLoad,
}

impl RecursiveBisector {
    fn divide_graph(
        &self,
        graph: &Graph,
        part_count: usize,
        depth: usize,
        rng_key: u64,
    ) -> Result<Vec<u32>> {
        if part_count == 1 || graph.node_count() <= 1 {
            return Ok(vec![0; graph.node_count()]);
        }
        let side_part_counts = [part_count / 2, part_count - part_count / 2];
        let limits = self.compute_side_limits(load::sum_loads(&graph.loads), side_part_counts);
        let attempts = (0..ATTEMPTS_BY_DEPTH.get(depth).copied().unwrap_or(1))
            .map(|attempt| bisect_multilevel(graph, limits, fold_in(rng_key, attempt), false));
        let sides = select_best(attempts.collect::<Result<Vec<_>>>()?).1;
        let divide_side = |side: bool| {
            let rng_key = fold_in(!rng_key, side.into());
            self.divide_graph(
                &build_induced_subgraph(graph, &sides, side),
                side_part_counts[usize::from(side)],
                depth + 1,
                rng_key,
            )
        };
        let (first, second) = rayon::join(|| divide_side(false), || divide_side(true));
        let mut side_parts = [first?.into_iter(), second?.into_iter()];
        let mut next_part = |side: bool| {
            side_parts[usize::from(side)].next().expect("each node of the side has a part")
        };
        Ok(sides
            .iter()
            .map(|&side| next_part(side) + u32::from(side) * side_part_counts[0] as u32)
            .collect())
    }

    /// Returns the load limits of the two sides. A cut may use twice its proportional fraction of
    /// the remaining slack, because early cuts matter most.
    fn compute_side_limits(
        &self,
        total: TotalLoad,
        side_part_counts: [usize; 2],
    ) -> [TotalLoad; 2] {
        let part_count = (side_part_counts[0] + side_part_counts[1]) as f64;
        side_part_counts.map(|side_part_count| {
            std::array::from_fn(|kind| {
                let slack = (self.limit[kind] * part_count / total[kind].max(1.0))
                    .powf((2.0 / part_count.log2().ceil()).min(1.0));
                (total[kind] * side_part_count as f64 / part_count * slack.max(1.002)).ceil()
            })
        })
    }
}

fn select_best(attempts: impl IntoIterator<Item = (Score, Vec<bool>)>) -> (Score, Vec<bool>) {
    attempts
        .into_iter()
        .reduce(|best, next| if next.0 < best.0 { next } else { best })
        .expect("there is at least one attempt")
}

/// Bisects the contracted graph recursively, then refines that cut on `graph`.
fn bisect_multilevel(
    graph: &Graph,
    exact_limits: [TotalLoad; 2],
    rng_key: u64,
    is_coarse: bool,
) -> Result<(Score, Vec<bool>)> {
    // Coarse nodes are too heavy to balance exactly; finer levels make up the difference.
    let get_max_load =
        |kind: usize| graph.loads.iter().map(|load| f64::from(load[kind])).fold(0.0, f64::max);
    let slack: TotalLoad =
        std::array::from_fn(|kind| if is_coarse { get_max_load(kind) / 10.0 } else { 0.0 });
    let limits = exact_limits.map(|limit| std::array::from_fn(|kind| limit[kind] + slack[kind]));
    let refine = |mut bisection: Bisection<'_>| {
        bisection.refine_cut();
        (bisection.compute_score(), bisection.sides)
    };
    if graph.node_count() > COARSEST_NODES {
        let max_fraction =
            (MAX_CLUSTER_NODES / graph.node_count() as f32).min(3.0 / COARSEST_NODES as f32);
        let clusters = compute_clusters(graph, max_fraction, rng_key)?;
        if clusters.count * 10 < graph.node_count() * 9 {
            let (_, coarse_sides) = bisect_multilevel(
                &clusters.contract(graph),
                exact_limits,
                fold_in(rng_key, 0),
                true,
            )?;
            let sides =
                clusters.assignment.iter().map(|&cluster| coarse_sides[cluster as usize]).collect();
            return Ok(refine(Bisection::new(graph, sides, limits, rng_key)));
        }
    }
    Ok(select_best(
        (0..INITIAL_ATTEMPTS).map(|attempt| {
            refine(Bisection::grow_greedily(graph, limits, fold_in(rng_key, attempt)))
        }),
    ))
}

/// Returns the subgraph induced by the nodes on `side`, which keep their relative order.
fn build_induced_subgraph(graph: &Graph, sides: &[bool], side: bool) -> Graph {
    let members = Vec::from_iter((0..graph.node_count()).filter(|&node| sides[node] == side));
    let mut local_ids = vec![0; graph.node_count()];
    for (&node, local_id) in members.iter().zip(0..) {
        local_ids[node] = local_id;
    }
    let adjacency = graph.as_chunk();
    Graph::from_lists(members.iter().map(|&node| graph.loads[node]).collect(), |member, output| {
        let internal_edges = adjacency
            .get_edges(members[member])
            .iter()
            .filter(|edge| sides[edge.target as usize] == side);
        output.extend(
            internal_edges.map(|edge| Edge { target: local_ids[edge.target as usize], ..*edge }),
        );
    })
}

/// Returns the height of the lowest common ancestor of parts `a` and `b` in the bisection tree.
pub fn compute_tree_distance(part_count: u32, mut a: u32, mut b: u32) -> u32 {
    let mut span = part_count;
    let mut levels = part_count.next_power_of_two().trailing_zeros();
    while a != b && (a < span / 2) == (b < span / 2) {
        (a, b, span) = if a < span / 2 {
            (a, b, span / 2)
        } else {
            (a - span / 2, b - span / 2, span - span / 2)
        };
        levels -= 1;
    }
    if a == b { 0 } else { levels }
}
