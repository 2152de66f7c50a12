//! Tiered storage for tables that exceed their memory budget. The highest-priority pages are cached
//! in DRAM, and the others are read from disk on demand.

mod cache;
mod disk;
mod migration;
mod open;
mod pages;
mod policy;
mod read_ahead;
mod scratch;
mod warm_state;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bpb_core::Result;
use crossbeam_channel::Sender;
use parking_lot::Mutex;

use cache::PageCache;
use disk::Disk;
use migration::MigratorMessage;
pub(crate) use open::TieredStorageBuilder;
pub use pages::PageLayout;
pub use policy::{CachePolicy, InitialCacheState};
use read_ahead::BufferPool;
pub(crate) use read_ahead::ReadAheadBuffer;
use scratch::ScratchPool;

use crate::memory_pool::MemoryReservation;
use crate::metrics::{Metrics, ReadCounters};

/// Number of items by which software prefetches precede the copy.
const PREFETCH_DISTANCE: usize = 16;
const SAVE_TIMEOUT: Duration = Duration::from_secs(10);
/// Weight, in misses, of the prior that a miss costs the same in every table.
const PRIOR_MISS_COUNT: f32 = 100_000.0;

/// The disk behind the cache, addressed in pages.
struct BackingStore {
    layout: PageLayout,
    disk: Disk,
    /// For each table, the total seconds spent on misses and the number of missed pages.
    miss_stats: Mutex<Vec<(f64, f64)>>,
    metrics: Arc<Metrics>,
}

impl BackingStore {
    /// Reads `pages`, which must be sorted, into `output`, at `page_bytes` per page. Returns the
    /// elapsed seconds and the page count of each table.
    fn read_pages(&self, mut pages: &[u32], mut output: &mut [u8]) -> Result<Vec<(f64, usize)>> {
        let page_bytes = self.layout.page_bytes;
        self.metrics.disk_pages.inc_by(pages.len() as u64);
        let read_table = |(index, table): (usize, &pages::TablePages)| {
            let count = pages.partition_point(|&page| (page as usize) < table.page_range().end);
            let table_pages = pages.split_off(..count).unwrap_or_default();
            let output = output.split_off_mut(..count * page_bytes).unwrap_or_default();
            let started = Instant::now();
            if count > 0 {
                self.disk.read_ranges(
                    index,
                    table_pages.iter().enumerate().map(|(index_in_table, &page)| {
                        (table.get_byte_range(page), index_in_table * page_bytes)
                    }),
                    output,
                )?;
            }
            Ok((started.elapsed().as_secs_f64(), count))
        };
        self.layout.tables.iter().enumerate().map(read_table).collect()
    }

    fn record_misses(&self, table: usize, seconds: f64, count: usize) {
        let total = &mut self.miss_stats.lock()[table];
        *total = (total.0 + seconds, total.1 + count as f64);
    }

    /// Returns each table's mean miss time divided by the mean over all tables, within 0.25 to 4.
    fn compute_relative_miss_costs(&self) -> Vec<f32> {
        let misses = self.miss_stats.lock();
        let (seconds, count) =
            misses.iter().fold((0.0, 0.0), |sum, table| (sum.0 + table.0, sum.1 + table.1));
        let get_relative_cost = |&(table_seconds, table_count): &(f64, f64)| {
            let normalized_count =
                if seconds > 0.0 { (table_seconds / seconds * count) as f32 } else { 0.0 };
            ((normalized_count + PRIOR_MISS_COUNT) / (table_count as f32 + PRIOR_MISS_COUNT))
                .clamp(0.25, 4.0)
        };
        misses.iter().map(get_relative_cost).collect()
    }
}

/// The item ranges of one [`TieredStorage::read_items`] call, as functions of an index below
/// `count`. Each range must lie within one page.
pub(crate) struct ItemRanges<I: Fn(usize) -> usize, L: Fn(usize) -> usize, O: Fn(usize) -> usize> {
    /// The number of ranges.
    pub count: usize,
    /// Returns the index of a range's first item in the table.
    pub get_item: I,
    /// Returns the number of items in a range.
    pub get_length: L,
    /// Returns the index of a range's first item in the output.
    pub get_output_index: O,
}

