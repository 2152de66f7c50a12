//! The dense accumulator: the probability that a batch accesses each page of a shard.
//!
//! It has arrays over all local nodes, and makes one pass over the edges' files per hop.
//! A store propagates only among its local nodes. Its replicas have stored probabilities, and
//! requests from peers reach the cache policy as access counts.

use std::ops::Range;

use bpb_core::Result;
use bpb_format::{ArrayId, Dataset};
use bpb_wire::{
    ColumnId, EdgeTypeId, Extent, Fanout, HopSamplingParams, NodeId, NodeTypeId, Role, Schema,
    Split,
};
use bytemuck::{Pod, cast_slice};

use super::propagation::{
    AccessAccumulator, compute_log_miss_probability, list_hop_params, propagate_accesses,
};
use super::seeds::{SeedCandidates, visit_seeds};
use super::step_memory::estimate_batch_bytes;
use crate::config::{EdgeIds, Workload};
use crate::storage::{
    InitialCacheState, PageLayout, ReplicaSelection, ScoredNodes, ShardAssignment, ShardIndex,
};

/// The working memory of planning: a node's probabilities of being a seed, of being in the frontier
/// and of having been visited, and its log miss probabilities as a source and as a destination.
pub(super) const BYTES_PER_NODE: u64 = size_of::<[f32; 5]>() as u64;
/// An edge with a lower probability is skipped: its contribution does not justify a CPU cache miss.
const MIN_EDGE_PROBABILITY: f32 = 1e-6;

/// The expected accesses of one batch.
pub(super) struct AccessPlan {
    /// The access probability of each page.
    pub priorities: Vec<f32>,
    /// The expected number of nodes in a batch.
    pub batch_nodes: f64,
    /// The expected number of edges in a batch.
    pub batch_edges: f64,
}

/// Estimates the priority of each page of `layout`, and the memory of a batch, for a cold start.
pub(crate) fn plan_initial_state(
    assignment: &ShardAssignment<'_>,
    index: &ShardIndex,
    layout: &PageLayout,
    workload: &Workload,
) -> Result<InitialCacheState> {
    let &ShardAssignment { dataset, partitions, replicas, .. } = assignment;
    let mut seed_probabilities = vec![0.0f32; index.row_count];
    let factor = visit_seeds(assignment, dataset.schema(), workload, |node, probability| {
        let total = &mut seed_probabilities[index.get_row(node)];
        *total += (1.0 - *total) * probability;
    })?;
    for probability in &mut seed_probabilities {
        *probability *= factor;
    }
    let replicas = replicas.read_selection()?;
    let plan = plan_accesses(
        dataset,
        partitions,
        index,
        layout,
        workload,
        &seed_probabilities,
        &replicas,
    )?;
    let batch_bytes =
        estimate_batch_bytes(dataset.schema(), workload, plan.batch_nodes, plan.batch_edges);
    Ok(InitialCacheState { priorities: plan.priorities, resident_set: None, batch_bytes })
}

impl SeedCandidates for ShardAssignment<'_> {
    fn list_id_ranges(&self, node_type: NodeTypeId) -> Vec<Range<u64>> {
        let schema = self.dataset.schema();
        self.partitions
            .iter()
            .map(|&partition| schema.partition_node_id_range(node_type, partition))
            .collect()
    }

    fn scan_degrees(
        &self,
        _node_type: NodeTypeId,
        column: ColumnId,
        mut visit: impl FnMut(f32),
    ) -> Result<()> {
        for &partition in self.partitions {
            scan_column(self.dataset, partition, column, &mut visit)?;
        }
        Ok(())
    }

    fn scan_training_nodes(
        &self,
        node_type: NodeTypeId,
        column: ColumnId,
        mut visit: impl FnMut(NodeId),
    ) -> Result<()> {
        for &partition in self.owned_partitions {
            let mut id = self.dataset.schema().partition_node_id_range(node_type, partition).start;
            scan_column(self.dataset, partition, column, |split: u8| {
                if split == Split::Train as u8 {
                    visit(NodeId(id));
                }
                id += 1;
            })?;
        }
        Ok(())
    }
}

/// Calls `visit` with the value of each row of `column` in `partition`.
fn scan_column<T: Pod>(
    dataset: &Dataset,
    partition: usize,
    column: ColumnId,
    mut visit: impl FnMut(T),
) -> Result<()> {
    dataset.scan_array(partition, ArrayId::from_node_column(dataset.schema(), column), |values| {
        for &value in cast_slice(values) {
            visit(value);
        }
        Ok(())
    })
}

