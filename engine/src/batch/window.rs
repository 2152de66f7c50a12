//! Prefetch windows, and the registry in which builders find them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bpb_sampling::Subgraph;
use bpb_wire::{BatchSpec, SamplerInput};
use parking_lot::Mutex;

use crate::memory_pool::MemoryReservation;
use crate::storage::ReadAheadBuffer;

/// Consecutive steps whose subgraphs have been sampled and whose rows have been prefetched.
pub(super) struct PrefetchWindow {
    /// The parameters that the steps share.
    pub spec: BatchSpec,
    /// The steps, in the order in which they will be built.
    pub steps: Vec<SamplerInput>,
    /// The subgraph of each step.
    pub subgraphs: Vec<Subgraph>,
    /// The uncached pages of all steps, if the engine has tiered storage.
    pub read_ahead: Option<ReadAheadBuffer>,
    /// The sampling seconds and the reading seconds of the window, divided by its step count.
    pub seconds_per_step: [f32; 2],
    /// Whether each step has been built.
    pub is_built: Mutex<Vec<bool>>,
    /// The part of the registry's budget that covers `subgraphs`.
    pub _subgraph_reservation: SubgraphReservation,
    /// Covers the part of `subgraphs` that exceeds `_subgraph_reservation`.
    pub _excess_reservation: MemoryReservation,
}

impl PrefetchWindow {
    /// Marks the step at `position` as built, and frees the pages that no unbuilt step needs.
    pub fn mark_built(&self, position: usize) {
        let mut is_built = self.is_built.lock();
        is_built[position] = true;
        for step in (0..is_built.len()).take_while(|&step| is_built[step]).skip(position) {
            if let Some(read_ahead) = &self.read_ahead {
                read_ahead.release_step(step);
            }
        }
    }
}

/// A part of [`WindowRegistry::subgraph_bytes`], which is returned on drop.
pub(super) struct SubgraphReservation {
    registry: Arc<WindowRegistry>,
    /// The size of the part.
    pub bytes: u64,
}

impl Drop for SubgraphReservation {
    fn drop(&mut self) {
        self.registry.reserved_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// The open windows of an engine, in which builders look up their steps.
#[derive(Default)]
pub(super) struct WindowRegistry {
    open_windows: Mutex<Vec<Weak<PrefetchWindow>>>,
    /// The number of loaders that share `subgraph_bytes`.
    pub loader_count: AtomicU64,
    /// The memory budget for the subgraphs of all windows.
    pub subgraph_bytes: u64,
    reserved_bytes: AtomicU64,
}

impl WindowRegistry {
    /// Creates a registry whose windows share `subgraph_bytes`.
    pub fn new(subgraph_bytes: u64) -> Self {
        Self { subgraph_bytes, ..Self::default() }
    }

    /// Reserves `bytes` of `subgraph_bytes`, or as many as are free.
    pub fn reserve_up_to(self: &Arc<Self>, bytes: u64) -> SubgraphReservation {
        let get_granted_bytes =
            |reserved_bytes: u64| bytes.min(self.subgraph_bytes - reserved_bytes);
        let old_reserved_bytes =
            self.reserved_bytes.update(Ordering::Relaxed, Ordering::Relaxed, |reserved_bytes| {
                reserved_bytes + get_granted_bytes(reserved_bytes)
            });
        SubgraphReservation { registry: self.clone(), bytes: get_granted_bytes(old_reserved_bytes) }
    }

    /// Lets [`Self::find_step`] find `window` until it is dropped.
    pub fn register_window(&self, window: &Arc<PrefetchWindow>) {
        let mut open_windows = self.open_windows.lock();
        open_windows.retain(|window| window.strong_count() > 0);
        open_windows.push(Arc::downgrade(window));
    }

    /// Returns a window in which `step` is not yet built, and the step's position in it.
    pub fn find_step(
        &self,
        spec: &BatchSpec,
        step: &SamplerInput,
    ) -> Option<(Arc<PrefetchWindow>, usize)> {
        let open_windows =
            Vec::from_iter(self.open_windows.lock().iter().filter_map(Weak::upgrade));
        open_windows.into_iter().filter(|window| window.spec == *spec).find_map(|window| {
            let position = window.steps.iter().position(|candidate| candidate == step)?;
            // Two loaders with the same plan each have a window that contains the step.
            let is_built = window.is_built.lock()[position];
            (!is_built).then_some((window, position))
        })
    }
}
