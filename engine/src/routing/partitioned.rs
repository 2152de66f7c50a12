//! The source of a store that has only some partitions.

use std::sync::Arc;

use bpb_core::Result;
use bpb_sampling::{AdjacencyLists, TopologySource};
use bpb_wire::{ColumnId, HopSamplingParams, NodeId, Schema};

use crate::FeatureSource;
use crate::config::UncachedReplicaSource;
use crate::metrics::Metrics;
use crate::remote::{
    ROUTING_CHUNK_NODES, RemoteGraph, RemoteHopContext, RemoteReadContext, select_positions,
};
use crate::storage::{ReadAheadBuffer, RowLocations, Shard};

/// A peer's CPU and network have other work, so it must be this many times faster than the disk.
const MIN_PEER_SPEEDUP: f64 = 1.5;
/// With fewer fetched rows, the measured time per row is dominated by round trips.
const MIN_MEASURED_ROWS: u64 = 10_000;

/// The data that was prefetched for a hop, and the data that the hop should prefetch.
#[derive(Clone, Copy, Default)]
pub struct HopContext<'a> {
    /// Pages that were read ahead from disk.
    pub read_ahead: Option<&'a ReadAheadBuffer>,
    /// The part that concerns other stores.
    pub remote: RemoteHopContext<'a>,
}

/// The data that was prefetched for a read of rows, and how the fetched rows are treated.
#[derive(Clone, Copy, Default)]
pub struct ReadContext<'a> {
    /// Pages that were read ahead from disk.
    pub read_ahead: Option<&'a ReadAheadBuffer>,
    /// The part that concerns other stores.
    pub remote: RemoteReadContext,
}

/// Serves each node from the local partitions or the boundary replicas if possible, and otherwise
/// from the stores that have it.
pub struct PartitionedSource {
    pub(crate) shard: Arc<Shard>,
    pub(crate) remote: RemoteGraph,
    pub(crate) uncached_replica_source: UncachedReplicaSource,
    pub(crate) metrics: Arc<Metrics>,
}

impl PartitionedSource {
    /// Classifies the rows of `nodes` in `column` as local or remote.
    pub(super) fn locate_rows(&self, column: ColumnId, nodes: &[NodeId]) -> RowLocations {
        let cached_replicas_only = match self.uncached_replica_source {
            UncachedReplicaSource::Auto => self.is_peer_faster_than_disk(column),
            UncachedReplicaSource::Disk => false,
            UncachedReplicaSource::Peer => true,
        };
        self.shard.locate_rows(column, nodes, cached_replicas_only)
    }

    fn is_peer_faster_than_disk(&self, column: ColumnId) -> bool {
        let row_count = self.metrics.traffic.fetched_rows.get();
        let seconds = self.metrics.traffic.fetching_seconds.get();
        row_count > MIN_MEASURED_ROWS
            && self.shard.get_mean_miss_seconds(column)
                > Some(MIN_PEER_SPEEDUP * seconds / row_count as f64)
    }
}

impl TopologySource for PartitionedSource {
    type HopContext<'a> = HopContext<'a>;

    fn schema(&self) -> &Schema {
        self.shard.schema()
    }

    fn has_edge_ids(&self) -> bool {
        self.shard.has_edge_ids()
    }

    fn sample_lists(
        &self,
        nodes: &[NodeId],
        params: &HopSamplingParams,
        max_edges: usize,
        context: HopContext<'_>,
        output: &mut AdjacencyLists,
    ) -> Result<()> {
        self.shard.sample_lists(nodes, params, max_edges, context.read_ahead, output)?;
        let (positions, replica_count) = self.shard.locate_remote_lists(nodes);
        self.metrics.traffic.replica_lists.inc_by(replica_count);
        let remaining_edges = max_edges - output.neighbors.len();
        self.remote.sample_lists_at(
            &positions,
            nodes,
            params,
            remaining_edges,
            context.remote,
            output,
        )
    }
}

impl FeatureSource for PartitionedSource {
    type ReadContext<'a> = ReadContext<'a>;

    fn gather_rows(
        &self,
        column: ColumnId,
        nodes: &[NodeId],
        context: ReadContext<'_>,
        output: &mut [u8],
    ) -> Result<()> {
        let chunk_bytes = ROUTING_CHUNK_NODES * self.validator().get_row_bytes(column)?;
        for (nodes, output) in nodes.chunks(ROUTING_CHUNK_NODES).zip(output.chunks_mut(chunk_bytes))
        {
            let locations = self.locate_rows(column, nodes);
            self.shard.gather_located_rows(column, &locations, context.read_ahead, output)?;
            let RowLocations { remote_positions, replica_count, .. } = locations;
            self.metrics.traffic.remote_rows.inc_by(replica_count as u64);
            self.metrics.traffic.replica_rows.inc_by(replica_count as u64);
            self.remote.gather_rows_at(remote_positions, column, nodes, context.remote, output)?;
        }
        Ok(())
    }

    fn read_texts(&self, column: ColumnId, nodes: &[NodeId]) -> Result<Vec<String>> {
        let RowLocations { positions, remote_positions, .. } = self.locate_rows(column, nodes);
        let local_texts = self.shard.read_texts(column, &select_positions(nodes, &positions))?;
        let remote_texts =
            self.remote.read_texts(column, &select_positions(nodes, &remote_positions))?;
        let mut texts = vec![String::new(); nodes.len()];
        for (&position, text) in
            positions.iter().zip(local_texts).chain(remote_positions.iter().zip(remote_texts))
        {
            texts[position as usize] = text;
        }
        Ok(texts)
    }

    fn find_nodes(
        &self,
        partitions: &[usize],
        column: ColumnId,
        value: &[u8],
    ) -> Result<Vec<NodeId>> {
        let (local_partitions, remote_partitions): (Vec<_>, Vec<_>) =
            partitions.iter().partition(|&&partition| self.shard.contains_partition(partition));
        let mut found = self.shard.find_nodes(&local_partitions, column, value)?;
        found.extend(self.remote.find_nodes(&remote_partitions, column, value)?);
        found.sort_unstable();
        Ok(found)
    }
}
