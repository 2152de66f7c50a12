//! Accounting for all memory use against the `--dram` budget.

mod claims;
mod limits;

use std::sync::Arc;
use std::time::Duration;

use bpb_core::memory::trim_heap;
use bpb_core::{Error, Result};
use parking_lot::{Condvar, Mutex};

pub use claims::read_available_memory;
pub(crate) use claims::{MemoryClaim, SiblingGroup};

/// The maximum time that a reservation waits for the cache to shrink.
const CACHE_SHRINK_TIMEOUT: Duration = Duration::from_secs(20);
/// A store trims its heap each time that the budget divided by this has been released.
const TRIM_DIVISOR: u64 = 32;

/// The purpose of a [`MemoryReservation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryCategory {
    /// Offsets, checksums, priorities and the cache's page table.
    Index,
    /// All rows and adjacency lists, when they fit in the budget.
    Resident,
    /// The pages that the cache policy selected. The cache uses what the other categories leave.
    Cache,
    /// Prefetched subgraphs, and their uncached and remote rows.
    Window,
    /// Batch slots, and the builders' working memory.
    Batches,
    /// Disk and network buffers.
    Buffers,
    /// Connections beyond the few that the network buffers cover.
    Connections,
}

impl MemoryCategory {
    /// Every category, in declaration order.
    pub const ALL: [Self; 7] = [
        Self::Index,
        Self::Resident,
        Self::Cache,
        Self::Window,
        Self::Batches,
        Self::Buffers,
        Self::Connections,
    ];
}

#[derive(Default)]
struct MemoryUsage {
    used_bytes: [u64; MemoryCategory::ALL.len()],
    /// Withheld from the cache for batches that have not been reserved yet.
    expected_batch_bytes: u64,
    /// Released since the heap was last trimmed. It is `None` unless the pool trims the heap.
    untrimmed_bytes: Option<u64>,
}

impl MemoryUsage {
    fn total_bytes(&self) -> u64 {
        self.used_bytes.iter().sum()
    }

    fn non_cache_bytes(&self) -> u64 {
        self.total_bytes() - self.used_bytes[MemoryCategory::Cache as usize]
    }
}

/// Tracks reservations against a budget. It allocates no memory itself.
pub struct MemoryPool {
    budget_bytes: u64,
    usage: Mutex<MemoryUsage>,
    released: Condvar,
}

/// Memory that counts against a [`MemoryPool`] until this is dropped.
pub struct MemoryReservation {
    pool: Arc<MemoryPool>,
    category: MemoryCategory,
    bytes: u64,
}

impl MemoryPool {
    /// Creates a pool of `budget_bytes` without reservations.
    pub fn new(budget_bytes: u64) -> Arc<Self> {
        Arc::new(Self { budget_bytes, usage: Mutex::default(), released: Condvar::new() })
    }

    /// Returns the pool's limit.
    pub fn budget_bytes(&self) -> u64 {
        self.budget_bytes
    }

    /// Returns the total size of the reservations in `category`.
    pub fn used_bytes(&self, category: MemoryCategory) -> u64 {
        self.usage.lock().used_bytes[category as usize]
    }

    /// Returns the budget minus every reservation except the cache's.
    pub fn available_bytes(&self) -> u64 {
        self.budget_bytes.saturating_sub(self.usage.lock().non_cache_bytes())
    }

    /// Fails with [`Error::OverBudget`] unless `bytes` more would fit with an empty cache.
    pub fn check_available(&self, bytes: u64) -> Result<()> {
        let required_bytes = self.usage.lock().non_cache_bytes().saturating_add(bytes);
        if required_bytes > self.budget_bytes {
            return Err(Error::OverBudget {
                needed: required_bytes,
                budget: self.budget_bytes,
                transient_bytes: 0,
            });
        }
        Ok(())
    }

    /// Reserves `bytes` in `category`. Blocks and fails as [`MemoryReservation::grow_to`] does.
    pub fn reserve(
        self: &Arc<Self>,
        category: MemoryCategory,
        bytes: u64,
    ) -> Result<MemoryReservation> {
        let mut reservation = MemoryReservation { pool: self.clone(), category, bytes: 0 };
        reservation.grow_to(bytes)?;
        Ok(reservation)
    }

    /// Reserves `bytes` even if they exceed the budget. The cache shrinks shortly afterwards.
    pub fn reserve_unchecked(
        self: &Arc<Self>,
        category: MemoryCategory,
        bytes: u64,
    ) -> MemoryReservation {
        let mut reservation = MemoryReservation { pool: self.clone(), category, bytes: 0 };
        reservation.resize_unchecked(bytes);
        reservation
    }

