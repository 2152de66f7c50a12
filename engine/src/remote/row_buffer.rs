//! A buffer of rows fetched from other stores, shared by all loaders of a process.
//!
//! In a store, a row stays while a prefetch window pins it, so a row that consecutive windows need
//! is fetched once. In a client, the buffer is a FIFO cache.

use std::collections::VecDeque;
use std::sync::Arc;

use bpb_core::Result;
use bpb_core::memory::{Arena, prefetch_row};
use bpb_net::Payload;
use bpb_wire::{ColumnId, NodeId, Schema};
use hashbrown::HashMap;
use parking_lot::{RwLock, RwLockWriteGuard};

/// The metadata of a row: its entry in a hash map that may be half empty, its [`Slot`], and its
/// entries in the eviction queue and in two pin guards.
const ENTRY_BYTES: u64 = 64;
/// Rows that are looked up before any is copied, so that the copies can be prefetched.
const CHUNK_ROWS: usize = 4096;
const PREFETCH_DISTANCE: usize = 16;

/// The fetched remote rows of all node columns.
pub(crate) struct RemoteRowBuffer {
    /// One buffer for each node column.
    columns: Vec<RwLock<ColumnBuffer>>,
    /// The maximum number of rows of each column.
    pub capacity: usize,
    /// Whether unpinned rows are retained until their slots are needed.
    pub is_cache: bool,
}

struct ColumnBuffer {
    rows: Arena<u8>,
    row_bytes: usize,
    slot_by_node: HashMap<NodeId, u32>,
    slots: Vec<Slot>,
    free_slots: Vec<u32>,
    /// The slots that were unpinned, oldest first. Some may have been pinned again since.
    eviction_queue: VecDeque<u32>,
    pinned_count: usize,
}

struct Slot {
    node: NodeId,
    pin_count: u32,
    is_queued: bool,
}

/// Pins some rows of one column in a [`RemoteRowBuffer`] until it is dropped.
pub(crate) struct RowPinGuard {
    row_buffer: Arc<RemoteRowBuffer>,
    column: ColumnId,
    slots: Vec<u32>,
}

impl RemoteRowBuffer {
    /// Returns the memory for one node of each type. Metadata is counted once per type, because
    /// batches seldom read more than one wide column.
    pub fn compute_bytes_per_node(schema: &Schema) -> u64 {
        schema.node_columns().map(|(.., column)| column.row_bytes() as u64).sum::<u64>()
            + ENTRY_BYTES * schema.node_types.len() as u64
    }

    /// Creates a buffer for `capacity` rows per column. Memory becomes resident as rows arrive.
    pub fn new(schema: &Schema, capacity: usize, is_cache: bool) -> Result<Self> {
        let create_buffer = |row_bytes: usize| {
            Ok(RwLock::new(ColumnBuffer {
                rows: Arena::new(capacity * row_bytes)?,
                row_bytes,
                slot_by_node: HashMap::new(),
                slots: Vec::new(),
                free_slots: Vec::new(),
                eviction_queue: VecDeque::new(),
                pinned_count: 0,
            }))
        };
        let columns = schema
            .node_columns()
            .map(|(.., column)| create_buffer(column.row_bytes()))
            .collect::<Result<_>>()?;
        Ok(Self { columns, capacity, is_cache })
    }

