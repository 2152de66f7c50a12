//! The statistics of a loader's caches and samplers.

use bpb_wire::BatchShape;

/// Totals over the batches so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct LoaderStats {
    /// The number of completed steps.
    pub step_count: u64,
    /// The number of steps that the device sampled.
    pub device_step_count: u64,
    /// The number of rows in the batches.
    pub row_count: u64,
    /// The number of those rows that were not in the device cache.
    pub staged_row_count: u64,
    /// The number of adjacency lists that the device sampled.
    pub list_count: u64,
    /// The number of those lists that were in the device cache.
    pub cached_list_count: u64,
    /// How often a batch exceeded the buffers, which then grew.
    pub overflow_count: u64,
}

impl LoaderStats {
    pub(super) fn record_lists(&mut self, shape: &BatchShape, cached_list_count: u64) {
        self.list_count += shape.target_count() as u64;
        self.cached_list_count += cached_list_count;
    }
}
