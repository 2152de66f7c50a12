//! The source traits for the part of the graph that other stores have.

use std::sync::Arc;

use bpb_core::Result;
use bpb_format::Manifest;
use bpb_sampling::{AdjacencyLists, TopologySource, create_batch_size_error};
use bpb_wire::{ColumnId, HopSamplingParams, NodeId, Schema};

use super::RemoteGraph;
use crate::{FeatureSource, NodeMap};

/// Bounds the working memory for routing a row request.
pub(crate) const ROUTING_CHUNK_NODES: usize = 1 << 22;

/// The remote data that was prefetched for a hop, and the data that the hop should prefetch.
#[derive(Clone, Copy, Default)]
pub struct RemoteHopContext<'a> {
    /// The sampled lists of the frontier's remote nodes.
    pub lists: Option<&'a AdjacencyLists>,
    /// The columns whose rows the stores should send together with their lists.
    pub columns: &'a [ColumnId],
}

/// How the rows that a read fetches are treated.
#[derive(Clone, Copy, Default)]
pub struct RemoteReadContext {
    /// Whether they are also inserted into the row buffer.
    pub caches_fetched_rows: bool,
}

/// Returns the `items` at `positions`.
pub(crate) fn select_positions<T: Copy>(items: &[T], positions: &[u32]) -> Vec<T> {
    positions.iter().map(|&position| items[position as usize]).collect()
}

/// Returns the `nodes` at `positions`, with their part of `params`.
pub(crate) fn select_frontier(
    nodes: &[NodeId],
    params: &HopSamplingParams,
    positions: &[u32],
) -> (Vec<NodeId>, HopSamplingParams) {
    (
        select_positions(nodes, positions),
        params.select_nodes(positions.iter().map(|&position| position as usize)),
    )
}

impl TopologySource for RemoteGraph {
    type HopContext<'a> = RemoteHopContext<'a>;

    fn schema(&self) -> &Schema {
        self.manifest.schema()
    }

    fn has_edge_ids(&self) -> bool {
        true
    }

    fn sample_lists(
        &self,
        nodes: &[NodeId],
        params: &HopSamplingParams,
        max_edges: usize,
        context: RemoteHopContext<'_>,
        output: &mut AdjacencyLists,
    ) -> Result<()> {
        output.end_offsets.clear();
        output.end_offsets.resize(nodes.len(), 0);
        output.neighbors.clear();
        output.words_per_edge = params.edge_attribute_set.compute_layout(self.schema()).1;
        let positions = Vec::from_iter(0..nodes.len() as u32);
        self.sample_lists_at(&positions, nodes, params, max_edges, context, output)
    }
}

impl FeatureSource for RemoteGraph {
    type ReadContext<'a> = RemoteReadContext;

    fn gather_rows(
        &self,
        column: ColumnId,
        nodes: &[NodeId],
        context: RemoteReadContext,
        output: &mut [u8],
    ) -> Result<()> {
        let chunk_bytes = ROUTING_CHUNK_NODES * self.get_column(column).1.row_bytes();
        for (nodes, output) in nodes.chunks(ROUTING_CHUNK_NODES).zip(output.chunks_mut(chunk_bytes))
        {
            self.gather_rows_at((0..nodes.len() as u32).collect(), column, nodes, context, output)?;
        }
        Ok(())
    }

    fn read_texts(&self, column: ColumnId, nodes: &[NodeId]) -> Result<Vec<String>> {
        self.fetch_texts(column, nodes)
    }

    fn find_nodes(
        &self,
        partitions: &[usize],
        column: ColumnId,
        value: &[u8],
    ) -> Result<Vec<NodeId>> {
        let mut found = self.fetch_matching_nodes(partitions, column, value)?;
        found.sort_unstable();
        Ok(found)
    }
}

impl RemoteGraph {
    /// Returns the dataset's manifest.
    pub(crate) fn manifest(&self) -> &Arc<Manifest> {
        &self.manifest
    }

    /// Returns the map from node ids to node types and partitions.
    pub(crate) fn node_map(&self) -> &NodeMap {
        &self.node_map
    }

    /// Like [`TopologySource::sample_lists`], but fills only the lists of `output` at the sorted
    /// `positions`, which must be empty.
    pub(crate) fn sample_lists_at(
        &self,
        positions: &[u32],
        nodes: &[NodeId],
        params: &HopSamplingParams,
        max_edges: usize,
        context: RemoteHopContext<'_>,
        output: &mut AdjacencyLists,
    ) -> Result<()> {
        let fetched;
        let lists = match context.lists {
            Some(lists) => lists,
            None => {
                let frontiers = [select_frontier(nodes, params, positions)];
                fetched = self
                    .sample_neighbors(&frontiers, max_edges, context.columns)?
                    .ok_or_else(create_batch_size_error)?;
                &fetched[0]
            }
        };
        if lists.neighbors.len() > max_edges {
            return Err(create_batch_size_error());
        }
        output.insert_lists(positions, lists);
        Ok(())
    }

    /// Like [`FeatureSource::gather_rows`], but fills only the rows of `output` at `positions`.
    /// They come from the row buffer if possible.
    pub(crate) fn gather_rows_at(
        &self,
        mut positions: Vec<u32>,
        column: ColumnId,
        nodes: &[NodeId],
        context: RemoteReadContext,
        output: &mut [u8],
    ) -> Result<()> {
        let row_bytes = self.get_column(column).1.row_bytes();
        self.metrics.traffic.remote_rows.inc_by(positions.len() as u64);
        self.row_buffer.gather_rows(column, nodes, &mut positions, output);
        let missing_nodes = select_positions(nodes, &positions);
        self.fetch_rows(column, &missing_nodes, |indices, rows| {
            let row_indices = indices.iter().map(|&index| positions[index as usize] as usize);
            rows.scatter_rows(row_bytes, row_indices, output);
            // The cache reads the payload, since another process may write to `output`.
            if context.caches_fetched_rows {
                let nodes = indices.iter().map(|&index| missing_nodes[index as usize]);
                self.row_buffer.insert_rows(column, nodes, rows, None);
            }
        })
    }
}
