//! Builds batches on the device, ahead of their use.
//!
//! The loader's stream fills a ring of slots, and refills each as soon as the consumer's stream has
//! finished with it. The host waits only for the oldest slot, with later work already enqueued, so
//! neither stream idles. A batch that exceeds its slot is rebuilt in larger buffers.
#![allow(unsafe_code)]

mod batch;
mod buffers;
mod config;
mod dispatcher;
mod footprint;
mod host_batch;
mod producer;
mod scheduler;
mod state;
mod stats;
mod store_rows;

use std::collections::VecDeque;
use std::task::Poll;
use std::time::{Duration, Instant};

use bpb_client::{Error, Profile, Result, StepIterator, Stopwatch};
use bpb_wire::BuildTimings;

pub use batch::DeviceBatch;
use buffers::BatchArrays;
pub use config::LoaderConfig;
use producer::{Producer, SlotInput};
use scheduler::Stage;
use state::SharedState;
pub use stats::LoaderStats;

use crate::runtime::{Buffer, CapturedGraph, Event, Layout, Stream};
use crate::subgraph::Mailbox;
use crate::{Capacity, Counts};

struct Slot {
    mailbox: Mailbox,
    sampling_graph: Option<CapturedGraph>,
    filled: Event,
    /// The end of the consumer's work on the slot's previous batch.
    released: Event,
}

struct PendingBatch {
    work: SlotInput,
    slot_index: usize,
    /// The required capacity, if the host knows that the batch does not fit. It is then not
    /// enqueued.
    overflow: Option<Capacity>,
}

/// The batches of a sequence of steps, in device memory. It ends after the first error.
pub struct DeviceLoader {
    config: LoaderConfig,
    producer: Producer,
    shared: SharedState,
    /// Set once the producer has ended, with its error until that is reported.
    producer_result: Option<Result<()>>,
    stream: Stream,
    download_stream: Stream,
    /// The arrays, followed by the consumer's workspace.
    memory: Buffer,
    arrays: BatchArrays,
    array_bytes: usize,
    layout_version: u64,
    slots: Vec<Slot>,
    next_slot_index: usize,
    pending: VecDeque<PendingBatch>,
    /// The counts of the first pending batch, once it is complete.
    ready_counts: Option<Counts>,
    stopwatch: Stopwatch,
    /// When the last batch was consumed, and how long the loader has waited for the host since.
    last_delivery: Option<Instant>,
    host_wait: Duration,
}

impl DeviceLoader {
    /// Starts loading `steps`, which must come from the plan that `config` was created for.
    pub fn new(config: LoaderConfig, steps: StepIterator) -> Result<Self> {
        let device = config.cache.device.clone();
        let create_slot = |_| {
            Ok(Slot {
                mailbox: Mailbox::new(&device, 0)?,
                sampling_graph: None,
                filled: Event::new(&device)?,
                released: Event::new(&device)?,
            })
        };
        let shared = SharedState::default();
        let mut loader = Self {
            producer: Producer::new(&config, steps, &shared)?,
            shared,
            producer_result: None,
            stream: Stream::with_high_priority(&device)?,
            download_stream: Stream::new(&device)?,
            memory: Buffer::new(&device, 0)?,
            arrays: BatchArrays::new(&mut Layout::new(0), &config, &config.capacity),
            array_bytes: 0,
            layout_version: 0,
            slots: (0..config.get_slot_count()).map(create_slot).collect::<Result<_>>()?,
            next_slot_index: 0,
            pending: VecDeque::new(),
            ready_counts: None,
            stopwatch: Stopwatch::default(),
            last_delivery: None,
            host_wait: Duration::ZERO,
            config,
        };
        loader.resize(loader.config.capacity.clone())?;
        Ok(loader)
    }

    fn wait_until_idle(&self) -> Result<()> {
        self.stream.synchronize()?;
        self.slots.iter().try_for_each(|slot| slot.released.wait())
    }

