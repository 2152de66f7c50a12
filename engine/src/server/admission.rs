//! Admission control, which bounds the memory of requests and replies for any number of clients.
//!
//! A request that is not yet admitted waits in its stream's small receive window. Each client
//! queues one request at a time, so admission is round-robin. A client that stops reading while
//! others wait is disconnected.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bpb_core::{Error, TransportError};
use bpb_net::{HEARTBEAT_INTERVAL, IDLE_TIMEOUT, IO_TIMEOUT};
use bpb_wire::Reply;
use bpb_wire::frame::Message;
use bytes::Bytes;
use quinn::{Connection, SendStream};
use tokio::sync::{Mutex, MutexGuard, Semaphore, SemaphorePermit};

use super::RequestError;
use crate::memory_pool::{MemoryCategory, MemoryPool, MemoryReservation};

/// The minimum capacity. Half of the network's memory budget is the capacity for admitted requests,
/// and the other half is for data that is sent but unacknowledged.
const MIN_CAPACITY_BYTES: usize = 1 << 20;
const MIN_SEND_WINDOW_BYTES: usize = 64 << 10;
const MAX_SEND_WINDOW_BYTES: usize = 16 << 20;

/// Approximate bound on the admission delay when every queued client has stopped reading. A permit
/// holder's write timeout is this value divided by `waiting_count`.
const MAX_QUEUE_DELAY: Duration = Duration::from_secs(12);

/// Admits requests in FIFO order while their memory fits in the capacity.
pub(super) struct AdmissionController {
    available_bytes: Semaphore,
    capacity_bytes: usize,
    /// Held by the one request that may use memory beyond the capacity.
    overflow_lock: Mutex<()>,
    waiting_count: AtomicUsize,
    admitted_count: AtomicUsize,
}

/// A client's connection, with the lock that limits it to one queued request.
pub(super) struct ClientConnection {
    /// The QUIC connection.
    pub connection: Connection,
    queue_lock: Mutex<()>,
}

/// The memory that one request was admitted with. Dropping it releases the memory.
pub(super) struct Permit<'a> {
    controller: &'a AdmissionController,
    client: &'a ClientConnection,
    _permit: SemaphorePermit<'a>,
}

/// Memory that a request holds beyond its [`Permit`].
pub(super) struct ExtraMemory<'a> {
    _permit: Option<SemaphorePermit<'a>>,
    _overflow: Option<(MemoryReservation, MutexGuard<'a, ()>)>,
}

impl ClientConnection {
    /// Wraps an accepted `connection`.
    pub fn new(connection: Connection) -> Self {
        Self { connection, queue_lock: Mutex::default() }
    }
}

impl AdmissionController {
    /// Creates a controller for a network memory budget of `budget_bytes`.
    pub fn new(budget_bytes: u64) -> Self {
        let capacity_bytes = (budget_bytes as usize / 2).max(MIN_CAPACITY_BYTES);
        Self {
            available_bytes: Semaphore::new(capacity_bytes),
            capacity_bytes,
            overflow_lock: Mutex::default(),
            waiting_count: AtomicUsize::new(0),
            admitted_count: AtomicUsize::new(0),
        }
    }

    /// Returns the chunk size for a reply: `preferred_bytes`, limited to an eighth of the capacity.
    pub fn limit_chunk_bytes(&self, preferred_bytes: usize) -> usize {
        preferred_bytes.min(self.capacity_bytes / 8)
    }

    /// Waits until `bytes` are available, or the whole capacity if that is less, and reserves them.
    pub async fn admit_request<'a>(
        &'a self,
        client: &'a ClientConnection,
        bytes: usize,
    ) -> Result<Permit<'a>, TransportError> {
        let permit = async {
            let _queue_guard = client.queue_lock.lock().await;
            self.available_bytes
                .acquire_many(bytes.min(self.capacity_bytes) as u32)
                .await
                .expect("the semaphore is never closed")
        };
        self.waiting_count.fetch_add(1, Ordering::Relaxed);
        let permit = tokio::select! {
            biased;
            permit = permit => Ok(permit),
            error = client.connection.closed() => Err(error),
        };
        self.waiting_count.fetch_sub(1, Ordering::Relaxed);
        let permit = permit?;
        self.admitted_count.fetch_add(1, Ordering::Relaxed);
        Ok(Permit { controller: self, client, _permit: permit })
    }
}

