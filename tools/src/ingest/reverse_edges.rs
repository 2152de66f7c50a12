//! Adds missing reverse edges, by grouping the edges between each pair of nodes.

use anyhow::Result;
use bpb_tabular::parallel::map_in_order;
use bpb_wire::Time;

use crate::input::{EdgeAttributeLayout, EdgeChunk, EdgeList, EdgeStats, NodePair};
use crate::spill::{Buckets, Runs, Workspace, group_by_key};

/// The source, the destination, and the high and low 32 bits of the edge id.
type Record = [u32; 4];

#[derive(Clone, Copy)]
struct Edge<'a> {
    pair: NodePair,
    id: u64,
    time: Time,
    row: &'a [u32],
}

impl EdgeChunk {
    fn push(&mut self, pair: NodePair, edge: &Edge<'_>) {
        self.pairs.push(pair);
        self.ids.push(edge.id);
        self.rows.extend_from_slice(edge.row);
    }
}

/// The edges within one node type, bucketed by their lower endpoint.
struct EdgesByPair {
    buckets: Buckets,
    runs: [Runs; 2],
    layout: EdgeAttributeLayout,
}

fn sort_endpoints(pair: NodePair) -> NodePair {
    [pair[0].min(pair[1]), pair[0].max(pair[1])]
}

impl EdgesByPair {
    fn new(list: &EdgeList, stats: &EdgeStats, workspace: Workspace<'_>) -> Result<Self> {
        let layout = list.layout;
        let width = layout.row_width();
        let bounds = [0, stats.undirected_degrees.len() as u64];
        let buckets = Buckets::new(
            &bounds,
            workspace.get_chunk_len(2 * size_of::<Record>() + 4 * width),
            |node| stats.undirected_degrees[node].max(stats.in_degrees[node]) as usize,
        )?;
        let runs =
            list.sort_by_bucket("pairing edges", &buckets, workspace, |pair, id, buffer| {
                buffer.push(
                    buckets.get_bucket_index(sort_endpoints(pair)[0]),
                    [pair[0], pair[1], (id >> 32) as u32, id as u32],
                );
            })?;
        Ok(Self { buckets, runs, layout })
    }

    /// Calls `visit` with the edges between each pair of nodes, sorted by time, and appends the
    /// edges that it emits to `output`.
    fn visit_pairs(
        &self,
        visit: impl Fn(&[Edge<'_>], &mut EdgeChunk) + Sync,
        output: &mut EdgeList,
    ) -> Result<()> {
        let Self { buckets, runs: [records, rows], layout } = self;
        let width = layout.row_width();
        let visit_bucket = |bucket| {
            let bucket_nodes = buckets.get_node_range(bucket);
            let records = records.read_bucket::<Record>(bucket)?;
            let rows = rows.read_bucket::<u32>(bucket)?;
            let get_endpoints = |record: &Record| sort_endpoints([record[0], record[1]]);
            let key = |index: usize, record: &Record| {
                u64::from(get_endpoints(record)[1]) << 32 | index as u64
            };
            let (starts, mut keys) = group_by_key(
                &records,
                bucket_nodes.len(),
                |record| get_endpoints(record)[0] as usize - bucket_nodes.start,
                key,
            );
            let edge = |&key: &u64| {
                let index = key as u32 as usize;
                let [a, b, high, low] = records[key as u32 as usize];
                Edge {
                    pair: [a, b],
                    id: u64::from(high) << 32 | u64::from(low),
                    time: layout.get_time(&rows, index),
                    row: &rows[index * width..][..width],
                }
            };
            let mut new_edges = EdgeChunk::default();
            let mut edges = Vec::new();
            for bounds in starts.windows(2) {
                keys[bounds[0]..bounds[1]].sort_unstable();
                for pair_keys in keys[bounds[0]..bounds[1]].chunk_by(|a, b| a >> 32 == b >> 32) {
                    edges.clear();
                    edges.extend(pair_keys.iter().map(edge));
                    edges.sort_by_key(|edge| edge.time);
                    visit(&edges, &mut new_edges);
                }
            }
            Ok(new_edges)
        };
        map_in_order(0..buckets.len(), visit_bucket, |new_edges| output.append_chunk(&new_edges))
    }
}

/// Adds reverse edges until every edge has a distinct reverse with the same time, and returns the
/// number added. Duplicate edges are kept.
pub fn add_reverses(
    list: &mut EdgeList,
    stats: &EdgeStats,
    workspace: Workspace<'_>,
) -> Result<usize> {
    let find_missing = |edges: &[Edge<'_>], missing: &mut EdgeChunk| {
        for edges in edges
            .chunk_by(|a, b| a.time == b.time)
            .filter(|edges| edges[0].pair[0] != edges[0].pair[1])
        {
            let is_descending = |edge: &&Edge<'_>| edge.pair[0] > edge.pair[1];
            let descending_count = edges.iter().filter(is_descending).count();
            let majority_edges = edges
                .iter()
                .filter(|edge| is_descending(edge) == (2 * descending_count > edges.len()));
            for edge in majority_edges.skip(descending_count.min(edges.len() - descending_count)) {
                missing.push([edge.pair[1], edge.pair[0]], edge);
            }
        }
    };
    let original_count = list.len();
    EdgesByPair::new(list, stats, workspace)?.visit_pairs(find_missing, list)?;
    Ok(list.len() - original_count)
}
