//! The thread pool of the native kernels, and the limiter that shares its cores with the loaders.

use std::sync::OnceLock;

use anyhow::Result;
use bpb_client::{CoreLimiter, CorePermit, init_thread_pool};

/// The kernels run on rayon's global pool, so their limiter is process-wide as well.
static CORE_LIMITER: OnceLock<CoreLimiter> = OnceLock::new();

/// Creates the global pool with `thread_count` threads (by default, one per core), and returns the
/// kernels' limiter. Pass it to `Graph::with_core_limiter`, or the loaders oversubscribe the cores.
pub fn init_compute_threads(thread_count: Option<u16>) -> Result<CoreLimiter> {
    let limiter = init_thread_pool(thread_count)?;
    // libtorch's threads would spin beside the native kernels between its few small operations.
    tch::set_num_threads(1);
    Ok(CORE_LIMITER.get_or_init(|| limiter).clone())
}

/// Blocks until a core is free, and returns its permit, or `None` before [`init_compute_threads`].
#[must_use]
pub fn acquire_core() -> Option<CorePermit<'static>> {
    CORE_LIMITER.get().map(CoreLimiter::acquire_core)
}
