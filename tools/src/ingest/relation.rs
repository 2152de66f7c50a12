//! An edge type during ingestion.

use anyhow::Result;
use bpb_wire::{EdgeTypeId, InputColumn, NodeTypeId, Role};

use crate::input::{EdgeList, EdgeStats, SplitRule};

/// An edge type during ingestion.
pub struct Relation {
    /// The name of the edge type.
    pub name: String,
    /// The node types of the sources and of the destinations.
    pub endpoint_types: [NodeTypeId; 2],
    /// The edges and their attribute rows.
    pub edges: EdgeList,
    /// The statistics of `edges`.
    pub stats: EdgeStats,
    /// The edge type that holds the reverse edges, which may be this one.
    pub reverse: Option<EdgeTypeId>,
    /// The rule that assigned the edges' splits, if any.
    pub split_rule: Option<SplitRule>,
    /// The input columns of its times, weights and features.
    pub inputs: Vec<(Role, InputColumn)>,
}

impl Relation {
    /// Creates a relation and computes its statistics. `node_counts` has each node type's size.
    pub fn new(
        name: String,
        endpoint_types: [NodeTypeId; 2],
        list: EdgeList,
        node_counts: &[usize],
    ) -> Result<Self> {
        let stats = list.compute_stats(
            endpoint_types.map(|node_type| node_counts[node_type]),
            endpoint_types[0] == endpoint_types[1],
        )?;
        Ok(Self {
            name,
            endpoint_types,
            edges: list,
            stats,
            reverse: None,
            split_rule: None,
            inputs: Vec::new(),
        })
    }

    /// Recomputes `stats` after edges were added.
    pub fn update_stats(&mut self, node_counts: &[usize]) -> Result<()> {
        // The old degrees are freed first.
        self.stats = EdgeStats::default();
        self.stats = self.edges.compute_stats(
            self.endpoint_types.map(|node_type| node_counts[node_type]),
            self.endpoint_types[0] == self.endpoint_types[1],
        )?;
        Ok(())
    }

    /// Returns whether the edges are exactly those of `other`, reversed.
    pub fn is_transpose_of(&self, other: &Self) -> bool {
        self.endpoint_types == [other.endpoint_types[1], other.endpoint_types[0]]
            && self.stats.edge_hashes[0] == other.stats.edge_hashes[1]
    }

    /// Returns whether the edges are the reverses of those of `other`, by name or by content.
    pub fn is_reverse_of(&self, other: &Self) -> bool {
        let is_named = self.endpoint_types == [other.endpoint_types[1], other.endpoint_types[0]]
            && self.name.strip_prefix("rev_") == Some(&other.name);
        is_named || (self.is_transpose_of(other) && self.edges.len() > 0)
    }
}
