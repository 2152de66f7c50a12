//! Joins several edge lists on their node pairs, in external memory.

use anyhow::Result;
use bpb_sampling::random::fold_in;
use bpb_tabular::parallel::split_range;
use bpb_wire::{NodeTypeId, Time};
use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use crate::input::{EdgeList, NodePair, SKIPPED_EDGE};
use crate::spill::{Buckets, Runs, Spool, Workspace};

const SPLIT_BITS: u32 = 2;
const LIST_BITS: u32 = 14;

/// One list of a join, with the node types of its sources and of its destinations.
pub struct JoinInput<'a> {
    /// The edges.
    pub list: &'a EdgeList,
    /// The node types of the sources and of the destinations.
    pub node_types: [NodeTypeId; 2],
}

/// An edge in a join. Edges sort by node pair, then by time, then in input order.
#[derive(Clone, Copy, Pod, Zeroable, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct JoinedEdge {
    /// The endpoints, in an order that is the same for both directions.
    pair: NodePair,
    time: i64,
    /// From the highest bits: the edge's index among all lists' edges, its list, and its split.
    tag: u64,
}

impl JoinedEdge {
    /// Returns the edge's time, which is arbitrary if its list has no times.
    pub fn get_time(self) -> Time {
        Time(self.time)
    }

    /// Returns the index of the edge's list among the join's inputs.
    pub fn get_list_index(self) -> usize {
        (self.tag >> SPLIT_BITS) as usize & ((1 << LIST_BITS) - 1)
    }

    /// Returns the edge's split as `u8`, or 0 if it has none.
    pub fn get_split(self) -> u8 {
        self.tag as u8 & ((1 << SPLIT_BITS) - 1)
    }
}

/// Returns `count` buckets of one key each, so that a key is its bucket's index.
fn create_buckets(count: usize) -> Result<Buckets> {
    Buckets::new(&[0, count.max(1) as u64], 1, |_| 1)
}

/// Returns a byte for each edge of `inputs`, list after list. All must join the same node types.
///
/// `compute` is given the edges between each pair of nodes, in either direction and ascending by
/// time, and sets their bytes, which start at 0.
pub fn join_pairs(
    inputs: &[JoinInput<'_>],
    workspace: Workspace<'_>,
    compute: impl Fn(&[JoinedEdge], &mut [u8]) + Sync,
) -> Result<Spool<u8>> {
    let edge_count: usize = inputs.iter().map(|input| input.list.len()).sum();
    let chunk_length = workspace.get_chunk_len(size_of::<JoinedEdge>());
    let buckets = create_buckets(edge_count.div_ceil(chunk_length))?;
    let by_pair = Runs::new(workspace.scratch_directory, &buckets, size_of::<JoinedEdge>())?;
    let mut first_index = 0;
    for (list_index, &JoinInput { list, node_types }) in inputs.iter().enumerate() {
        let step_length =
            workspace.get_chunk_len(size_of::<JoinedEdge>() + 4 * list.layout.row_width());
        Vec::from_iter(split_range(0..list.len(), step_length)).into_par_iter().try_for_each(
            |indices| {
                let edges = list.read_chunk(indices.clone())?;
                let mut records = Vec::with_capacity(indices.len());
                let mut bucket_indices = Vec::with_capacity(indices.len());
                for (offset, &[source, destination]) in edges.pairs.iter().enumerate() {
                    if [source, destination] == SKIPPED_EDGE {
                        continue;
                    }
                    let is_ascending = (node_types[0], source) <= (node_types[1], destination);
                    let pair =
                        if is_ascending { [source, destination] } else { [destination, source] };
                    let index = (first_index + indices.start + offset) as u64;
                    let split = list.layout.get_split(&edges.rows, offset);
                    records.push(JoinedEdge {
                        pair,
                        time: list.layout.get_time(&edges.rows, offset).0,
                        tag: (index << LIST_BITS | list_index as u64) << SPLIT_BITS
                            | u64::from(split),
                    });
                    bucket_indices
                        .push((fold_in(bytemuck::cast(pair), 0) % buckets.len() as u64) as u16);
                }
                by_pair.write_run(first_index + indices.start, &records, &bucket_indices)
            },
        )?;
        first_index += list.len();
    }

    // Each record holds an edge's index above its byte. Bytes that stay 0 need no record.
    let by_index = Runs::new(workspace.scratch_directory, &buckets, size_of::<u64>())?;
    (0..buckets.len()).into_par_iter().try_for_each(|bucket| {
        let mut edges = by_pair.read_bucket::<JoinedEdge>(bucket)?;
        edges.sort_unstable();
        let mut bytes = vec![0; edges.len()];
        let mut remaining = &mut bytes[..];
        for pair_edges in edges.chunk_by(|first, second| first.pair == second.pair) {
            compute(
                pair_edges,
                remaining.split_off_mut(..pair_edges.len()).expect("there is one byte per edge"),
            );
        }
        let (records, bucket_indices): (Vec<_>, Vec<_>) = (edges.iter().zip(bytes))
            .filter(|&(_, byte)| byte != 0)
            .map(|(edge, byte)| {
                let index = edge.tag >> (LIST_BITS + SPLIT_BITS);
                (index << 8 | u64::from(byte), (index as usize / chunk_length) as u16)
            })
            .unzip();
        by_index.write_run(bucket, &records, &bucket_indices)
    })?;
    drop(by_pair);

    let mut output = Spool::new(workspace.scratch_directory)?;
    for (bucket, indices) in split_range(0..edge_count, chunk_length).enumerate() {
        let mut bytes = vec![0; indices.len()];
        for record in by_index.read_bucket::<u64>(bucket)? {
            bytes[(record >> 8) as usize - indices.start] = record as u8;
        }
        output.append(&bytes)?;
    }
    Ok(output)
}