    /// Lays the arrays out for `capacity`, and starts every pending batch again.
    fn resize(&mut self, capacity: Capacity) -> Result<()> {
        let needed_bytes = self.config.measure_bytes(&capacity);
        if let Some(limit) =
            self.config.max_bytes.filter(|&limit| !self.pending.is_empty() && needed_bytes > limit)
        {
            return Err(Error::OverDeviceLimit {
                needed: needed_bytes as u64,
                limit: limit as u64,
            });
        }
        self.wait_until_idle()?;
        let device = &self.config.cache.device;
        self.array_bytes =
            Layout::measure_bytes(|layout| BatchArrays::new(layout, &self.config, &capacity));
        let bytes = self.array_bytes + (self.config.get_workspace_bytes)(&capacity);
        if self.memory.size_bytes() < bytes {
            // Free the old memory first, so that the two never count against a limit together.
            self.memory = Buffer::new(device, 0)?;
            self.memory = Buffer::new(device, bytes)?;
        }
        self.arrays =
            BatchArrays::new(&mut Layout::new(self.memory.address()), &self.config, &capacity);
        self.layout_version += 1;
        // SAFETY: the arrays start the memory, and nothing else accesses it now.
        unsafe { self.stream.zero(self.memory.address(), self.array_bytes) }?;
        for slot in &mut self.slots {
            slot.sampling_graph = None;
            if self.config.samples_in_slots() && slot.mailbox.seed_capacity() < capacity.nodes[0] {
                slot.mailbox = Mailbox::new(device, capacity.nodes[0])?;
            }
        }
        (0..self.pending.len()).try_for_each(|index| self.enqueue_batch(index))
    }

    /// Returns the lengths that the host knows `work` to need.
    fn get_known_size(&self, work: &SlotInput) -> Capacity {
        match work {
            SlotInput::Sample(step) => {
                Capacity::from_seed_count(self.arrays.capacity.hop_count(), step.seeds.len())
            }
            SlotInput::Import(batch) => {
                let size = Capacity::from_shape(batch.subgraph.shape());
                let staged_rows = batch.store_rows.iter().map(|rows| rows.nodes().len()).sum();
                Capacity { staged_rows, ..size }
            }
        }
    }

    /// Enqueues the work of pending batch number `index`, unless it is known not to fit.
    fn enqueue_batch(&mut self, index: usize) -> Result<()> {
        let size = self.get_known_size(&self.pending[index].work);
        let PendingBatch { work, slot_index, overflow } = &mut self.pending[index];
        *overflow = Some(size).filter(|size| !self.arrays.capacity.contains(size));
        if overflow.is_some() {
            return Ok(());
        }
        let Self { stream, arrays, config, .. } = self;
        let Slot { mailbox, sampling_graph, filled, released } = &mut self.slots[*slot_index];
        stream.wait_for_event(released)?;
        // SAFETY: the stream waits for the slot's consumer, and the mailbox's last request is
        // complete. `self` keeps the memory and the host batch until the stream has finished.
        unsafe {
            match work {
                SlotInput::Sample(step) => {
                    mailbox.write_step(step);
                    if sampling_graph.is_none() {
                        let enqueue =
                            || arrays.enqueue_sampling(stream, &config.cache, *slot_index, mailbox);
                        *sampling_graph = Some(stream.capture(enqueue)?);
                    }
                    stream.launch_graph(
                        sampling_graph.as_ref().expect("the graph was captured above"),
                    )?;
                }
                SlotInput::Import(batch) => {
                    mailbox.write_shape(batch.subgraph.shape());
                    arrays.enqueue_import(stream, &config.cache, *slot_index, mailbox, batch)?;
                }
            }
        }
        stream.record_event(filled)
    }

