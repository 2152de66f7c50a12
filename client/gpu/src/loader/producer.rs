//! The host threads that run ahead of a loader: planning, and the work that needs the store.

use std::sync::Arc;
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bpb_client::{Error, LoaderHooks, Prefetch, Result, SamplerInput, StepIterator};
use crossbeam_channel::{Receiver, RecvTimeoutError, bounded, never};

use super::LoaderConfig;
use super::dispatcher::{Dispatched, Dispatcher};
use super::host_batch::HostBatch;
use super::scheduler::Scheduler;
use super::state::SharedState;
use super::store_rows::{StoreRowLoader, find_store_nodes};

/// Capacity of the queue of planned steps. It hides the calibration that starts a balanced epoch.
const PLANNED_STEP_COUNT: usize = 64;

/// The input that fills one slot.
pub(super) enum SlotInput {
    Sample(SamplerInput),
    Import(HostBatch),
}

/// A thread that only plans. It may use the device, so it is joined before the process can exit.
pub(super) struct Planner {
    steps: Receiver<Result<SamplerInput>>,
    thread: Option<JoinHandle<()>>,
}

impl Planner {
    fn poll(&mut self, timeout: Duration) -> Poll<Option<Result<SamplerInput>>> {
        match self.steps.recv_timeout(timeout) {
            Ok(step) => Poll::Ready(Some(step)),
            Err(RecvTimeoutError::Timeout) => Poll::Pending,
            Err(RecvTimeoutError::Disconnected) => {
                let has_panicked = self.thread.take().is_some_and(|thread| thread.join().is_err());
                let error = || {
                    Error::system("plan a step")(std::io::Error::other(
                        "the planner thread panicked",
                    ))
                };
                Poll::Ready(has_panicked.then(|| Err(error())))
            }
        }
    }
}

impl Drop for Planner {
    fn drop(&mut self) {
        self.steps = never();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// The source of a loader's slot inputs.
pub(super) enum Producer {
    /// The device samples every step.
    Planner(Planner),
    /// Kernels can read every row.
    Dispatcher(Box<Dispatcher>),
    /// Some rows must be fetched from the store.
    StoreRows(Box<StoreRowLoader>),
}

impl Producer {
    /// Starts the threads that `config` requires to process `steps`.
    pub fn new(
        config: &LoaderConfig,
        mut steps: StepIterator,
        shared: &SharedState,
    ) -> Result<Self> {
        let planner_state = shared.clone();
        let engine = config.graph.engine().clone();
        let mut steps: StepIterator = Box::new(std::iter::from_fn(move || {
            let start = Instant::now();
            let step = steps.next();
            planner_state.lock().planning_seconds += start.elapsed().as_secs_f64();
            // Kernels index by the seeds, so those must be checked even if no builder sees them.
            step.map(|step| step.and_then(|step| engine.check_step(&step).map(|()| step)))
        }));
        if !config.imports_batches() {
            let (sender, receiver) = bounded(PLANNED_STEP_COUNT);
            let plan = move || _ = steps.all(|step| sender.send(step).is_ok());
            let thread = std::thread::Builder::new().name("bpb-plans".into()).spawn(plan);
            let thread = Some(thread.map_err(Error::system("start a thread"))?);
            return Ok(Self::Planner(Planner { steps: receiver, thread }));
        }

        let pin = config.cache.device.create_pinner().filter(|_| config.pins_slots);
        // The loader holds a host batch for each of its slots. Subgraphs are small, and wait for
        // their rows too.
        let row_prefetch = Prefetch {
            slot_count: config.prefetch.slot_count + config.get_slot_count() - 1,
            ..config.prefetch
        };
        let prefetch = Prefetch { slot_count: 2 * row_prefetch.slot_count, ..config.prefetch };
        shared.lock().scheduler =
            Scheduler::new(config.device_fraction, prefetch.thread_count, prefetch.slot_count);
        let mut hooks = LoaderHooks { pin: pin.clone(), ..LoaderHooks::default() };
        if config.cache.rows.index.is_complete() {
            let dispatcher = Dispatcher::new(config, steps, prefetch, hooks, shared.clone())?;
            return Ok(Self::Dispatcher(dispatcher.into()));
        }
        let cache = config.cache.clone();
        hooks.prepare = Some(Arc::new(move |batch| Ok(find_store_nodes(&cache, batch))));
        let subgraphs =
            Dispatcher::new(config, steps, prefetch, hooks, shared.clone())?.into_subgraphs();
        Ok(Self::StoreRows(StoreRowLoader::new(config, subgraphs, row_prefetch, pin)?.into()))
    }

    /// Returns the next input, or [`Poll::Pending`] if none is ready within `timeout`.
    pub fn poll(&mut self, timeout: Duration) -> Poll<Option<Result<SlotInput>>> {
        match self {
            Self::Planner(planner) => planner.poll(timeout).map_ok(SlotInput::Sample),
            Self::Dispatcher(dispatcher) => {
                dispatcher.poll(timeout).map_ok(|dispatched| match dispatched {
                    Dispatched::Step(step) => SlotInput::Sample(step),
                    Dispatched::Subgraph(subgraph) => {
                        SlotInput::Import(HostBatch { subgraph, store_rows: Vec::new() })
                    }
                })
            }
            Self::StoreRows(loader) => loader.poll(timeout).map_ok(SlotInput::Import),
        }
    }
}
