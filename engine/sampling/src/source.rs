//! The interface through which samplers read a graph's edges.

use bpb_core::{Error, Result};
use bpb_wire::limits::MAX_BATCH_ITEMS;
use bpb_wire::{HopSamplingParams, NodeId, Schema};

use crate::{AdjacencyLists, RequestValidator};

/// A graph whose incoming edges can be sampled, wherever they are stored.
///
/// It is called once per hop. Arguments must have passed [`Self::validator`]: an implementation may
/// panic on an id that is out of range.
pub trait TopologySource {
    /// Data that was prefetched for a hop, or that the hop should prefetch. It affects only
    /// latency.
    type HopContext<'a>: Copy + Default;

    /// Returns the graph's schema.
    fn schema(&self) -> &Schema;

    /// Returns whether the source serves edge ids and edge features.
    fn has_edge_ids(&self) -> bool;

    /// Replaces the lists of `output` with the neighbors that `params` samples for each of `nodes`,
    /// and appends their edge attributes to those in `output`.
    ///
    /// Fails with [`create_batch_size_error`] if more than `max_edges` neighbors are sampled.
    fn sample_lists(
        &self,
        nodes: &[NodeId],
        params: &HopSamplingParams,
        max_edges: usize,
        context: Self::HopContext<'_>,
        output: &mut AdjacencyLists,
    ) -> Result<()>;

    /// Returns the validator of requests to this source.
    fn validator(&self) -> RequestValidator<'_> {
        RequestValidator::new(self.schema(), self.has_edge_ids())
    }
}

/// Returns the error for a hop that exceeds its `max_edges`.
pub fn create_batch_size_error() -> Error {
    Error::BadRequest(format!(
        "a batch holds at most {MAX_BATCH_ITEMS} nodes and edges\n  help: lower the batch size or the fanouts"
    ))
}
