//! The connection to one store. A background task keeps it open, so that an outage is detected
//! before a request needs the store.

use std::sync::Arc;
use std::time::Instant;

use bpb_core::{Error, TransportError};
use bpb_wire::frame::deserialize;
use bpb_wire::{ArchivedReply, HandshakeRequest, LocalEndpoint, Request, StartupStage};
use parking_lot::Mutex;
use quinn::{Connection, RecvStream, SendStream};

use super::transport::{self, TransportLimits};
use super::{HEARTBEAT_INTERVAL, ReplyStream, compute_poll_interval, frames, with_io_timeout};
use crate::cluster::{Credentials, format_store_name};

/// A connection to one store that reconnects automatically.
pub struct PeerConnection {
    address: String,
    handshake: HandshakeRequest,
    state: Mutex<ConnectionState>,
}

struct ConnectionState {
    session: Option<(Connection, LocalEndpoint)>,
    /// When the current outage began, or `None` if the store is serving.
    outage_start: Option<Instant>,
    last_error: Option<TransportError>,
    has_served: bool,
}

/// A period during which a store does not serve requests.
pub(super) struct Outage {
    /// When the outage began.
    pub start: Instant,
    /// The most recent error, or `None` during the first connection attempt.
    pub error: Option<TransportError>,
}

impl PeerConnection {
    pub(super) fn new(address: String, handshake: HandshakeRequest) -> Self {
        let state = ConnectionState {
            session: None,
            outage_start: Some(Instant::now()),
            last_error: None,
            has_served: false,
        };
        Self { address, handshake, state: Mutex::new(state) }
    }

    /// Converts `error` into an [`Error::Store`] that names this store.
    pub fn with_peer_context(&self, error: TransportError) -> Error {
        Error::Store { store: self.handshake.store, address: self.address.clone(), cause: error }
    }

    /// Returns the endpoint from the latest handshake, or `None` if the store is not connected.
    pub fn get_local_endpoint(&self) -> Option<LocalEndpoint> {
        self.state.lock().session.as_ref().map(|(_, local_endpoint)| local_endpoint.clone())
    }

    /// Returns the current outage, or `None` if the store serves its partitions.
    pub(super) fn get_outage(&self) -> Option<Outage> {
        let ConnectionState { outage_start, last_error: error, .. } = &*self.state.lock();
        let error = error.clone();
        outage_start.map(|outage_start| match error {
            Some(TransportError::TimedOut(seconds)) => Outage {
                start: outage_start,
                error: Some(TransportError::TimedOut(
                    seconds.max(outage_start.elapsed().as_secs()),
                )),
            },
            error => Outage { start: outage_start, error },
        })
    }

    /// Opens a stream for one request. Fails with the most recent error if there is no connection.
    pub async fn open_stream(&self) -> Result<(SendStream, RecvStream), TransportError> {
        let connection = {
            let ConnectionState { session, last_error: error, .. } = &*self.state.lock();
            let get_error = || {
                error
                    .clone()
                    .unwrap_or(TransportError::Unavailable("it has not answered yet".into()))
            };
            session.as_ref().ok_or_else(get_error)?.0.clone()
        };
        with_io_timeout(async { Ok(connection.open_bi().await?) }).await
    }

    /// Sends `request`, and returns the stream on which its replies arrive.
    pub async fn send_request(&self, request: &Request) -> Result<ReplyStream, TransportError> {
        let (send, receive) = self.open_stream().await?;
        send_on_stream(send, receive, request).await
    }

    /// Connects, and reconnects after every failure. It never returns.
    pub(super) async fn maintain_connection(self: Arc<Self>, credentials: Credentials) {
        loop {
            let attempt_start = tokio::time::Instant::now();
            let Err(error) = self.run_connection(&credentials).await;
            // A store logs every rejected attempt, so permanent errors are retried less often.
            let retry_delay =
                if error.is_retryable() { HEARTBEAT_INTERVAL } else { 4 * HEARTBEAT_INTERVAL };
            {
                let state = &mut *self.state.lock();
                if state.outage_start.is_none() {
                    tracing::warn!("lost {} at {}: {error}", self.handshake.store, self.address);
                }
                state.outage_start.get_or_insert_with(Instant::now);
                state.session = None;
                state.last_error = Some(error);
            }
            tokio::time::sleep_until(attempt_start + retry_delay).await;
        }
    }

    /// Connects, repeats the handshake until the store is ready, and returns when the connection
    /// ends.
    async fn run_connection(&self, credentials: &Credentials) -> Result<!, TransportError> {
        let address = transport::resolve_address(&self.address).await?;
        let name = format_store_name(self.handshake.store);
        let connection = transport::connect_to_server(
            None,
            address,
            &name,
            credentials,
            TransportLimits::CLIENT,
        )
        .await?;
        let connection_start = Instant::now();
        loop {
            let handshake = Request::Handshake(self.handshake.clone());
            let (send, receive) = connection.open_bi().await?;
            let reply = send_on_stream(send, receive, &handshake).await?.read_reply().await?;
            let ArchivedReply::Handshake(local_endpoint) = &*reply else {
                return Err(TransportError::UnexpectedReply);
            };
            let local_endpoint: LocalEndpoint = deserialize(local_endpoint);
            let stage = local_endpoint.stage;
            self.record_handshake(connection.clone(), local_endpoint);
            if stage == StartupStage::Ready {
                return Err(connection.closed().await.into());
            }
            tokio::time::sleep(compute_poll_interval(connection_start)).await;
        }
    }

    fn record_handshake(&self, connection: Connection, local_endpoint: LocalEndpoint) {
        let state = &mut *self.state.lock();
        if local_endpoint.stage == StartupStage::Loading {
            state.last_error =
                Some(TransportError::Unavailable("it is still loading its partitions".into()));
        } else if state.outage_start.take().is_some()
            && std::mem::replace(&mut state.has_served, true)
        {
            tracing::info!("{} at {} is back", self.handshake.store, self.address);
        }
        state.session = Some((connection, local_endpoint));
    }
}

async fn send_on_stream(
    mut send: SendStream,
    receive: RecvStream,
    request: &Request,
) -> Result<ReplyStream, TransportError> {
    match frames::write_record(&mut send, request).await {
        // A store that stopped reading the request gives the reason in its reply.
        Ok(()) | Err(TransportError::ConnectionLost(_)) => Ok(ReplyStream::new(receive)),
        Err(error) => Err(error),
    }
}
