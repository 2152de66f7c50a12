//! Submits steps one window ahead of their builds, so that an engine can prefetch their data from
//! disk or from peers.

use std::iter::once_with;
use std::sync::Arc;

use bpb_engine::{Lookahead, MAX_OPEN_WINDOWS};
use bpb_wire::limits::{MAX_REQUEST_NODES, MAX_WINDOW_STEPS};
use bpb_wire::{BatchSpec, SamplerInput};
use crossbeam_channel::{Receiver, Sender, bounded, select_biased, unbounded};

use crate::local::LocalSession;
use crate::{Error, Graph, LoaderHooks, Result};

/// Number of steps released per window while the local store is unavailable.
const FALLBACK_WINDOW_STEPS: usize = 4;

/// A semaphore permit shared by the steps of one window. Dropping it lets another window start.
pub(super) struct WindowPermit(Sender<()>);

impl Drop for WindowPermit {
    fn drop(&mut self) {
        let _ = self.0.send(());
    }
}

/// A step, with the permit of its window if it was prefetched.
pub(super) type PrefetchedStep = (SamplerInput, Option<Arc<WindowPermit>>);
/// The sequence of steps that a loader's workers consume.
pub(super) type PrefetchedSteps = Box<dyn Iterator<Item = Result<PrefetchedStep>> + Send>;

/// The engine that prefetches the windows.
enum PrefetchBackend {
    InProcess(Lookahead),
    LocalStore(LocalSession),
}

/// Wraps `steps` so that each is yielded only after its window has been prefetched. Once
/// prefetching stops being beneficial, the remaining steps pass through unchanged.
///
/// `shutdown` disconnects when the loader is dropped.
pub(super) fn prefetch_steps(
    graph: &Graph,
    spec: &BatchSpec,
    mut steps: impl Iterator<Item = Result<SamplerInput>> + Send + 'static,
    thread_count: usize,
    hooks: &LoaderHooks,
    shutdown: Receiver<()>,
) -> Result<PrefetchedSteps> {
    let max_window_steps =
        hooks.max_window_steps.unwrap_or(MAX_WINDOW_STEPS).clamp(1, MAX_WINDOW_STEPS);
    let without_permit = |step: Result<SamplerInput>| Ok((step?, None));
    let has_cache = graph.local_store().is_none() && graph.engine().caches_remote_rows();
    if !(graph.uses_prefetch() || has_cache) || hooks.sample.is_some() {
        return Ok(Box::new(steps.map(without_permit)));
    }
    let mut backend = match graph.local_store() {
        Some(_) => PrefetchBackend::LocalStore(LocalSession::default()),
        None => PrefetchBackend::InProcess(Lookahead::new(
            graph.engine().batch_context().clone(),
            thread_count,
        )?),
    };
    let graph = graph.clone();
    let spec = spec.clone();
    let (step_sender, step_receiver) = unbounded();
    let (permit_sender, permit_receiver) = bounded(MAX_OPEN_WINDOWS);
    for _ in 0..MAX_OPEN_WINDOWS {
        drop(WindowPermit(permit_sender.clone()));
    }
    let (remainder_sender, remainder_receiver) = bounded(1);
    let run_prefetcher = move || {
        let mut pending_steps = Vec::<SamplerInput>::new();
        let mut step_sender = Some(step_sender);
        let mut last_window_steps = 1;
        let acquire_permit =
            || select_biased! { recv(shutdown) -> _ => false, recv(permit_receiver) -> _ => true };
        // The thread runs until the last windows are built, because `backend` owns them.
        while acquire_permit() {
            if step_sender.is_some()
                && matches!(&backend, PrefetchBackend::InProcess(lookahead) if !lookahead.is_beneficial())
            {
                let _ = remainder_sender.send(pending_steps.into_iter().map(Ok).chain(steps));
                drop(step_sender);
                (1..MAX_OPEN_WINDOWS).all(|_| acquire_permit());
                return;
            }
            // Planning takes time, and a window is at most twice as long as the previous one.
            let steps_to_plan =
                (2 * last_window_steps).min(max_window_steps).saturating_sub(pending_steps.len());
            let plan_result = steps
                .by_ref()
                .take(steps_to_plan)
                .try_for_each(|step| step.map(|step| pending_steps.push(step)));
            if let Err(error) = plan_result
                && let Some(sender) = step_sender.take()
            {
                // The receiver is gone if the loader was dropped.
                let _ = sender.send(Err(error));
            }
            let Some(sender) = step_sender.as_ref().filter(|_| !pending_steps.is_empty()) else {
                step_sender = None;
                continue;
            };
            // One request carries at most `MAX_REQUEST_NODES` ids and times.
            let mut id_count = 0;
            let within_limit = pending_steps.iter().take_while(|step| {
                id_count += step.seeds.len()
                    + step.times.len()
                    + 2 * (step.excluded_pairs.len() + step.seed_pairs.len());
                id_count <= MAX_REQUEST_NODES
            });
            let submitted_steps = &pending_steps[..within_limit.count().max(1)];
            let accepted_count = match &mut backend {
                PrefetchBackend::InProcess(lookahead) => {
                    lookahead.prepare_window(&spec, submitted_steps)
                }
                PrefetchBackend::LocalStore(session) => session
                    .ensure_connected(graph.local_stores())
                    .and_then(|_| {
                        session.try_request(graph.local_stores(), |store| {
                            store.submit_prefetch(&spec, submitted_steps)
                        })
                    })
                    .map(|accepted_count| {
                        accepted_count.unwrap_or(submitted_steps.len().min(FALLBACK_WINDOW_STEPS))
                    }),
            };
            match accepted_count {
                Ok(accepted_count) => {
                    last_window_steps = accepted_count;
                    let permit = Arc::new(WindowPermit(permit_sender.clone()));
                    for step in pending_steps.drain(..accepted_count) {
                        drop(sender.send(Ok((step, Some(permit.clone())))));
                    }
                }
                Err(error) => {
                    let _ = sender.send(Err(error));
                    step_sender = None;
                }
            }
        }
    };
    std::thread::Builder::new()
        .name("bpb-lookahead".into())
        .spawn(run_prefetcher)
        .map_err(Error::system("start a thread"))?;
    Ok(Box::new(step_receiver.into_iter().chain(
        once_with(move || remainder_receiver.try_recv()).flatten().flatten().map(without_permit),
    )))
}
