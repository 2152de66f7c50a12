//! Opening an engine: embedded, in a store, or in a client of a cluster.

use std::sync::Arc;

use bpb_core::{Result, require};
use bpb_format::{Dataset, Manifest};
use bpb_net::Peers;
use bpb_wire::Schema;

use super::open_shard::open_shard;
use crate::Engine;
use crate::batch::BatchContext;
use crate::config::{Settings, UncachedReplicaSource};
use crate::memory_pool::{
    MemoryCategory, MemoryClaim, MemoryPool, MemoryReservation, SiblingGroup,
};
use crate::metrics::Metrics;
use crate::planner::{RemoteMemoryBudget, SlotPlan, estimate_demand};
use crate::remote::{RemoteGraph, RemoteRowBuffer, fetch_manifest};
use crate::routing::{PartitionedSource, RoutingSource};
use crate::storage::{BoundaryReplicas, ShardAssignment};

/// The parts that every engine has, while its source is being opened.
struct EngineBuilder {
    memory_pool: Arc<MemoryPool>,
    metrics: Arc<Metrics>,
    reservations: Vec<MemoryReservation>,
    /// The memory that has been reserved for the subgraphs of prefetch windows.
    subgraph_bytes: u64,
    claim: Option<MemoryClaim>,
}

impl EngineBuilder {
    fn new(budget_bytes: u64) -> Self {
        Self {
            memory_pool: MemoryPool::new(budget_bytes),
            metrics: Arc::default(),
            reservations: Vec::new(),
            subgraph_bytes: 0,
            claim: None,
        }
    }

    /// Creates a builder whose budget is a claim on the host's memory, for `data_bytes` of
    /// `manifest`.
    fn with_claim(data_bytes: u64, manifest: &Manifest, settings: &Settings) -> Self {
        let demand_bytes = estimate_demand(data_bytes, manifest, settings);
        let claim = MemoryClaim::acquire(settings, demand_bytes, SiblingGroup::default());
        let builder = Self::new(claim.budget_bytes());
        Self { claim: Some(claim), ..builder }
    }

    fn reserve_remote_memory(&mut self, budget: &RemoteMemoryBudget) -> Result<()> {
        let window_bytes = budget.row_buffer_bytes + budget.subgraph_bytes;
        self.reservations = vec![
            self.memory_pool.reserve(MemoryCategory::Buffers, budget.network_bytes)?,
            self.memory_pool.reserve(MemoryCategory::Window, window_bytes)?,
        ];
        self.subgraph_bytes = budget.subgraph_bytes;
        Ok(())
    }

    fn finish(self, source: RoutingSource, peers: Option<Peers>, slot_plan: SlotPlan) -> Engine {
        let Self { memory_pool, metrics, reservations, subgraph_bytes, claim } = self;
        let tiered_bytes =
            source.get_tiered_shard().map_or(0, |(_, storage)| storage.subgraph_bytes);
        let context =
            BatchContext::new(source, memory_pool, metrics, subgraph_bytes + tiered_bytes);
        Engine {
            context: Arc::new(context),
            peers,
            slot_plan,
            _reservations: reservations,
            _claim: claim,
        }
    }
}

fn check_edge_types(schema: &Schema) -> Result<()> {
    require(!schema.edge_types.is_empty(), || "the dataset has no edge type".into())
}

/// Returns the size of the remote row buffer, or `None` for its default. Lookups need none.
fn get_row_buffer_bytes(settings: &Settings) -> Option<u64> {
    match settings.workload {
        Some(_) => settings.storage.staging.map(|size| size.0),
        None => Some(0),
    }
}

impl Engine {
    /// Opens an engine that contains every partition of `dataset`, and has no peers.
    pub fn open_embedded(dataset: &Dataset, settings: &Settings) -> Result<Self> {
        check_edge_types(dataset.schema())?;
        let partitions = &Vec::from_iter(0..dataset.schema().partition_count);
        let assignment = ShardAssignment {
            dataset,
            partitions,
            owned_partitions: partitions,
            replicas: &BoundaryReplicas::default(),
        };
        let manifest = dataset.manifest();
        let builder = EngineBuilder::with_claim(manifest.total_bytes(), manifest, settings);
        let (shard, slot_plan) =
            open_shard(&assignment, settings, &|_| 0, &builder.memory_pool, &builder.metrics)?;
        Ok(builder.finish(RoutingSource::Local(shard), None, slot_plan))
    }

