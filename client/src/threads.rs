//! Thread counts, and the sharing of cores between batch building and model compute.

use std::num::NonZeroUsize;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::{Error, Rank, Result};

/// Initial number of builder threads, at most, without a thread count. Each holds one batch.
const DEFAULT_INITIAL_BUILDERS: usize = 8;

/// Returns `threads`, or by default this rank's fraction of the host's cores.
pub fn resolve_thread_count(threads: Option<u16>) -> usize {
    let count_cores_per_rank = || {
        (std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
            / Rank::read_local_rank().count)
            .max(1)
    };
    threads.map_or_else(count_cores_per_rank, usize::from)
}

/// Returns the number of builder threads to use when nothing else competes for the cores:
/// `threads`, or by default one per core up to a limit.
pub fn resolve_builder_count(threads: Option<u16>) -> usize {
    threads.map_or_else(|| resolve_thread_count(None).min(DEFAULT_INITIAL_BUILDERS), usize::from)
}

/// Initializes rayon's global pool with [`resolve_thread_count`] threads, and returns a limiter of
/// as many cores. Fails if the pool is already initialized, so only a program's entry point calls
/// it.
pub fn init_thread_pool(threads: Option<u16>) -> Result<CoreLimiter> {
    let thread_count = resolve_thread_count(threads);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count);
    pool.build_global()
        .map_err(|error| Error::system("start threads")(std::io::Error::other(error)))?;
    Ok(CoreLimiter::new(thread_count))
}

/// A semaphore that shares cores between batch building and model compute. Clones share the permits.
///
/// Each short task holds a permit. No more threads run than there are cores, and compute can use
/// every core that the builders do not currently need.
#[derive(Clone, Debug)]
#[must_use = "pass the limiter to `Graph::with_core_limiter`"]
pub struct CoreLimiter(Arc<Semaphore>);

#[derive(Debug)]
struct Semaphore {
    core_count: usize,
    counts: Mutex<PermitCounts>,
    permit_released: Condvar,
}

#[derive(Debug, Default)]
struct PermitCounts {
    acquired_count: usize,
    /// Number of builder threads that are waiting for a permit.
    priority_waiter_count: usize,
}

/// A permit to use one core, released on drop. Its holder must not wait for a thread that needs a
/// permit, which could deadlock.
#[must_use]
pub struct CorePermit<'a>(&'a Semaphore);

impl CoreLimiter {
    /// Creates a limiter with `core_count` permits, or with one if that is 0.
    pub fn new(core_count: usize) -> Self {
        Self(Arc::new(Semaphore {
            core_count: core_count.max(1),
            counts: Mutex::default(),
            permit_released: Condvar::new(),
        }))
    }

    /// Returns the number of permits.
    pub fn core_count(&self) -> usize {
        self.0.core_count
    }

    /// Blocks until a permit is free and no builder is waiting for it, and then acquires it.
    pub fn acquire_core(&self) -> CorePermit<'_> {
        let mut counts = self.0.counts.lock();
        self.0.permit_released.wait_while(&mut counts, |counts| {
            counts.acquired_count + counts.priority_waiter_count >= self.core_count()
        });
        counts.acquired_count += 1;
        CorePermit(&self.0)
    }

    /// Acquires the next free permit ahead of compute, because a late batch would idle every core.
    pub(crate) fn acquire_core_with_priority(&self) -> CorePermit<'_> {
        let mut counts = self.0.counts.lock();
        counts.priority_waiter_count += 1;
        self.0
            .permit_released
            .wait_while(&mut counts, |counts| counts.acquired_count >= self.core_count());
        counts.priority_waiter_count -= 1;
        counts.acquired_count += 1;
        CorePermit(&self.0)
    }
}

impl Drop for CorePermit<'_> {
    fn drop(&mut self) {
        self.0.counts.lock().acquired_count -= 1;
        self.0.permit_released.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn concurrent_permit_count_never_exceeds_core_limit() {
        let limiter = CoreLimiter::new(3);
        let active_count = AtomicUsize::new(0);
        let max_active_count = AtomicUsize::new(0);
        let run_tasks = |has_priority| {
            for _ in 0..200 {
                let _permit = if has_priority {
                    limiter.acquire_core_with_priority()
                } else {
                    limiter.acquire_core()
                };
                max_active_count
                    .fetch_max(active_count.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
                std::thread::sleep(std::time::Duration::from_micros(100));
                active_count.fetch_sub(1, Ordering::SeqCst);
            }
        };
        std::thread::scope(|scope| {
            for has_priority in [false, false, false, false, true, true] {
                scope.spawn(move || run_tasks(has_priority));
            }
        });
        assert_eq!(max_active_count.into_inner(), 3);
    }
}
