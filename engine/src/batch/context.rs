//! The state that all batch builders and prefetchers of an engine share.

use std::sync::Arc;

use bpb_core::Result;
use bpb_sampling::{Subgraph, SubgraphSampler};
use bpb_wire::HopSamplingParams;

use super::window::WindowRegistry;
use crate::memory_pool::{MemoryCategory, MemoryPool, MemoryReservation};
use crate::metrics::Metrics;
use crate::routing::RoutingSource;

/// Up to this size, a batch's latency is dominated by network round trips.
pub(super) const SMALL_BATCH_BYTES: u64 = 512 << 10;

/// The graph, the memory budget and the open prefetch windows that batches are built with.
pub struct BatchContext {
    pub(crate) source: Arc<RoutingSource>,
    pub(crate) memory_pool: Arc<MemoryPool>,
    pub(crate) metrics: Arc<Metrics>,
    pub(super) windows: Arc<WindowRegistry>,
}

impl BatchContext {
    /// Creates a context whose windows share `subgraph_bytes`, which must already be reserved.
    pub(crate) fn new(
        source: RoutingSource,
        memory_pool: Arc<MemoryPool>,
        metrics: Arc<Metrics>,
        subgraph_bytes: u64,
    ) -> Self {
        Self {
            source: Arc::new(source),
            memory_pool,
            metrics,
            windows: Arc::new(WindowRegistry::new(subgraph_bytes)),
        }
    }

    /// Reserves the memory by which `sampler` and `subgraph` must grow for a hop with `params`.
    /// Only a fanout of -1 has no bound known in advance. Drop the result before reserving their
    /// `memory_bytes`, which cover the same memory.
    pub(super) fn reserve_complete_lists(
        &self,
        sampler: &SubgraphSampler,
        subgraph: &Subgraph,
        params: &HopSamplingParams,
    ) -> Result<Option<MemoryReservation>> {
        let edge_count = self
            .source
            .shard()
            .map_or(0, |shard| shard.count_full_list_edges(subgraph.frontier(), params));
        let bytes = sampler.compute_growth_bytes(subgraph, edge_count);
        (bytes > 0).then(|| self.memory_pool.reserve(MemoryCategory::Batches, bytes)).transpose()
    }
}
