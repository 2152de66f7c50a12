//! The nodes of one type whose rows a layer reads or writes.

use std::ops::Range;

use anyhow::{Result, ensure};
use bpb_engine::NodeSet;
use bpb_sampling::AdjacencyLists;
use bpb_wire::{EdgeTypeId, NodeId, NodeTypeId};

use super::Topology;
use crate::ops::layout::get_row_bytes;

/// The number of nodes whose degrees are read at a time.
const CHUNK_NODES: usize = 1 << 20;
/// The approximate number of edges that are read at a time.
const CHUNK_EDGES: f64 = (1 << 20) as f64;

/// A set of nodes of one type. Their row indices are in the order of their ids.
pub struct LayerNodeSet {
    node_type: NodeTypeId,
    first_id: u64,
    /// The members' ids minus `first_id`, or `None` for all nodes of the type.
    members: Option<NodeSet>,
    /// Each member's number of incoming edges from other nodes, over all edge types.
    pub degrees: Vec<f32>,
}

impl LayerNodeSet {
    /// Returns the `members` of `node_type`, or with `None` all of its nodes, with their stored
    /// degrees. `members` has ids relative to the type's first.
    pub fn new(
        topology: &Topology,
        node_type: NodeTypeId,
        members: Option<NodeSet>,
    ) -> Result<Self> {
        let ids = topology.graph().schema().node_id_range(node_type);
        let count = members.as_ref().map_or(ids.end - ids.start, |members| members.len() as u64);
        ensure!(
            count <= u32::MAX.into(),
            "inference reaches {count} nodes, and the limit is {}",
            u32::MAX
        );
        let mut set =
            Self { node_type, first_id: ids.start, members, degrees: vec![0.0; count as usize] };
        for start in (0..set.len()).step_by(CHUNK_NODES) {
            let rows = start..set.len().min(start + CHUNK_NODES);
            let nodes = set.list_nodes(rows.clone());
            topology.add_stored_degrees(node_type, &nodes, &mut set.degrees[rows])?;
        }
        Ok(set)
    }

    /// Replaces the stored degrees by counts of the visible edges.
    pub(super) fn count_visible_degrees(&mut self, topology: &Topology) -> Result<()> {
        let mut degrees = vec![0.0; self.len()];
        for edge_type in topology.list_incoming_types(self.node_type) {
            self.visit_neighbors(topology, edge_type, |rows, nodes, lists| {
                for ((degree, node), list) in degrees[rows].iter_mut().zip(nodes).zip(lists.iter())
                {
                    *degree += list.iter().filter(|&source| source != node).count() as f32;
                }
            })?;
        }
        self.degrees = degrees;
        Ok(())
    }

    /// Calls `visit` with each chunk of members: its rows, its nodes and their `edge_type` lists.
    pub fn visit_neighbors(
        &self,
        topology: &Topology,
        edge_type: EdgeTypeId,
        mut visit: impl FnMut(Range<usize>, &[NodeId], &AdjacencyLists),
    ) -> Result<()> {
        let mut lists = AdjacencyLists::default();
        for rows in self.split_rows(0..self.len(), CHUNK_EDGES, |degree| 1.0 + degree) {
            let nodes = self.list_nodes(rows.clone());
            topology.read_neighbors(edge_type, &nodes, &mut lists)?;
            visit(rows, &nodes, &lists);
        }
        Ok(())
    }

    /// Splits `rows` into the longest non-empty ranges whose total cost is at most `max_cost`.
    /// `get_cost` returns the cost of a node from its degree.
    pub(super) fn split_rows(
        &self,
        mut rows: Range<usize>,
        max_cost: f64,
        get_cost: impl Fn(f64) -> f64,
    ) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let mut remaining_cost = max_cost;
            let fitting = self.degrees[rows.clone()].iter().take_while(|&&degree| {
                remaining_cost -= get_cost(degree.into());
                remaining_cost >= 0.0
            });
            let row_count = fitting.count().max(1);
            let start = rows.next()?;
            rows.start = start + row_count;
            Some(start..rows.start)
        })
    }

    /// Returns the number of members.
    pub fn len(&self) -> usize {
        self.degrees.len()
    }

    /// Returns whether the set was created with all nodes of its type.
    pub(super) fn is_complete(&self) -> bool {
        self.members.is_none()
    }

    /// Returns the members' ids relative to the type's first, as a bitmap.
    pub(super) fn members(&self) -> Option<&NodeSet> {
        self.members.as_ref()
    }

    pub(super) fn memory_bytes(&self) -> u64 {
        get_row_bytes(self.len()) + self.members.as_ref().map_or(0, NodeSet::memory_bytes)
    }

    /// Returns the row index of `node`, which must be a member.
    #[inline]
    pub(super) fn get_row(&self, node: NodeId) -> u32 {
        let relative_id = node.0 - self.first_id;
        let Some(members) = &self.members else { return relative_id as u32 };
        members.get_rank(NodeId(relative_id)).expect("the node is a member") as u32
    }

    pub(super) fn get_rows(&self, nodes: &[NodeId]) -> Vec<u32> {
        nodes.iter().map(|&node| self.get_row(node)).collect()
    }

    /// Returns the nodes that have the indices `rows`.
    pub(super) fn list_nodes(&self, rows: Range<usize>) -> Vec<NodeId> {
        let mut nodes = match &self.members {
            Some(members) => members.select_nodes(rows),
            None => rows.map(|row| NodeId(row as u64)).collect(),
        };
        for node in &mut nodes {
            node.0 += self.first_id;
        }
        nodes
    }
}
