//! The layout of one direction of one layer: a table of rows, the partitions that produce them,
//! and the partitions that read them.

use anyhow::Result;
use bpb_wire::NodeId;
use rayon::prelude::*;
use tch::Tensor;

use super::context::PassContext;
use super::partitions::Mapping;
use crate::distributed::{HaloPlan, Transfer};
use crate::ops::StaticCsr;

const NO_ROW: u32 = u32::MAX;
const MAX_WAVES: usize = 8;
/// A wave of fewer rows would be dominated by the overhead of its messages.
const MIN_WAVE_ROWS: usize = 4096;

/// The table has the local producers' rows, followed by the halo. The halo arrives in waves, in
/// the order in which the local readers first need it.
pub struct TablePlan {
    pub row_count: usize,
    /// The first row of each producer. A local partition produces in the round of its index.
    pub producer_offsets: Vec<usize>,
    pub readers: Vec<Reader>,
    /// A sent message has indices into its producer's rows, and a received one its first row.
    pub halo: HaloPlan<Tensor, usize>,
}

/// The edges of a partition that reads the table.
pub struct Reader {
    /// The edges within the partition. They need no halo, and their rows are adjacent in memory.
    pub inner_edges: Option<StaticCsr>,
    pub outer_edges: StaticCsr,
    /// The number of the first received messages that it needs.
    pub message_count: usize,
}

/// The first `row_count` rows of some edges with global source ids.
#[derive(Clone, Copy)]
pub struct ReaderEdges<'a> {
    pub edges: &'a StaticCsr,
    pub row_count: usize,
}

/// Returns each source of `readers` that has no row in `node_rows`, after the index of its first
/// reader.
pub fn find_halo(readers: &[ReaderEdges<'_>], node_rows: &[u32]) -> Vec<[u32; 2]> {
    let mut is_found = vec![false; node_rows.len()];
    let mut halo = Vec::new();
    for (index, reader) in (0..).zip(readers) {
        let adjacency = &reader.edges.adjacency;
        for &source in &adjacency.sources()[adjacency.get_edge_range(0..reader.row_count)] {
            if node_rows[source as usize] == NO_ROW
                && !std::mem::replace(&mut is_found[source as usize], true)
            {
                halo.push([index, source]);
            }
        }
    }
    halo
}

/// Gives the nodes of `producers` consecutive rows in `node_rows`, and no other node any. Returns
/// the number of rows.
pub fn assign_rows(producers: &[&[NodeId]], node_rows: &mut [u32]) -> usize {
    node_rows.fill(NO_ROW);
    let mut row_count = 0;
    for node in producers.iter().copied().flatten() {
        node_rows[node.0 as usize] = row_count as u32;
        row_count += 1;
    }
    row_count
}

impl TablePlan {
    /// Every rank must call it at the same point. `producers` and `readers` start with the local
    /// partitions. If `separates_inner`, each reader's inner edges are kept apart. `node_rows` is
    /// scratch for each node of the graph.
    pub fn new(
        producers: &[&[NodeId]],
        readers: &[ReaderEdges<'_>],
        separates_inner: bool,
        mapping: Mapping<'_>,
        context: &PassContext<'_>,
        node_rows: &mut [u32],
    ) -> Result<Self> {
        let partitioning = mapping.partitioning;
        let mut row_count = assign_rows(producers, node_rows);
        let mut halo = if context.group.is_single_process() {
            Vec::new()
        } else {
            find_halo(readers, node_rows)
        };
        let wave_count = (halo.len() / MIN_WAVE_ROWS).clamp(1, MAX_WAVES);
        let get_wave = |reader: usize| (reader * wave_count / readers.len()) as u32;
        for [reader, _] in &mut halo {
            *reader = get_wave(*reader as usize);
        }
        halo.par_sort_unstable();
        let get_message_key = |&[wave, node]: &[u32; 2]| (wave, partitioning.find_partition(node));
        let mut requests = Vec::new();
        for entries in halo.chunk_by(|a, b| get_message_key(a) == get_message_key(b)) {
            let (wave, partition) = get_message_key(&entries[0]);
            for &[_, node] in entries {
                node_rows[node as usize] = row_count as u32;
                row_count += 1;
            }
            let peer = mapping.ranks[partition];
            let round = mapping.ranks[..partition].iter().filter(|&&rank| rank == peer).count();
            let rows = entries.iter().map(|&[_, node]| NodeId(node.into())).collect();
            requests.push(Transfer { peer, round, wave, row_count: entries.len(), rows });
        }

        let node_rows = &*node_rows;
        let producer_offsets = Vec::from_iter(
            producers.iter().scan(0, |end, nodes| Some(std::mem::replace(end, *end + nodes.len()))),
        );
        let halo = HaloPlan::negotiate(context.group, requests)?.locate_rows(
            |transfer| {
                let offset = producer_offsets[transfer.round] as i32;
                let indices = Vec::from_iter(
                    transfer.rows.iter().map(|node| node_rows[node.0 as usize] as i32 - offset),
                );
                Ok(Tensor::f_from_slice(&indices)?.f_to_device(context.backend.device())?)
            },
            |transfer| node_rows[transfer.rows[0].0 as usize] as usize,
        )?;

        let local_partitions = mapping.list_partitions(mapping.local_rank);
        let waves = Vec::from_iter(halo.receives.iter().map(|transfer| transfer.wave));
        let create_reader = |(index, reader): (usize, &ReaderEdges<'_>)| {
            let inner_ids = local_partitions
                .get(index)
                .filter(|_| separates_inner)
                .map_or(0..0, |&partition| partitioning.get_ids(partition));
            let select_edges = |is_inner| {
                reader.edges.filter_sources(reader.row_count, |source| {
                    (inner_ids.contains(&source) == is_inner).then(|| node_rows[source as usize])
                })
            };
            Reader {
                inner_edges: separates_inner.then(|| select_edges(true)),
                outer_edges: select_edges(false),
                message_count: waves.partition_point(|&wave| wave <= get_wave(index)),
            }
        };
        let readers = readers.par_iter().enumerate().map(create_reader).collect();
        Ok(Self { row_count, producer_offsets, readers, halo })
    }
}
