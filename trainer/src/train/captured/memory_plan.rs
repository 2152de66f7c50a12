//! Fitting a step into `--batch-memory`, from the real sizes of its buffers.
//!
//! The first layer's rows are most of a step, so a moderate limit is met by computing that layer in
//! blocks and recomputing them in the backward pass. Under a lower limit the host splits batches.

use std::sync::Arc;

use bpb_gpu::{Capacity, LoaderConfig};
use bpb_wire::MemoryFootprint;

use super::shape::{ModelShape, StepArrays};
use super::weights::PackedWeights;

/// With more blocks than this, splitting batches is faster.
const MAX_BLOCK_COUNT: usize = 16;
/// cuBLAS splits the weights' gradients over the rows, and gets one part in this many of the
/// activations' memory for the partial sums, within these bounds.
const BLAS_WORKSPACE_PARTS: usize = 16;
const MIN_BLAS_WORKSPACE_BYTES: usize = 16 << 10;
const MAX_BLAS_WORKSPACE_BYTES: usize = 32 << 20;

/// The sizes of a step's matrices. They depend on the batch and on the plan's first batches, never
/// on the steps in between, so a resumed run rounds exactly as an unbroken one does.
#[derive(Clone)]
pub struct MatrixSizes {
    /// The least that the matrices hold. Batches within it share captured graphs.
    pub capacity: Capacity,
    /// The first layer's block with that capacity, and with a loader that has grown past it.
    block_rows: usize,
    overflow_block_rows: usize,
}

impl MatrixSizes {
    /// Returns the number of rows in a block of the first layer, given `loader_capacity`.
    pub fn get_block_rows(&self, loader_capacity: &Capacity) -> usize {
        if *loader_capacity == self.capacity { self.block_rows } else { self.overflow_block_rows }
    }
}

/// A loader's configuration, with the sizes that its workspace was measured for.
#[derive(Clone)]
pub struct StepConfig {
    pub loader: LoaderConfig,
    pub sizes: MatrixSizes,
}

impl StepConfig {
    fn new(
        mut loader: LoaderConfig,
        shape: &ModelShape,
        block_rows: usize,
        overflow_block_rows: usize,
    ) -> Self {
        let sizes =
            MatrixSizes { capacity: loader.capacity.clone(), block_rows, overflow_block_rows };
        let shape = shape.clone();
        let workspace_sizes = sizes.clone();
        loader.get_workspace_bytes = Arc::new(move |capacity| {
            StepArrays::measure(&shape, capacity, workspace_sizes.get_block_rows(capacity))
        });
        Self { loader, sizes }
    }

    fn measure(&self) -> usize {
        self.loader.measure_bytes(&self.loader.capacity)
    }
}

/// The step configurations that fit the memory limit.
pub struct MemoryPlan {
    /// For unsplit batches. It is `None` if they never fit the limit.
    pub unsplit: Option<StepConfig>,
    /// For batches that the host splits. It is `None` without a limit.
    pub split: Option<StepConfig>,
    pub blas_workspace_bytes: usize,
}

impl MemoryPlan {
    /// `estimator_bytes` is the most that planning on the device takes beside unsplit batches.
    pub fn new(
        loader: LoaderConfig,
        shape: &ModelShape,
        limit_bytes: Option<u64>,
        estimator_bytes: usize,
    ) -> Self {
        let activation_bytes = StepArrays::measure(shape, &loader.capacity, usize::MAX);
        let blas_workspace_bytes = (limit_bytes
            .map_or(activation_bytes, |limit| activation_bytes.min(limit as usize))
            / BLAS_WORKSPACE_PARTS)
            .clamp(MIN_BLAS_WORKSPACE_BYTES, MAX_BLAS_WORKSPACE_BYTES);
        let unlimited = StepConfig::new(loader.clone(), shape, usize::MAX, usize::MAX);
        let Some(limit_bytes) = limit_bytes else {
            return Self { unsplit: Some(unlimited), split: None, blas_workspace_bytes };
        };
        let fixed_bytes = PackedWeights::get_max_bytes(shape) + blas_workspace_bytes;
        let mut split = unlimited;
        split.loader.split_batches(
            limit_bytes,
            &MemoryFootprint { fixed_bytes: fixed_bytes as u64, ..MemoryFootprint::default() },
        );
        split.sizes.capacity = split.loader.capacity.clone();

        let available_bytes = (limit_bytes as usize).saturating_sub(fixed_bytes + estimator_bytes);
        let mut loader = loader;
        loader.max_bytes = Some(available_bytes);
        // Which side samples must not depend on timing, since the two grow the buffers differently.
        loader.device_fraction = loader.device_fraction.or(Some(1.0));
        let row_count = loader.capacity.nodes[shape.layers.len() - 1];
        let min_block_rows = row_count.div_ceil(MAX_BLOCK_COUNT).max(1);
        let with_block =
            |block_rows| StepConfig::new(loader.clone(), shape, block_rows, min_block_rows);
        let candidates = Vec::from_iter(min_block_rows..=row_count);
        let fitting_count =
            candidates.partition_point(|&rows| with_block(rows).measure() <= available_bytes);
        let unsplit = candidates[..fitting_count].last().filter(|_| loader.is_reachable());
        Self {
            unsplit: unsplit.map(|&rows| with_block(rows)),
            split: Some(split),
            blas_workspace_bytes,
        }
    }
}
