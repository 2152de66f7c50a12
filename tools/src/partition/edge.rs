//! The weighted edge of the partitioner's graphs.

use bytemuck::{Pod, Zeroable};

/// An entry of a node's neighbor list.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Edge {
    /// The neighbor.
    pub target: u32,
    /// The cost of cutting the edge.
    pub weight: u32,
}
