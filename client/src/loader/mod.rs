//! Builds batches on background threads and delivers them in step order.

mod hooks;
mod lookahead;
mod worker;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use bpb_engine::SlotPlan;
use bpb_wire::BatchSpec;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};

pub use hooks::LoaderHooks;
use worker::{BatchReceiver, WorkerContext, WorkerStats};

use crate::batch::BatchMemory;
use crate::buffer::{BatchBuffer, Lease};
use crate::{
    Batch, CoreLimiter, Error, Graph, Prefetch, Profile, Result, SamplerInput, Stopwatch,
    WARM_UP_STEPS, resolve_thread_count,
};

/// Number of steps between adjustments of the builder thread count.
const TUNING_INTERVAL_STEPS: usize = 8;
/// Added slots use at most the budget's available bytes, cache included, divided by this value.
const AVAILABLE_MEMORY_DIVISOR: u64 = 4;
/// A builder's working memory per node of its batch.
const BUILDER_NODE_BYTES: u64 = 32;
/// A builder's working memory per edge of its batch.
const BUILDER_EDGE_BYTES: u64 = 56;

/// An iterator over the batches of a sequence of steps. Each step yields one batch, or several
/// micro-batches if the spec limits their memory. Iteration ends after the first error.
///
/// The caller may hold any number of batches. When that blocks a builder, a spare buffer is added,
/// and a batch that would occupy the last free slot is copied out of it.
///
/// ```no_run
/// use bpb_client::{BatchOptions, BatchingMode, Graph, Loader, Plan, Prefetch, Rank, build_spec};
/// use bpb_wire::Split;
///
/// let options = BatchOptions::default();
/// let graph = Graph::open("dataset".as_ref(), Default::default())?;
/// let seeds = graph.split(Split::Train)?;
/// let rank = Rank::from_environment()?;
/// let plan = Plan::for_nodes(&graph, &options, seeds, BatchingMode::Balanced, rank)?;
/// let spec = build_spec(graph.schema(), &options, Vec::new())?;
/// let steps = plan.iter_steps().take(10 * plan.steps_per_epoch());
/// for batch in Loader::new(&graph, spec, steps, Prefetch::from_options(&options))? {
///     println!("{} nodes", batch?.nodes().len());
/// }
/// # Ok::<(), bpb_client::Error>(())
/// ```
pub struct Loader {
    worker_context: WorkerContext,
    prefetch: Prefetch,
    /// The counts to grow to, within the budget, once the first batch's size is known.
    deferred_prefetch: Option<Prefetch>,
    added_slot_count: u64,
    /// Yields one channel per started step, in step order.
    batch_receivers: Receiver<BatchReceiver>,
    /// The channel of the next batch, if the previous poll timed out on it.
    pending_receiver: Option<BatchReceiver>,
    split_step: Option<SplitStep>,
    /// Dropping this lease gives its buffer to the workers.
    spare_buffer: Option<Lease>,
    /// Cloned into every leased batch that the caller holds and that ends a step, to count them.
    held_token: Arc<()>,
    /// Dropping it stops the workers.
    shutdown_sender: Option<Sender<()>>,
    stopwatch: Stopwatch,
    /// The profile at the last adjustment of the thread count.
    last_tuning_profile: Profile,
}

/// A step with micro-batches remaining. Its worker waits for the previous micro-batch's buffer.
struct SplitStep {
    batch_receiver: BatchReceiver,
    previous_batch_token: Weak<()>,
    buffer_sender: Sender<BatchBuffer>,
}

impl Loader {
    /// Starts building the batches of `steps`. Fails if `spec` is invalid for `graph`.
    pub fn new(
        graph: &Graph,
        spec: BatchSpec,
        steps: impl Iterator<Item = Result<SamplerInput>> + Send + 'static,
        prefetch: Prefetch,
    ) -> Result<Self> {
        Self::with_hooks(graph, spec, steps, prefetch, LoaderHooks::default())
    }

