//! Routing requests about any node of the graph to the local shard or to other stores.

mod partitioned;
mod user_ids;

use std::sync::Arc;

use bpb_core::Result;
use bpb_format::Manifest;
use bpb_sampling::{AdjacencyLists, TopologySource, create_batch_size_error};
use bpb_wire::limits::MAX_BATCH_ITEMS;
use bpb_wire::{ColumnId, HopSamplingParams, NodeId, Schema};

pub(crate) use partitioned::{HopContext, PartitionedSource, ReadContext};
pub use user_ids::UserId;

use crate::remote::{RemoteGraph, select_frontier};
use crate::storage::{RowLocations, Shard, TieredStorage};
use crate::{FeatureSource, NodeMap};

/// The whole graph, composed of its local part and its remote part.
pub enum RoutingSource {
    /// Every partition is in this process.
    Local(Arc<Shard>),
    /// Every partition is in a store, as for a client of a cluster.
    Remote(RemoteGraph),
    /// Some partitions are in this process, and the others are in other stores.
    Partitioned(PartitionedSource),
}

impl RoutingSource {
    /// Returns the dataset's manifest.
    pub fn manifest(&self) -> &Arc<Manifest> {
        match self {
            Self::Local(shard) | Self::Partitioned(PartitionedSource { shard, .. }) => {
                shard.manifest()
            }
            Self::Remote(remote) => remote.manifest(),
        }
    }

    /// Returns the map from node ids to node types and partitions.
    pub fn node_map(&self) -> &NodeMap {
        match self {
            Self::Local(shard) | Self::Partitioned(PartitionedSource { shard, .. }) => {
                shard.node_map()
            }
            Self::Remote(remote) => remote.node_map(),
        }
    }

    /// Returns the local part of the graph, or `None` if every partition is remote.
    pub(crate) fn shard(&self) -> Option<&Shard> {
        match self {
            Self::Local(shard) | Self::Partitioned(PartitionedSource { shard, .. }) => Some(shard),
            Self::Remote(_) => None,
        }
    }

    /// Returns the remote part of the graph, or `None` if every partition is local.
    pub(crate) fn remote(&self) -> Option<&RemoteGraph> {
        match self {
            Self::Local(_) => None,
            Self::Remote(remote) | Self::Partitioned(PartitionedSource { remote, .. }) => {
                Some(remote)
            }
        }
    }

    /// Returns the shard and its tiered storage, or `None` if no local data is read from disk.
    pub(crate) fn get_tiered_shard(&self) -> Option<(&Shard, &TieredStorage)> {
        self.shard().and_then(|shard| Some((shard, shard.tiered_storage()?)))
    }

    /// Returns whether prefetch windows would save disk reads or remote fetches.
    pub(crate) fn benefits_from_prefetch(&self) -> bool {
        self.get_tiered_shard().is_some_and(|(_, storage)| storage.buffer_pool.capacity_pages > 0)
            || self
                .remote()
                .is_some_and(|remote| !remote.row_buffer.is_cache && remote.row_buffer.capacity > 0)
    }

    /// Returns whether fetched remote rows are cached for later batches.
    pub(crate) fn caches_remote_rows(&self) -> bool {
        self.remote()
            .is_some_and(|remote| remote.row_buffer.is_cache && remote.row_buffer.capacity > 0)
    }

    /// Classifies the rows of `nodes` in `column` as local or remote.
    pub(crate) fn locate_rows(&self, column: ColumnId, nodes: &[NodeId]) -> RowLocations {
        match self {
            Self::Local(shard) => shard.locate_rows(column, nodes, false),
            Self::Remote(_) => RowLocations {
                remote_positions: (0..nodes.len() as u32).collect(),
                ..RowLocations::default()
            },
            Self::Partitioned(source) => source.locate_rows(column, nodes),
        }
    }

    /// Returns the positions in `nodes` whose adjacency lists must be fetched from other stores.
    pub(crate) fn locate_remote_lists(&self, nodes: &[NodeId]) -> Vec<u32> {
        match self.shard() {
            Some(shard) => shard.locate_remote_lists(nodes).0,
            None => (0..nodes.len() as u32).collect(),
        }
    }

    /// Samples the remote nodes of each of `frontiers`, with one request per peer. Returns an empty
    /// vector if every partition is local.
    pub(crate) fn fetch_remote_lists(
        &self,
        frontiers: &[(&[NodeId], &HopSamplingParams)],
    ) -> Result<Vec<AdjacencyLists>> {
        let Some(remote) = self.remote() else { return Ok(Vec::new()) };
        let remote_frontiers = Vec::from_iter(frontiers.iter().map(|(nodes, params)| {
            select_frontier(nodes, params, &self.locate_remote_lists(nodes))
        }));
        remote
            .sample_neighbors(&remote_frontiers, MAX_BATCH_ITEMS, &[])?
            .ok_or_else(create_batch_size_error)
    }
}

impl TopologySource for RoutingSource {
    type HopContext<'a> = HopContext<'a>;

    fn schema(&self) -> &Schema {
        self.manifest().schema()
    }

    fn has_edge_ids(&self) -> bool {
        self.shard().is_none_or(Shard::has_edge_ids)
    }

    fn sample_lists(
        &self,
        nodes: &[NodeId],
        params: &HopSamplingParams,
        max_edges: usize,
        context: HopContext<'_>,
        output: &mut AdjacencyLists,
    ) -> Result<()> {
        match self {
            Self::Local(shard) => {
                shard.sample_lists(nodes, params, max_edges, context.read_ahead, output)
            }
            Self::Remote(remote) => {
                remote.sample_lists(nodes, params, max_edges, context.remote, output)
            }
            Self::Partitioned(source) => {
                source.sample_lists(nodes, params, max_edges, context, output)
            }
        }
    }
}

impl FeatureSource for RoutingSource {
    type ReadContext<'a> = ReadContext<'a>;

    fn gather_rows(
        &self,
        column: ColumnId,
        nodes: &[NodeId],
        context: ReadContext<'_>,
        output: &mut [u8],
    ) -> Result<()> {
        match self {
            Self::Local(shard) => shard.gather_rows(column, nodes, context.read_ahead, output),
            Self::Remote(remote) => remote.gather_rows(column, nodes, context.remote, output),
            Self::Partitioned(source) => source.gather_rows(column, nodes, context, output),
        }
    }

    fn read_texts(&self, column: ColumnId, nodes: &[NodeId]) -> Result<Vec<String>> {
        match self {
            Self::Local(shard) => shard.read_texts(column, nodes),
            Self::Remote(remote) => remote.read_texts(column, nodes),
            Self::Partitioned(source) => source.read_texts(column, nodes),
        }
    }

    fn find_nodes(
        &self,
        partitions: &[usize],
        column: ColumnId,
        value: &[u8],
    ) -> Result<Vec<NodeId>> {
        match self {
            Self::Local(shard) => shard.find_nodes(partitions, column, value),
            Self::Remote(remote) => remote.find_nodes(partitions, column, value),
            Self::Partitioned(source) => source.find_nodes(partitions, column, value),
        }
    }
}
