//! The partitions and boundary replicas that this process stores.
//!
//! Reads run in separate passes with software prefetching, so that many CPU cache misses are in
//! flight at once.

mod adjacency;
mod features;
mod index;
mod sampling;

use std::sync::Arc;

use bpb_core::memory::{Arena, prefetch, prefetch_row};
use bpb_core::{Error, Result};
use bpb_format::Manifest;
use bpb_sampling::TopologySource;
use bpb_wire::NodeId;

pub(crate) use features::RowLocations;
pub(crate) use index::ShardIndex;
use index::read_concatenated;
pub(crate) use sampling::{Frontier, get_fanout_and_key, reads_full_lists, sample_edge_positions};

use crate::NodeMap;
use crate::memory_pool::MemoryReservation;
use crate::metrics::{Metrics, ReadCounters};
use crate::storage::tier::ItemRanges;
use crate::storage::{ReadAheadBuffer, ShardAssignment, TieredStorage};

const ROW_PREFETCH_DISTANCE: usize = 16;
const SCALAR_PREFETCH_DISTANCE: usize = 64;
/// Bounds the working memory of one pass.
const MAX_ITEMS_PER_PASS: usize = 1 << 20;

/// The local part of the graph.
///
/// Callers validate node ids and columns first: methods panic on invalid ones.
pub struct Shard {
    index: ShardIndex,
    tables: Tables,
    manifest: Arc<Manifest>,
    metrics: Arc<Metrics>,
    /// The reservations for the index and for the resident data.
    pub reservations: [MemoryReservation; 2],
}

/// The contents of a shard's tables.
pub(crate) enum Tables {
    /// Every table is in DRAM.
    Resident(Vec<Arena<u8>>),
    /// The tables are on disk, and some of their pages are cached in DRAM.
    Tiered(Box<TieredStorage>),
}

impl Tables {
    /// Reads every table of `index` into DRAM.
    pub fn load_resident(assignment: &ShardAssignment<'_>, index: &ShardIndex) -> Result<Self> {
        let &ShardAssignment { dataset, partitions, replicas, .. } = assignment;
        let tables = index
            .tables
            .iter()
            .map(|table| read_concatenated(dataset, partitions, replicas, table.values, 0));
        tables.collect::<Result<_>>().map(Self::Resident)
    }
}

/// The items of one [`Shard::read_items`] call, as functions of an index below `count`.
struct ItemIndices<I: Fn(usize) -> usize, O: Fn(usize) -> usize> {
    count: usize,
    /// Returns an item's index in the table.
    get_item: I,
    /// Returns an item's index in the output.
    get_output_index: O,
}

/// Copies scalar items. A constant `SIZE` avoids a `memcpy` call for each, so that many more loads
/// can be in flight.
fn copy_items<const SIZE: usize>(
    bytes: &[u8],
    indices: ItemIndices<impl Fn(usize) -> usize, impl Fn(usize) -> usize>,
    output: &mut [u8],
) {
    let ItemIndices { count, get_item, get_output_index } = indices;
    let items = bytes.as_chunks::<SIZE>().0;
    let output = output.as_chunks_mut::<SIZE>().0;
    for index in 0..count {
        prefetch(items, get_item((index + SCALAR_PREFETCH_DISTANCE).min(count - 1)));
        output[get_output_index(index)] = items[get_item(index)];
    }
}

impl Shard {
    /// Creates a shard from an `index` whose offsets are loaded. `reservations` cover the index and
    /// the resident data.
    pub(crate) fn new(
        index: ShardIndex,
        tables: Tables,
        manifest: Arc<Manifest>,
        metrics: Arc<Metrics>,
        reservations: [MemoryReservation; 2],
    ) -> Self {
        Self { index, tables, manifest, metrics, reservations }
    }

    /// Returns the dataset's manifest.
    pub(crate) fn manifest(&self) -> &Arc<Manifest> {
        &self.manifest
    }

    /// Returns the map from node ids to node types and partitions.
    pub(crate) fn node_map(&self) -> &NodeMap {
        &self.index.node_map
    }

    /// Fails unless all of `nodes` are in the shard's partitions.
    pub(crate) fn check_local_nodes(&self, nodes: &[NodeId]) -> Result<()> {
        self.validator().check_nodes(nodes)?;
        match nodes.iter().find(|&&node| !self.contains_node(node)) {
            Some(node) => {
                Err(Error::BadRequest(format!("node {} belongs to another store", node.0)))
            }
            None => Ok(()),
        }
    }

    /// Returns whether the shard contains every partition.
    pub(crate) fn is_complete(&self) -> bool {
        self.index.is_complete
    }

    /// Returns whether `node` is in one of the shard's partitions. Replicas do not count.
    pub(crate) fn contains_node(&self, node: NodeId) -> bool {
        self.index.find_row(node).is_some()
    }

    /// Returns whether `partition` is one of the shard's partitions.
    pub(crate) fn contains_partition(&self, partition: usize) -> bool {
        self.index.id_offsets[partition].is_some()
    }

    /// Returns the tiered storage, or `None` if all tables are resident in DRAM.
    pub(crate) fn tiered_storage(&self) -> Option<&TieredStorage> {
        if let Tables::Tiered(storage) = &self.tables { Some(storage) } else { None }
    }

    /// Like [`TieredStorage::read_items`], for single items of a resident or tiered table.
    fn read_items(
        &self,
        table: usize,
        indices: ItemIndices<impl Fn(usize) -> usize, impl Fn(usize) -> usize>,
        read_ahead: Option<&ReadAheadBuffer>,
        counters: Option<&ReadCounters>,
        output: &mut [u8],
    ) -> Result<()> {
        let count = indices.count;
        let (bytes, item_bytes) = match &self.tables {
            Tables::Resident(tables) => (&tables[table][..], self.index.tables[table].item_bytes),
            Tables::Tiered(storage) => {
                return (0..count).step_by(MAX_ITEMS_PER_PASS).try_for_each(|first| {
                    let ranges = ItemRanges {
                        count: MAX_ITEMS_PER_PASS.min(count - first),
                        get_item: |index| (indices.get_item)(first + index),
                        get_length: |_| 1,
                        get_output_index: |index| (indices.get_output_index)(first + index),
                    };
                    storage.read_items(table, ranges, read_ahead, counters, output)
                });
            }
        };
        match item_bytes {
            1 => copy_items::<1>(bytes, indices, output),
            4 => copy_items::<4>(bytes, indices, output),
            8 => copy_items::<8>(bytes, indices, output),
            _ => {
                let ItemIndices { get_item, get_output_index, .. } = indices;
                for index in 0..count {
                    prefetch_row(
                        bytes,
                        get_item((index + ROW_PREFETCH_DISTANCE).min(count - 1)) * item_bytes,
                        item_bytes,
                    );
                    output[get_output_index(index) * item_bytes..][..item_bytes]
                        .copy_from_slice(&bytes[get_item(index) * item_bytes..][..item_bytes]);
                }
            }
        }
        if let Some(counters) = counters {
            counters.dram.inc_by(count as u64);
        }
        Ok(())
    }
}
