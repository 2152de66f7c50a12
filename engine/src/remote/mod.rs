//! The part of the graph that other stores have. Requests are batched into one per store.

mod cluster;
mod peer_arrays;
mod replicas;
mod row_buffer;
mod source;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bpb_core::{Result, TransportError};
use bpb_format::Manifest;
use bpb_net::{Payload, PeerConnection, Peers, ReplyStream};
use bpb_sampling::{AdjacencyLists, TopologySource};
use bpb_wire::limits::{MAX_REQUEST_NODES, MAX_TEXT_NODES};
use bpb_wire::{
    ArchivedPackedIds, ArchivedReply, ColumnId, EdgeAttributeSet, HopSamplingParams, NodeId,
    NodeTypeId, PackedIds, Request,
};

pub use cluster::{check_manifest, fetch_manifest, fetch_stats, open_dataset};
pub(crate) use peer_arrays::PeerArraySource;
pub(crate) use replicas::fetch_replicas;
pub use replicas::list_replicated_columns;
pub(crate) use row_buffer::{RemoteRowBuffer, RowPinGuard};
pub(crate) use source::{
    ROUTING_CHUNK_NODES, RemoteHopContext, RemoteReadContext, select_frontier, select_positions,
};

use crate::NodeMap;
use crate::metrics::Metrics;
use crate::node_set::slice_by_id_range;

/// Bounds a request's size: a store keeps its nodes in memory until it has replied.
const NODES_PER_REQUEST: usize = 1 << 16;

/// The part of the graph that is reached through peers.
pub struct RemoteGraph {
    /// The connections to the stores.
    peers: Peers,
    /// The rows that have been fetched.
    pub(crate) row_buffer: Arc<RemoteRowBuffer>,
    manifest: Arc<Manifest>,
    node_map: NodeMap,
    metrics: Arc<Metrics>,
}

impl RemoteGraph {
    /// Fails if the cluster of `peers` is not configured for `manifest`.
    pub(crate) fn new(
        peers: Peers,
        manifest: Arc<Manifest>,
        row_buffer: RemoteRowBuffer,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        check_manifest(peers.cluster(), &manifest)?;
        let node_map = NodeMap::new(manifest.schema());
        Ok(Self { peers, row_buffer: Arc::new(row_buffer), manifest, node_map, metrics })
    }

    fn get_column(&self, column: ColumnId) -> (NodeTypeId, &bpb_wire::Column) {
        self.schema().get_node_column(column).expect("the column was checked")
    }

    /// Routes the positions of `nodes` to their stores, with failover, and calls `send_request` for
    /// each chunk of at most `max_nodes` positions.
    fn send_requests(
        &self,
        nodes: &[NodeId],
        max_nodes: usize,
        send_request: impl AsyncFn(&PeerConnection, &[u32]) -> Result<(), TransportError>,
    ) -> Result<()> {
        let traffic = &self.metrics.traffic;
        self.peers.request_with_failover(
            nodes.len(),
            |position| self.node_map.get_partition(nodes[position]),
            async |connection, positions| {
                for positions in positions.chunks(max_nodes) {
                    traffic.requests.inc();
                    let result = send_request(connection, positions).await;
                    traffic.retries.inc_by(result.is_err().into());
                    result?;
                }
                Ok(())
            },
        )
    }

    /// Fails if one of `nodes`, which a store sent, is not in the graph.
    fn check_nodes(&self, nodes: &ArchivedPackedIds) -> Result<(), TransportError> {
        if nodes.iter().map(|node| node.0).max() < Some(self.schema().node_count()) {
            Ok(())
        } else {
            Err(TransportError::UnexpectedReply)
        }
    }

