//! Choosing what each tier holds: DUCATI's allocation between rows and adjacency lists, by the time
//! that each saves per byte.

use bpb_client::{Result, build_workload, resolve_builder_count};
use bpb_engine::memory_pool::read_available_memory;
use bpb_engine::planner::{
    AccessProbabilities, ReplicaCandidate, compute_uniform_seed_probability, read_total_degrees,
    select_candidates,
};
use bpb_wire::{ColumnId, NodeId};

use super::lists::ListPlacement;
use super::tiers::TierAssignment;
use crate::WorkloadProfiler;

/// A list's offset. Each tier has one more offset than lists.
const OFFSET_BYTES: u64 = 8;
const INDEX_ENTRY_BYTES: u64 = 4;
/// The indexes are copied to the device if they take at most this fraction of its budget.
const MAX_INDEX_FRACTION: f64 = 0.25;
/// A kernel's reads of pinned memory are limited by requests, each for at most this many bytes.
const BUS_REQUEST_BYTES: f32 = 128.0;

/// The inputs of the allocation.
pub(super) struct CachePlanner<'a> {
    /// The graph, the plan and the sample batches.
    pub profiler: &'a WorkloadProfiler<'a>,
    /// The node columns in a row.
    pub columns: &'a [ColumnId],
    /// The size of one cached row.
    pub row_bytes: u64,
    /// The size of one list entry, or `None` if the device does not sample and so needs no lists.
    pub edge_bytes: Option<u64>,
    /// The budget of the device tier.
    pub device_budget_bytes: u64,
    /// The budget of the pinned tier.
    pub pinned_budget_bytes: u64,
    /// The lists' fraction of the device budget, if the user fixed it.
    pub list_fraction: Option<f64>,
}

/// Removes the items that `allocate` chooses from `items`, and returns them in their order.
fn take_selected_items(
    items: &mut Vec<ReplicaCandidate>,
    budget_bytes: u64,
) -> Vec<ReplicaCandidate> {
    let selection = select_candidates(items.clone(), budget_bytes);
    let is_chosen = |item: &mut ReplicaCandidate| {
        let chosen = if item.is_list { &selection.lists } else { &selection.rows };
        chosen.binary_search_by_key(&item.node, |&(node, _)| node).is_ok()
    };
    items.extract_if(.., is_chosen).collect()
}

fn get_nodes(items: &[ReplicaCandidate], is_list: bool) -> Vec<NodeId> {
    items.iter().filter(|item| item.is_list == is_list).map(|item| item.node).collect()
}

