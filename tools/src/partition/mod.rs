//! Implements a multilevel graph partitioner that streams the edges from disk.
//!
//! Label propagation grows small clusters, and the contracted graph is written back to disk,
//! until it fits in memory. That graph is partitioned by recursive bisection, and the partitions
//! are projected back through the levels and refined at each. Only per-node arrays stay in memory,
//! and the result depends on the graph alone.

mod accumulator;
mod bisection;
mod coarsen;
mod edge;
mod graph;
mod load;
mod placement;
mod recursive;
mod refine;
mod stores;

use anyhow::Result;
use bpb_sampling::random::fold_in;
use bpb_tabular::progress::Progress;

use coarsen::{Clusters, compute_clusters};
use edge::Edge;
pub use graph::{EdgeStorage, Graph};
pub use placement::place_partitions;
pub use stores::{StoreGroups, group_partitions};

use crate::spill::{Workspace, group_by_key};

/// A graph is loaded into memory once its node count plus its edge entries are at most this.
pub const MAX_IN_MEMORY_ITEMS: u64 = 1 << 19;
/// On streamed levels, a cluster is limited to `1 / CLUSTERS_PER_PARTITION` of a partition.
const CLUSTERS_PER_PARTITION: usize = 32;

/// The new order of the nodes: by partition, and by cluster within a partition.
pub struct NodeOrdering {
    /// The input index of each node, indexed by new id.
    pub order: Vec<u32>,
    /// The first new id of each partition, followed by the node count.
    pub partition_starts: Vec<u64>,
}

/// Divides `graph` into `partition_count` partitions and orders its nodes. If `assignment` has
/// each node's partition, only the order within the partitions is computed.
pub fn partition_graph(
    graph: Graph,
    partition_count: usize,
    assignment: Option<Vec<u32>>,
    workspace: Workspace<'_>,
) -> Result<NodeOrdering> {
    let progress = Progress::new("partitioning", 4 * graph.entry_count());
    let work = graph.entry_count();
    let mut max_cluster_fraction = 1.0 / (partition_count * CLUSTERS_PER_PARTITION) as f32;
    let mut graph = graph;
    let mut finer_levels = Vec::<(Graph, Clusters)>::new();
    // The last clusters are not contracted: they only order the nodes.
    let last_clusters = loop {
        let clusters = compute_clusters(&graph, max_cluster_fraction, finer_levels.len() as u64)?;
        progress.advance(work >> finer_levels.len().min(63));
        let item_count = graph.entry_count() + graph.node_count() as u64;
        let is_stalled = clusters.count * 4 > graph.node_count() * 3;
        if assignment.is_some()
            || item_count <= MAX_IN_MEMORY_ITEMS
            || (is_stalled && graph.node_count() as u64 <= MAX_IN_MEMORY_ITEMS / 8)
        {
            break clusters;
        }
        if is_stalled {
            max_cluster_fraction *= 2.0;
        }
        let coarse = clusters.contract_spilled(&graph, workspace)?;
        finer_levels.push((std::mem::replace(&mut graph, coarse), clusters));
    };

    let mut node_partitions = match assignment {
        Some(assignment) => assignment,
        None => {
            let mut node_partitions =
                recursive::bisect_recursively(&load_sparsified(&graph)?, partition_count)?;
            refine::refine_partitions(&graph, &mut node_partitions, partition_count)?;
            node_partitions
        }
    };
    progress.advance(work);
    let mut order = group_by_key(
        &last_clusters.assignment,
        last_clusters.count,
        |&cluster| cluster as usize,
        |node, _| node as u32,
    )
    .1;
    drop((graph, last_clusters));
    while let Some((graph, clusters)) = finer_levels.pop() {
        node_partitions =
            clusters.assignment.iter().map(|&cluster| node_partitions[cluster as usize]).collect();
        refine::refine_partitions(&graph, &mut node_partitions, partition_count)?;
        progress.advance(work >> finer_levels.len().min(63));
        drop(graph);
        let cluster_positions = invert_permutation(&order);
        order = group_by_key(
            &clusters.assignment,
            clusters.count,
            |&cluster| cluster_positions[cluster as usize] as usize,
            |node, _| node as u32,
        )
        .1;
    }
    let (starts, order) = group_by_key(
        &order,
        partition_count,
        |&node| node_partitions[node as usize] as usize,
        |_, &node| node,
    );
    Ok(NodeOrdering {
        order,
        partition_starts: starts.into_iter().map(|start| start as u64).collect(),
    })
}

/// Returns the position of each item in the permutation `order`.
pub fn invert_permutation(order: &[u32]) -> Vec<u32> {
    let mut positions = vec![0; order.len()];
    for (&item, position) in order.iter().zip(0..) {
        positions[item as usize] = position;
    }
    positions
}

/// Returns an in-memory copy of `graph` within [`MAX_IN_MEMORY_ITEMS`]. If the graph is too dense,
/// an edge lighter than a threshold is kept with probability `weight / threshold` and raised to
/// the threshold, which preserves the expected weight of every cut.
fn load_sparsified(graph: &Graph) -> Result<Graph> {
    let mut threshold = 1u64;
    'retry: loop {
        let mut offsets = vec![0];
        let mut edges = Vec::new();
        for nodes in graph.split_nodes(1 << 16) {
            let chunk = graph.read_chunk(nodes.clone())?;
            for node in nodes {
                edges.extend(chunk.get_edges(node).iter().filter_map(|edge| {
                    let a = node as u64;
                    let b = u64::from(edge.target);
                    let is_kept = fold_in(a.min(b), a.max(b)) % threshold < edge.weight.into();
                    is_kept.then(|| Edge {
                        weight: edge.weight.max(threshold.try_into().unwrap_or(u32::MAX)),
                        ..*edge
                    })
                }));
                offsets.push(edges.len() as u64);
            }
            if edges.len() as u64 > MAX_IN_MEMORY_ITEMS {
                threshold *= 2;
                continue 'retry;
            }
        }
        return Ok(Graph {
            loads: graph.loads.clone(),
            offsets,
            edges: EdgeStorage::Memory(edges),
        });
    }
}
