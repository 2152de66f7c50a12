//! Reading the adjacency lists of one edge type, and their edge attributes.

use std::ops::Range;

use bpb_core::memory::{Arena, prefetch_row};
use bpb_core::{Error, Result};
use bpb_sampling::NeighborListView;
use bpb_wire::{EdgeAttributeLayout, EdgeAttributeSet, EdgeTypeId, NodeId, Role};
use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::ItemIndices;
use super::index::ShardIndex;
use crate::storage::tier::ItemRanges;
use crate::storage::{ReadAheadBuffer, Shard, Tables, TieredStorage};

const PREFETCH_DISTANCE: usize = 8;
/// The metadata for reading one segment, which is the part of a list within one page.
const SEGMENT_BYTES: usize = 64;
/// A larger buffer is mapped, because the allocator would keep it resident for each thread.
const MAX_HEAP_BUFFER_BYTES: usize = 1 << 20;

/// The columns that a [`List`] has besides its sources.
pub(super) const LIST_ROLES: [Role; 4] =
    [Role::Time, Role::Weight, Role::Split, Role::SiblingSplits];

/// Reinterprets the bytes of the sources, and of each of [`LIST_ROLES`], as a list.
fn cast_list<T: Pod>(columns: [&[u8]; 5]) -> NeighborListView<'_, T> {
    fn cast_values<T: Pod>(bytes: &[u8]) -> &[T] {
        if bytes.is_empty() { &[] } else { cast_slice(bytes) }
    }
    let [sources, times, weights, splits, sibling_splits] = columns;
    NeighborListView {
        sources: cast_values(sources),
        times: cast_values(times),
        weights: cast_values(weights),
        splits,
        sibling_splits,
    }
}

/// Returns the bytes of `edges` in each of `columns`, whose items have `item_sizes` bytes.
fn slice_edges<'a>(
    columns: [&'a [u8]; 5],
    item_sizes: [usize; 5],
    edges: &Range<usize>,
) -> [&'a [u8]; 5] {
    std::array::from_fn(|index| {
        &columns[index][edges.start * item_sizes[index]..edges.end * item_sizes[index]]
    })
}

impl Shard {
    /// Returns the positions in `nodes` whose adjacency lists are remote, and the number of nodes
    /// whose lists are replicated.
    pub(crate) fn locate_remote_lists(&self, nodes: &[NodeId]) -> (Vec<u32>, u64) {
        let mut replica_count = 0;
        let is_remote = |&(_, &node): &(u32, &NodeId)| {
            let is_local = self.contains_node(node);
            let is_replica = !is_local && self.index.replica_lists.contains(node);
            replica_count += u64::from(is_replica);
            !is_local && !is_replica
        };
        ((0..).zip(nodes).filter(is_remote).map(|(position, _)| position).collect(), replica_count)
    }

