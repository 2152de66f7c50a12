//! Keeps ingestion within `--memory` and the free disk space.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bpb_engine::memory_pool::read_available_memory;
use bpb_tabular::npz::ScratchSpace;
use bytesize::ByteSize;

use crate::partition::MAX_IN_MEMORY_ITEMS;

const MIB: u64 = 1 << 20;
/// The memory of the program itself and of one reader thread's buffers.
const FIXED_BYTES: u64 = 24 * MIB;
/// The peak bytes per node of the per-node arrays, which is reached in the partitioner.
const NODE_BYTES: u64 = 56;
/// The bytes per node or edge of the coarse graph that the partitioner loads into memory.
const IN_MEMORY_ITEM_BYTES: u64 = 40;
/// The maximum number of chunks that a thread holds at a time.
const CHUNKS_PER_THREAD: u64 = 6;
/// The memory that each additional reader thread may hold.
const READER_BYTES: u64 = 96 * MIB;
/// Ingestion indexes nodes with `u32`, and reserves one value as a sentinel.
const MAX_NODES: u64 = u32::MAX as u64 - 1;

/// The dimensions of a graph. Those that are not known yet are 0.
#[derive(Clone, Copy, Default)]
pub struct GraphSize {
    /// The number of nodes of all types.
    pub node_count: u64,
    /// The number of edges of all types.
    pub edge_count: u64,
    /// The maximum degree of a node, in either direction.
    pub max_degree: u64,
    /// The size of one node's features as `f32`.
    pub row_bytes: u64,
    /// The size of one edge's time, weight, features and split.
    pub edge_bytes: u64,
    /// The memory that the reader holds for user ids, labels and a format's buffers.
    pub reader_bytes: u64,
}

impl GraphSize {
    /// Returns the size of the largest external sort.
    fn estimate_sort_bytes(&self) -> u64 {
        (self.edge_count * (24 + self.edge_bytes)).max(self.node_count * self.row_bytes)
    }

    /// Returns the chunk size at which a bucket's segment of each run has `segment_bytes`, and
    /// any single node's records fit.
    fn compute_chunk_bytes(&self, segment_bytes: u64) -> u64 {
        let balanced_bytes =
            (self.estimate_sort_bytes() as f64 * segment_bytes as f64).sqrt() as u64;
        balanced_bytes.max(MIB).max(self.max_degree * (12 + self.edge_bytes)).max(self.row_bytes)
    }

    /// Returns the peak disk usage of the dataset and the scratch files. At the peak, either the
    /// edges are in the spool, a sort and the dataset, or the features are in the last two.
    pub fn estimate_disk_bytes(&self) -> u64 {
        (self.edge_count.saturating_mul(28))
            .max(self.edge_count.saturating_mul(8) + 2 * self.node_count * self.row_bytes)
            + self.node_count * 24
            + self.edge_count.saturating_mul(3 * self.edge_bytes)
    }

    /// Returns the memory usage excluding the chunks.
    fn estimate_resident_bytes(&self) -> u64 {
        let in_memory_items = (self.node_count + 2 * self.edge_count).min(MAX_IN_MEMORY_ITEMS);
        FIXED_BYTES
            + self.node_count * NODE_BYTES
            + self.reader_bytes
            + in_memory_items * IN_MEMORY_ITEM_BYTES
    }
}

/// The memory and thread limits of an ingestion.
#[derive(Clone, Copy)]
pub struct Budget {
    memory_bytes: u64,
    max_threads: u64,
}

impl Budget {
    /// Creates a budget. The defaults are three quarters of the available memory, and every core.
    pub fn new(memory: Option<ByteSize>, threads: Option<u16>) -> Self {
        let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
        Self {
            memory_bytes: memory.map_or_else(|| read_available_memory() / 4 * 3, |size| size.0),
            max_threads: threads.map_or_else(cores, u64::from),
        }
    }

    /// Fails if a graph of `size` has too many nodes, or needs more memory than the budget.
    pub fn check_size(&self, size: GraphSize) -> Result<()> {
        ensure!(
            size.node_count <= MAX_NODES,
            "the graph has {} nodes, and ingestion supports at most {MAX_NODES}",
            size.node_count
        );
        let min_bytes =
            size.estimate_resident_bytes() + CHUNKS_PER_THREAD * size.compute_chunk_bytes(4 << 10);
        ensure!(
            min_bytes <= self.memory_bytes,
            "{} nodes and {} edges need at least {}MiB of memory, and the budget is {}MiB\n  help: raise --memory; the minimum is {NODE_BYTES} bytes a node, plus the ids and buffers",
            size.node_count,
            size.edge_count,
            min_bytes.div_ceil(MIB),
            self.memory_bytes / MIB
        );
        Ok(())
    }

    /// Returns the number of threads that may read input files concurrently.
    pub fn get_reader_thread_count(&self) -> usize {
        (self.memory_bytes / 4 / READER_BYTES + 1).min(self.max_threads) as usize
    }

    /// Returns the thread count and the chunk bytes for a `size` that passed [`Self::check_size`].
    pub fn allocate_chunks(&self, size: GraphSize) -> (usize, usize) {
        let spare_bytes = (self.memory_bytes - size.estimate_resident_bytes()) / CHUNKS_PER_THREAD;
        let threads = (spare_bytes / size.compute_chunk_bytes(4 << 10)).clamp(1, self.max_threads);
        // Larger chunks have no benefit, and exceed the CPU cache.
        (threads as usize, (spare_bytes / threads).min(size.compute_chunk_bytes(32 << 10)) as usize)
    }
}

/// Fails unless the file system of `directory` has `required_bytes` of free space.
fn check_disk(directory: &Path, required_bytes: u64) -> Result<()> {
    let stats = rustix::fs::statvfs(directory)
        .with_context(|| format!("cannot query the free space of {}", directory.display()))?;
    let free_bytes = stats.f_bavail * stats.f_frsize;
    ensure!(
        required_bytes <= free_bytes,
        "{}: the dataset and its scratch files need {} of space, and {} is free",
        directory.display(),
        ByteSize(required_bytes),
        ByteSize(free_bytes)
    );
    Ok(())
}

/// The scratch space and memory budget that a reader may use.
#[derive(Clone, Copy)]
pub struct IngestResources<'a> {
    /// The directory for scratch files, on the dataset's file system.
    pub scratch_directory: &'a Path,
    /// The memory and thread limits.
    pub budget: Budget,
}

impl<'a> IngestResources<'a> {
    /// Fails if a graph of `size` would exceed the memory budget or the free disk space. Readers
    /// call it as soon as they know a size, so that such a run fails early.
    pub fn check_size(&self, size: GraphSize) -> Result<()> {
        self.budget.check_size(size)?;
        self.check_disk(size.estimate_disk_bytes())
    }

    /// Fails unless the dataset's file system has `bytes` of free space.
    pub fn check_disk(&self, bytes: u64) -> Result<()> {
        check_disk(self.scratch_directory, bytes)
    }

    /// Returns the scratch directory, as the npz reader takes it.
    pub fn to_scratch_space(self) -> ScratchSpace<'a> {
        ScratchSpace { directory: self.scratch_directory, check_free_space: check_disk }
    }
}
