//! A connection to the local store that outlives the store's failures.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use bpb_net::TransportError;
use bpb_wire::{LocalEndpoint, StoreId};

use super::LocalStores;
use super::connection::LocalConnection;
use crate::Result;

/// Minimum delay between a connection attempt or a failure and the next attempt.
const RECONNECT_BACKOFF: Duration = Duration::from_secs(1);

/// A [`LocalConnection`] that is closed when the store fails and reopened when it recovers.
#[derive(Default)]
pub(crate) struct LocalSession {
    connection: Option<(StoreId, LocalEndpoint, LocalConnection)>,
    last_attempt: Option<Instant>,
}

impl LocalSession {
    /// Connects to one of `stores` unless the session is connected, it is backing off, or
    /// no store is ready. Returns the slot's file descriptor if it opened a new connection.
    pub fn ensure_connected(&mut self, stores: &LocalStores) -> Result<Option<OwnedFd>> {
        // Drop the connection if the store's endpoint is gone or changed, to avoid a second
        // timeout.
        self.connection.take_if(|(store_id, endpoint, _)| {
            stores.get_endpoint(*store_id).as_ref() != Some(endpoint)
        });
        if self.connection.is_some()
            || self.last_attempt.is_some_and(|time| time.elapsed() < RECONNECT_BACKOFF)
        {
            return Ok(None);
        }
        self.last_attempt = Some(Instant::now());
        let Some((store_id, endpoint)) = stores.find_ready_store() else { return Ok(None) };
        let new_connection =
            stores.classify_response(store_id, LocalConnection::open(&endpoint))?;
        Ok(new_connection.map(|(connection, descriptor)| {
            self.connection = Some((store_id, endpoint, connection));
            descriptor
        }))
    }

    /// Runs `request` on the connection. Returns `None` if the store is unavailable, in which case
    /// the caller must fall back to working in this process.
    pub fn try_request<T>(
        &mut self,
        stores: &LocalStores,
        request: impl FnOnce(&mut LocalConnection) -> Result<T, TransportError>,
    ) -> Result<Option<T>> {
        let Some((store_id, _, connection)) = &mut self.connection else { return Ok(None) };
        let response = stores.classify_response(*store_id, request(connection))?;
        if response.is_none() {
            self.connection = None;
            self.last_attempt = Some(Instant::now());
        }
        Ok(response)
    }
}
