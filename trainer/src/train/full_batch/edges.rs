//! A partition's edges in both directions, with global node ids.

use anyhow::{Result, ensure};
use bpb_client::Graph;
use bpb_sampling::AdjacencyLists;
use bpb_wire::NodeId;
use bpb_wire::limits::MAX_BATCH_ITEMS;
use bytemuck::{Pod, Zeroable, cast_slice, pod_collect_to_vec};
use rayon::prelude::*;

use super::partitions::Mapping;
use crate::distributed::ProcessGroup;
use crate::model::AdjacencyBuilder;
use crate::ops::{Adjacency, EdgeKey, StaticCsr};

/// The number of neighbor lists that are read at a time.
const CHUNK_NODES: usize = 4096;

/// Returns the normalized edges into each of `nodes`, with edge keys if `has_attention`. `degrees`
/// has a value for each node of the graph.
pub fn read_incoming_edges(
    graph: &Graph,
    builder: AdjacencyBuilder<'_>,
    degrees: &[f32],
    nodes: &[NodeId],
    has_attention: bool,
) -> Result<StaticCsr> {
    let edge_count = nodes.iter().map(|node| degrees[node.0 as usize] as usize + 1).sum();
    check_edge_count(edge_count)?;
    let mut adjacency = Adjacency::with_capacity(nodes.len(), edge_count);
    let mut edge_keys = Vec::new();
    let mut lists = AdjacencyLists::default();
    let mut sources = Vec::new();
    for nodes in nodes.chunks(CHUNK_NODES) {
        graph.read_neighbors(nodes, &mut lists)?;
        for (list, node) in lists.iter().zip(nodes) {
            let target = node.0 as u32;
            let first_edge = adjacency.sources().len();
            sources.clear();
            sources.extend(list.iter().map(|source| source.0 as u32));
            // The edges are in a batch's order, so that attention dropout equals a batch's.
            builder.push_row(&mut adjacency, target, &sources);
            if has_attention {
                let indices = 0..(adjacency.sources().len() - first_edge) as u32;
                edge_keys.extend(indices.map(|index| EdgeKey { target, index }));
            }
        }
    }
    Ok(StaticCsr { adjacency, edge_keys })
}

fn check_edge_count(edge_count: usize) -> Result<()> {
    ensure!(
        edge_count <= MAX_BATCH_ITEMS,
        "a partition has {edge_count} edges, and the limit is {MAX_BATCH_ITEMS}\n  help: ingest the graph with more --pieces"
    );
    Ok(())
}

/// An edge while it is sent to the rank of its source.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Edge {
    source: u32,
    key: EdgeKey,
    weight: f32,
}

/// Returns, for each target partition of any rank, its edges from this rank's nodes. Without a
/// `group`, this rank has every source and keeps its edges.
fn shuffle_edges(
    targets: &[&[NodeId]],
    incoming: &[StaticCsr],
    mapping: Mapping<'_>,
    group: Option<&ProcessGroup>,
) -> Result<Vec<Vec<Edge>>> {
    let local_partitions = mapping.list_partitions(mapping.local_rank);
    let rank_count = group.map_or(1, |group| group.rank.count);
    let partitions_by_rank =
        Vec::from_iter((0..rank_count).map(|rank| mapping.list_partitions(rank)));
    let round_count = partitions_by_rank.iter().map(Vec::len).max().filter(|_| group.is_some());
    let mut edges_by_partition = vec![Vec::new(); mapping.ranks.len()];
    for round in 0..round_count.unwrap_or(local_partitions.len()) {
        let mut edges_by_rank = vec![Vec::new(); rank_count];
        if let Some((nodes, StaticCsr { adjacency, .. })) =
            targets.get(round).zip(incoming.get(round))
        {
            for (row, node) in nodes.iter().enumerate() {
                for (index, edge) in (0..).zip(adjacency.get_edge_range(row..row + 1)) {
                    let source = adjacency.sources()[edge];
                    let rank = if rank_count > 1 { mapping.find_rank(source) } else { 0 };
                    let key = EdgeKey { target: node.0 as u32, index };
                    edges_by_rank[rank].push(Edge {
                        source,
                        key,
                        weight: adjacency.weights()[edge],
                    });
                }
            }
            edges_by_partition[local_partitions[round]] =
                std::mem::take(&mut edges_by_rank[mapping.local_rank.min(rank_count - 1)]);
        }
        let Some(group) = group else { continue };
        let messages = edges_by_rank.iter().map(|edges| cast_slice(edges).into()).collect();
        for (rank, message) in group.all_to_all(messages)?.into_iter().enumerate() {
            if let Some(&partition) =
                partitions_by_rank[rank].get(round).filter(|_| rank != mapping.local_rank)
            {
                edges_by_partition[partition] = pod_collect_to_vec(&message);
            }
        }
    }
    Ok(edges_by_partition)
}

/// Returns the edges out of each of `sources`, given the `incoming` edges of the local partitions'
/// `targets`. They are ordered by their targets' partitions, so the order does not depend on the
/// mapping. Without a `group`, every source is local. `node_rows` is scratch for each node.
pub fn reverse_edges(
    sources: &[&[NodeId]],
    targets: &[&[NodeId]],
    incoming: &[StaticCsr],
    mapping: Mapping<'_>,
    group: Option<&ProcessGroup>,
    node_rows: &mut [u32],
) -> Result<Vec<StaticCsr>> {
    let has_keys = incoming.iter().any(|edges| !edges.edge_keys.is_empty());
    let edges_by_partition = shuffle_edges(targets, incoming, mapping, group)?;

    // This is a counting sort by source.
    let mut row_count = 0;
    for node in sources.iter().copied().flatten() {
        node_rows[node.0 as usize] = row_count as u32;
        row_count += 1;
    }
    let mut offsets = vec![0; row_count + 1];
    for edge in edges_by_partition.iter().flatten() {
        offsets[node_rows[edge.source as usize] as usize + 1] += 1;
    }
    for row in 0..row_count {
        offsets[row + 1] += offsets[row];
    }
    let mut cursors = offsets.clone();
    let mut sorted = vec![Edge::zeroed(); offsets[row_count]];
    for edge in edges_by_partition.into_iter().flatten() {
        let cursor = &mut cursors[node_rows[edge.source as usize] as usize];
        sorted[*cursor] = edge;
        *cursor += 1;
    }

    let partition_offsets = sources.iter().scan(0, |end, nodes| {
        *end += nodes.len();
        Some(&offsets[*end - nodes.len()..=*end])
    });
    let build_csr = |offsets: &[usize]| {
        let edge_count = offsets[offsets.len() - 1] - offsets[0];
        check_edge_count(edge_count)?;
        let mut adjacency = Adjacency::with_capacity(offsets.len() - 1, edge_count);
        let mut edge_keys = Vec::new();
        for edges in offsets.windows(2).map(|range| &sorted[range[0]..range[1]]) {
            for edge in edges {
                adjacency.push(edge.key.target, edge.weight);
            }
            adjacency.end_row();
            if has_keys {
                edge_keys.extend(edges.iter().map(|edge| edge.key));
            }
        }
        Ok(StaticCsr { adjacency, edge_keys })
    };
    Vec::from_iter(partition_offsets).into_par_iter().map(build_csr).collect()
}
