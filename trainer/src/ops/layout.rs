//! The sizes of the elements that batches, adjacencies and activations consist of. Every memory
//! estimate of the crate is a sum of these.

use bpb_wire::NodeId;

/// The bytes of one activation, gradient or edge weight.
pub const VALUE_BYTES: u64 = size_of::<f32>() as u64;
/// The bytes of a row index or of a CSR offset.
pub const INDEX_BYTES: u64 = size_of::<u32>() as u64;
/// The bytes of a global node id.
pub const NODE_ID_BYTES: u64 = size_of::<NodeId>() as u64;
/// The bytes of one edge of an adjacency: its source index and its weight.
pub const EDGE_BYTES: u64 = INDEX_BYTES + VALUE_BYTES;
/// The bytes of one target row of an adjacency: its node id and its offset.
pub const TARGET_BYTES: u64 = NODE_ID_BYTES + INDEX_BYTES;

/// Returns the bytes of a row of `width` values.
pub const fn get_row_bytes(width: usize) -> u64 {
    VALUE_BYTES * width as u64
}
