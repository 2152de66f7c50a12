//! The threads that build a loader's batches.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use bpb_engine::BatchBuilder;
use bpb_wire::{BatchLayout, BatchSpec, BuildTimings, SamplerInput};
use crossbeam_channel::{Receiver, Sender, select_biased, unbounded};

use super::LoaderHooks;
use super::lookahead::{PrefetchedStep, PrefetchedSteps};
use crate::batch::BatchMemory;
use crate::buffer::{BatchBuffer, Lease};
use crate::{Batch, CoreLimiter, CorePermit, Error, Graph, Result};

/// The channel that yields one step's batch, or its micro-batches.
pub(super) type BatchReceiver = Receiver<Result<Batch>>;
/// The remaining steps, and the channel on which a worker sends each step's [`BatchReceiver`] as it
/// starts the step. The last worker to exit drops the queue, which disconnects the loader.
/// The mutex poisons, so that no worker continues past a step whose planning panicked.
pub(super) type StepQueue = Mutex<(PrefetchedSteps, Sender<BatchReceiver>)>;

/// Measurements shared between a loader and its threads.
#[derive(Default)]
pub(super) struct WorkerStats {
    /// Total time spent planning steps.
    pub planning_nanoseconds: AtomicU64,
    /// Whether recent builds mostly ran on a core, as opposed to waiting for a disk or a peer.
    pub is_cpu_bound: AtomicBool,
}

impl WorkerStats {
    /// Acquires a permit from `limiter`, if there is one and builds are CPU-bound.
    pub fn acquire_core<'a>(&self, limiter: Option<&'a CoreLimiter>) -> Option<CorePermit<'a>> {
        limiter
            .filter(|_| self.is_cpu_bound.load(Ordering::Relaxed))
            .map(CoreLimiter::acquire_core_with_priority)
    }
}

/// The state shared by all of a loader's workers.
#[derive(Clone)]
pub(super) struct WorkerContext {
    /// The graph to sample.
    pub graph: Graph,
    /// The fanouts and columns of every batch.
    pub spec: BatchSpec,
    /// The remaining steps. Only the workers hold strong references.
    pub step_queue: Weak<StepQueue>,
    /// Yields the buffers that hold no batch.
    pub free_buffers: Receiver<BatchBuffer>,
    /// Returns a buffer to `free_buffers`.
    pub buffer_sender: Sender<BatchBuffer>,
    /// Disconnects when the loader is dropped.
    pub shutdown: Receiver<()>,
    /// Measurements shared with the loader.
    pub stats: Arc<WorkerStats>,
    /// The caller's extensions.
    pub hooks: LoaderHooks,
}

impl WorkerContext {
    /// Starts one more worker thread, unless the steps are exhausted.
    pub fn spawn_worker(&self) -> Result<()> {
        let Some(queue) = self.step_queue.upgrade() else { return Ok(()) };
        let context = self.clone();
        let mut builder = BatchBuilder::new(self.graph.engine().batch_context().clone())?;
        let thread = std::thread::Builder::new().name("bpb-batches".into());
        thread
            .spawn(move || context.run_worker(&queue, &mut builder))
            .map(drop)
            .map_err(Error::system("start a thread"))
    }

    /// Builds steps until they are exhausted, one fails, or the loader is dropped.
    fn run_worker(&self, queue: &StepQueue, builder: &mut BatchBuilder) -> Option<()> {
        loop {
            // Take the buffer before the step, so that the earliest unfinished step always has one.
            let buffer = self.receive_buffer(&self.free_buffers)?;
            let Some((step, batch_sender)) = dequeue_step(queue) else {
                // The next worker needs the buffer to observe that the steps are exhausted.
                return self.buffer_sender.send(buffer).ok();
            };
            match step
                .and_then(|(step, _permit)| self.build_step(builder, buffer, &step, &batch_sender))
            {
                Ok(send_result) => send_result?,
                Err(error) => return batch_sender.send(Err(error)).ok(),
            }
        }
    }

    /// Blocks until `buffers` yields a buffer. Returns `None` if the loader is dropped.
    fn receive_buffer(&self, buffers: &Receiver<BatchBuffer>) -> Option<BatchBuffer> {
        select_biased! {
            recv(self.shutdown) -> _ => None,
            recv(buffers) -> buffer => buffer.ok(),
        }
    }

    /// Builds `step` and sends its batches to `batch_sender`. Returns `None` if the loader was
    /// dropped. The micro-batches of a split step reuse one buffer in sequence, and no later step
    /// may take that buffer in between.
    fn build_step(
        &self,
        builder: &mut BatchBuilder,
        mut buffer: BatchBuffer,
        step: &SamplerInput,
        batch_sender: &Sender<Result<Batch>>,
    ) -> Result<Option<()>> {
        let mut first_seed = 0;
        let LoaderHooks { prepare, sample, pin, .. } = &self.hooks;
        loop {
            buffer.slot.wait_until_idle()?;
            let (shape, timings) = match sample {
                Some(sample) => {
                    let start_time = Instant::now();
                    if first_seed == 0 {
                        builder.set_subgraph(&self.spec, step, sample(&self.spec, step)?);
                    }
                    let sampling_seconds = start_time.elapsed().as_secs_f32();
                    let (shape, timings) =
                        builder.build_batch(&self.spec, step, first_seed, &mut buffer.slot)?;
                    (
                        shape,
                        BuildTimings {
                            sampling_seconds,
                            building_seconds: sampling_seconds + timings.building_seconds,
                            ..timings
                        },
                    )
                }
                None => {
                    let _permit = self.stats.acquire_core(self.graph.core_limiter());
                    buffer.build_batch(
                        self.graph.local_stores(),
                        self.graph.schema(),
                        builder,
                        &self.spec,
                        step,
                        first_seed,
                    )?
                }
            };
            if let Some(pin) = pin {
                buffer.slot.pin_memory(
                    BatchLayout::new(&self.spec, &shape, self.graph.schema()).total_bytes,
                    &**pin,
                )?;
            }
            first_seed += shape.seed_count();
            let (return_sender, return_receiver) = unbounded();
            let ends_step = first_seed >= step.seeds.len();
            let lease = Lease::new(
                buffer,
                if ends_step { self.buffer_sender.clone() } else { return_sender },
                self.hooks.get_fork_count,
            );
            let mut batch = Batch::new(
                self.graph.schema(),
                &self.spec,
                step,
                shape,
                timings,
                ends_step,
                BatchMemory::Leased(lease),
            );
            batch.prepared = prepare.as_ref().map(|prepare| prepare(&batch)).transpose()?;
            let send_result = batch_sender.send(Ok(batch)).ok();
            match send_result
                .filter(|()| !ends_step)
                .and_then(|()| self.receive_buffer(&return_receiver))
            {
                Some(next_buffer) => buffer = next_buffer,
                None => return Ok(send_result),
            }
        }
    }
}

/// Dequeues the next step, and sends the loader the receiver for its batches.
fn dequeue_step(queue: &StepQueue) -> Option<(Result<PrefetchedStep>, Sender<Result<Batch>>)> {
    let (steps, receiver_sender) = &mut *queue.lock().ok()?;
    let step = steps.next()?;
    let (batch_sender, batch_receiver) = unbounded();
    receiver_sender.send(batch_receiver).ok()?;
    Some((step, batch_sender))
}
