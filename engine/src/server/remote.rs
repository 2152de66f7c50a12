//! Serves this store's partitions to peers and clients over QUIC.
//!
//! A long reply is produced one chunk at a time, as the client reads it, so a request's memory is
//! bounded regardless of the size of its reply.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bpb_core::{Error, Result, TransportError, require};
use bpb_net::transport::TransportLimits;
use bpb_net::{frames, with_io_timeout};
use bpb_sampling::{AdjacencyLists, TopologySource};
use bpb_wire::frame::{Archived, FrameError, deserialize};
use bpb_wire::limits::{MAX_BATCH_COLUMNS, MAX_FRAME_BYTES, MAX_REQUEST_NODES, MAX_TEXT_NODES};
use bpb_wire::{
    ArchivedRequest, ColumnId, HandshakeRequest, HopSamplingParams, NodeId, PackedIds, Reply,
    Request,
};
use quinn::{Connection, Endpoint, RecvStream, SendStream};
use tokio::task::block_in_place;

use super::admission::{AdmissionController, ClientConnection, ExtraMemory, Permit};
use super::{RequestError, ServerState, StoreDirectory, unpack_nodes};
use crate::FeatureSource;
use crate::memory_pool::{MemoryCategory, MemoryPool};
use crate::node_set::slice_by_id_range;
use crate::planner::LogMissProbabilities;
use crate::storage::{Frontier, Shard};

const MAX_CONNECTIONS: usize = 4096;
/// The network's memory budget covers this many connections. Each further one is reserved
/// separately.
const PREALLOCATED_CONNECTIONS: usize = 8;
const CONNECTION_BYTES: u64 =
    TransportLimits::STORE.max_streams as u64 * TransportLimits::STORE.receive_window_bytes as u64;
const CHUNK_BYTES: usize = 256 << 10;
/// A larger chunk lets more cold rows be read from disk concurrently.
const TIERED_CHUNK_BYTES: usize = 2 << 20;
/// A request of at most this size is read before admission, so that a handshake never queues.
const MAX_UNADMITTED_REQUEST_BYTES: usize = 1024;
/// A request is in memory as a frame, as ids of up to twice that size, and as sampling parameters.
const REQUEST_COPIES: usize = 4;
/// A reply is in memory as values, in packed form, and as a frame in a growing buffer.
const REPLY_COPIES: usize = 4;
/// The number of nodes whose log-miss probabilities are summed before they are sent.
const MAX_ACCUMULATED_NODES: usize = 400_000;

/// The server of the store's QUIC endpoint.
pub(super) struct RemoteService {
    /// The state that provides the engine.
    pub state: Arc<ServerState>,
    /// The store's data directory, from which files are served.
    pub directory: Arc<StoreDirectory>,
    /// The limit on the memory of requests and replies.
    pub admission: AdmissionController,
    /// The handshake that clients must send.
    pub expected_handshake: HandshakeRequest,
}

/// The handler of one admitted request.
struct RequestHandler<'a> {
    shard: &'a Shard,
    memory_pool: &'a Arc<MemoryPool>,
    permit: Permit<'a>,
    send: &'a mut SendStream,
    chunk_bytes: usize,
}

impl RemoteService {
    /// Accepts connections until `endpoint` closes, and handles each in a task.
    pub async fn serve(self: Arc<Self>, endpoint: &Endpoint) {
        while let Some(incoming) = endpoint.accept().await {
            let client_address = incoming.remote_address();
            let connection_count = endpoint.open_connections();
            if connection_count >= MAX_CONNECTIONS {
                tracing::warn!("refused {client_address}: {MAX_CONNECTIONS} connections are open");
                incoming.refuse();
                continue;
            }
            let service = self.clone();
            tokio::spawn(async move {
                match with_io_timeout(async { Ok(incoming.await?) }).await {
                    Ok(connection) => {
                        service
                            .handle_connection(
                                connection,
                                connection_count >= PREALLOCATED_CONNECTIONS,
                            )
                            .await
                    }
                    Err(error @ TransportError::WrongKey(_)) => {
                        tracing::warn!("refused {client_address}: {error}")
                    }
                    Err(_) => {}
                }
            });
        }
    }

    async fn handle_connection(self: Arc<Self>, connection: Connection, needs_reservation: bool) {
        let engine = self.state.get_engine().filter(|_| needs_reservation);
        let _reservation = engine.map(|engine| {
            engine.memory_pool().reserve_unchecked(MemoryCategory::Connections, CONNECTION_BYTES)
        });
        let client = Arc::new(ClientConnection::new(connection));
        let has_handshake = Arc::new(AtomicBool::new(false));
        while let Ok((mut send, receive)) = client.connection.accept_bi().await {
            let service = self.clone();
            let client = client.clone();
            let has_handshake = has_handshake.clone();
            tokio::spawn(async move {
                if let Err(error) =
                    service.handle_stream(&client, &has_handshake, receive, &mut send).await
                {
                    error.report_to_client(client.connection.remote_address(), &mut send).await;
                }
            });
        }
    }

