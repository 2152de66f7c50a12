//! The facade that clients and stores hold.

mod open;
mod open_shard;

use std::sync::Arc;

use bpb_core::Result;
use bpb_format::Manifest;
use bpb_net::Peers;
use bpb_sampling::{AdjacencyLists, RequestValidator, TopologySource};
use bpb_wire::limits::MAX_BATCH_ITEMS;
use bpb_wire::{
    BatchSpec, Column, ColumnId, HopSamplingParams, NodeId, SamplerInput, Schema, StoreStats,
};

use crate::batch::BatchContext;
use crate::memory_pool::{MemoryCategory, MemoryClaim, MemoryPool, MemoryReservation};
use crate::metrics::Metrics;
use crate::planner::{SlotPlan, count_affordable_slots};
use crate::routing::{RoutingSource, UserId};
use crate::{FeatureSource, NodeMap};

/// One process's view of a graph. It validates requests about any node, and passes them to a
/// [`RoutingSource`].
///
/// Its methods block, so do not call them from asynchronous tasks.
pub struct Engine {
    context: Arc<BatchContext>,
    /// It is `None` for an embedded engine.
    peers: Option<Peers>,
    slot_plan: SlotPlan,
    /// The memory that the source uses and does not reserve itself.
    _reservations: Vec<MemoryReservation>,
    /// It is `None` in a store, where one claim covers all successive engines.
    _claim: Option<MemoryClaim>,
}

/// The engine's parts.
impl Engine {
    /// Returns the graph's edges and columns. Its methods do not validate their arguments.
    pub fn source(&self) -> &Arc<RoutingSource> {
        &self.context.source
    }

    /// Returns the state that a [`crate::BatchBuilder`] or a [`crate::Lookahead`] is created with.
    /// The engine should outlive them, because it holds the claim on the host's memory.
    pub fn batch_context(&self) -> &Arc<BatchContext> {
        &self.context
    }

    /// Returns the dataset's manifest.
    pub fn manifest(&self) -> &Arc<Manifest> {
        self.source().manifest()
    }

    /// Returns the dataset's schema.
    pub fn schema(&self) -> &Schema {
        self.source().schema()
    }

    /// Returns the map from node ids to node types and partitions.
    pub fn node_map(&self) -> &NodeMap {
        self.source().node_map()
    }

    /// Returns the connections to the stores, or `None` for an embedded engine.
    pub fn peers(&self) -> Option<&Peers> {
        self.peers.as_ref()
    }

    /// Returns the pool that accounts for this engine's memory.
    pub(crate) fn memory_pool(&self) -> &Arc<MemoryPool> {
        &self.context.memory_pool
    }

    /// Returns this engine's metrics.
    pub(crate) fn metrics(&self) -> &Metrics {
        &self.context.metrics
    }

    /// Returns the validator of requests to this engine.
    pub(crate) fn validator(&self) -> RequestValidator<'_> {
        self.source().validator()
    }
}

/// Memory and statistics.
impl Engine {
    /// Returns the decision about the workload's slot count.
    pub fn slot_plan(&self) -> SlotPlan {
        self.slot_plan
    }

    /// Returns how many more slots, each with a builder, the budget holds without starving the
    /// cache. Each is assumed to cost `slot_bytes`.
    pub fn count_affordable_slots(&self, slot_bytes: u64) -> usize {
        count_affordable_slots(self.memory_pool().available_bytes(), slot_bytes)
    }

    /// Returns the part of the budget that is free or used by the cache.
    pub fn unreserved_bytes(&self) -> u64 {
        self.memory_pool().max_cache_bytes()
    }

    /// Counts `bytes` of the caller's memory against the budget, until the result is dropped.
    pub fn reserve_memory(&self, bytes: u64) -> Result<MemoryReservation> {
        self.memory_pool().reserve(MemoryCategory::Buffers, bytes)
    }

    /// Returns whether a [`crate::Lookahead`] would save disk reads or remote fetches.
    pub fn benefits_from_prefetch(&self) -> bool {
        self.source().benefits_from_prefetch()
    }

    /// Returns whether fetched remote rows are cached for later batches.
    pub fn caches_remote_rows(&self) -> bool {
        self.source().caches_remote_rows()
    }

    /// Returns a snapshot of the engine's counters and memory usage.
    pub fn get_stats(&self) -> StoreStats {
        let tiered = self.source().get_tiered_shard();
        let description = tiered.map_or("all in DRAM", |(_, storage)| &storage.description);
        self.metrics().collect_stats(self.memory_pool(), description)
    }
}

/// Requests. Each fails with [`crate::Error::BadRequest`] on an invalid argument.
impl Engine {
    /// Validates the hops, columns and sampling options of `spec`.
    pub fn check_spec(&self, spec: &BatchSpec) -> Result<()> {
        self.validator().check_spec(spec)
    }

    /// Validates the seeds, times, excluded pairs and blocks of `step`.
    pub fn check_step(&self, step: &SamplerInput) -> Result<()> {
        self.validator().check_step(step)
    }

    /// Returns the schema of the node column `column`.
    pub fn get_column(&self, column: ColumnId) -> Result<&Column> {
        self.validator().get_column(column)
    }

    /// Returns the size of one row of `column`. Fails for a text column, whose rows vary in length.
    pub fn get_row_bytes(&self, column: ColumnId) -> Result<usize> {
        self.validator().get_row_bytes(column)
    }

    /// Replaces `output` with the incoming neighbors that `params` samples for each of `nodes`.
    pub fn sample_neighbors(
        &self,
        nodes: &[NodeId],
        params: &HopSamplingParams,
        output: &mut AdjacencyLists,
    ) -> Result<()> {
        self.validator().check_nodes(nodes)?;
        self.validator().check_hop_params(params, nodes.len())?;
        output.clear();
        self.source().sample_lists(nodes, params, MAX_BATCH_ITEMS, Default::default(), output)
    }

    /// Replaces `output` with all incoming neighbors of each of `nodes`.
    pub fn read_neighbors(&self, nodes: &[NodeId], output: &mut AdjacencyLists) -> Result<()> {
        self.sample_neighbors(nodes, &HopSamplingParams::ALL, output)
    }

    /// Copies the rows of `nodes` into `output`, in order. `output` must fit exactly those rows.
    pub fn read_rows(&self, column: ColumnId, nodes: &[NodeId], output: &mut [u8]) -> Result<()> {
        self.validator().check_rows(column, nodes)?;
        self.validator().check_row_output(column, nodes.len(), output)?;
        self.source().gather_rows(column, nodes, Default::default(), output)
    }

    /// Returns the values that `nodes` have in the text column `column`.
    pub fn read_texts(&self, column: ColumnId, nodes: &[NodeId]) -> Result<Vec<String>> {
        self.validator().check_text_column(column)?;
        self.validator().check_rows(column, nodes)?;
        self.source().read_texts(column, nodes)
    }

    /// Reads the user's id of each of `nodes`, which must all have the same type.
    pub fn read_user_ids(&self, nodes: &[NodeId]) -> Result<Vec<UserId>> {
        self.source().read_user_ids(nodes)
    }

    /// Scans `column`, and returns the nodes whose row equals `value`, in ascending order.
    pub fn find_nodes(&self, column: ColumnId, value: &[u8]) -> Result<Vec<NodeId>> {
        self.get_column(column)?;
        let partitions = Vec::from_iter(0..self.schema().partition_count);
        self.source().find_nodes(&partitions, column, value)
    }
}
