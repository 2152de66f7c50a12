//! The limits on how far ahead of its caller a loader builds batches.

use crate::{BatchOptions, resolve_builder_count};

/// Maximum number of builder threads without [`BatchOptions::threads`].
const DEFAULT_MAX_BUILDERS: usize = 16;

/// The thread and slot counts that determine how far ahead a loader builds.
///
/// A loader lowers these counts to the engine's [`SlotPlan`](bpb_engine::SlotPlan). If the engine
/// has no plan and `max_thread_count` exceeds `thread_count`, the loader starts with one thread,
/// and adds the others once the first batch's size shows how many fit in the budget.
#[derive(Clone, Copy, Debug)]
pub struct Prefetch {
    /// Initial number of batches that are built concurrently.
    pub thread_count: usize,
    /// Number of batches in memory at a time, including those that the caller holds.
    pub slot_count: usize,
    /// Limit up to which threads are added, each with a slot, if the caller would otherwise wait.
    pub max_thread_count: usize,
}

impl Prefetch {
    /// Returns options that keep `thread_count` threads busy while the caller holds one batch.
    pub fn with_threads(thread_count: usize) -> Self {
        Self { thread_count, slot_count: thread_count + 1, max_thread_count: thread_count }
    }

    /// Returns counts that start with [`resolve_builder_count`] threads. Unless `options.threads`
    /// is set, more are allowed if the builds mostly wait for I/O.
    pub fn from_options(options: &BatchOptions) -> Self {
        Self {
            max_thread_count: options.threads.map_or(DEFAULT_MAX_BUILDERS, usize::from),
            ..Self::with_threads(resolve_builder_count(options.threads))
        }
    }

    /// Returns the slot count for one thread: one for the thread, and one for the caller if `self`
    /// reserves one.
    pub(crate) fn min_slots(self) -> usize {
        1 + usize::from(self.slot_count > self.thread_count)
    }

    /// Returns these counts with at most `max_slots` slots. If that removes any, no thread is added
    /// later.
    pub fn limit_slots(self, max_slots: usize) -> Self {
        if self.slot_count <= max_slots {
            return self;
        }
        let slot_count = max_slots.max(1);
        let caller_slots = self.min_slots() - 1;
        let thread_count = self.thread_count.min(slot_count - caller_slots).max(1);
        Self { thread_count, slot_count, max_thread_count: thread_count }
    }
}
