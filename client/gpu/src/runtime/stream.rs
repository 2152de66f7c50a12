//! Streams, events and captured graphs.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bpb_engine::{Error, Result};
use bytemuck::Pod;

use super::backend::Handle;
use super::kernel::BLOCK_SIZE;
use super::{Address, Counters, Device, Kernel, emulator};

/// Every block of a prefix sum reads the sums of all blocks, so their number is bounded.
pub const MAX_SCAN_THREADS: usize = 1 << 17;
/// Kernels loop over their items, so a grid of any size is correct.
const MAX_BLOCK_COUNT: usize = 1 << 20;
/// A stream may wait this long for another rank's, as the ranks themselves do.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// Shorter waits only yield, since a sleep would outlast them.
const SPIN_DURATION: Duration = Duration::from_millis(20);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

thread_local! {
    static IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
}

/// A queue of a device's work. Its unsafe methods require memory that is valid, and not otherwise
/// accessed, until that work is complete.
pub struct Stream {
    device: Device,
    handle: Handle,
    is_owned: bool,
    launch_count: Arc<AtomicU64>,
}

impl Stream {
    /// Creates a stream of default priority on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self::from_handle(device, device.backend.create_stream(false)?, true))
    }

    /// Creates a stream whose kernels are scheduled before those of other streams.
    pub fn with_high_priority(device: &Device) -> Result<Self> {
        Ok(Self::from_handle(device, device.backend.create_stream(true)?, true))
    }

    /// Borrows another library's stream. Zero is the default stream, and the emulator's only one.
    ///
    /// # Safety
    /// `handle` is a `CUstream` of `device` that outlives the result.
    pub unsafe fn from_external(device: &Device, handle: usize) -> Self {
        Self::from_handle(device, handle, false)
    }

    fn from_handle(device: &Device, handle: Handle, is_owned: bool) -> Self {
        Self { device: device.clone(), handle, is_owned, launch_count: Arc::default() }
    }

    /// Returns the device that runs the stream's work.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Returns the `CUstream`.
    pub fn handle(&self) -> usize {
        self.handle
    }

    /// Counts one launch. Call it for work that another library enqueues on [`Self::handle`].
    pub fn count_launch(&self) {
        if !IS_CAPTURING.get() {
            self.launch_count.fetch_add(1, Ordering::Relaxed);
            Counters::update(|counters| counters.launches += 1);
        }
    }

    /// Returns the blocks of a launch with `thread_count` threads.
    pub fn get_block_count(thread_count: usize) -> usize {
        thread_count.div_ceil(BLOCK_SIZE).clamp(1, MAX_BLOCK_COUNT)
    }

    /// Enqueues `kernel` with about `thread_count` threads.
    ///
    /// # Safety
    /// `arguments` satisfy the kernel's source.
    pub unsafe fn launch<Arguments: Pod>(
        &self,
        kernel: &'static Kernel<Arguments>,
        thread_count: usize,
        arguments: &Arguments,
    ) -> Result<()> {
        self.count_launch();
        let block_count = Self::get_block_count(thread_count) as u32;
        let words = bytemuck::cast_slice(std::slice::from_ref(arguments));
        // SAFETY: the caller's contract.
        unsafe { self.device.backend.launch(self.handle, &kernel.entry, block_count, words) }
    }

    /// Enqueues the emulator's counterpart of work that another library does on a GPU.
    pub fn emulate(&self, operation: impl Fn() + Send + Sync + 'static) -> Result<()> {
        assert!(self.device.cuda.is_none(), "only the emulator runs host operations");
        self.count_launch();
        emulator::submit(operation)
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        self.count_launch();
        Counters::update(|counters| counters.bus_bytes += bytes as u64);
        // SAFETY: the caller's contract.
        unsafe { self.device.backend.copy(self.handle, to, from, bytes) }
    }

    /// Enqueues a copy of `values` to `destination`.
    ///
    /// # Safety
    /// `destination` is large enough for `values`. If they are pinned, they outlive the copy.
    pub unsafe fn upload<T: Pod>(&self, destination: Address, values: &[T]) -> Result<()> {
        let source = values.as_ptr().expose_provenance() as Address;
        // SAFETY: the caller's contract. Pageable memory has been read when the call returns.
        unsafe { self.copy(destination, source, size_of_val(values)) }
    }

    /// Copies `length` values from `source`, and waits for them.
    ///
    /// # Safety
    /// `source` holds that many values.
    pub unsafe fn download<T: Pod>(&self, source: Address, length: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); length];
        let destination = values.as_mut_ptr().expose_provenance() as Address;
        // SAFETY: the caller's contract. A copy to pageable memory ends before the call returns.
        unsafe { self.copy(destination, source, size_of_val(&values[..])) }?;
        self.synchronize()?;
        Ok(values)
    }

    /// Enqueues the zeroing of `bytes` bytes at `address`.
    ///
    /// # Safety
    /// `address` has `bytes` bytes.
    pub unsafe fn zero(&self, address: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        self.count_launch();
        // SAFETY: the caller's contract.
        unsafe { self.device.backend.zero(self.handle, address, bytes) }
    }

    /// Records `event`, which completes when the work enqueued so far is complete.
    pub fn record_event(&self, event: &mut Event) -> Result<()> {
        let launch_count = self.launch_count.load(Ordering::Relaxed);
        event.position = Some((self.launch_count.clone(), launch_count));
        // SAFETY: both handles are alive.
        unsafe { self.device.backend.record_event(self.handle, event.handle) }
    }

    /// Makes later work wait for `event`. The host does not wait.
    pub fn wait_for_event(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { self.device.backend.wait_for_event(self.handle, event.handle) }
    }

    /// Blocks until the work enqueued so far is complete.
    pub fn synchronize(&self) -> Result<()> {
        let mut event = Event::new(&self.device)?;
        self.record_event(&mut event)?;
        event.wait()
    }

    /// Records, without running it, what `enqueue` gives this stream and streams that wait for it.
    /// CUDA cannot capture the default stream.
    pub fn capture<E: From<Error>>(
        &self,
        enqueue: impl FnOnce() -> Result<(), E>,
    ) -> Result<CapturedGraph, E> {
        // SAFETY: the stream is alive.
        unsafe { self.device.backend.begin_capture(self.handle) }?;
        IS_CAPTURING.set(true);
        let enqueued = enqueue();
        IS_CAPTURING.set(false);
        Counters::update(|counters| counters.allocations += 1);
        // SAFETY: the capture began above, on this thread.
        let handle = unsafe { self.device.backend.end_capture(self.handle) };
        let graph = handle.map(|handle| CapturedGraph { device: self.device.clone(), handle });
        enqueued?;
        Ok(graph?)
    }

    /// Enqueues a replay of `graph`.
    ///
    /// # Safety
    /// The memory that `graph` was captured with is still valid.
    pub unsafe fn launch_graph(&self, graph: &CapturedGraph) -> Result<()> {
        self.count_launch();
        // SAFETY: the caller's contract.
        unsafe { self.device.backend.launch_graph(self.handle, graph.handle) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: the handle is not used again. CUDA finishes the stream's work first.
            unsafe { self.device.backend.destroy_stream(self.handle) };
        }
    }
}

