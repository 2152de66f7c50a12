//! QUIC connections to stores and to other ranks. Each request or message uses a separate stream.
//!
//! This crate has the cluster file and its keys, failover between stores, and the mesh of a job's
//! ranks. It does not interpret requests, except for the handshake.

pub mod cluster;
pub mod frames;
mod mesh;
mod payload;
mod peer_connection;
mod peers;
mod reply_stream;
pub mod transport;

use std::time::{Duration, Instant};

use bpb_core::{Error, Result};
pub use bpb_core::{IDLE_TIMEOUT, TransportError};

pub use mesh::{Mesh, Rendezvous};
pub use payload::{Payload, PayloadReader};
pub use peer_connection::PeerConnection;
pub use peers::Peers;
pub use reply_stream::ReplyStream;

/// How long a client waits for a partition that no store serves, such as during a store's restart.
pub const FAILOVER_TIMEOUT: Duration = Duration::from_secs(20);
/// The maximum duration of one read or write on a live connection.
pub const IO_TIMEOUT: Duration = Duration::from_secs(25);
/// The interval between keep-alives on an idle connection, and between heartbeats during a build.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

/// How long an idle blocking thread is kept. Tasks go to these threads in rotation, so with a
/// longer time a steady load would retain every thread of a burst, with 256 KiB of stack and
/// allocator cache each.
const THREAD_KEEP_ALIVE: Duration = Duration::from_millis(20);

/// Awaits `operation`, and fails with [`TransportError::Stalled`] after [`IO_TIMEOUT`].
pub async fn with_io_timeout<T>(
    operation: impl Future<Output = Result<T, TransportError>>,
) -> Result<T, TransportError> {
    let timeout_error = Err(TransportError::Stalled(IO_TIMEOUT.as_secs()));
    tokio::time::timeout(IO_TIMEOUT, operation).await.unwrap_or(timeout_error)
}

/// Returns how long to sleep before polling a condition again. It grows with the time since
/// `start`.
pub fn compute_poll_interval(start: Instant) -> Duration {
    (start.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(100))
}

/// Builds the Tokio runtime for network I/O, with at most 8 worker threads.
pub fn build_runtime() -> Result<tokio::runtime::Runtime> {
    let thread_count = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8));
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(thread_count)
        .thread_name("bpb-network")
        .thread_keep_alive(THREAD_KEEP_ALIVE)
        .enable_all()
        .build()
        .map_err(Error::system("start the network threads"))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::sync::{Arc, Barrier};

    use super::*;

    #[test]
    fn burst_threads_exit_under_steady_load() {
        const BURST_THREAD_COUNT: usize = 40;
        thread_local!(static THREAD_BARRIER: Cell<Option<Arc<Barrier>>> = const { Cell::new(None) });
        let runtime = build_runtime().unwrap();
        let barrier = Arc::new(Barrier::new(BURST_THREAD_COUNT + 1));
        for thread_barrier in std::iter::repeat_n(barrier.clone(), BURST_THREAD_COUNT) {
            runtime.spawn_blocking(move || {
                thread_barrier.wait();
                THREAD_BARRIER.set(Some(thread_barrier));
            });
        }
        barrier.wait();
        let started = Instant::now();
        while Arc::strong_count(&barrier) > BURST_THREAD_COUNT / 2 {
            assert!(
                started.elapsed() < Duration::from_secs(30),
                "the burst's threads did not exit"
            );
            runtime.block_on(runtime.spawn_blocking(|| ())).unwrap();
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