    async fn handle_stream(
        &self,
        client: &ClientConnection,
        has_handshake: &AtomicBool,
        mut receive: RecvStream,
        send: &mut SendStream,
    ) -> Result<(), RequestError> {
        let length = with_io_timeout(frames::read_length(&mut receive, MAX_FRAME_BYTES)).await?;
        let length = length.ok_or(TransportError::from(FrameError::Truncated))?;
        let engine = self.state.get_engine();
        let is_tiered =
            engine.as_ref().is_some_and(|engine| engine.source().get_tiered_shard().is_some());
        let chunk_bytes = self.admission.limit_chunk_bytes(if is_tiered {
            TIERED_CHUNK_BYTES
        } else {
            CHUNK_BYTES
        });
        let admit =
            || self.admission.admit_request(client, REQUEST_COPIES * length + 2 * chunk_bytes);
        let body = frames::read_body::<Request>(&mut receive, length);
        let (request, permit) = if length <= MAX_UNADMITTED_REQUEST_BYTES {
            (with_io_timeout(body).await?, None)
        } else {
            let permit = admit().await?;
            (permit.wait_for_client(body).await?, Some(permit))
        };
        let get_permit =
            async || if let Some(permit) = permit { Ok(permit) } else { admit().await };
        let reply = match &*request {
            ArchivedRequest::Handshake(handshake) => {
                self.check_handshake(&deserialize(handshake))?;
                has_handshake.store(true, Ordering::Release);
                Reply::Handshake(self.state.get_local_endpoint())
            }
            _ if !has_handshake.load(Ordering::Acquire) => {
                Err(Error::BadRequest("a connection must start with a hello handshake".into()))?
            }
            ArchivedRequest::Stats => {
                Reply::Stats(Box::new(engine.ok_or_else(RequestError::not_ready)?.get_stats()))
            }
            ArchivedRequest::Manifest => {
                let manifest = block_in_place(|| self.directory.load_manifest())?;
                let reply_bytes = REPLY_COPIES * manifest.text().len();
                // A small manifest does not queue, so that clients can connect to a busy store.
                if reply_bytes as u64 > CONNECTION_BYTES {
                    drop(get_permit);
                    let permit = self.admission.admit_request(client, reply_bytes).await?;
                    return Ok(permit
                        .send_reply(send, &Reply::Manifest(manifest.text().into()))
                        .await?);
                }
                Reply::Manifest(manifest.text().into())
            }
            ArchivedRequest::File { partition, array } => {
                let permit = get_permit().await?;
                let file = block_in_place(|| {
                    self.directory
                        .open_array(partition.to_native() as usize, array.to_native() as usize)
                })?;
                let mut chunks = file.read_chunks();
                while let Some(chunk) = block_in_place(|| chunks.next()) {
                    permit.send_chunk(send, chunk?).await?;
                }
                return Ok(());
            }
            request => {
                let engine = &engine.ok_or_else(RequestError::not_ready)?;
                let shard = engine.source().shard().ok_or_else(RequestError::not_ready)?;
                let memory_pool = engine.memory_pool();
                let permit = get_permit().await?;
                return RequestHandler { shard, memory_pool, permit, send, chunk_bytes }
                    .handle_request(request)
                    .await;
            }
        };
        Ok(frames::write_record(send, &reply).await?)
    }

    fn check_handshake(&self, handshake: &HandshakeRequest) -> Result<()> {
        let HandshakeRequest { store, dataset_id: dataset, placement_hash: placement } =
            &self.expected_handshake;
        let help = "\n  help: give every host the same cluster.toml, and restart the stores";
        require(handshake.store == *store, || {
            format!("this is {store}, not {}{help}", handshake.store)
        })?;
        require(handshake.dataset_id == *dataset, || {
            format!("it serves dataset {dataset}, not {:?}{help}", handshake.dataset_id)
        })?;
        require(handshake.placement_hash == *placement, || {
            format!("it follows another placement of the partitions{help}")
        })
    }
}