    fn lock_column(&self, column: ColumnId) -> RwLockWriteGuard<'_, ColumnBuffer> {
        self.columns[column.0 as usize].write()
    }

    /// For each `p` of `positions`, copies the row of `nodes[p]` to row `p` of `output` if it is
    /// buffered. Only the missing positions remain in `positions`.
    pub fn gather_rows(
        &self,
        column: ColumnId,
        nodes: &[NodeId],
        positions: &mut Vec<u32>,
        output: &mut [u8],
    ) {
        let mut missing = Vec::new();
        let mut found = Vec::new();
        for positions in positions.chunks(CHUNK_ROWS) {
            let buffer = self.columns[column.0 as usize].read();
            let row_bytes = buffer.row_bytes;
            found.clear();
            for &position in positions {
                match buffer.slot_by_node.get(&nodes[position as usize]) {
                    Some(&slot) => {
                        found.push((slot as usize * row_bytes, position as usize * row_bytes))
                    }
                    None => missing.push(position),
                }
            }
            for (index, &(source_offset, output_offset)) in found.iter().enumerate() {
                if let Some(&(upcoming_offset, _)) = found.get(index + PREFETCH_DISTANCE) {
                    prefetch_row(&buffer.rows, upcoming_offset, row_bytes);
                }
                output[output_offset..][..row_bytes]
                    .copy_from_slice(&buffer.rows[source_offset..][..row_bytes]);
            }
        }
        *positions = missing;
    }

    /// Pins the buffered rows of `nodes`. Only the missing nodes remain in `nodes`.
    pub fn pin_rows(self: &Arc<Self>, column: ColumnId, nodes: &mut Vec<NodeId>) -> RowPinGuard {
        let mut buffer = self.lock_column(column);
        let mut slots = Vec::new();
        nodes.retain(|node| buffer.slot_by_node.get(node).map(|&slot| slots.push(slot)).is_none());
        for &slot in slots.iter() {
            buffer.pin_slot(slot);
        }
        RowPinGuard { row_buffer: self.clone(), column, slots }
    }

    /// Returns the number of pinned rows of `column`.
    pub fn count_pinned_rows(&self, column: ColumnId) -> usize {
        self.lock_column(column).pinned_count
    }

    /// Inserts `rows`, which has one row for each of `nodes`, until no slot is available. If
    /// `guard` is `Some`, it pins them.
    pub fn insert_rows(
        &self,
        column: ColumnId,
        nodes: impl Iterator<Item = NodeId>,
        rows: &Payload,
        mut guard: Option<&mut RowPinGuard>,
    ) {
        let buffer = &mut *self.lock_column(column);
        let row_bytes = buffer.row_bytes;
        let mut reader = rows.to_reader();
        for node in nodes {
            if buffer.slot_by_node.contains_key(&node) {
                reader.skip_bytes(row_bytes);
                continue;
            }
            let Some(slot) = buffer.allocate_slot(node, self.capacity) else { return };
            reader.copy_to(&mut buffer.rows[slot as usize * row_bytes..][..row_bytes]);
            buffer.pin_slot(slot);
            match &mut guard {
                Some(guard) => guard.slots.push(slot),
                None => buffer.unpin_slot(slot),
            }
        }
    }
}

impl ColumnBuffer {
    fn pin_slot(&mut self, slot: u32) {
        let pin_count = &mut self.slots[slot as usize].pin_count;
        self.pinned_count += usize::from(*pin_count == 0);
        *pin_count += 1;
    }

    fn unpin_slot(&mut self, slot: u32) {
        let Slot { pin_count, is_queued, .. } = &mut self.slots[slot as usize];
        *pin_count -= 1;
        if *pin_count == 0 {
            self.pinned_count -= 1;
            self.eviction_queue.extend((!std::mem::replace(is_queued, true)).then_some(slot));
        }
    }

    /// Evicts the oldest unpinned row, and returns its slot.
    fn evict_oldest(&mut self) -> Option<u32> {
        loop {
            let slot = self.eviction_queue.pop_front()?;
            let Slot { node, pin_count, is_queued } = &mut self.slots[slot as usize];
            *is_queued = false;
            if *pin_count == 0 {
                self.slot_by_node.remove(node);
                return Some(slot);
            }
        }
    }

    fn allocate_slot(&mut self, node: NodeId, capacity: usize) -> Option<u32> {
        if self.free_slots.is_empty() && self.slots.len() < capacity {
            self.free_slots.push(self.slots.len() as u32);
            self.slots.push(Slot { node, pin_count: 0, is_queued: false });
        }
        let slot = self.free_slots.pop().or_else(|| self.evict_oldest())?;
        self.slots[slot as usize].node = node;
        self.slot_by_node.insert(node, slot);
        Some(slot)
    }
}

