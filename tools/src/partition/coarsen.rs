//! Coarsens a graph: grows small clusters by label propagation, and contracts each to a node.

use anyhow::Result;
use bpb_sampling::random::fold_in;
use bpb_tabular::parallel::map_in_order;
use rayon::prelude::*;

use super::accumulator::WeightAccumulator;
use super::edge::Edge;
use super::graph::{EdgeStorage, Graph};
use super::load::{self, Load};
use crate::spill::{Buckets, Runs, Spool, Workspace, group_by_key};

const MAX_SWEEPS: u64 = 5;
/// The number of a node's first neighbors that choose its cluster. More barely help a hub.
const MAX_NEIGHBORS: usize = 512;
const NO_LABEL: u32 = u32::MAX;

/// A clustering, in which clusters are numbered in the order of their first nodes.
pub struct Clusters {
    /// The cluster of each node.
    pub assignment: Vec<u32>,
    /// The number of clusters.
    pub count: usize,
}

struct LabelPropagation {
    /// Each node's label, which is the index of the node that started its cluster.
    labels: Vec<u32>,
    sizes: Vec<f32>,
    /// Whether each node has neither joined a cluster nor been joined.
    is_singleton: Vec<bool>,
    /// For a singleton that fits in no neighboring cluster, the most strongly connected one.
    preferred_labels: Vec<u32>,
    move_count: usize,
}

enum Proposal {
    Join { label: u32, was_singleton: bool },
    Prefer(u32),
}

impl LabelPropagation {
    fn move_node(&mut self, node: usize, label: u32, size: f32) {
        self.sizes[self.labels[node] as usize] -= size;
        self.sizes[label as usize] += size;
        self.labels[node] = label;
        (self.is_singleton[node], self.is_singleton[label as usize]) = (false, false);
        self.move_count += 1;
    }
}

/// Computes clusters of at most `max_fraction` of the graph's load each. `rng_key` breaks ties.
pub fn compute_clusters(graph: &Graph, max_fraction: f32, rng_key: u64) -> Result<Clusters> {
    let node_count = graph.node_count();
    let total = load::sum_loads(&graph.loads);
    // A size is the mean fraction of each kind of load, scaled so that the cluster limit is 1.
    let constraint_count = total.iter().filter(|&&total| total > 0.0).count() as f32;
    let scale = total.map(|total| {
        if total > 0.0 { 1.0 / (total as f32 * constraint_count * max_fraction) } else { 0.0 }
    });
    let size = |node: usize| {
        graph.loads[node].iter().zip(scale).map(|(load, scale)| load * scale).sum::<f32>()
    };
    let mut state = LabelPropagation {
        labels: (0..node_count as u32).collect(),
        sizes: (0..node_count).map(size).collect(),
        is_singleton: vec![true; node_count],
        preferred_labels: vec![NO_LABEL; node_count],
        move_count: 0,
    };

    for sweep in 0..MAX_SWEEPS {
        let rng_key = fold_in(rng_key, sweep);
        let propose = |state: &LabelPropagation,
                       node: usize,
                       edges: &[Edge],
                       accumulator: &mut WeightAccumulator| {
            let current_label = state.labels[node];
            let available_size = 1.0 - size(node);
            let sums =
                accumulator.sum_by_label(&edges[..edges.len().min(MAX_NEIGHBORS)], &state.labels);
            let salt = fold_in(rng_key, node as u64) as u32;
            let mut best = current_label;
            let mut best_score = 0;
            for sum in sums {
                let tie_breaker = if sum.target == current_label {
                    u32::MAX
                } else {
                    (sum.target ^ salt).wrapping_mul(0x9E37_79B9)
                };
                let score = u64::from(sum.weight) << 32 | u64::from(tie_breaker);
                if score > best_score
                    && (sum.target == current_label
                        || state.sizes[sum.target as usize] <= available_size)
                {
                    (best, best_score) = (sum.target, score);
                }
            }
            match (best == current_label, state.is_singleton[node]) {
                (false, was_singleton) => Some(Proposal::Join { label: best, was_singleton }),
                (true, true) => {
                    sums.iter().max_by_key(|sum| sum.weight).map(|sum| Proposal::Prefer(sum.target))
                }
                (true, false) => None,
            }
        };
        state.move_count = 0;
        graph.run_sweep(&mut state, propose, |state, node, proposal| match proposal {
            Proposal::Prefer(label) => state.preferred_labels[node] = label,
            // A node that has just been joined stays, or two neighbors would swap clusters.
            Proposal::Join { label, was_singleton } => {
                let cluster_size = state.sizes[label as usize];
                let size = size(node);
                if was_singleton == state.is_singleton[node]
                    && cluster_size > 0.0
                    && cluster_size + size <= 1.0
                {
                    state.move_node(node, label, size);
                }
            }
        })?;
        if state.move_count * 50 < node_count {
            break;
        }
    }

    // Isolated nodes, and the leaves of a hub whose cluster is full, would stay singletons at every
    // level. If they are over a third of the nodes, those with the same preferred label are merged.
    if state.is_singleton.iter().filter(|&&is_singleton| is_singleton).count() * 3 > node_count {
        let mut open_clusters = vec![NO_LABEL; node_count + 1];
        for node in 0..node_count {
            if state.is_singleton[node] {
                let label =
                    &mut open_clusters[node_count.min(state.preferred_labels[node] as usize)];
                match state.sizes.get(*label as usize) {
                    Some(cluster_size) if cluster_size + size(node) <= 1.0 => {
                        state.move_node(node, *label, size(node))
                    }
                    _ => *label = node as u32,
                }
            }
        }
    }

    let LabelPropagation { labels: mut assignment, preferred_labels: mut dense_ids, .. } = state;
    dense_ids.fill(NO_LABEL);
    let mut count = 0;
    for label in &mut assignment {
        let dense_id = &mut dense_ids[*label as usize];
        if *dense_id == NO_LABEL {
            *dense_id = count as u32;
            count += 1;
        }
        *label = *dense_id;
    }
    Ok(Clusters { assignment, count })
}