    /// Calls `visit` with the first edge position and the complete adjacency list of each of
    /// `nodes`, until it returns false. `requested_roles` selects the columns of [`LIST_ROLES`] to
    /// include. Sources are prefetched only if `reads_sources` is true.
    pub(super) fn visit_lists<T: Pod + Into<u64>>(
        &self,
        edge_type: EdgeTypeId,
        mut nodes: &[NodeId],
        reads_sources: bool,
        requested_roles: [bool; 4],
        read_ahead: Option<&ReadAheadBuffer>,
        mut visit: impl FnMut(usize, &NeighborListView<'_, T>) -> bool,
    ) -> Result<()> {
        let locator = self.index.get_list_locator(edge_type);
        let sources_table = ShardIndex::get_sources_table(edge_type);
        let tables: [Option<usize>; 5] = std::array::from_fn(|index| match index.checked_sub(1) {
            None => Some(sources_table),
            Some(index) => self
                .index
                .find_edge_table(edge_type, LIST_ROLES[index])
                .filter(|_| requested_roles[index]),
        });
        let item_sizes =
            tables.map(|table| table.map_or(0, |table| self.index.tables[table].item_bytes));
        let storage = match &self.tables {
            Tables::Tiered(storage) => storage,
            Tables::Resident(resident_tables) => {
                let bytes =
                    tables.map(|table| table.map_or(&[][..], |table| &resident_tables[table]));
                let mut edge_count = 0;
                for position in 0..nodes.len() {
                    let upcoming = locator
                        .get_edge_range(nodes, (position + PREFETCH_DISTANCE).min(nodes.len() - 1));
                    for (bytes, item_bytes) in bytes
                        .iter()
                        .zip(item_sizes)
                        .skip(usize::from(!reads_sources))
                        .filter(|&(_, item_bytes)| item_bytes > 0)
                    {
                        prefetch_row(
                            bytes,
                            upcoming.start * item_bytes,
                            upcoming.len() * item_bytes,
                        );
                    }
                    let edge_range = locator.get_edge_range(nodes, position);
                    edge_count += edge_range.len() as u64;
                    if !visit(
                        edge_range.start,
                        &cast_list(slice_edges(bytes, item_sizes, &edge_range)),
                    ) {
                        break;
                    }
                }
                self.metrics.lists.dram.inc_by(edge_count);
                return Ok(());
            }
        };
        let edge_bytes: usize = item_sizes.iter().sum();
        let read_bytes = storage.scratch_pool.read_bytes;
        while !nodes.is_empty() {
            // One read takes lists up to `read_bytes`, or a single longer list.
            let mut lists = Vec::new();
            let mut edge_count = 0;
            let mut scratch_bytes = 0;
            while lists.len() < nodes.len() {
                let edge_range = locator.get_edge_range(nodes, lists.len());
                let list_bytes = edge_range.len() * edge_bytes + SEGMENT_BYTES;
                if scratch_bytes + list_bytes > read_bytes && !lists.is_empty() {
                    break;
                }
                scratch_bytes += list_bytes;
                edge_count += edge_range.len();
                lists.push(edge_range);
            }
            nodes = &nodes[lists.len()..];

            let _reservation = storage.scratch_pool.reserve(scratch_bytes as u64)?;
            let word_counts = item_sizes.map(|item_bytes| (edge_count * item_bytes).div_ceil(8));
            let word_count: usize = word_counts.iter().sum();
            let mut mapped;
            let mut allocated;
            let mut words: &mut [u64] = if word_count * 8 > MAX_HEAP_BUFFER_BYTES {
                mapped = Arena::new(word_count)?;
                &mut mapped
            } else {
                allocated = vec![0; word_count];
                &mut allocated
            };
            let mut bytes: [&[u8]; 5] = [&[]; 5];
            for (index, table) in tables.iter().enumerate() {
                let Some(table) = *table else { continue };
                let buffer = words.split_off_mut(..word_counts[index]).expect("the lengths add up");
                self.read_ranges(
                    storage,
                    table,
                    &lists,
                    table == sources_table,
                    read_ahead,
                    cast_slice_mut(buffer),
                )?;
                bytes[index] = cast_slice(buffer);
            }
            self.check_sources(
                edge_type,
                cast_list::<T>(slice_edges(bytes, item_sizes, &(0..edge_count))).sources,
            )?;
            let mut end = 0;
            for edge_range in lists {
                end += edge_range.len();
                if !visit(
                    edge_range.start,
                    &cast_list(slice_edges(bytes, item_sizes, &(end - edge_range.len()..end))),
                ) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Concatenates the items of `table` in each of `ranges` into `output`. If `is_counted` is
    /// true, the read is recorded in the metrics and reported to the cache policy.
    pub(super) fn read_ranges(
        &self,
        storage: &TieredStorage,
        table: usize,
        ranges: &[Range<usize>],
        is_counted: bool,
        read_ahead: Option<&ReadAheadBuffer>,
        output: &mut [u8],
    ) -> Result<()> {
        let items_per_page = storage.layout().tables[table].items_per_page;
        let max_segment_count = storage.scratch_pool.read_bytes / SEGMENT_BYTES;
        let counters = is_counted.then_some(&self.metrics.lists);
        // A segment is `[first_item, length, output_offset]`, and lies within one page.
        let mut read_segments = |segments: &[[usize; 3]]| {
            let ranges = ItemRanges {
                count: segments.len(),
                get_item: |index| segments[index][0],
                get_length: |index| segments[index][1],
                get_output_index: |index| segments[index][2],
            };
            storage.read_items(table, ranges, read_ahead, counters, output)
        };
        let mut segments = Vec::new();
        let mut output_offset = 0;
        for mut range in ranges.iter().cloned() {
            while !range.is_empty() {
                if segments.len() == max_segment_count {
                    read_segments(&segments)?;
                    segments.clear();
                }
                let length = range.len().min(items_per_page - range.start % items_per_page);
                segments.push([range.start, length, output_offset]);
                range.start += length;
                output_offset += length;
            }
        }
        read_segments(&segments)
    }

    /// Checks the range of `sources` read from disk. Resident lists are checked when loaded.
    pub(super) fn check_sources<T: Pod + Into<u64>>(
        &self,
        edge_type: EdgeTypeId,
        sources: &[T],
    ) -> Result<()> {
        let schema = self.manifest.schema();
        let node_count = schema.node_types[schema.edge_types[edge_type].source].node_count();
        match sources
            .iter()
            .map(|&source| source.into())
            .max()
            .filter(|&source| source >= node_count)
        {
            Some(source) => Err(Error::BadRequest(format!(
                "an edge has source node {source}, but its node type has {node_count} nodes\n  help: run `bpb verify`"
            ))),
            None => Ok(()),
        }
    }

    /// Returns the items of `table` at the edge positions `edges`, reinterpreted as `T`.
    pub(super) fn gather_edge_items<T: Pod>(
        &self,
        table: usize,
        edges: &[u64],
        read_ahead: Option<&ReadAheadBuffer>,
    ) -> Result<Vec<T>> {
        let mut items =
            vec![T::zeroed(); edges.len() * self.index.tables[table].item_bytes / size_of::<T>()];
        let indices = ItemIndices {
            count: edges.len(),
            get_item: |index| edges[index] as usize,
            get_output_index: |index| index,
        };
        self.read_items(
            table,
            indices,
            read_ahead,
            Some(&self.metrics.lists),
            cast_slice_mut(&mut items),
        )?;
        Ok(items)
    }

    /// Appends the attributes of the edges at positions `edges` to `output`, packed by `layout`.
    pub(super) fn append_edge_attributes(
        &self,
        edge_type: EdgeTypeId,
        edges: &[u64],
        layout: &EdgeAttributeLayout,
        read_ahead: Option<&ReadAheadBuffer>,
        output: &mut Vec<u64>,
    ) -> Result<()> {
        let (word_offsets, stride) = layout;
        let first_word = output.len();
        let type_bits = u64::from(edge_type.0) << EdgeAttributeSet::ID_BITS;
        output.resize(first_word + edges.len() * stride, type_bits);
        for &(role, word_offset) in word_offsets {
            let Some(table) = self.index.find_edge_table(edge_type, role) else { continue };
            let item_bytes = self.index.tables[table].item_bytes;
            let edge_attributes = output[first_word..].chunks_exact_mut(*stride);
            let type_bits = if role == Role::Id { type_bits } else { 0 };
            let mask =
                if role == Role::Id { (1 << EdgeAttributeSet::ID_BITS) - 1 } else { u64::MAX };
            match item_bytes {
                4 => {
                    for (words, item) in edge_attributes
                        .zip(self.gather_edge_items::<u32>(table, edges, read_ahead)?)
                    {
                        words[word_offset] = type_bits | u64::from(item);
                    }
                }
                8 => {
                    for (words, item) in edge_attributes
                        .zip(self.gather_edge_items::<u64>(table, edges, read_ahead)?)
                    {
                        words[word_offset] = type_bits | item & mask;
                    }
                }
                _ => {
                    for (words, row) in edge_attributes.zip(
                        self.gather_edge_items::<u8>(table, edges, read_ahead)?
                            .chunks_exact(item_bytes),
                    ) {
                        cast_slice_mut(&mut words[word_offset..])[..item_bytes]
                            .copy_from_slice(row);
                    }
                }
            }
        }
        Ok(())
    }
}
