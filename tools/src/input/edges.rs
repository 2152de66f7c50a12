//! Stores the edges of one type in scratch files, in input order.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use bpb_sampling::random::fold_in;
use bpb_tabular::parallel::{map_in_order, split_range};
use bpb_tabular::progress::Progress;
use rayon::prelude::*;

use super::edge_layout::EdgeAttributeLayout;
use crate::spill::{Buckets, Runs, Spool, Workspace};

/// A source and a destination, each as an index within its node type.
pub type NodePair = [u32; 2];

/// The placeholder for a dropped edge, so that the other edges keep their input indices as ids.
pub const SKIPPED_EDGE: NodePair = [u32::MAX; 2];

/// The edges of one type, with a row of attributes for each.
pub struct EdgeList {
    pairs: Spool<NodePair>,
    /// The explicit ids of the last edges. Earlier edges have their index as id, and an added
    /// reverse edge has the id of its original.
    ids: Spool<u64>,
    /// An exclusive upper bound on the edge ids.
    pub id_limit: usize,
    /// The layout of each edge's attribute row.
    pub layout: EdgeAttributeLayout,
    rows: Spool<u32>,
}

/// Consecutive edges in memory.
#[derive(Default)]
pub struct EdgeChunk {
    /// The endpoints of each edge.
    pub pairs: Vec<NodePair>,
    /// The id of each edge.
    pub ids: Vec<u64>,
    /// The attribute rows of the edges, concatenated.
    pub rows: Vec<u32>,
}

/// The statistics of an edge list, from one pass over it.
#[derive(Default)]
pub struct EdgeStats {
    /// The in-degree of each destination.
    pub in_degrees: Vec<u32>,
    /// The degree of each source, excluding self-loops. If `is_within_type`, it is the degree in
    /// the partitioner's undirected graph.
    pub undirected_degrees: Vec<u32>,
    /// Whether the sources and the destinations have the same node type.
    pub is_within_type: bool,
    /// The number of edges from a node to itself.
    pub self_loop_count: u64,
    /// The number of [`SKIPPED_EDGE`] placeholders.
    pub skipped_count: u64,
    /// Order-independent hashes of the edges and of their reverses. Different edge multisets
    /// collide with probability 2^-64.
    pub edge_hashes: [u64; 2],
}

impl EdgeStats {
    /// Returns the maximum of `in_degrees` and `undirected_degrees`.
    pub fn compute_max_degree(&self) -> u64 {
        self.in_degrees.iter().chain(&self.undirected_degrees).copied().max().map_or(0, u64::from)
    }

    /// Returns whether every edge occurs as often as its reverse.
    pub fn is_symmetric(&self) -> bool {
        self.is_within_type && self.edge_hashes[0] == self.edge_hashes[1]
    }
}

impl EdgeList {
    /// Creates an empty list in `scratch_directory`.
    pub fn new(scratch_directory: &Path) -> Result<Self> {
        let pairs = Spool::new(scratch_directory)?;
        let ids = Spool::new(scratch_directory)?;
        let rows = Spool::new(scratch_directory)?;
        Ok(Self { pairs, ids, rows, id_limit: 0, layout: EdgeAttributeLayout::default() })
    }

    /// Creates an empty list with the same `layout` and `id_limit`.
    pub fn create_empty_like(&self, scratch_directory: &Path) -> Result<Self> {
        Ok(Self { id_limit: self.id_limit, layout: self.layout, ..Self::new(scratch_directory)? })
    }

    /// Returns the number of edges, including placeholders.
    pub fn len(&self) -> usize {
        self.pairs.len()
    }

    /// Appends edges whose ids are their indices, without attribute rows.
    pub fn append(&mut self, pairs: &[NodePair]) -> Result<()> {
        self.id_limit += pairs.len();
        self.pairs.append(pairs)
    }

    /// Gives the [appended](Self::append) edges attribute rows of `layout`. `build_rows` receives
    /// the indices and the endpoints of each chunk, and may update the layout's statistics.
    pub(super) fn attach_rows(
        &mut self,
        layout: EdgeAttributeLayout,
        workspace: Workspace<'_>,
        build_rows: impl Fn(Range<usize>, &[NodePair], &mut EdgeAttributeLayout) -> Result<Vec<u32>>,
    ) -> Result<()> {
        self.layout = layout;
        let width = self.layout.row_width();
        for range in split_range(
            0..if width > 0 { self.len() } else { 0 },
            workspace.get_chunk_len(4 * width + 8),
        ) {
            let pairs = self.pairs.read_range(range.clone())?;
            self.rows.append(&build_rows(range, &pairs, &mut self.layout)?)?;
        }
        Ok(())
    }