impl<'a> RequestHandler<'a> {
    async fn handle_request(&mut self, request: &ArchivedRequest) -> Result<(), RequestError> {
        let shard = self.shard;
        let validator = shard.validator();
        match request {
            ArchivedRequest::Sample { hops, columns } => {
                require(columns.len() <= MAX_BATCH_COLUMNS, || {
                    format!(
                        "the request names {} columns, and the limit is {MAX_BATCH_COLUMNS}",
                        columns.len()
                    )
                })?;
                self.send_samples(hops, &deserialize::<Vec<ColumnId>>(columns)).await
            }
            ArchivedRequest::Rows { nodes, column } => {
                self.send_rows(&unpack_nodes(nodes)?, deserialize(column)).await
            }
            ArchivedRequest::PropagateProbabilities { nodes, probabilities, params } => {
                let params = deserialize::<HopSamplingParams>(params);
                let probabilities = bytemuck::cast_slice(probabilities);
                self.send_probabilities(&unpack_nodes(nodes)?, probabilities, &params).await
            }
            ArchivedRequest::Find { column, value } => {
                let column = deserialize(column);
                validator.get_column(column)?;
                let mut chunks = shard.find_in_chunks(column, value, self.chunk_bytes / 2);
                while let Some(nodes) =
                    block_in_place(|| chunks.find(|nodes| !nodes.as_ref().is_ok_and(Vec::is_empty)))
                {
                    let reply = Reply::Found { nodes: PackedIds::new(&nodes?), is_last: false };
                    self.send_reply(reply).await?;
                }
                self.send_found_nodes(&[]).await
            }
            ArchivedRequest::Texts { nodes, column } => {
                let column = deserialize(column);
                let nodes = unpack_nodes(nodes)?;
                require(nodes.len() <= MAX_TEXT_NODES, || {
                    format!(
                        "text is requested for {} nodes, and the limit is {MAX_TEXT_NODES}",
                        nodes.len()
                    )
                })?;
                validator.check_text_column(column)?;
                validator.check_rows(column, &nodes)?;
                shard.check_local_nodes(&nodes)?;
                let reply_bytes = REPLY_COPIES as u64 * shard.count_text_bytes(column, &nodes);
                let _memory = self.reserve_reply(reply_bytes).await?;
                self.send_reply(Reply::Texts(self.run_read(|| shard.read_texts(column, &nodes))?))
                    .await
            }
            _ => Err(Error::BadRequest(
                "batches are built only for trainers on the store's host".into(),
            ))?,
        }
    }

    async fn send_reply(&mut self, reply: Reply) -> Result<(), RequestError> {
        Ok(self.permit.send_reply(self.send, &reply).await?)
    }