/// A shard's tables as a DRAM cache over the dataset's files.
pub(crate) struct TieredStorage {
    backing_store: Arc<BackingStore>,
    cache: Arc<PageCache>,
    /// The channel to the migration thread. It is `None` if there is no cache.
    migrator: Option<Sender<MigratorMessage>>,
    /// Buffers for the pages that prefetch windows read ahead.
    pub buffer_pool: BufferPool,
    /// Memory for reads of complete adjacency lists.
    pub scratch_pool: ScratchPool,
    /// The memory budget for the subgraphs of all prefetch windows.
    pub subgraph_bytes: u64,
    /// For each table, the number of items that precede its boundary replicas.
    local_item_counts: Vec<usize>,
    /// A one-line summary of the start mode, the policy and the I/O backend, for reports.
    pub description: String,
    _reservations: Vec<MemoryReservation>,
}

impl TieredStorage {
    /// Returns the mapping from table items to pages.
    pub fn layout(&self) -> &PageLayout {
        &self.backing_store.layout
    }

    /// Copies `ranges` of `table` to `output`, from the cache, then `read_ahead`, then the disk.
    ///
    /// If `counters` is `Some`, the read is recorded in them and reported to the cache policy.
    pub fn read_items(
        &self,
        table: usize,
        ranges: ItemRanges<
            impl Fn(usize) -> usize,
            impl Fn(usize) -> usize,
            impl Fn(usize) -> usize,
        >,
        read_ahead: Option<&ReadAheadBuffer>,
        counters: Option<&ReadCounters>,
        output: &mut [u8],
    ) -> Result<()> {
        let ItemRanges { count, get_item, get_length, get_output_index } = ranges;
        let table_layout = self.layout().tables[table];
        let item_bytes = table_layout.item_bytes;
        let mut copy_range = |index: usize, bytes: &[u8]| match &mut output
            [get_output_index(index) * item_bytes..][..get_length(index) * item_bytes]
        {
            // A constant length avoids a `memcpy` call for each 4-byte neighbor id.
            output @ [_, _, _, _] => output.copy_from_slice(&bytes[..4]),
            output => output.copy_from_slice(&bytes[..output.len()]),
        };
        let (mut pages, offsets): (Vec<u32>, Vec<u32>) = (0..count)
            .map(|index| table_layout.locate_item(get_item(index)))
            .map(|(page, offset)| (page, offset as u32))
            .unzip();

        let view = self.cache.view();
        let mut misses = Vec::new();
        for (index, (&page, &offset)) in pages.iter().zip(&offsets).enumerate() {
            if let Some(&upcoming_page) = pages.get(index + 2 * PREFETCH_DISTANCE) {
                view.prefetch_entry(upcoming_page);
                view.prefetch_bytes(
                    pages[index + PREFETCH_DISTANCE],
                    offsets[index + PREFETCH_DISTANCE] as usize,
                    get_length(index + PREFETCH_DISTANCE) * item_bytes,
                );
            }
            match view.get(page) {
                Some(bytes) => copy_range(index, &bytes[offset as usize..]),
                None => misses.push((get_item(index), index)),
            }
        }
        drop(view);

        misses.sort_unstable();
        let count_items = |misses: &[(usize, usize)]| {
            misses.iter().map(|&(_, index)| get_length(index)).sum::<usize>()
        };
        let missed_item_count = count_items(&misses);
        let missed_replica_count = count_items(
            &misses[misses.partition_point(|&(item, _)| item < self.local_item_counts[table])..],
        );
        if let Some(mut read_ahead) = read_ahead.map(ReadAheadBuffer::view) {
            misses.retain(|&(_, index)| {
                read_ahead
                    .get(pages[index])
                    .map(|bytes| copy_range(index, &bytes[offsets[index] as usize..]))
                    .is_none()
            });
        }
        let started = Instant::now();
        if !misses.is_empty() {
            let byte_ranges = misses.iter().map(|&(item, index)| {
                (
                    item * item_bytes..(item + get_length(index)) * item_bytes,
                    get_output_index(index) * item_bytes,
                )
            });
            self.backing_store.disk.read_ranges(table, byte_ranges, output)?;
        }

        if let Some(counters) = counters {
            let disk_page_count = misses.chunk_by(|a, b| pages[a.1] == pages[b.1]).count();
            self.backing_store.record_misses(
                table,
                started.elapsed().as_secs_f64(),
                disk_page_count,
            );
            self.backing_store.metrics.disk_pages.inc_by(disk_page_count as u64);
            counters
                .dram
                .inc_by(((0..count).map(&get_length).sum::<usize>() - missed_item_count) as u64);
            counters.window.inc_by((missed_item_count - count_items(&misses)) as u64);
            counters.disk.inc_by(count_items(&misses) as u64);
            counters.cold_replicas.inc_by(missed_replica_count as u64);
            pages.dedup();
            pages.shrink_to_fit();
            self.record_accesses(pages);
        }
        Ok(())
    }