/// A position in a stream. One that was never recorded is complete.
pub struct Event {
    device: Device,
    pub(super) handle: Handle,
    /// The launch count of its stream, and that count's value when it was recorded.
    position: Option<(Arc<AtomicU64>, u64)>,
}

impl Event {
    /// Creates an unrecorded event on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { handle: device.backend.create_event()?, device: device.clone(), position: None })
    }

    /// Blocks until the event is complete. Returns false if it is still incomplete after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        if let Some((current, recorded)) = &self.position
            && current.load(Ordering::Relaxed) == *recorded
        {
            Counters::update(|counters| counters.synchronizations += 1);
        }
        let start = Instant::now();
        // SAFETY: the handle is alive.
        while !unsafe { self.device.backend.is_event_complete(self.handle) }? {
            match start.elapsed() {
                elapsed if elapsed >= timeout => return Ok(false),
                elapsed if elapsed >= SPIN_DURATION => std::thread::sleep(POLL_INTERVAL),
                _ => std::thread::yield_now(),
            }
        }
        Ok(true)
    }

    /// Blocks until the event is complete.
    pub fn wait(&self) -> Result<()> {
        if self.wait_timeout(WAIT_TIMEOUT)? {
            return Ok(());
        }
        let action = format!("complete the GPU's work in {} seconds", WAIT_TIMEOUT.as_secs());
        Err(Error::system(action)(std::io::ErrorKind::TimedOut))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { self.device.backend.destroy_event(self.handle) };
    }
}

/// Work that one launch replays, with the arguments that it was captured with.
pub struct CapturedGraph {
    device: Device,
    handle: Handle,
}

impl Drop for CapturedGraph {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. CUDA lets a running graph finish.
        unsafe { self.device.backend.destroy_graph(self.handle) };
    }
}