    /// Appends one word to each row, read from `values` starting at `offset`. `declare_column`
    /// must add that column to the layout.
    pub fn append_column(
        &mut self,
        values: &Spool<u8>,
        offset: usize,
        declare_column: impl FnOnce(&mut EdgeAttributeLayout),
        workspace: Workspace<'_>,
    ) -> Result<()> {
        let width = self.layout.row_width();
        let mut output = Spool::new(workspace.scratch_directory)?;
        for range in split_range(0..self.len(), workspace.get_chunk_len(4 * width + 4)) {
            let rows = self.read_rows(&range)?;
            let mut widened = Vec::with_capacity(range.len() * (width + 1));
            for (index, value) in
                values.read_range(offset + range.start..offset + range.end)?.into_iter().enumerate()
            {
                widened.extend_from_slice(&rows[index * width..][..width]);
                widened.push(value.into());
            }
            output.append(&widened)?;
        }
        self.rows = output;
        declare_column(&mut self.layout);
        Ok(())
    }

    /// Reads the edges at the indices `range`.
    pub fn read_chunk(&self, range: Range<usize>) -> Result<EdgeChunk> {
        let ids = self.read_ids(&range)?.collect();
        Ok(EdgeChunk { ids, rows: self.read_rows(&range)?, pairs: self.pairs.read_range(range)? })
    }

    /// Appends `edges` with their explicit ids and attribute rows.
    pub fn append_chunk(&mut self, edges: &EdgeChunk) -> Result<()> {
        self.pairs
            .append(&edges.pairs)
            .and(self.ids.append(&edges.ids))
            .and(self.rows.append(&edges.rows))
    }

    fn read_ids(&self, range: &Range<usize>) -> Result<impl Iterator<Item = u64> + use<>> {
        let implicit_count = self.len() - self.ids.len();
        let explicit_ids = self.ids.read_range(
            range.start.saturating_sub(implicit_count)..range.end.saturating_sub(implicit_count),
        )?;
        Ok((range.start as u64..range.end.min(implicit_count) as u64).chain(explicit_ids))
    }

    fn read_rows(&self, range: &Range<usize>) -> Result<Vec<u32>> {
        self.rows
            .read_range(range.start * self.layout.row_width()..range.end * self.layout.row_width())
    }

    /// Returns a copy in which every edge's source and destination are swapped.
    pub fn create_reversed(&self, workspace: Workspace<'_>) -> Result<Self> {
        let mut reversed = self.create_empty_like(workspace.scratch_directory)?;
        for range in
            split_range(0..self.len(), workspace.get_chunk_len(4 * self.layout.row_width() + 16))
        {
            let mut edges = self.read_chunk(range)?;
            for pair in &mut edges.pairs {
                pair.reverse();
            }
            reversed.append_chunk(&edges)?;
        }
        Ok(reversed)
    }

