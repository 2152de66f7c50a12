//! Dividing a plan's steps between the host's sampler and the device's, in the plan's order.

use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use bpb_client::{Batch, Loader, LoaderHooks, Prefetch, Result, SamplerInput, StepIterator};
use bpb_wire::BatchSpec;
use crossbeam_channel::{Receiver, unbounded};
use parking_lot::Mutex;

use super::LoaderConfig;
use super::scheduler::Stage;
use super::state::SharedState;
use crate::sampler::{LastHop, StandaloneSampler};

/// The dispatcher's output for one step.
pub(super) enum Dispatched {
    /// A step that the device is to sample in a slot.
    Step(SamplerInput),
    /// A subgraph in host memory, sampled by either the host or the device.
    Subgraph(Box<Batch>),
}

enum Route {
    Host,
    DeviceToHost,
    DeviceSlot(SamplerInput),
}

/// Assigns each step to a sampler, and yields the results in step order.
pub(super) struct Dispatcher {
    shared: SharedState,
    /// It builds an empty placeholder for each of the device's steps, which keeps the order and
    /// bounds how far ahead steps are assigned.
    host_loader: Loader,
    /// For subgraphs that the device samples and returns to the host.
    device_loader: Option<Loader>,
    routes: Receiver<Route>,
    /// The route of the step in progress, while its micro-batches or its device subgraph are
    /// pending.
    current_route: Option<Route>,
}

impl Dispatcher {
    /// Starts the host loaders that process `steps`.
    pub fn new(
        config: &LoaderConfig,
        steps: StepIterator,
        prefetch: Prefetch,
        hooks: LoaderHooks,
        shared: SharedState,
    ) -> Result<Self> {
        let LoaderConfig { graph, cache, spec, capacity, upper_bound, .. } = config;
        let (route_sender, routes) = unbounded();
        let (device_sender, device_steps) = unbounded();
        let mut device_loader = None;
        if config.samples_to_host() {
            let sampler = Mutex::new(StandaloneSampler::new(
                graph,
                cache.clone(),
                spec.clone(),
                LastHop::Relabeled,
                capacity.clone(),
                upper_bound.clone(),
            )?);
            let shared = shared.clone();
            let sample = move |_: &BatchSpec, step: &SamplerInput| {
                let mut sampler = sampler.lock();
                let (subgraph, cached_list_count) = sampler.sample_to_host(step)?;
                shared.lock().stats.record_lists(&subgraph.shape, cached_list_count);
                Ok(subgraph)
            };
            let hooks = LoaderHooks { sample: Some(Arc::new(sample)), ..hooks.clone() };
            let prefetch = Prefetch { thread_count: 1, max_thread_count: 1, ..prefetch };
            let steps = device_steps.into_iter();
            device_loader = Some(Loader::with_hooks(graph, spec.clone(), steps, prefetch, hooks)?);
        }
        let returns_to_host = device_loader.is_some();
        let planner_state = shared.clone();
        let host_steps = steps.map(move |step| {
            let step = step?;
            if !planner_state.lock().scheduler.assign_to_device() {
                let _ = route_sender.send(Route::Host);
                return Ok(step);
            }
            let placeholder = SamplerInput::new(Vec::new(), step.rng_key);
            let route = if returns_to_host {
                let _ = device_sender.send(Ok(step));
                Route::DeviceToHost
            } else {
                Route::DeviceSlot(step)
            };
            let _ = route_sender.send(route);
            Ok(placeholder)
        });
        let host_loader = Loader::with_hooks(graph, spec.clone(), host_steps, prefetch, hooks)?;
        Ok(Self { shared, host_loader, device_loader, routes, current_route: None })
    }

    fn record_subgraph(&mut self, batch: &Batch, stage: Stage) {
        let mut shared = self.shared.lock();
        shared.scheduler.builder_count = self.host_loader.builder_count();
        shared.scheduler.record_time(stage, batch.timings().building_seconds.into());
        let is_device = matches!(stage, Stage::DeviceSampling);
        shared.stats.device_step_count += u64::from(is_device);
    }

    /// Returns the next step or subgraph, or [`Poll::Pending`] if none is ready within `timeout`.
    pub fn poll(&mut self, timeout: Duration) -> Poll<Option<Result<Dispatched>>> {
        if !matches!(self.current_route, Some(Route::DeviceToHost)) {
            let Some(batch) = ready!(self.host_loader.poll(timeout)?) else {
                return Poll::Ready(None);
            };
            let receive = || self.routes.try_recv().expect("a route is sent before its step");
            match self.current_route.take().unwrap_or_else(receive) {
                Route::Host => {
                    self.current_route = (!batch.ends_step()).then_some(Route::Host);
                    self.record_subgraph(&batch, Stage::HostSampling);
                    return Poll::Ready(Some(Ok(Dispatched::Subgraph(batch.into()))));
                }
                Route::DeviceSlot(step) => return Poll::Ready(Some(Ok(Dispatched::Step(step)))),
                Route::DeviceToHost => self.current_route = Some(Route::DeviceToHost),
            }
        }
        let device_loader =
            self.device_loader.as_mut().expect("the route requires a device loader");
        let Some(batch) = ready!(device_loader.poll(timeout)?) else { return Poll::Ready(None) };
        self.current_route = None;
        self.record_subgraph(&batch, Stage::DeviceSampling);
        Poll::Ready(Some(Ok(Dispatched::Subgraph(batch.into()))))
    }

    /// Returns the subgraphs of a dispatcher that samples nothing in slots. Every wait within a
    /// build has a timeout.
    pub fn into_subgraphs(mut self) -> impl Iterator<Item = Result<Batch>> + Send {
        std::iter::from_fn(move || {
            loop {
                match self.poll(Duration::from_secs(60)) {
                    Poll::Pending => {}
                    Poll::Ready(None) => return None,
                    Poll::Ready(Some(Err(error))) => return Some(Err(error)),
                    Poll::Ready(Some(Ok(Dispatched::Subgraph(batch)))) => return Some(Ok(*batch)),
                    Poll::Ready(Some(Ok(Dispatched::Step(_)))) => {
                        unreachable!("no step is sampled in a slot while rows are in the store")
                    }
                }
            }
        })
    }
}