/// Propagates `seed_probabilities`, one per local row, through the hops of `workload` to the pages
/// of `layout`.
pub(super) fn plan_accesses(
    dataset: &Dataset,
    partitions: &[usize],
    index: &ShardIndex,
    layout: &PageLayout,
    workload: &Workload,
    seed_probabilities: &[f32],
    replicas: &ReplicaSelection,
) -> Result<AccessPlan> {
    let schema = dataset.schema();
    let hops = list_hop_params(schema, workload)?;
    let mut accumulator = DenseAccumulator {
        dataset,
        partitions,
        index,
        layout,
        list_tables: list_adjacency_tables(schema, index, workload),
        frontier: seed_probabilities.to_vec(),
        visited: seed_probabilities.to_vec(),
        priorities: vec![0.0; layout.page_count],
        batch_edges: 0.0,
    };
    propagate_accesses(&mut accumulator, &hops)?;
    if let Some(last_hop) = hops.last() {
        accumulator.add_replicated_lists(&replicas.lists, last_hop);
    }
    let DenseAccumulator { visited, mut priorities, batch_edges, .. } = accumulator;

    for (table, scope) in list_requested_tables(schema, index, workload) {
        let node_ranges = index.get_node_ranges(table);
        let (local, replicated) = match scope {
            Extent::AllNodes => (&visited[..], &replicas.rows[node_ranges.replica_rows.clone()]),
            Extent::Seeds => (seed_probabilities, &[][..]),
        };
        let probabilities =
            local[node_ranges.rows.clone()].iter().chain(replicated.iter().map(|entry| &entry.1));
        for (row, probability) in probabilities.enumerate().take(index.tables[table].item_count) {
            priorities[layout.tables[table].locate_item(row).0 as usize] += probability;
        }
    }
    // A read fetches a page once, however many of its items it requests.
    for table in layout.tables.iter().filter(|table| table.items_per_page > 1) {
        for priority in &mut priorities[table.page_range()] {
            *priority = -(-*priority).exp_m1();
        }
    }
    let node_probabilities = visited.iter().chain(replicas.rows.iter().map(|entry| &entry.1));
    Ok(AccessPlan {
        priorities,
        batch_nodes: node_probabilities.copied().map(f64::from).sum(),
        batch_edges,
    })
}

/// Has one probability per local row, and adds the accesses to adjacency lists to their pages.
struct DenseAccumulator<'a> {
    dataset: &'a Dataset,
    partitions: &'a [usize],
    index: &'a ShardIndex,
    layout: &'a PageLayout,
    /// For each edge type, the tables that sampling a list reads.
    list_tables: Vec<Vec<usize>>,
    frontier: Vec<f32>,
    visited: Vec<f32>,
    /// The expected number of accesses to each page.
    priorities: Vec<f32>,
    batch_edges: f64,
}

impl DenseAccumulator<'_> {
    /// Records that the list with the edges `edges` is sampled with `fanout` and `probability`.
    fn add_list(
        &mut self,
        edge_type: EdgeTypeId,
        edges: Range<u64>,
        fanout: Fanout,
        probability: f32,
    ) {
        if edges.is_empty() {
            return;
        }
        let sample_size = fanout.get_sample_size(edges.end - edges.start);
        for &table in &self.list_tables[edge_type] {
            let [first_page, last_page] = [edges.start, edges.end - 1]
                .map(|edge| self.layout.tables[table].locate_item(edge as usize).0 as usize);
            let page_count = last_page + 1 - first_page;
            let page_probability = probability * (sample_size as f32 / page_count as f32).min(1.0);
            for priority in &mut self.priorities[first_page..=last_page] {
                *priority += page_probability;
            }
        }
    }

    /// Records that the replicated `lists` are sampled with `params` and their stored
    /// probabilities.
    fn add_replicated_lists(&mut self, lists: &ScoredNodes, params: &HopSamplingParams) {
        for edge_type in EdgeTypeId::range(self.list_tables.len()) {
            let locator = self.index.get_list_locator(edge_type);
            let type_lists = &lists[locator.node_ranges.replica_lists.clone()];
            for (row, &(_, probability)) in (locator.node_ranges.rows.len()..).zip(type_lists) {
                let edges = locator.offsets[row]..locator.offsets[row + 1];
                self.add_list(edge_type, edges, params.get_fanout(edge_type), probability);
            }
        }
    }
}

