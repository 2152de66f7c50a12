//! Counting the calls that make a step slow, so that tests and reports can bound them.

use std::cell::Cell;

/// The operations that one thread has requested of any device since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Kernels, copies, fills and graphs. A graph counts once, whatever it contains.
    pub launches: u64,
    /// Device and pinned allocations, and captured graphs. Pooled buffers are not counted.
    pub allocations: u64,
    /// Host waits for the last work of a stream, which leave that stream idle. Waiting for an
    /// event with later work queued behind it is back-pressure, and is not counted.
    pub synchronizations: u64,
    /// Bytes copied from or to the host. The emulator adds what kernels read from pinned memory.
    pub bus_bytes: u64,
}

thread_local! {
    static COUNTERS: Cell<Counters> = Cell::default();
}

impl Counters {
    /// Returns the calling thread's counters.
    pub fn read_current_thread() -> Self {
        COUNTERS.get()
    }

    /// Returns what was counted after `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        Self {
            launches: self.launches - earlier.launches,
            allocations: self.allocations - earlier.allocations,
            synchronizations: self.synchronizations - earlier.synchronizations,
            bus_bytes: self.bus_bytes - earlier.bus_bytes,
        }
    }

    pub(super) fn update(change: impl FnOnce(&mut Self)) {
        let mut counters = COUNTERS.get();
        change(&mut counters);
        COUNTERS.set(counters);
    }
}
