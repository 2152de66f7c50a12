//! The host-built input of a slot.

use bpb_client::Batch;

/// A batch that the host sampled or completed.
pub(super) struct HostBatch {
    /// It has edge columns, but no node columns.
    pub subgraph: Box<Batch>,
    /// The rows that are in neither tier, in the order of their nodes.
    pub store_rows: Vec<Batch>,
}