    /// Reserves what a reply of `bytes` needs beyond the two chunks that its request was admitted
    /// with.
    async fn reserve_reply(&self, bytes: u64) -> Result<Option<ExtraMemory<'a>>, RequestError> {
        match bytes.saturating_sub(2 * self.chunk_bytes as u64) {
            0 => Ok(None),
            extra_bytes => self.permit.reserve_extra(self.memory_pool, extra_bytes).await.map(Some),
        }
    }

    /// Reserves memory for the longest list that `params` sample from `nodes`, which is never
    /// split.
    async fn reserve_longest_list(
        &self,
        nodes: &[NodeId],
        params: &HopSamplingParams,
    ) -> Result<Option<ExtraMemory<'a>>, RequestError> {
        let schema = self.shard.schema();
        // A neighbor is in memory as an id and in a frame, and so is each of its edge's words.
        let edge_bytes = 16 * (1 + params.edge_attribute_set.compute_layout(schema).1 as u64);
        let fanouts =
            schema.edge_type_ids().map(|index| params.get_fanout(index).get_sample_size(u64::MAX));
        if fanouts.fold(0, u64::saturating_add) <= self.chunk_bytes as u64 / edge_bytes {
            return Ok(None);
        }
        self.reserve_reply(edge_bytes * self.shard.count_max_sampled_edges(nodes, params)).await
    }

    /// Runs `read` on this store's partitions, off the network threads if it may block on the disk.
    fn run_read<T>(&self, read: impl FnOnce() -> T) -> T {
        if self.shard.tiered_storage().is_some() { block_in_place(read) } else { read() }
    }

    async fn send_samples(
        &mut self,
        hops: &[Archived<(PackedIds, HopSamplingParams)>],
        columns: &[ColumnId],
    ) -> Result<(), RequestError> {
        let mut local_nodes = Vec::new();
        for hop in hops {
            let params = &deserialize::<HopSamplingParams>(&hop.1);
            let all_nodes = unpack_nodes(&hop.0)?;
            self.shard.validator().check_hop_params(params, all_nodes.len())?;
            let shard = self.shard;
            shard.check_local_nodes(&all_nodes)?;
            let mut nodes = &all_nodes[..];
            let _memory = self.reserve_longest_list(&all_nodes, params).await?;
            let mut lists = AdjacencyLists::default();
            while !nodes.is_empty() {
                lists.clear();
                let sampled_count = self.run_read(|| {
                    let filters = params
                        .node_filters
                        .get(all_nodes.len() - nodes.len()..)
                        .unwrap_or_default();
                    let max_edges = self.chunk_bytes
                        / 16
                        / params.edge_attribute_set.compute_layout(self.shard.schema()).1.max(1);
                    shard.sample_neighbors(
                        Frontier { nodes, filters },
                        params,
                        max_edges,
                        None,
                        &mut lists,
                    )
                })?;
                let sampled_nodes = nodes.split_off(..sampled_count).unwrap_or_default();
                if !columns.is_empty() && local_nodes.len() < MAX_REQUEST_NODES {
                    local_nodes.extend(
                        sampled_nodes
                            .iter()
                            .chain(&lists.neighbors)
                            .filter(|&&node| shard.contains_node(node)),
                    );
                }
                let get_count = |list: &[NodeId]| u32::try_from(list.len()).unwrap_or(u32::MAX);
                let mut counts = Vec::from_iter(lists.iter().map(get_count));
                // The list of one high-degree node may exceed a frame.
                let mut neighbors = pack_in_chunks(&lists.neighbors);
                let mut words = pack_in_chunks(bytemuck::cast_slice(&lists.edge_attributes));
                while let chunks @ ([Some(_), _] | [_, Some(_)]) = [neighbors.next(), words.next()]
                {
                    let [neighbors, edge_attributes] =
                        chunks.map(|chunk| chunk.unwrap_or(PackedIds::new(&[])));
                    self.send_reply(Reply::AdjacencyLists {
                        counts: std::mem::take(&mut counts),
                        neighbors,
                        edge_attributes,
                    })
                    .await?;
                }
            }
        }
        if !columns.is_empty() {
            local_nodes.sort_unstable();
            local_nodes.dedup();
            self.send_found_nodes(&local_nodes).await?;
            for &column in columns {
                let (node_type, _) = self.shard.validator().get_column_with_node_type(column)?;
                let ids = self.shard.schema().node_id_range(node_type);
                self.send_rows(slice_by_id_range(&local_nodes, ids), column).await?;
            }
        }
        Ok(())
    }

    async fn send_rows(&mut self, nodes: &[NodeId], column: ColumnId) -> Result<(), RequestError> {
        let row_bytes = self.shard.validator().get_row_bytes(column)?;
        self.shard.validator().check_rows(column, nodes)?;
        let shard = self.shard;
        shard.check_local_nodes(nodes)?;
        for nodes in nodes.chunks(self.chunk_bytes.div_ceil(row_bytes)) {
            let mut rows = vec![0; nodes.len() * row_bytes];
            self.run_read(|| shard.gather_rows(column, nodes, None, &mut rows))?;
            self.permit.send_chunk(self.send, rows).await?;
        }
        Ok(())
    }

    async fn send_found_nodes(&mut self, found: &[NodeId]) -> Result<(), RequestError> {
        let mut chunks = pack_in_chunks(found).peekable();
        while let Some(nodes) = chunks.next() {
            self.send_reply(Reply::Found { nodes, is_last: chunks.peek().is_none() }).await?;
        }
        Ok(())
    }

    async fn send_probabilities(
        &mut self,
        nodes: &[NodeId],
        probabilities: &[f32],
        params: &HopSamplingParams,
    ) -> Result<(), RequestError> {
        require(nodes.len() == probabilities.len(), || {
            format!(
                "probabilities has length {}, expected one per node ({})",
                probabilities.len(),
                nodes.len()
            )
        })?;
        self.shard.validator().check_hop_params(params, nodes.len())?;
        let shard = self.shard;
        shard.check_local_nodes(nodes)?;
        let mut processed_count = 0;
        let _memory = self.reserve_longest_list(nodes, &HopSamplingParams::ALL).await?;
        loop {
            let mut accumulator = LogMissProbabilities::new(
                shard.schema(),
                MAX_ACCUMULATED_NODES.min(self.chunk_bytes),
            );
            processed_count += block_in_place(|| {
                accumulator.add_local_lists(
                    shard,
                    &nodes[processed_count..],
                    &probabilities[processed_count..],
                    params,
                )
            })?;
            let (found, sums): (Vec<_>, Vec<_>) = accumulator.into_sums().unzip();
            for (chunk_index, found) in pack_in_chunks(&found).enumerate() {
                let first = chunk_index * MAX_REQUEST_NODES;
                let end = sums.len().min((chunk_index + 1) * MAX_REQUEST_NODES);
                let is_last = processed_count == nodes.len() && end == sums.len();
                self.send_reply(Reply::LogMissProbabilities {
                    nodes: found,
                    values: sums[first..end].into(),
                    is_last,
                })
                .await?;
            }
            if processed_count == nodes.len() {
                return Ok(());
            }
        }
    }
}

/// Packs `nodes` into at least one chunk, each small enough for a frame.
fn pack_in_chunks(nodes: &[NodeId]) -> impl Iterator<Item = PackedIds> {
    nodes.chunks(MAX_REQUEST_NODES).chain(nodes.is_empty().then_some(nodes)).map(PackedIds::new)
}