    /// Reads the range `bytes` of `table` from disk, bypassing the cache.
    pub fn read_uncached(&self, table: usize, bytes: std::ops::Range<usize>) -> Result<Vec<u8>> {
        let mut output = vec![0; bytes.len()];
        self.backing_store.disk.read_ranges(table, [(bytes, 0)].into_iter(), &mut output)?;
        Ok(output)
    }

    /// Returns those of `pages` that are not in the cache.
    pub fn filter_uncached(&self, pages: &[u32]) -> Vec<u32> {
        let view = self.cache.view();
        let is_uncached = |&(index, &page): &(usize, &u32)| {
            view.prefetch_entry(pages.get(index + 2 * PREFETCH_DISTANCE).copied().unwrap_or(page));
            view.get(page).is_none()
        };
        pages.iter().enumerate().filter(is_uncached).map(|(_, &page)| page).collect()
    }

    /// Calls [`BufferPool::read_ahead`] with this storage's backing store.
    pub fn read_ahead(
        &self,
        pages_by_step: &[Vec<u32>],
        max_pages: usize,
    ) -> Result<(ReadAheadBuffer, usize)> {
        self.buffer_pool.read_ahead(&self.backing_store, pages_by_step, max_pages)
    }

    /// Reports the `pages` of one read to the cache policy. Access counts are only hints, so they
    /// are dropped when the migration thread's queue is full.
    pub fn record_accesses(&self, pages: Vec<u32>) {
        let _ = self
            .migrator
            .as_ref()
            .map(|migrator| migrator.try_send(MigratorMessage::Accessed(pages)));
    }

    /// Returns a read guard on the cache. Eviction blocks until it is dropped.
    pub fn view_cache(&self) -> cache::CacheView<'_> {
        self.cache.view()
    }

    /// Returns the mean seconds per missed page of `table`, or `None` before enough misses.
    pub fn get_mean_miss_seconds(&self, table: usize) -> Option<f64> {
        let (seconds, count) = self.backing_store.miss_stats.lock()[table];
        (count > f64::from(PRIOR_MISS_COUNT) / 10.0).then(|| seconds / count)
    }

    /// Saves the cache's priorities and resident set, if a state directory is configured.
    pub fn save_warm_state(&self) {
        let (ack_sender, ack_receiver) = crossbeam_channel::bounded(1);
        if self.migrator.as_ref().is_some_and(|migrator| {
            migrator.send_timeout(MigratorMessage::Save(ack_sender), SAVE_TIMEOUT).is_ok()
        }) {
            let _ = ack_receiver.recv_timeout(SAVE_TIMEOUT);
        }
    }
}