    /// Like [`Self::new`], with `hooks` that run on the builder threads.
    pub fn with_hooks(
        graph: &Graph,
        spec: BatchSpec,
        mut steps: impl Iterator<Item = Result<SamplerInput>> + Send + 'static,
        prefetch: Prefetch,
        hooks: LoaderHooks,
    ) -> Result<Self> {
        graph.check_spec(&spec)?;
        let slot_count = prefetch.slot_count.max(1);
        let requested = Prefetch {
            slot_count,
            thread_count: prefetch.thread_count.clamp(1, slot_count),
            ..prefetch
        };
        // A local store builds the batches within its own budget.
        let is_adaptive =
            requested.max_thread_count > requested.thread_count && graph.local_store().is_none();
        let (prefetch, deferred_prefetch) = match graph.engine().slot_plan() {
            SlotPlan::Limited(max_slots) => (requested.limit_slots(max_slots), None),
            SlotPlan::Unplanned if is_adaptive => {
                (requested.limit_slots(requested.min_slots()), Some(requested))
            }
            SlotPlan::Unplanned | SlotPlan::AsRequested => (requested, None),
        };
        let (buffer_sender, free_buffers) = unbounded();
        for _ in 0..prefetch.slot_count {
            buffer_sender.send(BatchBuffer::new()?).expect("the receiver is in scope");
        }
        let worker_stats = Arc::new(WorkerStats::default());
        let steps = std::iter::from_fn({
            let worker_stats = worker_stats.clone();
            let core_limiter = graph.core_limiter().cloned();
            move || {
                let _permit = worker_stats.acquire_core(core_limiter.as_ref());
                let start_time = Instant::now();
                let step = steps.next();
                worker_stats
                    .planning_nanoseconds
                    .fetch_add(start_time.elapsed().as_nanos() as u64, Ordering::Relaxed);
                step
            }
        });
        let (receiver_sender, batch_receivers) = unbounded();
        let (shutdown_sender, shutdown_receiver) = bounded(0);
        let steps = lookahead::prefetch_steps(
            graph,
            &spec,
            steps.fuse(),
            deferred_prefetch.unwrap_or(prefetch).thread_count,
            &hooks,
            shutdown_receiver.clone(),
        )?;
        let queue = Arc::new(Mutex::new((steps, receiver_sender)));
        let spare_buffer = Some(Lease::new(BatchBuffer::new()?, buffer_sender.clone(), None));
        let worker_context = WorkerContext {
            graph: graph.clone(),
            spec,
            step_queue: Arc::downgrade(&queue),
            free_buffers,
            buffer_sender,
            shutdown: shutdown_receiver,
            stats: worker_stats,
            hooks,
        };
        for _ in 0..prefetch.thread_count {
            worker_context.spawn_worker()?;
        }
        Ok(Self {
            worker_context,
            prefetch,
            deferred_prefetch,
            added_slot_count: 0,
            batch_receivers,
            pending_receiver: None,
            split_step: None,
            spare_buffer,
            held_token: Arc::default(),
            shutdown_sender: Some(shutdown_sender),
            stopwatch: Stopwatch::default(),
            last_tuning_profile: Profile::default(),
        })
    }

    /// Returns the cumulative time spent in each stage.
    pub fn get_profile(&self) -> Profile {
        let planning =
            self.worker_context.stats.planning_nanoseconds.load(Ordering::Relaxed) as f64 / 1e9;
        Profile { planning_seconds: planning, ..self.stopwatch.profile }
    }

    /// Stops counting the caller's time as compute until the next batch, and returns the profile.
    pub fn pause_timing(&mut self) -> Profile {
        self.stopwatch.pause();
        self.get_profile()
    }

    /// Resumes counting the caller's time as compute.
    pub fn resume_timing(&mut self) {
        self.stopwatch.resume();
    }

    /// Returns the stopwatch that divides the caller's time into compute and waiting.
    pub fn stopwatch_mut(&mut self) -> &mut Stopwatch {
        &mut self.stopwatch
    }

    /// Returns the current number of builder threads.
    pub fn builder_count(&self) -> usize {
        self.prefetch.thread_count
    }

    /// Returns the number of leased, step-ending batches that the caller holds.
    fn count_held_batches(&self) -> usize {
        Arc::strong_count(&self.held_token) - 1
    }

    /// Returns the channel of the next batch, waiting until `deadline` for its step to start.
    fn take_next_receiver(
        &mut self,
        deadline: Instant,
    ) -> Result<Result<BatchReceiver, RecvTimeoutError>> {
        if let Some(receiver) = self.pending_receiver.take() {
            return Ok(Ok(receiver));
        }
        let Some(SplitStep { batch_receiver: receiver, previous_batch_token, buffer_sender }) =
            self.split_step.take()
        else {
            if self.count_held_batches() == self.prefetch.slot_count {
                self.spare_buffer = None;
            }
            return Ok(self.batch_receivers.recv_deadline(deadline));
        };
        if previous_batch_token.strong_count() > 0 {
            // The caller still holds the previous micro-batch, so give the worker a new buffer.
            let _ = buffer_sender.send(BatchBuffer::new()?);
        }
        Ok(Ok(receiver))
    }

