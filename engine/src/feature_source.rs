//! The interface through which node columns are read.

use bpb_core::Result;
use bpb_wire::{ColumnId, NodeId};

/// The node columns of a graph, wherever they are stored.
///
/// Arguments must have passed a [`RequestValidator`](bpb_sampling::RequestValidator), and nodes
/// must be in partitions that the source serves: an implementation may panic otherwise.
pub trait FeatureSource {
    /// Data that was prefetched for a read, and how to cache its rows. It affects only latency.
    type ReadContext<'a>: Copy + Default;

    /// Copies the rows of `nodes` in `column` into `output`, in order. `output` must have exactly
    /// their size.
    fn gather_rows(
        &self,
        column: ColumnId,
        nodes: &[NodeId],
        context: Self::ReadContext<'_>,
        output: &mut [u8],
    ) -> Result<()>;

    /// Returns the values that `nodes` have in the text column `column`.
    fn read_texts(&self, column: ColumnId, nodes: &[NodeId]) -> Result<Vec<String>>;

    /// Returns the nodes of `partitions` whose row in `column` equals `value`. Both `partitions`
    /// and the result are in ascending order.
    fn find_nodes(
        &self,
        partitions: &[usize],
        column: ColumnId,
        value: &[u8],
    ) -> Result<Vec<NodeId>>;
}