impl CachePlanner<'_> {
    fn node_count(&self) -> u64 {
        self.profiler.graph.schema().node_count()
    }

    fn edge_count(&self) -> u64 {
        self.profiler.graph.schema().edge_count()
    }

    fn get_all_list_bytes(&self) -> u64 {
        let offset_bytes = OFFSET_BYTES * (self.node_count() + 1);
        self.edge_bytes.map_or(0, |edge_bytes| offset_bytes + edge_bytes * self.edge_count())
    }

    /// Returns the nodes that are not in `excluded`, which must be sorted.
    fn get_other_nodes(&self, excluded: &[NodeId]) -> Vec<NodeId> {
        let mut excluded = excluded.iter().peekable();
        (0..self.node_count())
            .map(NodeId)
            .filter(|node| excluded.next_if_eq(&node).is_none())
            .collect()
    }

    fn count_edges(&self, items: &[ReplicaCandidate]) -> usize {
        let lists = items.iter().filter(|item| item.is_list);
        let entry_bytes: u64 = lists.map(|list| list.bytes - OFFSET_BYTES).sum();
        (entry_bytes / self.edge_bytes.unwrap_or(1)) as usize
    }

    /// Returns the rows and lists that batches may need, by ascending node. A miss costs its bus
    /// requests if the pinned tier holds the rest, and otherwise the host's measured time.
    fn get_candidates(&self) -> Result<Vec<ReplicaCandidate>> {
        let WorkloadProfiler { graph, options, plan, .. } = self.profiler;
        let seed_probability =
            compute_uniform_seed_probability(options.batch_size.get(), plan.seeds().len());
        let mut seeds = Vec::from_iter(plan.seeds().iter().map(|&seed| (seed, seed_probability)));
        seeds.sort_unstable_by_key(|&(seed, _)| seed);
        seeds.dedup_by_key(|&mut (seed, _)| seed);
        let workload = build_workload(options, &[], None);
        let probabilities = AccessProbabilities::new(
            graph.engine().source(),
            &seeds,
            &workload,
            read_available_memory(),
        )?;
        let mut accesses = Vec::from_iter(probabilities.iter());
        accesses.sort_unstable_by_key(|&(node, _)| node);

        let mut row_cost = 1.0 + self.row_bytes as f32 / BUS_REQUEST_BYTES;
        let mut host_list_cost = None;
        if !self.fits_everything() {
            // Every builder fetches rows, but one thread waits for the lists that the device lacks.
            let row_seconds = self.profiler.measure_row_seconds(self.columns)?;
            row_cost = (1e9 * row_seconds / resolve_builder_count(options.threads) as f64) as f32;
            host_list_cost = Some((1e9 * self.profiler.measure_list_seconds()?) as f32);
        }
        let mut items = Vec::from_iter(accesses.iter().map(|&(node, access)| ReplicaCandidate {
            node,
            access_probability: access.probability,
            value_per_byte: access.probability * row_cost / self.row_bytes as f32,
            bytes: self.row_bytes,
            is_list: false,
        }));
        let Some(edge_bytes) = self.edge_bytes else { return Ok(items) };
        accesses.retain(|(_, access)| access.expansion_probability > 0.0);
        for (&(node, access), degree) in
            accesses.iter().zip(read_total_degrees(graph.engine().source(), &accesses)?)
        {
            // A stored degree excludes the self-loop.
            let bytes = OFFSET_BYTES + edge_bytes * (degree as u64 + 1);
            let line_count = 1.0 + bytes as f32 / BUS_REQUEST_BYTES;
            let request_count = access.expansion_probability
                + access.expected_edges.min(access.expansion_probability * line_count);
            let saving =
                host_list_cost.map_or(request_count, |cost| access.expansion_probability * cost);
            let value = saving / bytes as f32;
            items.push(ReplicaCandidate {
                node,
                access_probability: access.expansion_probability,
                value_per_byte: value,
                bytes,
                is_list: true,
            });
        }
        Ok(items)
    }

    /// Returns whether every row and list fits in the two tiers together.
    pub fn fits_everything(&self) -> bool {
        let all_bytes = self.node_count() * self.row_bytes + self.get_all_list_bytes();
        all_bytes <= self.device_budget_bytes + self.pinned_budget_bytes
    }

    /// Returns the placement of the rows, that of the lists, and the pinned memory that they take.
    pub fn plan_placement(&self) -> Result<(TierAssignment, ListPlacement, u64)> {
        let has_lists = self.edge_bytes.is_some();
        let list_fraction = if has_lists { self.list_fraction } else { None };
        let all_row_bytes = self.node_count() * self.row_bytes;
        let all_list_bytes = self.get_all_list_bytes();
        let all_bytes = all_row_bytes + all_list_bytes;
        let mut rows = TierAssignment::default();
        let mut lists = ListPlacement { pinned_edge_count: Some(0), ..ListPlacement::default() };
        let mut candidates = None;
        let mut remaining_bytes = all_bytes;

        if all_bytes <= self.device_budget_bytes {
            rows.device = self.get_other_nodes(&[]);
            remaining_bytes = all_list_bytes;
            if has_lists && list_fraction != Some(0.0) {
                lists.nodes.device = rows.device.clone();
                lists.device_edge_count = self.edge_count() as usize;
                remaining_bytes = 0;
            }
        } else if self.device_budget_bytes > 0 {
            let index_bytes = INDEX_ENTRY_BYTES * self.node_count() * (1 + u64::from(has_lists));
            let is_index_on_device =
                index_bytes as f64 <= MAX_INDEX_FRACTION * self.device_budget_bytes as f64;
            let reserved_bytes = OFFSET_BYTES + index_bytes * u64::from(is_index_on_device);
            let budget_bytes = self.device_budget_bytes.saturating_sub(reserved_bytes);
            let items = candidates.insert(self.get_candidates()?);
            let chosen = match list_fraction {
                None => take_selected_items(items, budget_bytes),
                Some(fraction) => {
                    let mut list_items = Vec::from_iter(items.extract_if(.., |item| item.is_list));
                    let mut chosen = take_selected_items(
                        &mut list_items,
                        (fraction * budget_bytes as f64) as u64,
                    );
                    chosen.extend(take_selected_items(
                        items,
                        ((1.0 - fraction) * budget_bytes as f64) as u64,
                    ));
                    items.extend(list_items);
                    chosen
                }
            };
            rows = TierAssignment { device: get_nodes(&chosen, false), is_index_on_device, ..rows };
            lists.nodes = TierAssignment {
                device: get_nodes(&chosen, true),
                is_index_on_device,
                ..lists.nodes
            };
            lists.device_edge_count = self.count_edges(&chosen);
            // The lists' sizes may be one edge too high each, so that edge is not subtracted.
            let slack_bytes = lists.nodes.device.len() as u64 * self.edge_bytes.unwrap_or(0);
            remaining_bytes = (all_bytes + slack_bytes)
                .saturating_sub(chosen.iter().map(|item| item.bytes).sum());
        }

        if remaining_bytes <= self.pinned_budget_bytes {
            rows.pinned = self.get_other_nodes(&rows.device);
            if has_lists {
                lists.nodes.pinned = self.get_other_nodes(&lists.nodes.device);
                lists.pinned_edge_count = None;
            }
        } else if self.pinned_budget_bytes > 0 {
            let mut items = candidates.map_or_else(|| self.get_candidates(), Ok)?;
            items.retain(|item| item.is_list || rows.device.len() < self.node_count() as usize);
            let chosen = take_selected_items(&mut items, self.pinned_budget_bytes);
            rows.pinned = get_nodes(&chosen, false);
            lists.nodes.pinned = get_nodes(&chosen, true);
            lists.pinned_edge_count = Some(self.count_edges(&chosen));
        }
        Ok((rows, lists, remaining_bytes.min(self.pinned_budget_bytes)))
    }
}