    fn receive_batch(&mut self, deadline: Instant) -> Result<Poll<Option<Batch>>> {
        let receiver = match self.take_next_receiver(deadline)? {
            Ok(receiver) => receiver,
            Err(RecvTimeoutError::Timeout) => return Ok(Poll::Pending),
            Err(RecvTimeoutError::Disconnected) => return Ok(Poll::Ready(None)),
        };
        let mut batch = match receiver.recv_deadline(deadline) {
            Ok(batch) => batch?,
            Err(RecvTimeoutError::Timeout) => {
                self.pending_receiver = Some(receiver);
                return Ok(Poll::Pending);
            }
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::system("build a batch")(std::io::Error::other(
                    "the builder thread panicked",
                )));
            }
        };
        if let Some(requested) = self.deferred_prefetch.take() {
            self.grow_within_budget(requested, &batch)?;
        }
        let ends_step = batch.ends_step();
        match &mut batch.memory {
            BatchMemory::Leased(lease) if !ends_step => {
                let previous_batch_token = Arc::downgrade(lease.held_token.insert(Arc::default()));
                self.split_step = Some(SplitStep {
                    batch_receiver: receiver,
                    previous_batch_token,
                    buffer_sender: lease.return_sender.clone(),
                });
            }
            BatchMemory::Leased(lease) if self.count_held_batches() < self.prefetch.slot_count => {
                lease.held_token = Some(self.held_token.clone())
            }
            _ => batch.copy_to_owned()?,
        }
        let profile = &mut self.stopwatch.profile;
        profile.add_build_timings(batch.timings());
        profile.step_count += usize::from(ends_step);
        if ends_step && profile.step_count % TUNING_INTERVAL_STEPS == WARM_UP_STEPS {
            self.tune_thread_count(batch.memory_bytes())?;
        }
        Ok(Poll::Ready(Some(batch)))
    }

    /// Like [`Iterator::next`], but returns [`Poll::Pending`] if no batch is ready within
    /// `timeout`.
    pub fn poll(&mut self, timeout: Duration) -> Poll<Option<Result<Batch>>> {
        if self.shutdown_sender.is_none() {
            return Poll::Ready(None);
        }
        self.pause_timing();
        let wait_start = Instant::now();
        let batch =
            self.receive_batch(wait_start + timeout).inspect_err(|_| self.shutdown_sender = None);
        self.stopwatch.record_wait(wait_start);
        batch.map_or_else(
            |error| Poll::Ready(Some(Err(error))),
            |batch| batch.map(|batch| batch.map(Ok)),
        )
    }

    /// Adds slots and threads up to `requested`, limited to the number of batches of the size of
    /// `batch` that fit in the budget.
    fn grow_within_budget(&mut self, requested: Prefetch, batch: &Batch) -> Result<()> {
        let slot_bytes = batch.memory_bytes()
            + batch.shape().node_count() as u64 * BUILDER_NODE_BYTES
            + batch.shape().edge_count() as u64 * BUILDER_EDGE_BYTES;
        // Only the slot of `batch` is guaranteed to be reserved already.
        let affordable_slots =
            1 + self.worker_context.graph.engine().count_affordable_slots(slot_bytes);
        let target = requested.limit_slots(affordable_slots.max(self.prefetch.slot_count));
        for _ in self.prefetch.slot_count..target.slot_count {
            let _ = self.worker_context.buffer_sender.send(BatchBuffer::new()?);
        }
        for _ in self.prefetch.thread_count..target.thread_count {
            self.worker_context.spawn_worker()?;
        }
        self.prefetch = target;
        Ok(())
    }

    /// Adds builder threads according to the profile of the recent steps. The thread count does not
    /// affect the batches' contents.
    fn tune_thread_count(&mut self, batch_bytes: u64) -> Result<()> {
        let profile = self.stopwatch.profile;
        let recent_profile =
            profile.since(&std::mem::replace(&mut self.last_tuning_profile, profile));
        if recent_profile.step_count < TUNING_INTERVAL_STEPS {
            return Ok(());
        }
        self.worker_context
            .stats
            .is_cpu_bound
            .store(recent_profile.is_build_cpu_bound(), Ordering::Relaxed);
        let core_limiter = self.worker_context.graph.core_limiter();
        let core_count =
            core_limiter.map_or_else(|| resolve_thread_count(None), CoreLimiter::core_count);
        let target_thread_count = recent_profile.compute_builder_count(core_count);
        let missing_thread_count = target_thread_count
            .min(self.prefetch.max_thread_count)
            .saturating_sub(self.prefetch.thread_count);
        // A caller that holds a batch in addition to this one would leave a builder without a slot.
        let holds_extra_batch =
            self.count_held_batches() > 1 + self.prefetch.slot_count - self.prefetch.thread_count;
        if missing_thread_count == 0 && !(holds_extra_batch && self.spare_buffer.is_some()) {
            return Ok(());
        }
        let available_slots = self.added_slot_count
            + self.worker_context.graph.get_available_bytes() / batch_bytes.max(1);
        let affordable_slots =
            (available_slots / AVAILABLE_MEMORY_DIVISOR).saturating_sub(self.added_slot_count);
        self.spare_buffer.take_if(|_| holds_extra_batch && affordable_slots > 0);
        for _ in 0..missing_thread_count.min(affordable_slots as usize) {
            let _ = self.worker_context.buffer_sender.send(BatchBuffer::new()?);
            self.worker_context.spawn_worker()?;
            self.prefetch.thread_count += 1;
            self.prefetch.slot_count += 1;
            self.added_slot_count += 1;
        }
        Ok(())
    }
}

impl Iterator for Loader {
    type Item = Result<Batch>;

    /// Blocks only on a build, and every wait within a build has a timeout.
    fn next(&mut self) -> Option<Result<Batch>> {
        loop {
            if let Poll::Ready(batch) = self.poll(Duration::from_secs(60)) {
                return batch;
            }
        }
    }
}
