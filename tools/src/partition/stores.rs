//! Assigns partitions to stores, by partitioning the graph whose nodes are the partitions.

use anyhow::Result;
use bpb_wire::{Schema, Split};

use super::edge::Edge;
use super::graph::Graph;
use super::recursive;

/// Up to this imbalance, a lower edge cut is preferred to a better balance.
const TOLERATED_IMBALANCE: f64 = 1.04;

/// An assignment of partitions to stores, with its edge counts.
pub struct StoreGroups {
    /// The partitions of each store.
    pub partitions: Vec<Vec<usize>>,
    /// The number of incoming edges of each store.
    pub edge_counts: Vec<u64>,
    /// The number of each store's incoming edges whose source is on another store.
    pub cut_edge_counts: Vec<u64>,
}

impl StoreGroups {
    /// Counts the edges of the assignment in which store `i` has `partitions[i]`.
    pub fn new(schema: &Schema, partitions: Vec<Vec<usize>>) -> Self {
        let edge_counts = sum_partition_edge_counts(schema);
        let edges: Vec<u64> = partitions
            .iter()
            .map(|store_partitions| {
                store_partitions.iter().flat_map(|&partition| &edge_counts[partition]).sum()
            })
            .collect();
        let count_internal_edges = |store_partitions: &Vec<usize>| {
            store_partitions
                .iter()
                .flat_map(|&a| store_partitions.iter().map(move |&b| (a, b)))
                .map(|(a, b)| edge_counts[a][b])
                .sum::<u64>()
        };
        let cut_edges = partitions
            .iter()
            .zip(&edges)
            .map(|(store_partitions, edges)| edges - count_internal_edges(store_partitions))
            .collect();
        Self { partitions, edge_counts: edges, cut_edge_counts: cut_edges }
    }

    fn count_edges(&self) -> f64 {
        self.edge_counts.iter().sum::<u64>().max(1) as f64
    }

    /// Returns the fraction of edges whose endpoints are on different stores.
    pub fn compute_edge_cut(&self) -> f64 {
        self.cut_edge_counts.iter().sum::<u64>() as f64 / self.count_edges()
    }

    /// Returns the maximum number of incoming edges of a store, divided by the mean.
    pub fn compute_imbalance(&self) -> f64 {
        (self.edge_counts.iter().copied().max().unwrap_or(0) as f64 * self.edge_counts.len() as f64
            / self.count_edges())
        .max(1.0)
    }
}

/// Returns the number of edges between each pair of partitions, summed over all edge types.
fn sum_partition_edge_counts(schema: &Schema) -> Vec<Vec<u64>> {
    let count_edges = |a: usize, b: usize| {
        schema.edge_types.iter().map(|edges| edges.partition_edge_counts[a][b]).sum()
    };
    (0..schema.partition_count)
        .map(|a| (0..schema.partition_count).map(|b| count_edges(a, b)).collect())
        .collect()
}

/// Divides the partitions of `schema` into `store_count` balanced groups with a low edge cut.
pub fn group_partitions(schema: &Schema, store_count: usize) -> Result<StoreGroups> {
    let edge_counts = sum_partition_edge_counts(schema);
    let load = |partition: usize| {
        let types = schema.node_types.iter();
        let nodes = types.clone().map(|nodes| nodes.partition_node_count(partition)).sum();
        let seeds =
            types.map(|nodes| nodes.partition_split_counts[partition][Split::Train.index()]).sum();
        [edge_counts[partition].iter().sum(), nodes, seeds].map(|count: u64| count as f32)
    };
    let weight_unit =
        edge_counts.iter().flatten().max().map_or(1, |max_count| max_count / (1 << 30) + 1);
    let graph = Graph::from_lists((0..schema.partition_count).map(load).collect(), |a, output| {
        let edge = |b: usize| Edge {
            target: b as u32,
            weight: (edge_counts[a][b] + edge_counts[b][a]).div_ceil(weight_unit) as u32,
        };
        output.extend(
            (0..schema.partition_count)
                .filter(|&b| b != a)
                .map(edge)
                .filter(|edge| edge.weight > 0),
        );
    });
    let groups = |assignment: Vec<u32>| {
        let list_partitions = |store| {
            (0..schema.partition_count)
                .filter(|&partition| assignment[partition] as usize == store)
                .collect()
        };
        StoreGroups::new(schema, (0..store_count).map(list_partitions).collect())
    };
    // Partitions come from recursive bisection, so contiguous ranges are often the best grouping.
    let contiguous = groups(
        (0..schema.partition_count)
            .map(|partition| (partition * store_count / schema.partition_count) as u32)
            .collect(),
    );
    if store_count >= schema.partition_count {
        return Ok(contiguous);
    }
    let bisected = groups(recursive::bisect_recursively(&graph, store_count)?);
    let score = |groups: &StoreGroups| {
        (groups.compute_imbalance().max(TOLERATED_IMBALANCE), groups.compute_edge_cut())
    };
    Ok(if score(&bisected) < score(&contiguous) { bisected } else { contiguous })
}
