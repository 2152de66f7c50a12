//! Selects and orders the nodes of an export.

use std::path::Path;

use anyhow::{Result, ensure};
use bpb_client::{Graph, ItemSet};
use bpb_engine::UserId;
use bpb_wire::{Dtype, NodeId, Role};
use rayon::prelude::*;

use super::id_list::{IdList, read_listed_times};

const CHUNK_IDS: usize = 1 << 18;

fn visit_user_ids(
    graph: &Graph,
    nodes: impl Iterator<Item = NodeId>,
    mut visit: impl FnMut(NodeId, UserId),
) -> Result<()> {
    let mut nodes = nodes.peekable();
    while nodes.peek().is_some() {
        let chunk = Vec::from_iter(nodes.by_ref().take(CHUNK_IDS));
        for (&node, id) in chunk.iter().zip(graph.read_user_ids(&chunk)?) {
            visit(node, id);
        }
    }
    Ok(())
}

/// Sorts `nodes` by user id if the ids are integers, so that row `i` of an array is node `i`.
/// With text ids, the order is unchanged.
pub fn sort_by_user_id(graph: &Graph, nodes: Vec<NodeId>) -> Result<Vec<NodeId>> {
    let min_id = match graph.column(Role::Id)?.1.dtype {
        Dtype::Text => return Ok(nodes),
        Dtype::I64 => i64::MIN.into(),
        _ => 0i128,
    };
    let mut keyed = Vec::with_capacity(nodes.len());
    visit_user_ids(graph, nodes.into_iter(), |node, id| {
        if let UserId::Integer(id) = id {
            keyed.push(((id - min_id) as u64, node));
        }
    })?;
    keyed.par_sort_unstable();
    Ok(keyed.iter().map(|&(_, node)| node).collect())
}

/// Returns the length in characters of the longest user id among `nodes`.
pub(super) fn compute_max_id_length(graph: &Graph, nodes: &[NodeId]) -> Result<usize> {
    let mut max_length = 0;
    visit_user_ids(graph, nodes.iter().copied(), |_, id| {
        max_length = max_length.max(id.to_string().chars().count())
    })?;
    Ok(max_length)
}

fn read_listed_ids(graph: &Graph, path: &Path, endpoint: Option<usize>) -> Result<Vec<NodeId>> {
    let mut list = IdList::read(path, endpoint);
    visit_user_ids(graph, graph.get_id_range().map(NodeId), |node, id| {
        list.match_id(node, &id.to_string())
    })?;
    list.into_nodes()
}

/// Returns the nodes whose user ids the file `path` lists, in the file's order.
pub fn read_listed_nodes(graph: &Graph, path: &Path) -> Result<Vec<NodeId>> {
    read_listed_ids(graph, path, None)
}

/// Returns the node pairs that the file `path` lists, with their times if both the file and the
/// graph have times. `endpoints` are the views of the source and destination node types.
pub fn read_listed_pairs(endpoints: &[Graph; 2], path: &Path) -> Result<ItemSet> {
    let [sources, destinations] = endpoints;
    let time_scale = sources.schema().get_time_scale();
    let sources = read_listed_ids(sources, path, Some(0))?;
    let nodes = read_listed_ids(destinations, path, Some(1))?;
    ensure!(
        sources.len() == nodes.len(),
        "{}: its first line may be a header or a pair\n  help: name its columns source and target",
        path.display()
    );
    let times = time_scale.map(|scale| read_listed_times(path, scale)).transpose()?;
    Ok(ItemSet { sources, nodes, times: times.unwrap_or_default() })
}