    /// Opens the engine of a store that has the data of `assignment`. Other data comes from
    /// `peers`.
    pub(crate) fn open_store(
        assignment: &ShardAssignment<'_>,
        peers: Peers,
        uncached_replica_source: UncachedReplicaSource,
        settings: &Settings,
    ) -> Result<Self> {
        let manifest = assignment.dataset.manifest();
        let schema = manifest.schema();
        check_edge_types(schema)?;
        let local_node_count = assignment
            .partitions
            .iter()
            .map(|&partition| schema.partition_node_count(partition))
            .sum();
        let row_buffer_bytes = get_row_buffer_bytes(settings);
        let get_remote_budget = |budget_bytes| {
            RemoteMemoryBudget::new(budget_bytes, row_buffer_bytes, schema, Some(local_node_count))
        };

        let mut builder = EngineBuilder::new(settings.budget_bytes());
        let remote_budget = get_remote_budget(builder.memory_pool.budget_bytes());
        builder.reserve_remote_memory(&remote_budget)?;
        let get_reserved_bytes = |budget_bytes| get_remote_budget(budget_bytes).total_bytes();
        let metrics = builder.metrics.clone();
        let (shard, slot_plan) =
            open_shard(assignment, settings, &get_reserved_bytes, &builder.memory_pool, &metrics)?;
        let row_buffer = RemoteRowBuffer::new(schema, remote_budget.row_buffer_capacity, false)?;
        let remote =
            RemoteGraph::new(peers.clone(), manifest.clone(), row_buffer, metrics.clone())?;
        let source = if shard.is_complete() {
            RoutingSource::Local(shard)
        } else {
            RoutingSource::Partitioned(PartitionedSource {
                shard,
                remote,
                uncached_replica_source,
                metrics,
            })
        };
        builder.memory_pool.start_trimming_heap();
        Ok(builder.finish(source, Some(peers), slot_plan))
    }

    /// Opens an engine with only a row cache. Fails unless every partition has a reachable store.
    pub fn open_client(peers: Peers, settings: &Settings) -> Result<Self> {
        let manifest = Arc::new(fetch_manifest(&peers)?);
        let schema = manifest.schema();
        check_edge_types(schema)?;
        let row_buffer_bytes = get_row_buffer_bytes(settings);
        let get_remote_budget =
            |budget_bytes| RemoteMemoryBudget::new(budget_bytes, row_buffer_bytes, schema, None);

        let data_bytes = get_remote_budget(settings.budget_bytes()).row_buffer_bytes;
        let mut builder = EngineBuilder::with_claim(data_bytes, &manifest, settings);
        let remote_budget = get_remote_budget(builder.memory_pool.budget_bytes());
        builder.reserve_remote_memory(&remote_budget)?;
        let row_buffer = RemoteRowBuffer::new(schema, remote_budget.row_buffer_capacity, true)?;
        let remote =
            RemoteGraph::new(peers.clone(), manifest, row_buffer, builder.metrics.clone())?;
        let slot_plan =
            match settings.workload.as_ref().and_then(|workload| workload.slots.as_ref()) {
                Some(range) if range.start() == range.end() => SlotPlan::AsRequested,
                _ => SlotPlan::Unplanned,
            };
        Ok(builder.finish(RoutingSource::Remote(remote), Some(peers), slot_plan))
    }

    /// Returns an engine for a forked child, with the same data and none of the locks that the
    /// parent's threads may have held. Returns `None` if it needs threads for disk or network I/O.
    pub fn clone_after_fork(&self) -> Option<Self> {
        let RoutingSource::Local(shard) = &**self.source() else { return None };
        if shard.tiered_storage().is_some() || self.peers.is_some() {
            return None;
        }
        let mut builder = EngineBuilder::new(self.memory_pool().budget_bytes());
        builder.reservations = shard
            .reservations
            .iter()
            .map(|reservation| reservation.copy_to(&builder.memory_pool))
            .collect();
        Some(builder.finish(RoutingSource::Local(shard.clone()), None, self.slot_plan))
    }
}