    /// Trims the process's heap, and again whenever enough memory has been released. glibc keeps
    /// freed blocks resident, so they would otherwise add to the reservations that replace them.
    pub(crate) fn start_trimming_heap(&self) {
        self.usage.lock().untrimmed_bytes = Some(0);
        trim_heap();
    }

    /// Withholds memory from the cache until `MemoryCategory::Batches` has reserved `bytes`.
    pub fn set_expected_batch_bytes(&self, bytes: u64) {
        self.usage.lock().expected_batch_bytes = bytes;
    }

    /// Returns the maximum size that the cache may currently have.
    pub fn max_cache_bytes(&self) -> u64 {
        let usage = self.usage.lock();
        let pending_batch_bytes = usage
            .expected_batch_bytes
            .saturating_sub(usage.used_bytes[MemoryCategory::Batches as usize]);
        self.budget_bytes.saturating_sub(usage.non_cache_bytes() + pending_batch_bytes)
    }
}

impl MemoryReservation {
    /// Grows the reservation to at least `bytes`, and waits for the cache to shrink if necessary.
    ///
    /// Fails with [`Error::OverBudget`] if `bytes` do not fit even with an empty cache, or with a
    /// timeout if the cache does not shrink.
    pub fn grow_to(&mut self, bytes: u64) -> Result<()> {
        if bytes <= self.bytes {
            return Ok(());
        }
        let pool = self.pool.clone();
        let budget_bytes = self.pool.budget_bytes;
        let mut usage = pool.usage.lock();
        let required_bytes = usage.non_cache_bytes().saturating_add(bytes - self.bytes);
        if required_bytes > budget_bytes {
            let transient_bytes = usage.used_bytes[MemoryCategory::Batches as usize]
                + usage.used_bytes[MemoryCategory::Connections as usize];
            return Err(Error::OverBudget {
                needed: required_bytes,
                budget: budget_bytes,
                transient_bytes,
            });
        }
        usage.used_bytes[self.category as usize] +=
            bytes - std::mem::replace(&mut self.bytes, bytes);
        let is_over_budget = |usage: &mut MemoryUsage| usage.total_bytes() > budget_bytes;
        pool.released.wait_while_for(&mut usage, is_over_budget, CACHE_SHRINK_TIMEOUT);
        if is_over_budget(&mut usage) {
            return Err(Error::system("reclaim memory from the cache")(
                std::io::ErrorKind::TimedOut,
            ));
        }
        Ok(())
    }

    /// Returns a reservation of the same size and category in `pool`, without checking its budget.
    pub(crate) fn copy_to(&self, pool: &Arc<MemoryPool>) -> Self {
        pool.reserve_unchecked(self.category, self.bytes)
    }

    /// Sets the size to `bytes` without checking the budget: to shrink, or when it is known to fit.
    pub fn resize_unchecked(&mut self, bytes: u64) {
        let mut usage = self.pool.usage.lock();
        let old_bytes = std::mem::replace(&mut self.bytes, bytes);
        let used_bytes = &mut usage.used_bytes[self.category as usize];
        *used_bytes = *used_bytes - old_bytes + bytes;
        let mut should_trim = false;
        // The cache has a mapping of its own, and returns its pages itself.
        if let Some(untrimmed_bytes) = &mut usage.untrimmed_bytes
            && self.category != MemoryCategory::Cache
        {
            *untrimmed_bytes += old_bytes.saturating_sub(bytes);
            should_trim = *untrimmed_bytes > self.pool.budget_bytes / TRIM_DIVISOR;
            if should_trim {
                *untrimmed_bytes = 0;
            }
        }
        drop(usage);
        if should_trim {
            trim_heap();
        }
        self.pool.released.notify_all();
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.resize_unchecked(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn over_budget_error_reports_transient_bytes_at_time_of_failure() {
        let pool = MemoryPool::new(100);
        let _index = pool.reserve(MemoryCategory::Index, 50).unwrap();
        let others = [
            pool.reserve(MemoryCategory::Batches, 20).unwrap(),
            pool.reserve_unchecked(MemoryCategory::Connections, 25),
        ];
        let error = pool.reserve(MemoryCategory::Batches, 10).err();
        drop(others);
        std::assert_matches!(
            error,
            Some(Error::OverBudget { needed: 105, budget: 100, transient_bytes: 45 })
        );
    }
}
