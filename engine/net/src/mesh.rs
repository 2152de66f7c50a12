//! Tagged messages between the ranks of one job, over a full mesh of connections.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bpb_core::{Error, Result, TransportError};
use parking_lot::Mutex;
use quinn::{Connection, ConnectionError, Endpoint};
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};

use super::transport::{self, TransportLimits};
use super::{HEARTBEAT_INTERVAL, IDLE_TIMEOUT};
use crate::cluster::Credentials;

const CERTIFICATE_NAME: &str = "rank";
/// A rank has no failover, so its idle timeout is longer than a store's.
const TRANSPORT_LIMITS: TransportLimits = TransportLimits {
    max_streams: 256,
    receive_window_bytes: 8 << 20,
    idle_timeout: Duration::from_secs(10),
};
/// How long a live rank may delay a message, for example while it evaluates one layer.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const MAX_MESSAGE_BYTES: usize = 4 << 30;
/// The maximum size of a close reason, which must fit in one packet.
const MAX_REASON_BYTES: usize = 900;

/// The parameters with which the ranks of a job find and connect to each other.
pub struct Rendezvous<'a> {
    /// The rank of this process.
    pub rank: usize,
    /// The number of ranks.
    pub world_size: usize,
    /// Rank 0's `HOST:PORT`.
    pub address: &'a str,
    /// The shared secret that authenticates the ranks.
    pub secret: &'a [u8],
    /// How long to wait for the other ranks to start.
    pub timeout: Duration,
}

/// One rank's connections to all other ranks.
pub struct Mesh {
    endpoint: Endpoint,
    /// The connection to each rank. This rank's entry is `None`.
    connections: Vec<Option<Connection>>,
    inbox: Arc<Inbox>,
    outboxes: Vec<Arc<Outbox>>,
    send_tasks: Mutex<JoinSet<()>>,
}

/// Queued messages for one rank. They wait outside QUIC's buffers, so that lower tags go first.
struct Outbox {
    queue: Mutex<BTreeMap<u64, Vec<u8>>>,
    dequeue_lock: tokio::sync::Mutex<()>,
    /// One permit for each byte that may be in flight.
    in_flight_permits: Semaphore,
}

#[derive(Default)]
struct Inbox {
    messages: Mutex<HashMap<(usize, u64), Vec<u8>>>,
    arrived: Notify,
}

fn build_rank_error(rank: usize, address: impl ToString, cause: TransportError) -> Error {
    let cause = match cause {
        TransportError::WrongKey(_) => TransportError::Rejected(
            "it belongs to another job\n  help: give every rank the same dataset or cluster keys, and the same BPB_SECRET".into(),
        ),
        cause => cause,
    };
    Error::Rank { rank, address: address.to_string(), cause }
}

fn build_close_error(rank: usize, connection: &Connection, error: ConnectionError) -> Error {
    let cause = match error {
        ConnectionError::TimedOut => {
            TransportError::TimedOut(TRANSPORT_LIMITS.idle_timeout.as_secs())
        }
        ConnectionError::ApplicationClosed(close) => TransportError::Rejected(format!(
            "it stopped: {}",
            String::from_utf8_lossy(&close.reason)
        )),
        error => error.into(),
    };
    build_rank_error(rank, connection.remote_address(), cause)
}

/// Sends `parts` on a new stream, and returns everything that the peer sends back.
async fn exchange_on_stream(
    connection: &Connection,
    parts: [Vec<u8>; 2],
) -> Result<Vec<u8>, TransportError> {
    let (mut send, mut receive) = connection.open_bi().await?;
    for part in parts {
        send.write_chunk(part.into()).await.map_err(std::io::Error::from)?;
    }
    drop(send);
    read_all(&mut receive).await
}

async fn read_all(stream: &mut quinn::RecvStream) -> Result<Vec<u8>, TransportError> {
    stream.read_to_end(MAX_MESSAGE_BYTES).await.map_err(|error| match error {
        quinn::ReadToEndError::Read(error) => std::io::Error::from(error).into(),
        quinn::ReadToEndError::TooLong => TransportError::UnexpectedReply,
    })
}

