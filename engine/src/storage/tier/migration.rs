//! The background thread that moves the cache's contents toward the policy's target set.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bpb_core::Result;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use fixedbitset::{FixedBitSet, IntoOnes};

use super::BackingStore;
use super::cache::CacheWriter;
use super::policy::CachePolicy;
use super::warm_state::WarmState;
use crate::memory_pool::{MemoryPool, MemoryReservation};

/// Bounds the delay before the cache shrinks for a reservation that needs its memory.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// After each chunk, migration pauses for this many times the chunk's duration.
const BACKOFF_FACTOR: u32 = 2;
const SAVE_INTERVAL: Duration = Duration::from_secs(30);
/// The cache grows only by more than its size divided by this, so that small changes in other
/// reservations do not trigger a new selection.
const MIN_GROWTH_DIVISOR: usize = 50;
/// The cache does not grow for this long after shrinking: a trainer that disconnected often
/// reconnects for its next epoch.
const REGROWTH_DELAY: Duration = Duration::from_secs(60);

/// A message to the migration thread.
pub(super) enum MigratorMessage {
    /// The pages that one read accessed.
    Accessed(Vec<u32>),
    /// A request to save the warm state, and then to acknowledge on the channel.
    Save(Sender<()>),
}

/// The state of the migration thread, which is the cache's only writer.
pub(super) struct Migrator {
    /// The source of admitted pages.
    pub backing_store: Arc<BackingStore>,
    /// The cache to update.
    pub cache: CacheWriter,
    /// Chooses the target set.
    pub policy: Box<dyn CachePolicy>,
    /// The database for the policy's state, if there is one.
    pub warm_state: Option<WarmState>,
    /// Determines the cache's capacity.
    pub memory_pool: Arc<MemoryPool>,
    /// Covers the cache's current capacity.
    pub reservation: MemoryReservation,
    /// The memory of one slot, including the policy's metadata for it.
    pub slot_bytes: u64,
    /// The read buffer for one chunk of pages.
    pub buffer: Vec<u8>,
    /// The time at which the cache last had to shrink.
    pub last_shrink_time: Option<Instant>,
}

/// A snapshot of the difference between the resident set and the target set.
struct MigrationPlan {
    admissions: IntoOnes,
    evictions: IntoOnes,
}

impl Migrator {
    /// Fills the cache without throttling, before any request is served.
    pub fn fill_cache(&mut self) -> Result<()> {
        self.update_target();
        let mut plan = self.plan_migration();
        while self.migrate_chunk(&mut plan)? > 0 {}
        self.save_warm_state();
        Ok(())
    }

    /// Handles messages and migrates pages until the [`TieredStorage`](super::TieredStorage) is
    /// dropped.
    pub fn run(mut self, receiver: &Receiver<MigratorMessage>) {
        let mut plan = None;
        let mut is_stale = false;
        let mut resume_time = Instant::now();
        let mut last_save_time = Instant::now();
        let mut is_unsaved = false;
        loop {
            let timeout = if plan.is_some() {
                resume_time.saturating_duration_since(Instant::now()).min(POLL_INTERVAL)
            } else {
                POLL_INTERVAL
            };
            let first_message = match receiver.recv_timeout(timeout) {
                Err(RecvTimeoutError::Disconnected) => return,
                first_message => first_message.ok(),
            };
            for message in first_message.into_iter().chain(receiver.try_iter().take(receiver.len()))
            {
                match message {
                    MigratorMessage::Accessed(pages) => self.policy.record_accesses(&pages),
                    MigratorMessage::Save(ack_sender) => {
                        self.save_warm_state();
                        let _ = ack_sender.send(());
                    }
                }
                is_unsaved = true;
            }
            is_stale |= self.update_target();
            if plan.is_none() && std::mem::take(&mut is_stale) {
                plan = Some(self.plan_migration());
            }

            let started = Instant::now();
            if let Some(current) = plan.as_mut().filter(|_| started >= resume_time) {
                let metrics = self.backing_store.metrics.clone();
                match self.migrate_chunk(current) {
                    Ok(0) => plan = None,
                    Ok(admitted_count) => {
                        metrics.admitted_pages.inc_by(admitted_count as u64);
                    }
                    // The pages stay on disk, so a read that needs them reports the same error.
                    Err(error) => tracing::warn!("cannot migrate pages into the cache: {error}"),
                }
                resume_time = Instant::now() + BACKOFF_FACTOR * started.elapsed();
            }
            if is_unsaved && last_save_time.elapsed() > SAVE_INTERVAL {
                self.save_warm_state();
                (last_save_time, is_unsaved) = (Instant::now(), false);
            }
        }
    }