    /// Samples the nodes of each of `frontiers` with its parameters. Returns `None` if a reply has
    /// more than `max_edges` neighbors per frontier. The rows of `columns` are returned with the
    /// lists, and inserted into the row buffer.
    pub(crate) fn sample_neighbors(
        &self,
        frontiers: &[(Vec<NodeId>, HopSamplingParams)],
        max_edges: usize,
        columns: &[ColumnId],
    ) -> Result<Option<Vec<AdjacencyLists>>> {
        let nodes = Vec::from_iter(frontiers.iter().flat_map(|frontier| &frontier.0).copied());
        let end_offsets = Vec::from_iter(frontiers.iter().scan(0, |end, frontier| {
            *end += frontier.0.len();
            Some(*end)
        }));
        let get_frontier_index =
            |position: u32| end_offsets.partition_point(|&end| end <= position as usize);
        let replies = RefCell::new(Vec::new());
        // For each node, the index of its reply and of its list there.
        let locations = RefCell::new(vec![(0, 0); nodes.len()]);
        let stride = frontiers
            .first()
            .map_or(0, |frontier| frontier.1.edge_attribute_set.compute_layout(self.schema()).1);
        let exceeds_limit = std::cell::Cell::new(false);
        self.send_requests(&nodes, NODES_PER_REQUEST, async |connection, positions| {
            let mut requests = Vec::new();
            let mut remaining = positions;
            while let Some(frontier_index) =
                remaining.first().map(|&first| get_frontier_index(first))
            {
                let frontier_positions = remaining.split_off(
                    ..remaining.partition_point(|&position| {
                        (position as usize) < end_offsets[frontier_index]
                    }),
                );
                let frontier_positions = frontier_positions.unwrap_or_default();
                let first = end_offsets[frontier_index] - frontiers[frontier_index].0.len();
                requests.push((
                    pack_selected_nodes(&nodes, frontier_positions),
                    frontiers[frontier_index].1.select_nodes(
                        frontier_positions.iter().map(|&position| position as usize - first),
                    ),
                ));
            }
            let mut stream = connection
                .send_request(&Request::Sample { hops: requests, columns: columns.into() })
                .await?;
            let max_total_edges = max_edges.saturating_mul(frontiers.len());
            let Some(lists) =
                self.read_lists(&mut stream, positions.len(), max_total_edges, stride).await?
            else {
                exceeds_limit.set(true);
                return Ok(());
            };
            if !columns.is_empty() {
                self.buffer_rows(&mut stream, columns).await?;
            }
            let mut locations = locations.borrow_mut();
            let mut replies = replies.borrow_mut();
            for (index, &position) in positions.iter().enumerate() {
                locations[position as usize] = (replies.len(), index);
            }
            replies.push(lists);
            Ok(())
        })?;
        self.metrics.traffic.fetched_lists.inc_by(nodes.len() as u64);
        let replies = replies.into_inner();
        let mut locations = locations.into_inner().into_iter();
        let collect_lists = |(nodes, _): &(Vec<NodeId>, HopSamplingParams)| {
            let mut lists = AdjacencyLists { words_per_edge: stride, ..AdjacencyLists::default() };
            for (reply, index) in locations.by_ref().take(nodes.len()) {
                lists.append_edges_from(&replies[reply], index);
                lists.end_offsets.push(lists.neighbors.len());
            }
            lists
        };
        Ok((!exceeds_limit.get()).then(|| frontiers.iter().map(collect_lists).collect()))
    }

    /// Reads `list_count` lists. Returns `None` if they have more than `max_edges` neighbors.
    async fn read_lists(
        &self,
        stream: &mut ReplyStream,
        list_count: usize,
        max_edges: usize,
        stride: usize,
    ) -> Result<Option<AdjacencyLists>, TransportError> {
        let mut lists = AdjacencyLists { words_per_edge: stride, ..AdjacencyLists::default() };
        let mut edge_count = 0;
        while (lists.end_offsets.len(), lists.neighbors.len(), lists.edge_attributes.len())
            != (list_count, edge_count, edge_count * stride)
        {
            let reply = stream.read_reply().await?;
            let ArchivedReply::AdjacencyLists { counts, neighbors, edge_attributes } = &*reply
            else {
                return Err(TransportError::UnexpectedReply);
            };
            lists.end_offsets.extend(counts.iter().map(|&count| {
                edge_count += count.to_native() as usize;
                edge_count
            }));
            self.check_nodes(neighbors)?;
            lists.neighbors.extend(neighbors.iter());
            lists.edge_attributes.extend(edge_attributes.iter().map(|word| word.0));
            if lists.edge_attributes.len() > edge_count * stride
                || lists.end_offsets.len() > list_count
                || lists.neighbors.len() > edge_count
            {
                return Err(TransportError::UnexpectedReply);
            }
            if edge_count > max_edges {
                return Ok(None);
            }
        }
        let types = lists
            .edge_attributes
            .iter()
            .step_by(stride.max(1))
            .map(|word| word >> EdgeAttributeSet::ID_BITS);
        if types.max() >= Some(self.schema().edge_types.len() as u64) {
            return Err(TransportError::UnexpectedReply);
        }
        Ok(Some(lists))
    }

    async fn read_node_ids(&self, stream: &mut ReplyStream) -> Result<Vec<NodeId>, TransportError> {
        let mut found = Vec::new();
        loop {
            let reply = stream.read_reply().await?;
            let ArchivedReply::Found { nodes, is_last } = &*reply else {
                return Err(TransportError::UnexpectedReply);
            };
            self.check_nodes(nodes)?;
            found.extend(nodes.iter());
            if *is_last {
                return Ok(found);
            }
        }
    }

    /// Reads `row_count` rows, and calls `on_rows` with each payload and the indices of its rows.
    async fn read_rows(
        &self,
        stream: &mut ReplyStream,
        column: ColumnId,
        row_count: usize,
        on_rows: impl Fn(Range<usize>, &Payload),
    ) -> Result<(), TransportError> {
        let row_bytes = self.get_column(column).1.row_bytes();
        let mut received_count = 0;
        while received_count < row_count {
            let rows = stream.read_payload(row_bytes, row_count - received_count).await?;
            let end = received_count + rows.total_bytes() / row_bytes;
            on_rows(received_count..end, &rows);
            received_count = end;
        }
        self.metrics.traffic.fetched_rows.inc_by(row_count as u64);
        Ok(())
    }