impl Rendezvous<'_> {
    /// Connects to `rank`, retrying until `deadline`, and returns its reply to the handshake.
    async fn connect_to_rank(
        &self,
        endpoint: &Endpoint,
        credentials: &Credentials,
        rank: usize,
        address: SocketAddr,
        deadline: Instant,
    ) -> Result<(Connection, Vec<u8>)> {
        let connect_with_retry = async {
            loop {
                match transport::connect_to_server(
                    Some(endpoint),
                    address,
                    CERTIFICATE_NAME,
                    credentials,
                    TRANSPORT_LIMITS,
                )
                .await
                {
                    Err(cause) if cause.is_retryable() => {
                        tokio::time::sleep(HEARTBEAT_INTERVAL / 10).await
                    }
                    result => return result,
                }
            }
        };
        let timeout_error = Err(TransportError::TimedOut(self.timeout.as_secs()));
        let connection = timeout_at(deadline, connect_with_retry)
            .await
            .unwrap_or(timeout_error)
            .map_err(|cause| build_rank_error(rank, address, cause))?;
        self.send_handshake(rank, connection).await
    }

    /// Sends this rank's handshake to `rank`, and returns the connection with the reply.
    async fn send_handshake(
        &self,
        rank: usize,
        connection: Connection,
    ) -> Result<(Connection, Vec<u8>)> {
        let address = connection.remote_address();
        // The peer replies or closes the connection by its own deadline.
        match exchange_on_stream(
            &connection,
            [self.rank, self.world_size].map(|number| (number as u64).to_le_bytes().into()),
        )
        .await
        {
            Ok(reply) => Ok((connection, reply)),
            Err(cause) => Err(connection
                .close_reason()
                .map_or(build_rank_error(rank, address, cause), |error| {
                    build_close_error(rank, &connection, error)
                })),
        }
    }

    /// Accepts the handshake of every higher rank, and returns the streams for the replies.
    async fn accept_ranks(
        &self,
        endpoint: &Endpoint,
        connections: &mut [Option<Connection>],
        deadline: Instant,
    ) -> Result<Vec<quinn::SendStream>> {
        let mut handshakes = JoinSet::new();
        let mut reply_streams = Vec::new();
        while reply_streams.len() < self.world_size - 1 - self.rank {
            tokio::select! {
                Some(incoming) = endpoint.accept() => drop(handshakes.spawn(async move {
                    let connection = incoming.await?;
                    let (reply, mut handshake) = connection.accept_bi().await?;
                    Ok::<_, TransportError>((read_all(&mut handshake).await?, connection, reply))
                })),
                // A peer whose handshake fails belongs to another job, or will retry.
                Some(result) = handshakes.join_next() => if let Ok(Ok((handshake, connection, reply))) = result {
                    let address = connection.remote_address();
                    let [rank, world_size] = bytemuck::try_pod_read_unaligned::<[u64; 2]>(&handshake).unwrap_or_default().map(|number| number as usize);
                    let reason = match connections.get_mut(rank).filter(|_| world_size == self.world_size) {
                        Some(entry @ None) if rank > self.rank => {
                            *entry = Some(connection);
                            reply_streams.push(reply);
                            continue;
                        }
                        Some(_) => "another process has the same RANK".into(),
                        None => format!("its WORLD_SIZE is {world_size}, not {}", self.world_size),
                    };
                    connection.close(0u32.into(), reason.as_bytes());
                    return Err(build_rank_error(rank, address, TransportError::Rejected(reason)));
                },
                () = tokio::time::sleep_until(deadline) => {
                    let missing_ranks = (self.rank + 1..self.world_size).filter(|&rank| connections[rank].is_none());
                    return Err(Error::BadRequest(format!(
                        "{} did not join in {} seconds\n  help: check that UDP reaches {}, or raise --start-timeout",
                        Vec::from_iter(missing_ranks.take(16).map(|rank| format!("rank {rank}"))).join(", "),
                        self.timeout.as_secs(),
                        self.address
                    )));
                }
            }
        }
        Ok(reply_streams)
    }

    /// Connects every pair of ranks. Rank 0 accepts all others, and sends each the observed
    /// addresses.
    async fn connect_all_ranks(
        &self,
        endpoint: &Endpoint,
        credentials: &Credentials,
        leader: Option<Connection>,
        connections: &mut [Option<Connection>],
        deadline: Instant,
    ) -> Result<()> {
        let Some(leader) = leader else {
            let reply_streams = self.accept_ranks(endpoint, connections, deadline).await?;
            let addresses =
                Vec::from_iter(connections.iter().flatten().map(Connection::remote_address));
            let addresses = serde_json::to_vec(&addresses).expect("addresses serialise");
            for mut reply in reply_streams {
                // If the rank has disconnected, the first message detects it.
                let _ = reply.write_all(&addresses).await;
            }
            return Ok(());
        };
        let leader_address = leader.remote_address();
        let (connection, reply) = self.send_handshake(0, leader).await?;
        connections[0] = Some(connection);
        let addresses: Vec<SocketAddr> = serde_json::from_slice(&reply)
            .map_err(|_| build_rank_error(0, leader_address, TransportError::UnexpectedReply))?;
        let deadline = Instant::now() + self.timeout;
        let connect_to_rank = async |(rank, mut address): (usize, SocketAddr)| {
            // A loopback address means that the rank is on rank 0's host.
            if address.ip().is_loopback() && !leader_address.ip().is_loopback() {
                address.set_ip(leader_address.ip());
            }
            Ok::<_, Error>(Some(
                self.connect_to_rank(endpoint, credentials, rank, address, deadline).await?.0,
            ))
        };
        let outgoing =
            futures_util::future::try_join_all((1..self.rank).zip(addresses).map(connect_to_rank));
        let incoming = async { self.accept_ranks(endpoint, connections, deadline).await.map(drop) };
        let (lower_ranks, ()) = tokio::try_join!(outgoing, incoming)?;
        for (entry, connection) in connections[1..].iter_mut().zip(lower_ranks) {
            *entry = connection;
        }
        Ok(())
    }

    /// Returns this rank's endpoint and, on every other rank than 0, its connection to rank 0.
    ///
    /// Each attempt resolves `self.address` again: a name may appear only once its host is up, and
    /// may have a stale address before that. Without `is_local`, the endpoint listens on every
    /// interface, since a host's own name may resolve to a loopback address such as 127.0.1.1.
    async fn open_endpoint(
        &self,
        credentials: &Credentials,
        is_local: bool,
        deadline: Instant,
    ) -> Result<(Endpoint, Option<Connection>)> {
        let timeout_error = || TransportError::TimedOut(self.timeout.as_secs());
        let mut last_error = build_rank_error(0, self.address, timeout_error());
        let attempts = async {
            loop {
                let leader = match transport::resolve_address(self.address).await {
                    Ok(address) => address,
                    Err(error) => {
                        last_error = build_rank_error(0, self.address, error.into());
                        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
                        continue;
                    }
                };
                let mut local =
                    if is_local { leader } else { transport::get_wildcard_address(leader) };
                local.set_port(if self.rank == 0 { leader.port() } else { 0 });
                let endpoint = transport::bind_server(local, credentials, TRANSPORT_LIMITS)
                    .map_err(Error::system(format!("listen for ranks on {local}")))?;
                if self.rank == 0 {
                    return Ok((endpoint, None));
                }
                last_error = build_rank_error(0, leader, timeout_error());
                match transport::connect_to_server(
                    Some(&endpoint),
                    leader,
                    CERTIFICATE_NAME,
                    credentials,
                    TRANSPORT_LIMITS,
                )
                .await
                {
                    Ok(connection) => return Ok((endpoint, Some(connection))),
                    Err(cause) if cause.is_retryable() => {
                        tokio::time::sleep(HEARTBEAT_INTERVAL / 10).await
                    }
                    Err(cause) => return Err(build_rank_error(0, leader, cause)),
                }
            }
        };
        let result = timeout_at(deadline, attempts).await;
        result.unwrap_or(Err(last_error))
    }

    /// Connects to all other ranks. With `is_local`, the endpoint listens only on rank 0's address.
    pub async fn join_mesh(&self, is_local: bool) -> Result<Mesh> {
        let credentials = Credentials::from_secret(self.secret, CERTIFICATE_NAME);
        let deadline = Instant::now() + self.timeout;
        let (endpoint, leader) = self.open_endpoint(&credentials, is_local, deadline).await?;
        let mut connections = vec![None; self.world_size];
        let result = self
            .connect_all_ranks(&endpoint, &credentials, leader, &mut connections, deadline)
            .await;
        let create_outbox = |_| {
            Arc::new(Outbox {
                queue: Mutex::default(),
                dequeue_lock: tokio::sync::Mutex::default(),
                in_flight_permits: Semaphore::new(TRANSPORT_LIMITS.receive_window_bytes as usize),
            })
        };
        let outboxes = (0..self.world_size).map(create_outbox).collect();
        let mesh = Mesh {
            endpoint,
            connections,
            inbox: Arc::default(),
            outboxes,
            send_tasks: Mutex::default(),
        };
        if let Err(error) = result {
            mesh.close(&error.to_string()).await;
            return Err(error);
        }
        for (rank, connection) in mesh.iter_peers() {
            tokio::spawn(mesh.inbox.clone().receive_messages(rank, connection.clone()));
        }
        Ok(mesh)
    }
}