    /// Starts a batch in each free slot. Returns false if the host had none within `timeout`.
    fn fill_slots(&mut self, timeout: Duration) -> Result<bool> {
        while self.pending.len() < self.slots.len() && self.producer_result.is_none() {
            let start = Instant::now();
            let polled = self.producer.poll(timeout);
            self.host_wait += start.elapsed();
            match polled {
                Poll::Pending => return Ok(false),
                Poll::Ready(None) => self.producer_result = Some(Ok(())),
                Poll::Ready(Some(Err(error))) => self.producer_result = Some(Err(error)),
                Poll::Ready(Some(Ok(work))) => {
                    let slot_index = self.next_slot_index;
                    self.next_slot_index = (slot_index + 1) % self.slots.len();
                    self.pending.push_back(PendingBatch { work, slot_index, overflow: None });
                    self.enqueue_batch(self.pending.len() - 1)?;
                }
            }
        }
        Ok(true)
    }

    fn wait_for_batch(&mut self, timeout: Duration) -> Result<Poll<bool>> {
        if !self.fill_slots(timeout)? {
            return Ok(Poll::Pending);
        }
        while self.ready_counts.is_none() {
            let Some(batch) = self.pending.front() else {
                let result = self.producer_result.replace(Ok(()));
                return result.expect("no slot is in use").map(|()| Poll::Ready(false));
            };
            let capacity = &self.arrays.capacity;
            let mut overflow = batch.overflow.clone();
            if overflow.is_none() {
                let slot = &self.slots[batch.slot_index];
                slot.filled.wait()?;
                let counts = slot.mailbox.read_response();
                overflow = capacity.find_overflow(&counts)?;
                self.ready_counts = overflow.is_none().then_some(counts);
            }
            if let Some(required) = overflow {
                // The host sized the micro-batch to fit the limit exactly, so add no growth margin.
                let is_micro_batch =
                    self.config.spec.max_step_bytes.and(self.config.max_bytes).is_some();
                self.shared.lock().stats.overflow_count += u64::from(!is_micro_batch);
                self.resize(match is_micro_batch {
                    true => required.with_all_rows_staged(),
                    false => capacity.grow(&required, &self.config.upper_bound),
                })?;
            }
        }
        Ok(Poll::Ready(true))
    }

    /// Waits until the next batch is complete, and returns false after the last one. It is pending
    /// if the host has produced nothing within `timeout`.
    pub fn poll(&mut self, timeout: Duration) -> Poll<Result<bool>> {
        self.stopwatch.pause();
        let start = Instant::now();
        let result = self.wait_for_batch(timeout);
        self.stopwatch.record_wait(start);
        result.map_or_else(|error| Poll::Ready(Err(error)), |poll| poll.map(Ok))
    }

    /// Calls [`Self::poll`] until it is ready. Every wait within a build has a timeout.
    pub fn wait_for_next_batch(&mut self) -> Result<bool> {
        loop {
            if let Poll::Ready(has_batch) = self.poll(Duration::from_secs(60)) {
                return has_batch;
            }
        }
    }

    fn record_batch(&mut self, work: &SlotInput, counts: &Counts) {
        let to_seconds = |start: u64, end: u64| end.saturating_sub(start) as f64 / 1e9;
        let sampling_seconds = to_seconds(counts.start_nanoseconds, counts.sampled_nanoseconds);
        let transfer_seconds = to_seconds(counts.sampled_nanoseconds, counts.end_nanoseconds);
        let shape = counts.to_shape(self.arrays.capacity.hop_count());
        let profile = &mut self.stopwatch.profile;
        profile.add_build_timings(BuildTimings {
            sampling_seconds: sampling_seconds as f32,
            fetching_seconds: transfer_seconds as f32,
            ..BuildTimings::default()
        });
        let shared = &mut *self.shared.lock();
        match work {
            SlotInput::Sample(_) => {
                profile.step_count += 1;
                shared.scheduler.record_time(Stage::DeviceSampling, sampling_seconds);
                shared.stats.device_step_count += 1;
                shared.stats.record_lists(&shape, counts.cached_list_count);
            }
            SlotInput::Import(batch) => {
                profile.step_count += usize::from(batch.subgraph.ends_step());
                for host_batch in batch.store_rows.iter().chain([&*batch.subgraph]) {
                    profile.add_build_timings(host_batch.timings());
                }
            }
        }
        shared.stats.step_count = profile.step_count as u64;
        shared.stats.row_count += shape.node_count() as u64;
        shared.stats.staged_row_count += counts.staged_row_count;
        shared.scheduler.record_time(Stage::Transfer, transfer_seconds);
        let host_wait = std::mem::take(&mut self.host_wait);
        if let Some(previous) = self.last_delivery.replace(Instant::now()) {
            shared.scheduler.record_time(
                Stage::Step,
                previous.elapsed().saturating_sub(host_wait).as_secs_f64(),
            );
        }
    }