    async fn buffer_rows(
        &self,
        stream: &mut ReplyStream,
        columns: &[ColumnId],
    ) -> Result<(), TransportError> {
        let nodes = self.read_node_ids(stream).await?;
        for &column in columns {
            let nodes =
                slice_by_id_range(&nodes, self.schema().node_id_range(self.get_column(column).0));
            let on_rows = |positions: Range<usize>, rows: &Payload| {
                self.row_buffer.insert_rows(column, nodes[positions].iter().copied(), rows, None)
            };
            self.read_rows(stream, column, nodes.len(), on_rows).await?;
        }
        Ok(())
    }

    /// Fetches the rows of `nodes`, and calls `on_rows` with each payload and the positions of
    /// its rows in `nodes`. Only complete rows are delivered, and after a failover some are
    /// delivered again.
    pub(crate) fn fetch_rows(
        &self,
        column: ColumnId,
        nodes: &[NodeId],
        on_rows: impl FnMut(&[u32], &Payload),
    ) -> Result<()> {
        let on_rows = RefCell::new(on_rows);
        let started = Instant::now();
        self.send_requests(nodes, NODES_PER_REQUEST, async |connection, positions| {
            let mut stream = connection
                .send_request(&Request::Rows {
                    nodes: pack_selected_nodes(nodes, positions),
                    column,
                })
                .await?;
            let on_rows = |range, rows: &Payload| on_rows.borrow_mut()(&positions[range], rows);
            self.read_rows(&mut stream, column, positions.len(), on_rows).await
        })?;
        self.metrics.traffic.fetching_seconds.inc_by(started.elapsed().as_secs_f64());
        Ok(())
    }

    /// Fetches the values that `nodes` have in the text column `column`.
    fn fetch_texts(&self, column: ColumnId, nodes: &[NodeId]) -> Result<Vec<String>> {
        let results = RefCell::new(vec![String::new(); nodes.len()]);
        self.send_requests(nodes, MAX_TEXT_NODES, async |connection, positions| {
            let mut stream = connection
                .send_request(&Request::Texts {
                    nodes: pack_selected_nodes(nodes, positions),
                    column,
                })
                .await?;
            match &*stream.read_reply().await? {
                ArchivedReply::Texts(texts) if texts.len() == positions.len() => {
                    for (&position, text) in positions.iter().zip(texts.iter()) {
                        results.borrow_mut()[position as usize] = text.to_string();
                    }
                    Ok(())
                }
                _ => Err(TransportError::UnexpectedReply),
            }
        })?;
        Ok(results.into_inner())
    }

    /// Returns the nodes of `partitions`, which must be sorted, whose row in `column` is `value`.
    fn fetch_matching_nodes(
        &self,
        partitions: &[usize],
        column: ColumnId,
        value: &[u8],
    ) -> Result<Vec<NodeId>> {
        let results = RefCell::new(Vec::new());
        self.peers.request_with_failover(
            partitions.len(),
            |index| partitions[index],
            async |connection, indices| {
                let mut stream =
                    connection.send_request(&Request::Find { column, value: value.into() }).await?;
                let found = self.read_node_ids(&mut stream).await?;
                let is_requested = |node: &NodeId| {
                    indices
                        .binary_search_by_key(&self.node_map.get_partition(*node), |&index| {
                            partitions[index as usize]
                        })
                        .is_ok()
                };
                results.borrow_mut().extend(found.into_iter().filter(is_requested));
                Ok(())
            },
        )?;
        Ok(results.into_inner())
    }

    /// Propagates the `probabilities` of `nodes` over one hop, and calls `on_reply` with neighbors
    /// and their log miss probabilities. After a failover some are delivered twice, which only
    /// makes the replica selection slightly less accurate.
    pub(crate) fn propagate_probabilities(
        &self,
        nodes: &[NodeId],
        probabilities: &[f32],
        params: &HopSamplingParams,
        on_reply: impl FnMut(&ArchivedPackedIds, &[f32]),
    ) -> Result<()> {
        let on_reply = RefCell::new(on_reply);
        self.send_requests(nodes, MAX_REQUEST_NODES / 4, async |connection, positions| {
            let probabilities =
                positions.iter().map(|&position| probabilities[position as usize]).collect();
            let mut stream = connection
                .send_request(&Request::PropagateProbabilities {
                    nodes: pack_selected_nodes(nodes, positions),
                    probabilities,
                    params: Box::new(params.clone()),
                })
                .await?;
            loop {
                let reply = stream.read_reply().await?;
                let ArchivedReply::LogMissProbabilities { nodes, values, is_last } = &*reply else {
                    return Err(TransportError::UnexpectedReply);
                };
                self.check_nodes(nodes)?;
                on_reply.borrow_mut()(nodes, bytemuck::cast_slice(values));
                if *is_last {
                    return Ok(());
                }
            }
        })
    }
}

fn pack_selected_nodes(nodes: &[NodeId], positions: &[u32]) -> PackedIds {
    PackedIds::new(&Vec::from_iter(positions.iter().map(|&position| nodes[position as usize])))
}