impl Inbox {
    async fn receive_messages(self: Arc<Self>, source_rank: usize, connection: Connection) {
        while let Ok((ack_stream, mut stream)) = connection.accept_bi().await {
            let inbox = self.clone();
            tokio::spawn(async move {
                let mut message = read_all(&mut stream).await.ok()?;
                let tag = u64::from_le_bytes(*message.last_chunk()?);
                message.truncate(message.len() - size_of_val(&tag));
                inbox.messages.lock().insert((source_rank, tag), message);
                inbox.arrived.notify_waiters();
                drop(ack_stream);
                Some(())
            });
        }
    }
}

impl Mesh {
    fn iter_peers(&self) -> impl Iterator<Item = (usize, &Connection)> {
        self.connections
            .iter()
            .enumerate()
            .filter_map(|(rank, connection)| Some((rank, connection.as_ref()?)))
    }

    fn get_connection(&self, rank: usize) -> &Connection {
        self.connections[rank].as_ref().expect("a rank sends nothing to itself")
    }

    /// Queues `message`, and sends it on the current runtime. A failure is reported by the next
    /// [`Self::receive`] from `destination_rank`.
    pub fn send(&self, destination_rank: usize, tag: u64, message: Vec<u8>) {
        let connection = self.get_connection(destination_rank).clone();
        let send_tasks = &mut *self.send_tasks.lock();
        while send_tasks.try_join_next().is_some() {}
        let outbox = self.outboxes[destination_rank].clone();
        outbox.queue.lock().insert(tag, message);
        send_tasks.spawn(async move {
            let dequeue_guard = outbox.dequeue_lock.lock().await;
            let next_message = outbox.queue.lock().pop_first();
            let (tag, message) = next_message.expect("one message is queued for each task");
            let _permit = outbox
                .in_flight_permits
                .acquire_many(
                    message.len().min(TRANSPORT_LIMITS.receive_window_bytes as usize / 2) as u32
                )
                .await;
            drop(dequeue_guard);
            drop(exchange_on_stream(&connection, [message, tag.to_le_bytes().into()]).await)
        });
    }