impl Clusters {
    fn sum_loads(&self, graph: &Graph) -> Vec<Load> {
        let mut loads = vec![[0.0; 3]; self.count];
        for (&cluster, load) in self.assignment.iter().zip(&graph.loads) {
            for (sum, load) in loads[cluster as usize].iter_mut().zip(load) {
                *sum += load;
            }
        }
        loads
    }

    /// Returns the `edges` that leave the cluster of `node`, with clusters as their targets.
    fn iter_external_edges<'a>(
        &'a self,
        node: usize,
        edges: &'a [Edge],
    ) -> impl Iterator<Item = Edge> + 'a {
        let cluster = self.assignment[node];
        edges
            .iter()
            .map(|edge| Edge { target: self.assignment[edge.target as usize], ..*edge })
            .filter(move |edge| edge.target != cluster)
    }

    /// Contracts each cluster of the in-memory `graph` to one node.
    pub fn contract(&self, graph: &Graph) -> Graph {
        let (starts, members) =
            group_by_key(&self.assignment, self.count, |&cluster| cluster as usize, |node, _| node);
        let adjacency = graph.as_chunk();
        let mut accumulator = WeightAccumulator::default();
        Graph::from_lists(self.sum_loads(graph), |cluster, output| {
            let members = &members[starts[cluster]..starts[cluster + 1]];
            let max_labels =
                self.count.min(members.iter().map(|&node| graph.get_degree(node)).sum());
            output.extend_from_slice(
                accumulator.sum_weights(
                    max_labels,
                    members.iter().flat_map(|&node| {
                        self.iter_external_edges(node, adjacency.get_edges(node))
                    }),
                ),
            );
        })
    }

    /// Contracts each cluster of `graph` to one node, and writes the edges to a scratch file.
    pub fn contract_spilled(&self, graph: &Graph, workspace: Workspace<'_>) -> Result<Graph> {
        /// A cluster, then the target and weight of an edge that leaves it.
        type Record = [u32; 3];
        let chunk_len = workspace.get_chunk_len(size_of::<Record>());
        let mut degrees = vec![0; self.count];
        for (node, &cluster) in self.assignment.iter().enumerate() {
            degrees[cluster as usize] += graph.get_degree(node);
        }
        let buckets = Buckets::new(&[0, self.count as u64], chunk_len, |cluster| degrees[cluster])?;
        drop(degrees);

        let runs = Runs::new(workspace.scratch_directory, &buckets, size_of::<Record>())?;
        graph.split_nodes(chunk_len as u64).into_par_iter().try_for_each(|nodes| {
            let adjacency = graph.read_chunk(nodes.clone())?;
            let mut accumulator = WeightAccumulator::default();
            let mut records = Vec::<Record>::new();
            let mut bucket_indices = Vec::new();
            for node in nodes.clone() {
                let cluster = self.assignment[node];
                let edges = adjacency.get_edges(node);
                let sums = accumulator.sum_weights(
                    edges.len().min(self.count),
                    self.iter_external_edges(node, edges),
                );
                records.extend(sums.iter().map(|sum| [cluster, sum.target, sum.weight]));
                bucket_indices.resize(records.len(), buckets.get_bucket_index(cluster) as u16);
            }
            drop(adjacency);
            runs.write_run(nodes.start, &records, &bucket_indices)
        })?;

        let mut offsets = Vec::with_capacity(self.count + 1);
        let mut edges = Spool::new(workspace.scratch_directory)?;
        offsets.push(0);
        let merge = |bucket| {
            let clusters = buckets.get_node_range(bucket);
            let edge = |_, &[_, target, weight]: &Record| Edge { target, weight };
            let (starts, edges) = group_by_key(
                &runs.read_bucket(bucket)?,
                clusters.len(),
                |record| record[0] as usize - clusters.start,
                edge,
            );
            let mut accumulator = WeightAccumulator::default();
            let mut end_offsets = Vec::new();
            let mut merged = Vec::new();
            for list in starts.windows(2).map(|bounds| &edges[bounds[0]..bounds[1]]) {
                merged.extend_from_slice(
                    accumulator.sum_weights(list.len().min(self.count), list.iter().copied()),
                );
                end_offsets.push(merged.len());
            }
            Ok((end_offsets, merged))
        };
        map_in_order(0..buckets.len(), merge, |(end_offsets, merged)| {
            offsets.extend(end_offsets.iter().map(|end| (edges.len() + end) as u64));
            edges.append(&merged)
        })?;
        Ok(Graph { loads: self.sum_loads(graph), offsets, edges: EdgeStorage::Spilled(edges) })
    }
}