impl Drop for RowPinGuard {
    fn drop(&mut self) {
        let buffer = &mut *self.row_buffer.lock_column(self.column);
        for &slot in self.slots.iter() {
            buffer.unpin_slot(slot);
        }
        while let Some(slot) = (!self.row_buffer.is_cache).then(|| buffer.evict_oldest()).flatten()
        {
            buffer.free_slots.push(slot);
        }
    }
}

#[cfg(test)]
mod tests {
    use bpb_wire::{Column, Dtype, NodeType, Role};

    use super::*;

    const COLUMN: ColumnId = ColumnId(0);

    fn create_row_buffer(is_cache: bool) -> Arc<RemoteRowBuffer> {
        let columns = vec![Column::new("x", Role::Features, Dtype::U8, 1)];
        let nodes = NodeType {
            name: "node".into(),
            partition_offsets: vec![0, 9],
            partition_split_counts: vec![],
            columns,
        };
        Arc::new(
            RemoteRowBuffer::new(
                &Schema {
                    partition_count: 1,
                    id_bytes: 4,
                    node_types: vec![nodes],
                    edge_types: vec![],
                },
                4,
                is_cache,
            )
            .unwrap(),
        )
    }

    fn create_payload(rows: &[u8]) -> Payload {
        rows.chunks(2).map(bytes::Bytes::copy_from_slice).collect()
    }

    /// Pins `ids`, fetching each missing row as its id. Returns the guard and the fetched ids.
    fn open_window(row_buffer: &Arc<RemoteRowBuffer>, ids: &[u8]) -> (RowPinGuard, Vec<u8>) {
        let mut nodes = Vec::from_iter(ids.iter().map(|&id| NodeId(id.into())));
        let mut guard = row_buffer.pin_rows(COLUMN, &mut nodes);
        let rows = Vec::from_iter(nodes.iter().map(|node| node.0 as u8));
        row_buffer.insert_rows(COLUMN, nodes.into_iter(), &create_payload(&rows), Some(&mut guard));
        (guard, rows)
    }

    fn list_buffered_ids(row_buffer: &RemoteRowBuffer) -> Vec<u8> {
        let mut rows = vec![0; 9];
        row_buffer.gather_rows(
            COLUMN,
            &Vec::from_iter((0..9).map(NodeId)),
            &mut (0..9).collect(),
            &mut rows,
        );
        rows.into_iter().filter(|&row| row > 0).collect()
    }

    #[test]
    fn rows_stay_only_while_pinned_and_never_exceed_capacity() {
        let row_buffer = create_row_buffer(false);
        let (first, _) = open_window(&row_buffer, &[1, 2, 3]);
        let (second, fetched) = open_window(&row_buffer, &[3, 4, 5]);
        assert_eq!((fetched, list_buffered_ids(&row_buffer)), (vec![4, 5], vec![1, 2, 3, 4]));
        drop(first);
        assert_eq!(list_buffered_ids(&row_buffer), [3, 4]);
        drop(second);
        assert_eq!(
            (list_buffered_ids(&row_buffer), row_buffer.count_pinned_rows(COLUMN)),
            (vec![], 0)
        );
    }

    #[test]
    fn rows_delivered_again_after_a_failover_are_skipped() {
        let row_buffer = create_row_buffer(true);
        row_buffer.insert_rows(COLUMN, (1..=3).map(NodeId), &create_payload(&[1, 2, 3]), None);
        row_buffer.insert_rows(COLUMN, (1..=4).map(NodeId), &create_payload(&[1, 2, 3, 4]), None);
        assert_eq!(list_buffered_ids(&row_buffer), [1, 2, 3, 4]);
    }

    #[test]
    fn cache_mode_evicts_oldest_rows_when_full() {
        let row_buffer = create_row_buffer(true);
        row_buffer.insert_rows(
            COLUMN,
            (1..=6).map(NodeId),
            &create_payload(&[1, 2, 3, 4, 5, 6]),
            None,
        );
        assert_eq!(list_buffered_ids(&row_buffer), [3, 4, 5, 6]);
    }
}
