//! The two integers that identify a node in Python.
//!
//! `node_index` runs from 0 to N - 1 within a node type, in the input's order. A dataset that does
//! not store that order uses its ids if they are 0 to N - 1, and otherwise its storage order.
//! `n_id` is the user's id if ids are integers, and otherwise equals `node_index`. An id past 2⁶³
//! wraps around, as it does when NumPy casts it to `int64`.

use std::ops::Range;

use bpb_client::{Error, Graph, Result};
use bpb_engine::UserId;
use bpb_wire::{Dtype, NodeId, Role};
use hashbrown::HashMap;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

/// Number of nodes whose ids are read per request.
const CHUNK_NODES: u64 = 1 << 20;
/// Marks an unused entry of a dense lookup table.
const EMPTY_ENTRY: u32 = u32::MAX;

/// Returns whether the selected node type of `graph` stores integer user ids.
pub fn has_integer_ids(graph: &Graph) -> bool {
    graph.column(Role::Id).is_ok_and(|(_, column)| column.dtype != Dtype::Text)
}

/// Returns the role of the column that holds `n_id`, or `None` if that is the storage order.
pub fn find_id_role(graph: &Graph) -> Option<Role> {
    let role = if has_integer_ids(graph) { Role::Id } else { Role::InputIndex };
    graph.column(role).is_ok().then_some(role)
}

/// Returns the role of the column that holds `node_index`, or `None` if that is the storage order.
pub fn find_index_role(graph: &Graph) -> Result<Option<Role>> {
    if graph.column(Role::InputIndex).is_ok() {
        return Ok(Some(Role::InputIndex));
    }
    let Range { start, end } = graph.get_id_range();
    for nodes in iter_node_chunks(graph) {
        // Ids are distinct, so they are 0 to N - 1 unless one is outside that range.
        if !has_integer_ids(graph)
            || read_n_ids(graph, &nodes)?.iter().any(|&id| id as u64 >= end - start)
        {
            return Ok(None);
        }
    }
    Ok(Some(Role::Id))
}

/// Returns the integers of `nodes` in the column with `role`, or without one their storage order.
fn read_integers(graph: &Graph, role: Option<Role>, nodes: &[NodeId]) -> Result<Vec<i64>> {
    match role.map(|role| graph.column(role)).transpose()? {
        Some((id, column)) if column.dtype != Dtype::U32 => graph.read_rows(id, nodes),
        Some((id, _)) => {
            Ok(graph.read_rows::<u32>(id, nodes)?.into_iter().map(i64::from).collect())
        }
        None => {
            let first_id = graph.get_id_range().start;
            Ok(nodes.iter().map(|node| (node.0 - first_id) as i64).collect())
        }
    }
}

/// Returns the `n_id` of each of `nodes`.
pub fn read_n_ids(graph: &Graph, nodes: &[NodeId]) -> Result<Vec<i64>> {
    read_integers(graph, find_id_role(graph), nodes)
}

/// Converts `ids` to Python integers and strings.
pub fn to_python_list(py: Python<'_>, ids: Vec<UserId>) -> PyResult<Vec<Py<PyAny>>> {
    let convert = |id| match id {
        UserId::Integer(id) => id.into_py_any(py),
        UserId::Text(id) => id.into_py_any(py),
    };
    ids.into_iter().map(convert).collect()
}

/// Returns the nodes of the selected node type in chunks of `CHUNK_NODES`.
fn iter_node_chunks(graph: &Graph) -> impl Iterator<Item = Vec<NodeId>> + use<> {
    let end = graph.get_id_range().end;
    graph.get_id_range().step_by(CHUNK_NODES as usize).map(move |chunk_start| {
        (chunk_start..end.min(chunk_start + CHUNK_NODES)).map(NodeId).collect()
    })
}

fn unknown_node_error(id: impl std::fmt::Debug) -> Error {
    Error::BadRequest(format!("there is no node {id:?} in the graph"))
}