    /// Returns whether the message with `tag` from `source_rank` can be received without waiting.
    pub fn has_arrived(&self, source_rank: usize, tag: u64) -> bool {
        self.inbox.messages.lock().contains_key(&(source_rank, tag))
    }

    /// Waits for the message with `tag` from `source_rank`. Fails on a disconnection or a timeout.
    pub async fn receive(&self, source_rank: usize, tag: u64) -> Result<Vec<u8>> {
        let connection = self.get_connection(source_rank);
        let deadline = Instant::now() + MESSAGE_TIMEOUT;
        loop {
            // Messages that arrived before the connection closed remain valid.
            let arrived = self.inbox.arrived.notified();
            let close_reason = connection.close_reason();
            if let Some(message) = self.inbox.messages.lock().remove(&(source_rank, tag)) {
                return Ok(message);
            }
            if let Some(error) = close_reason {
                return Err(build_close_error(source_rank, connection, error));
            }
            tokio::select! {
                () = arrived => {}
                _ = connection.closed() => {}
                () = tokio::time::sleep_until(deadline) => {
                    return Err(build_rank_error(source_rank, connection.remote_address(), TransportError::Stalled(MESSAGE_TIMEOUT.as_secs())));
                }
            }
        }
    }

    /// Fails if the connection to any rank has closed.
    pub fn check_connections(&self) -> Result<()> {
        self.iter_peers().try_for_each(|(rank, connection)| {
            connection
                .close_reason()
                .map_or(Ok(()), |error| Err(build_close_error(rank, connection, error)))
        })
    }

    /// Waits briefly for sent messages to be delivered, and closes every connection with `reason`.
    pub async fn close(&self, reason: &str) {
        let send_tasks = std::mem::take(&mut *self.send_tasks.lock());
        let _ = timeout(IDLE_TIMEOUT, send_tasks.join_all()).await;
        self.endpoint
            .close(0u32.into(), &reason.as_bytes()[..reason.floor_char_boundary(MAX_REASON_BYTES)]);
        let _ = timeout(HEARTBEAT_INTERVAL, self.endpoint.wait_idle()).await;
    }
}
