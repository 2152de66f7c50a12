//! Reading and scanning the node columns of a shard.

use std::ops::Range;

use bpb_core::Result;
use bpb_wire::{ColumnId, NodeId};

use super::{ItemIndices, MAX_ITEMS_PER_PASS};
use crate::FeatureSource;
use crate::storage::{ReadAheadBuffer, Shard, Tables, TieredStorage};

/// The locations of the rows of some requested nodes.
#[derive(Default)]
pub(crate) struct RowLocations {
    /// The table rows of the nodes that are available locally.
    pub rows: Vec<usize>,
    /// For each of `rows`, the position of its node in the request.
    pub positions: Vec<u32>,
    /// The number of `rows` that are boundary replicas.
    pub replica_count: usize,
    /// The positions of the nodes whose rows must be fetched from peers.
    pub remote_positions: Vec<u32>,
    /// The pages of the replicas that are in `remote_positions` because they are not cached.
    pub skipped_replica_pages: Vec<u32>,
}

impl FeatureSource for Shard {
    type ReadContext<'a> = Option<&'a ReadAheadBuffer>;

    fn gather_rows(
        &self,
        column: ColumnId,
        nodes: &[NodeId],
        read_ahead: Option<&ReadAheadBuffer>,
        output: &mut [u8],
    ) -> Result<()> {
        let table = self.index.get_column_table(column);
        let counters = Some(&self.metrics.rows);
        let first_row = self.index.get_node_ranges(table).rows.start;
        let count = nodes.len();
        let get_output_index = |index| index;
        if self.is_complete() {
            let get_item = |index: usize| nodes[index].0 as usize - first_row;
            let indices = ItemIndices { count, get_item, get_output_index };
            return self.read_items(table, indices, read_ahead, counters, output);
        }
        let get_item = |index: usize| self.index.get_row(nodes[index]) - first_row;
        let indices = ItemIndices { count, get_item, get_output_index };
        self.read_items(table, indices, read_ahead, counters, output)
    }

    fn read_texts(&self, column: ColumnId, nodes: &[NodeId]) -> Result<Vec<String>> {
        let table = self.index.get_column_table(column);
        let ranges = Vec::from_iter(self.locate_texts(column, nodes));
        let decode = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        match &self.tables {
            Tables::Resident(tables) => {
                Ok(ranges.into_iter().map(|range| decode(&tables[table][range])).collect())
            }
            Tables::Tiered(storage) => {
                let mut bytes = vec![0; ranges.iter().map(Range::len).sum()];
                self.read_ranges(storage, table, &ranges, false, None, &mut bytes)?;
                let mut remaining = &bytes[..];
                let values = ranges.iter().map(|range| remaining.split_off(..range.len()));
                Ok(values.map(Option::unwrap_or_default).map(decode).collect())
            }
        }
    }

    fn find_nodes(
        &self,
        partitions: &[usize],
        column: ColumnId,
        value: &[u8],
    ) -> Result<Vec<NodeId>> {
        let is_requested = |&node: &NodeId| {
            partitions.binary_search(&self.index.node_map.get_partition(node)).is_ok()
        };
        let mut found = Vec::new();
        for nodes in self.find_in_chunks(column, value, MAX_ITEMS_PER_PASS) {
            found.extend(nodes?.into_iter().filter(is_requested));
        }
        Ok(found)
    }
}

impl Shard {
    /// Classifies the rows of `nodes` in `column` as local or remote. If `cached_replicas_only` is
    /// true, replicas that are not in DRAM are classified as remote.
    pub(crate) fn locate_rows(
        &self,
        column: ColumnId,
        nodes: &[NodeId],
        cached_replicas_only: bool,
    ) -> RowLocations {
        let index = &self.index;
        let table = self.index.get_column_table(column);
        let node_ranges = index.get_node_ranges(table);
        let is_replicated = index.tables[table].item_count > index.tables[table].local_item_count;
        let cache = self
            .tiered_storage()
            .filter(|_| cached_replicas_only)
            .map(|storage| (storage.layout().tables[table], storage.view_cache()));
        let rows = Vec::with_capacity(nodes.len());
        let positions = Vec::with_capacity(nodes.len());
        let mut locations = RowLocations { rows, positions, ..RowLocations::default() };
        for (position, &node) in (0..).zip(nodes) {
            let find_replica_row = || {
                let row = node_ranges.rows.len()
                    + index.replica_rows.get_rank(node).filter(|_| is_replicated)?
                    - node_ranges.replica_rows.start;
                if let Some((table_layout, _)) = cache.as_ref().filter(|(table_layout, view)| {
                    view.get(table_layout.locate_item(row).0).is_none()
                }) {
                    locations.skipped_replica_pages.push(table_layout.locate_item(row).0);
                    return None;
                }
                locations.replica_count += 1;
                Some(row)
            };
            match index
                .find_row(node)
                .map(|row| row - node_ranges.rows.start)
                .or_else(find_replica_row)
            {
                Some(row) => {
                    locations.rows.push(row);
                    locations.positions.push(position);
                }
                None => locations.remote_positions.push(position),
            }
        }
        locations
    }