    /// Passes the batch that [`Self::poll`] reported to `enqueue`, which reads it with work on
    /// `stream`. The slot is refilled once that work is complete.
    pub fn consume<T, E: From<Error>>(
        &mut self,
        stream: &Stream,
        enqueue: impl FnOnce(&DeviceBatch<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let counts = self.ready_counts.take().expect("a batch is ready");
        let PendingBatch { work, slot_index, .. } =
            self.pending.pop_front().expect("a batch is ready");
        self.record_batch(&work, &counts);
        let (seeds, ends_step) = match &work {
            SlotInput::Sample(step) => (&step.seeds[..], true),
            SlotInput::Import(batch) => (batch.subgraph.seeds(), batch.subgraph.ends_step()),
        };
        let result = enqueue(&DeviceBatch {
            shape: counts.to_shape(self.arrays.capacity.hop_count()),
            seeds,
            ends_step,
            capacity: &self.arrays.capacity,
            slot_index,
            layout_version: self.layout_version,
            workspace: self.memory.address() + self.array_bytes as u64,
            cache: &self.config.cache,
            arrays: &self.arrays.slots[slot_index],
            download_stream: &self.download_stream,
        });
        drop(work);
        stream.record_event(&mut self.slots[slot_index].released)?;
        if self.config.max_bytes.is_some() && self.arrays.capacity != self.config.capacity {
            self.resize(self.config.capacity.clone())?;
        }
        self.fill_slots(Duration::ZERO)?;
        result
    }

    /// Returns the stopwatch that divides the caller's time into compute and waiting.
    pub fn stopwatch_mut(&mut self) -> &mut Stopwatch {
        &mut self.stopwatch
    }

    /// Returns the cumulative time per stage. Sampling and fetching include the device's time.
    pub fn get_profile(&self) -> Profile {
        Profile { planning_seconds: self.shared.lock().planning_seconds, ..self.stopwatch.profile }
    }

    /// Returns the current number of host sampling threads.
    pub fn get_builder_count(&self) -> usize {
        self.shared.lock().scheduler.builder_count
    }

    /// Returns the cache and sampler statistics so far.
    pub fn get_stats(&self) -> LoaderStats {
        self.shared.lock().stats
    }

    /// Replaces the configuration and the steps, and keeps the profile and the statistics. The old
    /// buffers are freed before the new ones are allocated.
    pub fn restart(mut self, config: LoaderConfig, steps: StepIterator) -> Result<Self> {
        let stopwatch = std::mem::take(&mut self.stopwatch);
        let planning_seconds = self.shared.lock().planning_seconds;
        let stats = self.get_stats();
        drop(self);
        let mut loader = Self::new(config, steps)?;
        loader.stopwatch = stopwatch;
        loader.shared.lock().planning_seconds += planning_seconds;
        loader.shared.lock().stats = stats;
        Ok(loader)
    }
}

impl Drop for DeviceLoader {
    fn drop(&mut self) {
        // Enqueued work reads the buffers and the host batches that are about to be freed.
        let _ = self.wait_until_idle();
    }
}
