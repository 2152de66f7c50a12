//! The rows and adjacency lists that kernels read: from device memory, else from pinned host
//! memory. Anything else stays in the store, and the host sends it with each batch.

mod lists;
mod planner;
mod rows;
mod tiers;

use bpb_client::{Error, Result};
use bpb_engine::memory_pool::MemoryReservation;
use bpb_wire::limits::MAX_REQUEST_NODES;
use bpb_wire::{ColumnId, EdgeAttributeSet, EdgeTypeId, Schema};
use bytesize::ByteSize;

pub(crate) use lists::{DeviceLists, EdgeColumn, ListCache};
use planner::CachePlanner;
pub(crate) use rows::RowCache;
pub use rows::{RowColumn, Rows};
pub(crate) use tiers::Tiers;

use crate::runtime::{Device, Stream};
use crate::{Capacity, WorkloadProfiler};

/// The pinned tier takes at most this fraction of the host budget that is unreserved. The rest is
/// for batches, and for the engine's own cache.
const MAX_PINNED_FRACTION: f64 = 0.5;

/// The contents and the memory budget of a [`GraphCache`].
#[derive(Clone, Debug, PartialEq)]
pub struct CacheOptions {
    /// The node columns that make up a cached row.
    pub columns: Vec<ColumnId>,
    /// The edge columns that are stored in the adjacency lists.
    pub edge_data: EdgeAttributeSet,
    /// Whether to cache adjacency lists. It is false if only the host samples.
    pub has_lists: bool,
    /// The device memory for rows, lists and their indexes.
    pub device_bytes: u64,
    /// The lists' fraction of `device_bytes`. By default the allocator decides.
    pub list_fraction: Option<f64>,
    /// Whether data that does not fit on the device may be copied to pinned memory, within
    /// `--dram`.
    pub has_pinned_tier: bool,
}

/// Rows and adjacency lists in device and pinned memory. It is immutable, so loaders can share it.
pub struct GraphCache {
    pub(crate) device: Device,
    pub(crate) rows: RowCache,
    pub(crate) lists: ListCache,
    _pinned_reservation: MemoryReservation,
}

impl GraphCache {
    /// Returns whether the graph is homogeneous, with ids and degrees that fit 32 bits.
    pub fn supports_schema(schema: &Schema) -> bool {
        !schema.is_heterogeneous()
            && schema.node_count() + (MAX_REQUEST_NODES as u64) < u32::MAX.into()
            && schema.edge_types[EdgeTypeId::FIRST].max_degree < u32::MAX.into()
    }

    /// Fills both tiers with the data that the batches of `profiler` are most likely to need. Fails
    /// if `options.device_bytes` exceeds the device's free memory.
    pub fn new(
        device: &Device,
        profiler: &WorkloadProfiler<'_>,
        options: &CacheOptions,
    ) -> Result<Self> {
        let graph = profiler.graph;
        assert!(Self::supports_schema(graph.schema()));
        let free_bytes = device.get_free_bytes()?;
        if options.device_bytes > free_bytes {
            return Err(Error::BadRequest(format!(
                "--device-cache is {}, but the device has {} free",
                ByteSize(options.device_bytes),
                ByteSize(free_bytes)
            )));
        }
        let stream = Stream::new(device)?;
        let row_layout = rows::RowLayout::new(&stream, graph, &options.columns)?;
        let entry_layout = lists::EntryLayout::new(graph.schema(), options.edge_data);
        let pinned_fraction = if options.has_pinned_tier { MAX_PINNED_FRACTION } else { 0.0 };
        let mut planner = CachePlanner {
            profiler,
            columns: &options.columns,
            row_bytes: row_layout.stride as u64,
            edge_bytes: options.has_lists.then_some(4 * entry_layout.word_count as u64),
            device_budget_bytes: options.device_bytes,
            pinned_budget_bytes: (pinned_fraction * graph.engine().unreserved_bytes() as f64)
                as u64,
            list_fraction: options.list_fraction,
        };
        // Only a batch that never returns to the host gets its edge columns from these lists.
        if options.edge_data != EdgeAttributeSet::NONE && !planner.fits_everything() {
            planner.edge_bytes = None;
        }
        let (row_placement, list_placement, pinned_bytes) = planner.plan_placement()?;
        // The engine's cache shrinks before the tier is filled.
        let mut reservation = graph.engine().reserve_memory(pinned_bytes)?;
        let rows = RowCache::new(&stream, graph, row_layout, &row_placement)?;
        let lists = ListCache::new(&stream, graph, entry_layout, list_placement)?;
        reservation.resize_unchecked((rows.pinned_bytes() + lists.pinned_bytes()) as u64);
        Ok(Self { device: device.clone(), rows, lists, _pinned_reservation: reservation })
    }

    /// Returns the device that holds the cache.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Returns the columns, in the order of [`CacheOptions::columns`].
    pub fn columns(&self) -> &[RowColumn] {
        &self.rows.layout.columns
    }

    /// Like [`WorkloadProfiler::estimate_capacity`], if only the rows that the device lacks are
    /// staged.
    pub fn estimate_capacity(&self, profiler: &WorkloadProfiler<'_>) -> Capacity {
        profiler.estimate_capacity_with(|node| !self.rows.index.is_on_device(node))
    }

    /// Returns whether the device holds every row and every list, and so suits any seeds.
    pub fn is_all_on_device(&self) -> bool {
        self.rows.index.is_all_on_device() && self.lists.index.is_all_on_device()
    }

    /// Returns whether kernels can read every row and every list.
    pub(crate) fn is_reachable(&self) -> bool {
        self.rows.index.is_complete() && self.lists.index.is_complete()
    }

    /// Returns the device memory of the rows, the lists and their indexes.
    pub fn device_bytes(&self) -> u64 {
        self.row_bytes() + self.list_bytes()
    }

    /// Returns the device memory of the rows and of their index.
    pub fn row_bytes(&self) -> u64 {
        self.rows.device_bytes() as u64
    }

    /// Returns the device memory of the lists and of their index.
    pub fn list_bytes(&self) -> u64 {
        self.lists.device_bytes() as u64
    }

    /// Returns the size of one node's row, with all its columns and their padding.
    pub fn row_stride(&self) -> u64 {
        self.rows.layout.stride as u64
    }

    /// Returns the pinned host memory of the rows, the lists and their indexes.
    pub fn pinned_bytes(&self) -> u64 {
        (self.rows.pinned_bytes() + self.lists.pinned_bytes()) as u64
    }
}