    /// Copies the local rows of `locations` to their positions in `output`.
    pub(crate) fn gather_located_rows(
        &self,
        column: ColumnId,
        locations: &RowLocations,
        read_ahead: Option<&ReadAheadBuffer>,
        output: &mut [u8],
    ) -> Result<()> {
        if let Some(storage) =
            self.tiered_storage().filter(|_| !locations.skipped_replica_pages.is_empty())
        {
            storage.record_accesses(locations.skipped_replica_pages.clone());
        }
        let indices = ItemIndices {
            count: locations.rows.len(),
            get_item: |index| locations.rows[index],
            get_output_index: |index| locations.positions[index] as usize,
        };
        self.read_items(
            self.index.get_column_table(column),
            indices,
            read_ahead,
            Some(&self.metrics.rows),
            output,
        )
    }

    /// Returns the mean seconds to read a row of `column` from disk, once that has been measured.
    pub(crate) fn get_mean_miss_seconds(&self, column: ColumnId) -> Option<f64> {
        self.tiered_storage()?.get_mean_miss_seconds(self.index.get_column_table(column))
    }

    /// Returns the pages of `rows` in `column` that are not cached.
    pub(crate) fn list_uncached_row_pages(
        &self,
        storage: &TieredStorage,
        column: ColumnId,
        rows: &[usize],
    ) -> Vec<u32> {
        let table = storage.layout().tables[self.index.get_column_table(column)];
        storage.filter_uncached(&Vec::from_iter(rows.iter().map(|&row| table.locate_item(row).0)))
    }

    /// Returns the items of `rows` in `table`, without recording them as accesses.
    fn read_row_range(
        &self,
        table: usize,
        rows: Range<usize>,
    ) -> Result<std::borrow::Cow<'_, [u8]>> {
        let item_bytes = self.index.tables[table].item_bytes;
        let items = self.index.get_offsets(table).map_or(rows.clone(), |offsets| {
            offsets[rows.start] as usize..offsets[rows.end] as usize
        });
        let bytes = items.start * item_bytes..items.end * item_bytes;
        Ok(match &self.tables {
            Tables::Resident(tables) => tables[table][bytes].into(),
            Tables::Tiered(storage) => storage.read_uncached(table, bytes)?.into(),
        })
    }

    /// Returns the byte range of each of `nodes` in the table of a text column.
    fn locate_texts(
        &self,
        column: ColumnId,
        nodes: &[NodeId],
    ) -> impl Iterator<Item = Range<usize>> {
        let table = self.index.get_column_table(column);
        let offsets = self.index.get_offsets(table).expect("text varies in length");
        let first_row = self.index.get_node_ranges(table).rows.start;
        let rows = nodes.iter().map(move |&node| self.index.get_row(node) - first_row);
        rows.map(|row| offsets[row] as usize..offsets[row + 1] as usize)
    }

    /// Returns the total length in bytes of the values that `nodes` have in a text column.
    pub(crate) fn count_text_bytes(&self, column: ColumnId, nodes: &[NodeId]) -> u64 {
        self.locate_texts(column, nodes).map(|range| range.len() as u64).sum()
    }

    /// Scans `column` for `value`, and yields the matching nodes of each chunk of rows, ascending.
    /// A chunk's values, and its matches, each take at most about `chunk_bytes`.
    pub(crate) fn find_in_chunks<'a>(
        &'a self,
        column: ColumnId,
        value: &'a [u8],
        chunk_bytes: usize,
    ) -> impl Iterator<Item = Result<Vec<NodeId>>> + Send + 'a {
        let table = self.index.get_column_table(column);
        let node_ranges = self.index.get_node_ranges(table);
        let offsets = self.index.get_offsets(table);
        let item_bytes = self.index.tables[table].item_bytes;
        let get_offset =
            move |row: usize| offsets.map_or(row * item_bytes, |offsets| offsets[row] as usize);
        let mut ids = node_ranges.id_ranges.iter().cloned().flatten();
        let mut first_row = 0;
        std::iter::from_fn(move || {
            let mut count =
                (node_ranges.rows.len() - first_row).min(chunk_bytes.div_ceil(size_of::<NodeId>()));
            let base = get_offset(first_row);
            while count > 1 && get_offset(first_row + count) - base > chunk_bytes {
                count /= 2;
            }
            let rows = first_row..first_row + count;
            first_row = rows.end;
            (count > 0).then(|| {
                let bytes = self.read_row_range(table, rows.clone())?;
                let is_match = |&(row, _): &(usize, u64)| {
                    bytes[get_offset(row) - base..get_offset(row + 1) - base] == *value
                };
                Ok(rows.zip(ids.by_ref()).filter(is_match).map(|(_, id)| NodeId(id)).collect())
            })
        })
    }
}