impl<'a> Permit<'a> {
    /// Reserves `bytes` for a reply that cannot be chunked: from the capacity if that is
    /// immediately possible, and otherwise from `memory_pool`, for one request at a time.
    pub async fn reserve_extra(
        &self,
        memory_pool: &Arc<MemoryPool>,
        bytes: u64,
    ) -> Result<ExtraMemory<'a>, RequestError> {
        let controller = self.controller;
        if let Ok(permit) =
            controller.available_bytes.try_acquire_many(bytes.try_into().unwrap_or(u32::MAX))
        {
            return Ok(ExtraMemory { _permit: Some(permit), _overflow: None });
        }
        controller.waiting_count.fetch_add(1, Ordering::Relaxed);
        let guard = tokio::select! {
            biased;
            guard = controller.overflow_lock.lock() => Ok(guard),
            error = self.client.connection.closed() => Err(TransportError::from(error)),
        };
        controller.waiting_count.fetch_sub(1, Ordering::Relaxed);
        let guard = guard?;
        // A single request may always use as much as the whole capacity.
        let excess_bytes = bytes.saturating_sub(controller.capacity_bytes as u64);
        match tokio::task::block_in_place(|| {
            memory_pool.reserve(MemoryCategory::Batches, excess_bytes)
        }) {
            Ok(reservation) => {
                Ok(ExtraMemory { _permit: None, _overflow: Some((reservation, guard)) })
            }
            Err(error @ Error::OverBudget { needed, budget, transient_bytes })
                if needed - transient_bytes <= budget =>
            {
                Err(RequestError::Unavailable(error.to_string()))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Awaits `operation`, whose progress depends on the client, and disconnects the client after a
    /// timeout. The timeout is shorter while other requests wait for admission.
    pub async fn wait_for_client<T>(
        &self,
        operation: impl Future<Output = Result<T, TransportError>>,
    ) -> Result<T, TransportError> {
        let mut operation = std::pin::pin!(operation);
        let started = Instant::now();
        loop {
            if let Ok(result) = tokio::time::timeout(HEARTBEAT_INTERVAL, &mut operation).await {
                return result;
            }
            let timeout = match self.controller.waiting_count.load(Ordering::Relaxed) as u32 {
                0 => IO_TIMEOUT,
                waiting_count => (MAX_QUEUE_DELAY / waiting_count).min(IDLE_TIMEOUT),
            };
            if started.elapsed() > timeout {
                let reason = "the store closed this connection, which had stopped reading";
                tracing::warn!(
                    "disconnected {}: it had stopped reading",
                    self.client.connection.remote_address()
                );
                self.client.connection.close(0u32.into(), reason.as_bytes());
                return Err(TransportError::ConnectionLost(reason.into()));
            }
        }
    }

    async fn write_bytes(
        &self,
        send: &mut SendStream,
        bytes: Vec<u8>,
    ) -> Result<(), TransportError> {
        let mut remaining = [Bytes::from(bytes)];
        let window_bytes =
            self.controller.capacity_bytes / self.controller.admitted_count.load(Ordering::Relaxed);
        self.client.connection.set_send_window(
            window_bytes.clamp(MIN_SEND_WINDOW_BYTES, MAX_SEND_WINDOW_BYTES) as u64,
        );
        while !remaining[0].is_empty() {
            let write = async {
                Ok(send.write_chunks(&mut remaining).await.map_err(std::io::Error::from)?)
            };
            self.wait_for_client(write).await?;
        }
        Ok(())
    }

    /// Sends `reply` as one frame.
    pub async fn send_reply(
        &self,
        send: &mut SendStream,
        reply: &Reply,
    ) -> Result<(), TransportError> {
        self.write_bytes(send, reply.to_frame()).await
    }

    /// Sends a [`Reply::Rows`] frame, followed by the raw `bytes`.
    pub async fn send_chunk(
        &self,
        send: &mut SendStream,
        bytes: Vec<u8>,
    ) -> Result<(), TransportError> {
        self.send_reply(send, &Reply::Rows { bytes: bytes.len() as u64 }).await?;
        self.write_bytes(send, bytes).await
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.controller.admitted_count.fetch_sub(1, Ordering::Relaxed);
    }
}