impl AccessAccumulator for DenseAccumulator<'_> {
    type Sums = Vec<f32>;

    fn expand_frontier(&mut self, params: &HopSamplingParams) -> Result<Vec<f32>> {
        let mut sums = vec![0.0; self.index.row_count];
        for edge_type in EdgeTypeId::range(self.list_tables.len()) {
            let locator = self.index.get_list_locator(edge_type);
            let fanout = params.get_fanout(edge_type);
            // Each destination's probability is replaced by the log miss probability of its edges.
            let mut values = self.frontier[locator.node_ranges.rows.clone()].to_vec();
            for (row, value) in values.iter_mut().enumerate().filter(|(_, value)| **value > 0.0) {
                let edges = locator.offsets[row]..locator.offsets[row + 1];
                let degree = edges.end - edges.start;
                self.add_list(edge_type, edges, fanout, *value);
                self.batch_edges += f64::from(*value) * fanout.get_sample_size(degree) as f64;
                *value = compute_log_miss_probability(*value, fanout, degree.max(1));
            }
            sum_by_source(
                self.dataset,
                self.partitions,
                self.index,
                edge_type,
                &values,
                &mut sums,
            )?;
        }
        Ok(sums)
    }

    fn advance_frontier(&mut self, mut sums: Vec<f32>, discover: impl Fn(f32, &mut f32) -> f32) {
        for (value, visited) in sums.iter_mut().zip(&mut self.visited) {
            *value = discover(*value, visited);
        }
        self.frontier = sums;
    }
}

/// Returns, for each edge type, the tables that `workload` reads to sample a list.
fn list_adjacency_tables(
    schema: &Schema,
    index: &ShardIndex,
    workload: &Workload,
) -> Vec<Vec<usize>> {
    let roles = [Role::Time, Role::Weight]
        .into_iter()
        .chain((workload.edge_ids == EdgeIds::Expected).then_some(Role::Id));
    let list_tables = |edge_type| {
        let attribute_tables =
            roles.clone().filter_map(|role| index.find_edge_table(edge_type, role));
        [ShardIndex::get_sources_table(edge_type)].into_iter().chain(attribute_tables).collect()
    };
    schema.edge_type_ids().map(list_tables).collect()
}

/// Returns the table and the scope of each node column that `workload` reads.
pub(super) fn list_requested_tables(
    schema: &Schema,
    index: &ShardIndex,
    workload: &Workload,
) -> Vec<(usize, Extent)> {
    let list_tables = |node_type| {
        workload.columns.iter().filter_map(move |&(role, scope)| {
            Some((index.get_column_table(schema.find_node_column(node_type, role)?.0), scope))
        })
    };
    schema.node_type_ids().flat_map(list_tables).collect()
}

/// For each edge of `edge_type`, adds `weights[destination]` to `sums[source]`, both by row.
fn sum_by_source(
    dataset: &Dataset,
    partitions: &[usize],
    index: &ShardIndex,
    edge_type: EdgeTypeId,
    weights: &[f32],
    sums: &mut [f32],
) -> Result<()> {
    let schema = dataset.schema();
    let offsets = index.get_list_locator(edge_type).offsets;
    let base = schema.node_id_range(schema.edge_types[edge_type].source).start;
    let id_bytes = schema.id_bytes;
    let mut row = 0;
    let mut position = 0;
    for &partition in partitions {
        dataset.scan_array(partition, ArrayId::Sources(edge_type), |mut bytes| {
            while !bytes.is_empty() {
                row += offsets[row + 1..].iter().take_while(|&&end| end <= position).count();
                let list = bytes
                    .split_off(..bytes.len().min((offsets[row + 1] - position) as usize * id_bytes))
                    .unwrap_or_default();
                position += (list.len() / id_bytes) as u64;
                let mut add_source = |source: u64| {
                    if let Some(source) = index.find_row(NodeId(base + source)) {
                        sums[source] += weights[row];
                    }
                };
                match id_bytes {
                    _ if weights[row] < MIN_EDGE_PROBABILITY => {}
                    4 => {
                        for &source in cast_slice::<_, u32>(list).iter() {
                            add_source(source.into());
                        }
                    }
                    _ => {
                        for &source in cast_slice::<_, u64>(list).iter() {
                            add_source(source);
                        }
                    }
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}
