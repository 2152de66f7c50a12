//! Lookups across a schema's types. Node ids and column ids are consecutive from type to type.

use std::ops::Range;

use crate::{Column, ColumnId, EdgeType, EdgeTypeId, NodeId, NodeType, NodeTypeId, Role, Schema};

impl Schema {
    /// Returns whether the graph has more than one node type or more than one edge type.
    pub fn is_heterogeneous(&self) -> bool {
        self.node_types.len() > 1 || self.edge_types.len() > 1
    }

    /// Iterates over the ids of the node types.
    #[inline]
    pub fn node_type_ids(
        &self,
    ) -> impl DoubleEndedIterator<Item = NodeTypeId> + ExactSizeIterator + Clone + use<> {
        NodeTypeId::range(self.node_types.len())
    }

    /// Iterates over the ids of the edge types.
    #[inline]
    pub fn edge_type_ids(
        &self,
    ) -> impl DoubleEndedIterator<Item = EdgeTypeId> + ExactSizeIterator + Clone + use<> {
        EdgeTypeId::range(self.edge_types.len())
    }

    /// Iterates over the node types, each with its id.
    #[inline]
    pub fn iter_node_types(&self) -> impl Iterator<Item = (NodeTypeId, &NodeType)> + Clone {
        self.node_type_ids().zip(&self.node_types)
    }

    /// Iterates over the edge types, each with its id.
    #[inline]
    pub fn iter_edge_types(&self) -> impl Iterator<Item = (EdgeTypeId, &EdgeType)> + Clone {
        self.edge_type_ids().zip(&self.edge_types)
    }

    /// Returns the number of nodes of all types.
    pub fn node_count(&self) -> u64 {
        self.node_types.iter().map(|nodes| nodes.node_count()).sum()
    }

    /// Returns the number of edges of all types.
    pub fn edge_count(&self) -> u64 {
        self.edge_types.iter().map(|edges| edges.edge_count()).sum()
    }

    /// Returns the global ids of the nodes of `node_type`.
    pub fn node_id_range(&self, node_type: NodeTypeId) -> Range<u64> {
        let first_id =
            self.node_types[..node_type.index()].iter().map(|nodes| nodes.node_count()).sum();
        first_id..first_id + self.node_types[node_type].node_count()
    }

    /// Returns the global ids of the nodes of `node_type` in `partition`.
    pub fn partition_node_id_range(&self, node_type: NodeTypeId, partition: usize) -> Range<u64> {
        let first_id = self.node_id_range(node_type).start;
        let local_range = self.node_types[node_type].partition_id_range(partition);
        first_id + local_range.start..first_id + local_range.end
    }

    /// Returns the number of nodes of all types in `partition`.
    pub fn partition_node_count(&self, partition: usize) -> u64 {
        self.node_types.iter().map(|nodes| nodes.partition_node_count(partition)).sum()
    }

    /// Returns the id of the type of `node`. Panics if `node` is not in the graph.
    pub fn get_node_type(&self, node: NodeId) -> NodeTypeId {
        let mut end = 0;
        let contains_node = |nodes: &NodeType| {
            end += nodes.node_count();
            node.0 < end
        };
        let index = self.node_types.iter().position(contains_node);
        NodeTypeId::new(index.expect("the node is in the graph"))
    }

    /// Iterates over the columns of all node types, each with its id and its node type.
    pub fn node_columns(&self) -> impl Iterator<Item = (ColumnId, NodeTypeId, &Column)> {
        let by_type = self.iter_node_types();
        let columns = by_type
            .flat_map(|(type_id, nodes)| nodes.columns.iter().map(move |column| (type_id, column)));
        (0..).zip(columns).map(|(id, (node_type, column))| (ColumnId(id), node_type, column))
    }

    /// Returns the node type and the column that have `id`, or `None` if `id` is out of range.
    pub fn get_node_column(&self, id: ColumnId) -> Option<(NodeTypeId, &Column)> {
        self.node_columns().nth(id.0 as usize).map(|(_, node_type, column)| (node_type, column))
    }

    /// Returns the first column of `node_type` that has `role`.
    pub fn find_node_column(
        &self,
        node_type: NodeTypeId,
        role: Role,
    ) -> Option<(ColumnId, &Column)> {
        let found = self
            .node_columns()
            .find(|&(_, column_type, column)| (column_type, column.role) == (node_type, role));
        found.map(|(id, _, column)| (id, column))
    }

    /// Iterates over the edge types whose destination is `node_type`.
    pub fn incoming_edge_types(
        &self,
        node_type: NodeTypeId,
    ) -> impl Iterator<Item = EdgeTypeId> + Clone {
        self.edge_type_ids()
            .filter(move |&type_id| self.edge_types[type_id].destination == node_type)
    }

    /// Returns the names of the source type, of `edge_type` and of the destination type.
    pub fn get_canonical_edge_type(&self, edge_type: EdgeTypeId) -> [&str; 3] {
        let edges = &self.edge_types[edge_type];
        let get_name = |node_type: NodeTypeId| &self.node_types[node_type].name[..];
        [get_name(edges.source), &edges.name, get_name(edges.destination)]
    }

    /// Returns the id of the node type called `name`, or a message that lists the known types.
    pub fn find_node_type(&self, name: &str) -> Result<NodeTypeId, String> {
        let names = Vec::from_iter(self.node_types.iter().map(|nodes| &nodes.name[..]));
        let describe_unknown_type =
            || format!("there is no node type {name:?}: the graph has {}", names.join(", "));
        names
            .iter()
            .position(|&type_name| type_name == name)
            .map(NodeTypeId::new)
            .ok_or_else(describe_unknown_type)
    }

    /// Returns the id of the edge type that `name` identifies, as `source:name:destination` or
    /// as a unique name. With `None`, it returns the only type that is neither the reverse of an
    /// earlier type nor a reverse that ingestion added. Fails unless exactly one type matches.
    pub fn find_edge_type(&self, name: Option<&str>) -> Result<EdgeTypeId, String> {
        let edge_types = self.edge_type_ids();
        let get_full_name = |type_id| self.get_canonical_edge_type(type_id).join(":");
        let get_sort_key =
            |type_id: EdgeTypeId| (self.edge_types[type_id].name.starts_with("rev_"), type_id);
        let is_match = |&type_id: &EdgeTypeId| match name {
            Some(name) => self.edge_types[type_id].name == name || get_full_name(type_id) == name,
            None => self.edge_types[type_id]
                .reverse
                .is_none_or(|reverse| get_sort_key(type_id) <= get_sort_key(reverse)),
        };
        let list_known_names = || Vec::from_iter(edge_types.clone().map(get_full_name)).join(", ");
        match (&Vec::from_iter(edge_types.clone().filter(is_match))[..], name) {
            (&[edge_type], _) => Ok(edge_type),
            ([], Some(name)) => {
                Err(format!("there is no edge type {name:?}: the graph has {}", list_known_names()))
            }
            _ => Err(format!(
                "the graph has several edge types\n  help: name one of {}",
                list_known_names()
            )),
        }
    }
}
