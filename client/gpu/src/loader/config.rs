//! The configuration of a device loader.

use std::sync::Arc;

use bpb_client::{BatchOptions, Graph, Prefetch, SamplerKind};
use bpb_wire::{BatchSpec, EdgeAttributeSet, SamplingStrategy};

use crate::sampler::LastHop;
use crate::{Capacity, GraphCache, WorkloadProfiler};

/// One batch is in use, one is complete, and one is being built.
const SLOT_COUNT: usize = 3;
/// Staging rows takes longer than using them and most of a slot's memory, so a third slot gains
/// nothing.
const STAGING_SLOT_COUNT: usize = 2;

/// The size of the consumer's workspace for a capacity.
type GetWorkspaceBytes = dyn Fn(&Capacity) -> usize + Send + Sync;

/// The settings of a [`DeviceLoader`](super::DeviceLoader).
#[derive(Clone)]
pub struct LoaderConfig {
    pub(super) graph: Graph,
    pub(super) cache: Arc<GraphCache>,
    /// It has no node columns: those come from the cache.
    pub(super) spec: BatchSpec,
    pub(super) upper_bound: Capacity,
    /// The buffers' initial lengths. They grow for a batch that exceeds them.
    pub capacity: Capacity,
    /// A limit on [`Self::measure_bytes`]. The buffers then return to `capacity` after a larger
    /// batch, and one that would exceed the limit fails with
    /// [`Error::OverDeviceLimit`](bpb_client::Error).
    pub max_bytes: Option<usize>,
    /// The thread and slot counts of the host's loaders.
    pub prefetch: Prefetch,
    /// The fraction of the steps that the device samples. With `None`, the scheduler decides.
    pub device_fraction: Option<f64>,
    /// Whether the device copies host-built batches directly from their slots.
    pub pins_slots: bool,
    /// True if the consumer reads the last hop only through
    /// [`DeviceBatch::edge_rows`](super::DeviceBatch).
    pub reads_rows_by_edge: bool,
    /// Device memory that is allocated with the batches, and resized with them, for the consumer.
    pub get_workspace_bytes: Arc<GetWorkspaceBytes>,
}

impl LoaderConfig {
    /// Returns whether the device's sampler gives the batches of `options` and `spec`.
    pub fn can_sample_on_device(options: &BatchOptions, spec: &BatchSpec) -> bool {
        options.sampler == SamplerKind::Neighbor
            && spec.sampling_options.strategy == SamplingStrategy::Uniform
            && spec.sampling_options.target_edge_filter.is_none()
            && !spec.is_layered
    }

    /// Returns the defaults for the plan of `profiler`. `spec` gives the fanouts and the sampling
    /// options. If it limits a step's memory, the host samples and splits the batches.
    pub fn new(profiler: &WorkloadProfiler<'_>, cache: Arc<GraphCache>, spec: &BatchSpec) -> Self {
        let edge_data = cache.lists.layout.edge_data;
        let is_reachable = cache.is_reachable();
        // A subgraph that returns to the host has no edge columns.
        let can_sample = Self::can_sample_on_device(profiler.options, spec)
            && spec.max_step_bytes.is_none()
            && (is_reachable || edge_data == EdgeAttributeSet::NONE);
        let device_fraction = match can_sample {
            false => Some(0.0),
            true => (is_reachable && cache.lists.index.is_all_on_device()).then_some(1.0),
        };
        Self {
            graph: profiler.graph.clone(),
            spec: BatchSpec { columns: Vec::new(), edge_attribute_set: edge_data, ..spec.clone() },
            upper_bound: profiler.get_upper_bound(),
            capacity: cache.estimate_capacity(profiler),
            max_bytes: None,
            prefetch: Prefetch::from_options(profiler.options),
            device_fraction,
            pins_slots: true,
            reads_rows_by_edge: false,
            get_workspace_bytes: Arc::new(|_| 0),
            cache,
        }
    }

    /// Returns whether kernels can read every row and every list.
    pub fn is_reachable(&self) -> bool {
        self.cache.is_reachable()
    }

    /// Returns whether some batches are made without the host.
    pub(super) fn samples_in_slots(&self) -> bool {
        self.device_fraction != Some(0.0) && self.is_reachable()
    }

    /// Returns whether the device samples subgraphs that return to the host, which completes them.
    pub(super) fn samples_to_host(&self) -> bool {
        self.device_fraction != Some(0.0) && !self.is_reachable()
    }

    pub(super) fn imports_batches(&self) -> bool {
        self.device_fraction != Some(1.0) || !self.is_reachable()
    }

    pub(super) fn stages_rows(&self) -> bool {
        !self.cache.rows.index.is_all_on_device()
    }

    pub(super) fn get_last_hop(&self) -> LastHop {
        match self.reads_rows_by_edge && !self.imports_batches() && !self.stages_rows() {
            true => LastHop::Counted,
            false => LastHop::Relabeled,
        }
    }

    /// Returns the number of batches in device memory at once.
    pub fn get_slot_count(&self) -> usize {
        match (self.spec.max_step_bytes, self.stages_rows()) {
            (Some(_), _) => 1,
            (None, true) => STAGING_SLOT_COUNT,
            (None, false) => SLOT_COUNT,
        }
    }
}