    /// Resizes the cache to the available memory, and updates the policy's target set. Returns
    /// whether the resident set may differ from it.
    fn update_target(&mut self) -> bool {
        let affordable_slots = self
            .cache
            .max_slots()
            .min((self.memory_pool.max_cache_bytes() / self.slot_bytes) as usize);
        let slot_limit = self.cache.slot_limit();
        if affordable_slots < slot_limit {
            self.last_shrink_time = Some(Instant::now());
        }
        let may_grow = self.last_shrink_time.is_none_or(|time| time.elapsed() > REGROWTH_DELAY);
        let is_resized = affordable_slots < slot_limit
            || (may_grow && affordable_slots > slot_limit + slot_limit / MIN_GROWTH_DIVISOR);
        if is_resized {
            // Shrinking slightly further lets the next small reservation proceed without waiting.
            let slot_limit = if affordable_slots < slot_limit {
                affordable_slots - affordable_slots / (2 * MIN_GROWTH_DIVISOR)
            } else {
                affordable_slots
            };
            self.backing_store.metrics.evicted_pages.inc_by(self.cache.resize(slot_limit) as u64);
            self.reservation.resize_unchecked(slot_limit as u64 * self.slot_bytes);
        }
        self.policy.update_target(
            self.cache.slot_limit(),
            &self.backing_store.compute_relative_miss_costs(),
        ) | is_resized
    }

    fn plan_migration(&self) -> MigrationPlan {
        let compute_difference = |set: &FixedBitSet, other| {
            let mut set = set.clone();
            set.difference_with(other);
            set.into_ones()
        };
        let target = self.policy.target_resident_set();
        let resident = &self.cache.resident_set;
        MigrationPlan {
            admissions: compute_difference(target, resident),
            evictions: compute_difference(resident, target),
        }
    }

    /// Admits up to one buffer of pages, and returns their number. They are read before others are
    /// evicted, so a failed read leaves the cache unchanged.
    fn migrate_chunk(&mut self, plan: &mut MigrationPlan) -> Result<usize> {
        let target = self.policy.target_resident_set();
        let max_pages = self.buffer.len() / self.backing_store.layout.page_bytes;
        let mut pages = Vec::from_iter(
            plan.admissions
                .by_ref()
                .filter(|&page| target[page])
                .take(max_pages)
                .map(|page| page as u32),
        );
        self.backing_store.read_pages(&pages, &mut self.buffer)?;
        let missing_slots = pages.len().saturating_sub(self.cache.count_free_slots());
        if missing_slots > 0 {
            let evicted_count = self.cache.evict_pages(
                plan.evictions.by_ref().filter(|&page| !target[page]).take(missing_slots),
            );
            self.backing_store.metrics.evicted_pages.inc_by(evicted_count as u64);
            pages.truncate(pages.len() - missing_slots + evicted_count);
        }
        self.cache.admit_pages(&pages, &self.buffer);
        Ok(pages.len())
    }

    fn save_warm_state(&self) {
        if let Some(warm_state) = &self.warm_state {
            warm_state.save(self.policy.priorities(), self.policy.target_resident_set());
        }
    }
}
