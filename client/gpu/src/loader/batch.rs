//! A complete batch in device memory.
#![allow(unsafe_code)]

use bpb_client::{MicroBatch, Result};
use bpb_sampling::SampledSubgraph;
use bpb_wire::{BatchShape, NodeId, Role};

use super::buffers::SlotArrays;
use crate::gather::Gather;
use crate::runtime::{Address, Stream};
use crate::{Capacity, Format, GraphCache, Rows, Subgraph};

/// A complete batch in device memory.
///
/// Work that reads it must be enqueued on the stream passed to
/// [`DeviceLoader::consume`](super::DeviceLoader::consume), before that call returns. The `gather_`
/// methods require a loader that does not read rows by edge.
pub struct DeviceBatch<'a> {
    /// The node and edge counts per hop.
    pub shape: BatchShape,
    /// The seed nodes, in host memory.
    pub seeds: &'a [NodeId],
    /// Whether this is the last micro-batch of its step. An unsplit batch always is.
    pub ends_step: bool,
    /// The lengths that the arrays and the workspace were allocated for.
    pub capacity: &'a Capacity,
    /// Batches with the same slot index and layout version have the same addresses, so they can
    /// share a captured graph. Work on the slot's previous batch is complete.
    pub slot_index: usize,
    /// Incremented whenever the loader reallocates or rearranges its arrays.
    pub layout_version: u64,
    /// Uninitialized memory of the size that the configuration gives for `capacity`.
    pub workspace: Address,
    /// The cache that the batch's rows refer to.
    pub cache: &'a GraphCache,
    pub(super) arrays: &'a SlotArrays,
    pub(super) download_stream: &'a Stream,
}

impl DeviceBatch<'_> {
    /// Returns the batch's seed and row counts.
    pub fn to_micro_batch(&self) -> MicroBatch {
        MicroBatch {
            seed_count: self.shape.seed_count(),
            row_count: self.shape.node_count(),
            ends_step: self.ends_step,
        }
    }

    /// Returns the addresses of the subgraph's arrays.
    pub fn subgraph(&self) -> Subgraph {
        self.arrays.subgraph
    }

    /// Returns the cached rows, followed by those staged for this batch.
    pub fn rows(&self) -> Rows {
        self.arrays.rows
    }

    /// Returns the `u32` array of each node's index in [`Self::rows`].
    pub fn node_rows(&self) -> Address {
        self.arrays.node_rows
    }

    /// Returns the `u32` array of the row index of each edge's source, if the loader reads rows by
    /// edge.
    pub fn edge_rows(&self) -> Address {
        self.arrays.edge_rows
    }

    /// Copies the subgraph to the host. The loader must not read rows by edge.
    pub fn download_subgraph(&self) -> Result<SampledSubgraph> {
        // SAFETY: the batch is complete, and its slot is not reused before this returns.
        unsafe { self.subgraph().download(self.download_stream, self.shape.clone()) }
    }

    /// Writes each node's values of the cache's column number `index`, in `format`.
    ///
    /// # Safety
    /// `output` is large enough for the values, and outlives the enqueued work.
    pub unsafe fn gather_column(
        &self,
        stream: &Stream,
        index: usize,
        format: Format,
        output: Address,
    ) -> Result<()> {
        let mut gather =
            Gather::convert_column(self.rows(), &self.cache.columns()[index], format, output)?;
        gather.indices = self.node_rows();
        // SAFETY: the caller's contract.
        unsafe { gather.enqueue(stream, self.shape.node_count()) }
    }

    /// Writes each node's id as an `i64`.
    ///
    /// # Safety
    /// `output` is large enough for the ids, and outlives the enqueued work.
    pub unsafe fn gather_node_ids(&self, stream: &Stream, output: Address) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            Gather::extend_indices(self.subgraph().nodes, output)
                .enqueue(stream, self.shape.node_count())
        }
    }

    /// Writes PyG's `edge_index`: each edge's source, then each edge's target, as `i64`.
    ///
    /// # Safety
    /// `output` is large enough for both rows, and outlives the enqueued work.
    pub unsafe fn gather_edge_index(&self, stream: &Stream, output: Address) -> Result<()> {
        let Subgraph { sources, targets, .. } = self.subgraph();
        let edge_count = self.shape.edge_count();
        // SAFETY: the caller's contract.
        unsafe {
            Gather::extend_indices(sources, output).enqueue(stream, edge_count)?;
            Gather::extend_indices(targets, output + 8 * edge_count as u64)
                .enqueue(stream, edge_count)
        }
    }

    /// Writes each edge's values of the cached column with `role`, as a host batch holds them.
    ///
    /// # Safety
    /// `output` is large enough for the values, and outlives the enqueued work.
    pub unsafe fn gather_edge_column(
        &self,
        stream: &Stream,
        role: Role,
        output: Address,
    ) -> Result<()> {
        let mut columns = self.arrays.edge_columns.iter();
        let &(column, input) = columns
            .find(|(column, _)| column.role == role)
            .expect("the cache holds the edge column");
        let bytes = 4 * column.output_words;
        let gather = Gather::copy_bytes(Rows::from_array(input, bytes), 0, bytes, output, bytes);
        // SAFETY: the caller's contract.
        unsafe { gather.enqueue(stream, self.shape.edge_count()) }
    }
}