    /// Returns whether any edge has `node` as its source (`endpoint` 0) or destination (1).
    pub fn contains_endpoint(&self, endpoint: usize, node: u32) -> Result<bool> {
        for range in split_range(0..self.len(), 1 << 16) {
            if self.pairs.read_range(range)?.iter().any(|pair| pair[endpoint] == node) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Computes the degrees and hashes of the edges. `node_counts` are the sizes of the source and
    /// destination types. Fails if a node has more than 2^31 edges.
    pub fn compute_stats(
        &self,
        node_counts: [usize; 2],
        is_within_type: bool,
    ) -> Result<EdgeStats> {
        let [mut outgoing, mut incoming] = node_counts.map(|count| vec![0u32; count]);
        let mut self_loops = vec![0u32; if is_within_type { node_counts[0] } else { 0 }];
        let mut hashes = [0u64; 2];
        let mut skipped = 0;
        let mut has_overflow = false;
        let add = |sums: [u64; 2], addends: [u64; 2]| {
            [0, 1].map(|index| sums[index].wrapping_add(addends[index]))
        };
        let read = |range| {
            let pairs = self.pairs.read_range(range)?;
            let hash_pair = |a: u32, b: u32| fold_in(u64::from(a) << 32 | u64::from(b), 0);
            Ok((
                pairs
                    .iter()
                    .fold([0; 2], |sums, &[a, b]| add(sums, [hash_pair(a, b), hash_pair(b, a)])),
                pairs,
            ))
        };
        map_in_order(split_range(0..self.len(), 1 << 16), read, |(chunk_hashes, pairs)| {
            hashes = add(hashes, chunk_hashes);
            for [source, destination] in pairs {
                if [source, destination] == SKIPPED_EDGE {
                    skipped += 1;
                    continue;
                }
                let source_counts = if is_within_type && source == destination {
                    &mut self_loops
                } else {
                    &mut outgoing
                };
                for count in
                    [&mut incoming[destination as usize], &mut source_counts[source as usize]]
                {
                    has_overflow |= *count >= 1 << 31;
                    *count = count.wrapping_add(1);
                }
            }
            Ok(())
        })?;
        anyhow::ensure!(
            !has_overflow,
            "a node has more than {} edges, which is the limit",
            1u32 << 31
        );
        if hashes[0] != hashes[1] {
            for (degree, (in_degree, self_loop_count)) in
                outgoing.iter_mut().zip(incoming.iter().zip(&self_loops))
            {
                *degree += in_degree - self_loop_count;
            }
        }
        let self_loops = self_loops.iter().copied().map(u64::from).sum();
        Ok(EdgeStats {
            in_degrees: incoming,
            undirected_degrees: outgoing,
            is_within_type,
            self_loop_count: self_loops,
            skipped_count: skipped,
            edge_hashes: hashes,
        })
    }

    /// Groups records by bucket, and returns their runs and those of their edges' attribute rows.
    /// `emit` converts an edge and its id into records, each with a bucket. `stage` labels the
    /// progress bar.
    pub fn sort_by_bucket<T: bytemuck::Pod>(
        &self,
        stage: &str,
        buckets: &Buckets,
        workspace: Workspace<'_>,
        emit: impl Fn(NodePair, u64, &mut RunBuffer<T>) + Sync,
    ) -> Result<[Runs; 2]> {
        let [records, rows] = [size_of::<T>(), 4 * self.layout.row_width()]
            .map(|bytes| Runs::new(workspace.scratch_directory, buckets, bytes));
        let records = records?;
        let rows = rows?;
        let row_runs = (self.layout.row_width() > 0).then_some(&rows);
        self.sort_into_runs(stage, 0, &records, row_runs, workspace, emit)?;
        Ok([records, rows])
    }

    /// Sorts as [`Self::sort_by_bucket`] does, into the existing `records` and optionally `rows`.
    /// `input_offset` is the number of edges that were sorted into `records` before.
    pub fn sort_into_runs<T: bytemuck::Pod>(
        &self,
        stage: &str,
        input_offset: usize,
        records: &Runs,
        rows: Option<&Runs>,
        workspace: Workspace<'_>,
        emit: impl Fn(NodePair, u64, &mut RunBuffer<T>) + Sync,
    ) -> Result<()> {
        let progress = Progress::new(stage, self.len() as u64);
        let width = rows.map_or(0, |_| self.layout.row_width());
        let ranges: Vec<Range<usize>> =
            split_range(0..self.len(), workspace.get_chunk_len(size_of::<T>().max(12) + 4 * width))
                .collect();
        ranges.into_par_iter().try_for_each_init(RunBuffer::new, |buffer, range| {
            buffer.records.clear();
            buffer.bucket_indices.clear();
            let input_rows = if width > 0 { self.read_rows(&range)? } else { Vec::new() };
            let mut output_rows = Vec::new();
            for (index, (pair, id)) in self
                .pairs
                .read_range(range.clone())?
                .into_iter()
                .zip(self.read_ids(&range)?)
                .enumerate()
            {
                if pair != SKIPPED_EDGE {
                    emit(pair, id, buffer);
                }
                while output_rows.len() < buffer.bucket_indices.len() * width {
                    output_rows.extend_from_slice(&input_rows[index * width..][..width]);
                }
            }
            progress.advance(range.len() as u64);
            rows.map_or(Ok(()), |rows| {
                rows.write_run(range.start, &output_rows, &buffer.bucket_indices)
            })?;
            records.write_run(input_offset + range.start, &buffer.records, &buffer.bucket_indices)
        })
    }
}

/// Collects the records of one run, each with its bucket index.
pub struct RunBuffer<T> {
    records: Vec<T>,
    bucket_indices: Vec<u16>,
}

impl<T> RunBuffer<T> {
    fn new() -> Self {
        Self { records: Vec::new(), bucket_indices: Vec::new() }
    }

    /// Adds `record` to `bucket`.
    #[inline]
    pub fn push(&mut self, bucket: usize, record: T) {
        self.records.push(record);
        self.bucket_indices.push(bucket as u16);
    }
}
