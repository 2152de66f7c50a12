//! The node and edge counts of a batch, which kernels keep in device memory.

use bpb_wire::BatchShape;
use bpb_wire::limits::MAX_HOPS;
use bytemuck::{Pod, Zeroable};

/// `Counts` of `batch.h`, which documents the fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Counts {
    pub(crate) key: u64,
    pub(crate) node_ends: [u64; MAX_HOPS + 2],
    pub(crate) edge_ends: [u64; MAX_HOPS + 1],
    pub(crate) overflow: u64,
    pub(crate) overflow_hop: u64,
    pub(crate) required_length: u64,
    pub(crate) unlabeled_node_count: u64,
    pub(crate) staged_row_count: u64,
    pub(crate) cached_list_count: u64,
    pub(crate) start_nanoseconds: u64,
    pub(crate) sampled_nanoseconds: u64,
    pub(crate) end_nanoseconds: u64,
}

impl Counts {
    pub(crate) fn to_shape(self, hop_count: usize) -> BatchShape {
        let to_lengths =
            |ends: &[u64]| Vec::from_iter(ends.windows(2).map(|pair| (pair[1] - pair[0]) as u32));
        let mut nodes_per_hop = to_lengths(&self.node_ends[..hop_count + 2]);
        nodes_per_hop[hop_count] += self.unlabeled_node_count as u32;
        let edges_per_hop = to_lengths(&self.edge_ends[..=hop_count]);
        BatchShape { nodes_per_hop, edges_per_hop, ..BatchShape::default() }
    }
}
