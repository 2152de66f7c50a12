//! Samples one store's batches, and determines the tier that would serve each row and list.

use anyhow::Result;
use bpb_client::{
    BatchingMode, Graph, Loader, Plan, Prefetch, Rank, build_workload, resolve_builder_count,
};
use bpb_engine::planner::{AccessProbabilities, RemoteMemoryBudget, ReplicaPlanner, ScoredNodes};
use bpb_engine::{Lookahead, MAX_OPEN_WINDOWS, NodeSet, Settings, Workload};
use bpb_net::cluster::StoreConfig;
use bpb_tabular::progress::Progress;
use bpb_wire::{BatchSpec, EdgeTypeId, NodeId, NodeTypeId, Role};
use hashbrown::HashMap;
use serde::Serialize;

use super::PlanOptions;

/// The first `1 / WARM_UP_DIVISOR` of the batches are excluded, while the window length converges.
const WARM_UP_DIVISOR: usize = 3;
/// The approximate fraction of a store's free memory that is cache when its data does not fit.
/// Free memory is the budget minus the remote memory budget and one batch.
const CACHE_FRACTION: f64 = 0.6;
/// The approximate memory of a batch per node beyond its feature row, including the node's edges.
const BATCH_BYTES_PER_NODE: u64 = 64;
/// The approximate size of a stored node beyond its feature row and its neighbor list.
const STORED_BYTES_PER_NODE: u64 = 24;

/// One store's predicted load. Counts are means per batch.
#[derive(Debug, Default, Serialize)]
pub struct StoreForecast {
    id: usize,
    replica_bytes: u64,
    window: usize,
    /// The number of seeds.
    pub seeds: f64,
    /// The number of feature rows.
    pub rows: f64,
    /// The number of rows whose partition is on another store.
    pub remote_rows: f64,
    /// The number of remote rows that the boundary replicas serve.
    pub replica_rows: f64,
    /// The number of remote rows that are fetched over the network.
    pub fetched_rows: f64,
    /// The number of rows that are read from disk.
    pub disk_rows: f64,
    /// The number of neighbor lists that are read from disk.
    pub disk_lists: f64,
    /// The bytes of the store's requests and their responses, without packet overhead.
    pub payload_bytes: f64,
}

/// Simulates the prefetch windows and the remote row buffer, without storing any rows.
#[derive(Default)]
struct PrefetchSimulator {
    /// The index of the last window that requested each buffered node.
    last_use: HashMap<NodeId, usize>,
    window_index: usize,
    window_length: usize,
    /// The remote nodes of each batch in the window being filled.
    batches: Vec<Vec<NodeId>>,
    /// The total size of the subgraphs of `batches`.
    subgraph_bytes: u64,
}

impl PrefetchSimulator {
    /// Adds a batch that requests the remote `nodes`. If that fills the window, returns the number
    /// of rows fetched for each of its batches, and otherwise an empty vector.
    fn add_batch(
        &mut self,
        nodes: Vec<NodeId>,
        subgraph_bytes: u64,
        remote_budget: &RemoteMemoryBudget,
    ) -> Vec<f64> {
        self.batches.push(nodes);
        self.subgraph_bytes += subgraph_bytes;
        if self.batches.len() < self.window_length {
            return Vec::new();
        }
        self.window_index += 1;
        let requested = self.batches.concat();
        let batch_count = std::mem::take(&mut self.batches).len();
        for node in requested.iter() {
            if let Some(last) = self.last_use.get_mut(node) {
                *last = self.window_index;
            }
        }
        self.last_use.retain(|_, last| *last + MAX_OPEN_WINDOWS > self.window_index);
        let mut fetched_count = 0;
        let mut overflow = hashbrown::HashSet::new();
        for node in requested {
            if !self.last_use.contains_key(&node) {
                fetched_count += 1;
                if self.last_use.len() < remote_budget.row_buffer_capacity {
                    self.last_use.insert(node, self.window_index);
                } else {
                    overflow.insert(node);
                }
            }
        }
        let row_headroom = remote_budget.row_buffer_capacity as f64
            / (self.last_use.len() + overflow.len()) as f64;
        let subgraph_headroom = (remote_budget.subgraph_bytes / MAX_OPEN_WINDOWS as u64) as f64
            / std::mem::take(&mut self.subgraph_bytes) as f64;
        self.window_length =
            Lookahead::compute_next_length(batch_count, subgraph_headroom.min(row_headroom));
        vec![f64::from(fetched_count) / batch_count as f64; batch_count]
    }
}

fn collect_node_set(scored: &[(NodeId, f32)]) -> NodeSet {
    NodeSet::new(&Vec::from_iter(scored.iter().map(|&(node, _)| node)))
}

/// Returns the `fraction * count` nodes of `items` with the highest access probability. `count`
/// includes the nodes that `items` omits because they are never accessed.
fn select_hottest(mut items: ScoredNodes, count: u64, fraction: f64) -> NodeSet {
    items.sort_unstable_by(|a, b| b.1.total_cmp(&a.1));
    collect_node_set(&items[..items.len().min((fraction * count as f64) as usize)])
}

