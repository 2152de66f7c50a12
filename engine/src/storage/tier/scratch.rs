//! Scratch memory for reading complete adjacency lists from tiered storage.
//!
//! A list must be in one buffer, whatever its length. All threads therefore share one pool, and
//! block when their reads together would exceed it.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use bpb_core::{Error, Result};
use parking_lot::{Condvar, Mutex};

use crate::memory_pool::{MemoryCategory, MemoryPool, MemoryReservation};

/// Concurrent reads use at most the budget divided by this. A single read may use more.
const POOL_DIVISOR: u64 = 8;
/// This many reads of [`ScratchPool::read_bytes`] fit in `prereserved_bytes`.
const PRERESERVED_READ_COUNT: u64 = 4;
const MIN_READ_BYTES: u64 = 256 << 10;
const MAX_READ_BYTES: u64 = 16 << 20;
/// Smaller reads are not tracked, which avoids the lock.
const MIN_COUNTED_BYTES: u64 = 64 << 10;
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Limits the total scratch memory of concurrent reads.
pub(crate) struct ScratchPool {
    /// Lists are grouped into reads of about this size.
    pub read_bytes: usize,
    memory_pool: Arc<MemoryPool>,
    /// The memory that the tiered storage has already reserved for reads.
    prereserved_bytes: u64,
    /// Held by the first waiter, so that small reads cannot starve a large one.
    queue: Mutex<()>,
    used_bytes: Mutex<u64>,
    released: Condvar,
}

/// Memory that is taken from a [`ScratchPool`] until this is dropped.
pub(crate) struct ScratchReservation<'a> {
    pool: &'a ScratchPool,
    bytes: u64,
    excess_reservation: Option<MemoryReservation>,
}

impl ScratchPool {
    /// Creates a pool that reserves from `memory_pool` only what exceeds `prereserved_bytes`.
    pub fn new(memory_pool: Arc<MemoryPool>, prereserved_bytes: u64) -> Self {
        let read_bytes =
            (prereserved_bytes / PRERESERVED_READ_COUNT).clamp(MIN_READ_BYTES, MAX_READ_BYTES);
        Self {
            read_bytes: read_bytes as usize,
            memory_pool,
            prereserved_bytes: prereserved_bytes.max(2 * read_bytes),
            queue: Mutex::default(),
            used_bytes: Mutex::default(),
            released: Condvar::new(),
        }
    }

    /// Reserves `bytes`, waiting until they fit beside the other reads. Returns `None` for a read
    /// too small to track. Fails on a timeout, or if `bytes` alone exceeds the budget.
    pub fn reserve(&self, bytes: u64) -> Result<Option<ScratchReservation<'_>>> {
        if bytes < MIN_COUNTED_BYTES {
            return Ok(None);
        }
        let _queue = self.queue.lock();
        let must_wait = |used_bytes: &mut u64| {
            let total_bytes = *used_bytes + bytes;
            *used_bytes > 0
                && total_bytes > self.prereserved_bytes
                && (total_bytes > self.memory_pool.budget_bytes() / POOL_DIVISOR
                    || bytes > self.memory_pool.max_cache_bytes())
        };
        let mut used_bytes = self.used_bytes.lock();
        if self.released.wait_while_for(&mut used_bytes, must_wait, WAIT_TIMEOUT).timed_out()
            && must_wait(&mut used_bytes)
        {
            let action = format!("reserve {bytes} bytes for neighbor lists");
            return Err(Error::system(action)(ErrorKind::TimedOut));
        }
        *used_bytes += bytes;
        let excess_bytes = used_bytes.saturating_sub(self.prereserved_bytes).min(bytes);
        drop(used_bytes);
        let mut reservation = ScratchReservation { pool: self, bytes, excess_reservation: None };
        if excess_bytes > 0 {
            reservation.excess_reservation =
                Some(self.memory_pool.reserve(MemoryCategory::Batches, excess_bytes)?);
        }
        Ok(Some(reservation))
    }
}

impl Drop for ScratchReservation<'_> {
    fn drop(&mut self) {
        self.excess_reservation = None;
        *self.pool.used_bytes.lock() -= self.bytes;
        self.pool.released.notify_all();
    }
}