/// Returns the node whose user id, formatted as text, equals each of `ids`. It scans every id of
/// the type, and retains only the matches.
pub fn find_by_text(graph: &Graph, ids: &[String]) -> Result<Vec<NodeId>> {
    let mut nodes_by_id =
        HashMap::<&str, Option<NodeId>>::from_iter(ids.iter().map(|id| (id.as_str(), None)));
    for nodes in iter_node_chunks(graph) {
        for (id, node) in graph.read_user_ids(&nodes)?.into_iter().zip(nodes) {
            if let Some(entry) = nodes_by_id.get_mut(id.to_string().as_str()) {
                *entry = Some(node);
            }
        }
    }
    ids.iter().map(|id| nodes_by_id[id.as_str()].ok_or_else(|| unknown_node_error(id))).collect()
}

/// Returns whether any id is text that also parses as an integer, such as "12" or "007".
pub fn has_numeric_text(graph: &Graph) -> Result<bool> {
    let is_numeric = |id: &UserId| matches!(id, UserId::Text(text) if text.parse::<i64>().is_ok());
    if !has_integer_ids(graph) {
        for nodes in iter_node_chunks(graph) {
            if graph.read_user_ids(&nodes)?.iter().any(is_numeric) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// A lookup table from `n_id` or `node_index` to the node's dataset id.
pub enum NodeLookup {
    /// The keys are offsets into this range of dataset ids.
    StorageOrder(Range<u64>),
    /// The keys are 0 to N - 1.
    Dense(Vec<u32>),
    /// Pairs of a key and its node, sorted by key.
    Sparse(Vec<(i64, NodeId)>),
}

impl NodeLookup {
    /// Indexes the column with `role`, or without one the storage order.
    pub fn new(graph: &Graph, role: Option<Role>) -> Result<Self> {
        let ids = graph.get_id_range();
        if role.is_none() {
            return Ok(Self::StorageOrder(ids));
        }
        let mut dense = Vec::new();
        let mut sparse = Vec::new();
        dense.resize(
            if ids.end < EMPTY_ENTRY.into() { (ids.end - ids.start) as usize } else { 0 },
            EMPTY_ENTRY,
        );
        for nodes in iter_node_chunks(graph) {
            for (id, node) in read_integers(graph, role, &nodes)?.into_iter().zip(nodes) {
                match dense.get_mut(id as usize) {
                    Some(entry) => *entry = node.0 as u32,
                    None => sparse.push((id, node)),
                }
            }
        }
        if sparse.is_empty() {
            return Ok(Self::Dense(dense));
        }
        let present = (0..).zip(dense).filter(|&(_, node)| node != EMPTY_ENTRY);
        sparse.extend(present.map(|(id, node)| (id, NodeId(node.into()))));
        sparse.sort_unstable();
        Ok(Self::Sparse(sparse))
    }

    /// Returns the node of each key in `ids`. Fails if a key is unknown.
    pub fn find_nodes(&self, ids: &[i64]) -> Result<Vec<NodeId>> {
        let find_node = |id: i64| match self {
            Self::StorageOrder(ids) => {
                ids.start.checked_add(id as u64).filter(|id| ids.contains(id)).map(NodeId)
            }
            Self::Dense(nodes) => nodes.get(id as usize).map(|&node| NodeId(node.into())),
            Self::Sparse(pairs) => {
                pairs.binary_search_by_key(&id, |pair| pair.0).ok().map(|index| pairs[index].1)
            }
        };
        ids.iter().map(|&id| find_node(id).ok_or_else(|| unknown_node_error(id))).collect()
    }

    /// Returns every node, by ascending key.
    pub fn list_nodes(&self) -> Vec<NodeId> {
        match self {
            Self::StorageOrder(ids) => ids.clone().map(NodeId).collect(),
            Self::Dense(nodes) => nodes.iter().map(|&node| NodeId(node.into())).collect(),
            Self::Sparse(pairs) => pairs.iter().map(|pair| pair.1).collect(),
        }
    }
}