/// Replays `options.batch_count` batches of store `id`. Returns `None` if the store has no seeds.
pub fn replay_store(
    graph: &Graph,
    options: &PlanOptions,
    id: usize,
    member: &StoreConfig,
    progress: &Progress,
) -> Result<Option<StoreForecast>> {
    let engine = graph.engine();
    let storage = &options.batches.storage;
    let manifest = engine.manifest();
    let nodes = &graph.schema().node_types[NodeTypeId::FIRST];
    let workload = build_workload(&options.batches, &Workload::DEFAULT_COLUMNS, None);
    let budget_bytes = Settings { storage: storage.clone(), ..Settings::default() }.budget_bytes();
    let planner = ReplicaPlanner::new(
        manifest,
        member,
        options.redundancy.replicas,
        &options.replicas,
        workload.task_options.task,
        budget_bytes,
    );
    let seeds = planner.compute_seed_probabilities(engine.source(), &workload)?;
    let is_local_node = planner.create_locality_predicate(graph.schema());
    if seeds.is_empty() {
        return Ok(None);
    }
    let probabilities = AccessProbabilities::new(engine.source(), &seeds, &workload, budget_bytes)?;
    let selection = planner.select_replicas(engine.source(), &probabilities)?;
    let replica_rows = collect_node_set(&selection.rows);
    let replica_lists = collect_node_set(&selection.lists);

    let id_bytes = manifest.schema().id_bytes as u64;
    let local_partitions = member.list_partitions();
    let row_bytes = nodes.find_column(Role::Features).map_or(0, |column| column.row_bytes()) as u64;
    let local_node_count: u64 =
        local_partitions.iter().map(|&partition| nodes.partition_node_count(partition)).sum();
    let local_edge_count: u64 = local_partitions
        .iter()
        .map(|&partition| {
            manifest.schema().edge_types[EdgeTypeId::FIRST].partition_edge_count(partition)
        })
        .sum();
    let remote_budget = RemoteMemoryBudget::new(
        budget_bytes,
        storage.staging.map(|size| size.0),
        graph.schema(),
        Some(local_node_count),
    );
    let batch_bytes =
        probabilities.iter().map(|(_, access)| f64::from(access.probability)).sum::<f64>()
            * (row_bytes + BATCH_BYTES_PER_NODE) as f64;
    let free_bytes = budget_bytes.saturating_sub(remote_budget.total_bytes()) as f64 - batch_bytes;
    let data_bytes = (local_node_count * (row_bytes + STORED_BYTES_PER_NODE)
        + local_edge_count * id_bytes
        + planner.budget_bytes) as f64;
    let dram_fraction =
        if data_bytes <= free_bytes { 1.0 } else { CACHE_FRACTION * free_bytes / data_bytes };
    let iter_local_accesses = || probabilities.iter().filter(|&(node, _)| is_local_node(node));
    let hot_rows = iter_local_accesses()
        .map(|(node, access)| (node, access.probability))
        .chain(selection.rows)
        .collect();
    let hot_rows =
        select_hottest(hot_rows, local_node_count + replica_rows.len() as u64, dram_fraction);
    let hot_lists = iter_local_accesses()
        .map(|(node, access)| (node, access.expansion_probability))
        .chain(selection.lists)
        .collect();
    let hot_lists =
        select_hottest(hot_lists, local_node_count + replica_lists.len() as u64, dram_fraction);
    let is_cold = |hot: &NodeSet, node| dram_fraction < 1.0 && !hot.contains(node);

    let plan = Plan::for_nodes(
        graph,
        &options.batches,
        seeds.into_iter().map(|(node, _)| node).collect(),
        BatchingMode::Count,
        Rank::SINGLE_PROCESS,
    )?;
    let batch_count = options.batch_count.get();
    let spec = BatchSpec::new(options.batches.fanouts.clone(), Vec::new());
    let loader = Loader::new(
        graph,
        spec,
        plan.iter_steps().take(batch_count),
        Prefetch::with_threads(resolve_builder_count(options.batches.threads)),
    )?;
    let mut forecast = StoreForecast::default();
    let mut windows = PrefetchSimulator::default();
    let mut fetches = Vec::new();
    for batch in loader {
        let batch = batch?;
        let mut requested = batch.nodes().to_vec();
        let add_to_mean =
            |total: &mut f64, amount: u64| *total += amount as f64 / batch_count as f64;
        add_to_mean(&mut forecast.seeds, batch.seeds().len() as u64);
        add_to_mean(&mut forecast.rows, batch.nodes().len() as u64);
        let mut remote_count = 0;
        let mut replica_count = 0;
        let mut disk_count = 0;
        let mut requested_count = 0;
        for &node in batch.nodes() {
            let is_local = is_local_node(node);
            let is_replica = replica_rows.contains(node);
            remote_count += u64::from(!is_local);
            replica_count += u64::from(is_replica);
            disk_count += u64::from(is_cold(&hot_rows, node) & (is_local | is_replica));
            // Branchless filter: the next node overwrites this one unless the count advances.
            requested[requested_count] = node;
            requested_count += usize::from(!is_local & !is_replica);
        }
        requested.truncate(requested_count);
        add_to_mean(&mut forecast.remote_rows, remote_count);
        add_to_mean(&mut forecast.replica_rows, replica_count);
        add_to_mean(&mut forecast.disk_rows, disk_count);
        for (&node, edges) in batch.nodes().iter().zip(batch.offsets().windows(2)) {
            if is_local_node(node) || replica_lists.contains(node) {
                add_to_mean(&mut forecast.disk_lists, is_cold(&hot_lists, node).into());
            } else {
                add_to_mean(
                    &mut forecast.payload_bytes,
                    4 + id_bytes * u64::from(1 + edges[1] - edges[0]),
                );
            }
        }
        fetches.extend(windows.add_batch(requested, batch.memory_bytes(), &remote_budget));
        progress.advance(1);
    }
    let steady_state = &fetches[fetches.len() / WARM_UP_DIVISOR..];
    forecast.fetched_rows = steady_state.iter().sum::<f64>() / steady_state.len() as f64;
    forecast.payload_bytes += forecast.fetched_rows * (row_bytes + id_bytes) as f64;
    Ok(Some(StoreForecast {
        id,
        replica_bytes: planner.budget_bytes,
        window: windows.window_length,
        ..forecast
    }))
}
