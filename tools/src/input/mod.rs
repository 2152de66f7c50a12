//! Defines the input that every reader passes to the ingestion pipeline. The nodes of each type
//! are indexed from 0 in input order.

mod budget;
mod edge_attributes;
mod edge_layout;
mod edges;
mod ids;
mod labels;
mod rows;
mod times;

use std::collections::BTreeMap;

use bpb_wire::NodeTypeId;

pub use budget::{Budget, GraphSize, IngestResources};
pub use edge_attributes::{EdgeAttributes, EdgeSplit, SplitMethod, SplitRule};
pub use edge_layout::EdgeAttributeLayout;
pub use edges::{EdgeChunk, EdgeList, EdgeStats, NodePair, SKIPPED_EDGE};
pub use ids::UserIds;
pub use labels::Labels;
pub use rows::{RowSource, SizedRows, SpooledRows};
pub use times::{TimeList, choose_scale};

/// Decisions about the input, keyed by topic. They are printed and stored in the manifest.
pub type Notes = BTreeMap<String, String>;

/// The source, edge and destination type names of a homogeneous graph.
pub const HOMOGENEOUS_TYPE_NAMES: [&str; 3] = ["node", "edge", "node"];

/// A graph as a reader returns it.
pub struct GraphInput {
    /// The node types.
    pub nodes: Vec<NodeInput>,
    /// The edge types, each with its edges.
    pub edges: Vec<(EdgeInput, EdgeList)>,
    /// The reader's decisions about the input.
    pub notes: Notes,
}

/// The nodes of one type.
#[derive(Default)]
pub struct NodeInput {
    /// The name of the node type.
    pub name: String,
    /// The user id of each node.
    pub ids: UserIds,
    /// The feature row of each node, if the type has features.
    pub features: Option<Box<dyn RowSource>>,
    /// The label of each node, if the type has labels.
    pub labels: Option<Labels>,
    /// Whether the labels came as an array of shape `[N, 1]`.
    pub has_label_axis: bool,
    /// Each node's split as `u8`, or 0 for a node in no split.
    pub splits: Option<Vec<u8>>,
    /// Each node's partition, if the user supplied an assignment.
    pub assignment: Option<Vec<u32>>,
    /// The memory that the labels use beyond one value per node.
    pub extra_label_bytes: u64,
}

/// The attributes and options of one edge type.
#[derive(Default)]
pub struct EdgeInput {
    /// The name of the edge type.
    pub name: String,
    /// The node types of the sources and of the destinations.
    pub endpoint_types: [NodeTypeId; 2],
    /// The times, weights, features and listed splits of the edges.
    pub attributes: EdgeAttributes,
    /// Whether to add missing reverse edges.
    pub is_undirected: bool,
    /// How to split the edges for link prediction, if requested.
    pub split: Option<EdgeSplit>,
}
