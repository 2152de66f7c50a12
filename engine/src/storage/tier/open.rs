//! Dividing the memory budget of a [`TieredStorage`], and opening it.

use std::sync::Arc;

use bpb_core::{Error, Result};
use bpb_format::ArrayId;
use parking_lot::Mutex;

use super::cache::PageCache;
use super::disk::Disk;
use super::migration::Migrator;
use super::warm_state::WarmState;
use super::{BackingStore, BufferPool, InitialCacheState, PageLayout, ScratchPool, TieredStorage};
use crate::config::fingerprint::{format_list, format_option};
use crate::config::{PolicyKind, Settings, Workload};
use crate::memory_pool::{MemoryCategory, MemoryPool};
use crate::metrics::Metrics;
use crate::storage::ShardAssignment;

/// Fraction of the free memory that goes to prefetch windows. Their rows are read in disk order,
/// which saves more time than the same bytes of cache would.
const WINDOW_FRACTION: f64 = 0.35;
/// Fraction of the windows' memory that holds subgraphs. The rest holds read-ahead pages.
const SUBGRAPH_FRACTION: f64 = 0.3;
/// Number of reads whose accesses may be queued for the migration thread.
const ACCESS_QUEUE_CAPACITY: usize = 24;
const TRANSIENT_MEMORY_DIVISOR: u64 = 64;
const MAX_TRANSIENT_BYTES: u64 = 512 << 20;
const MIN_CACHE_BYTES: u64 = 1 << 20;

/// Returns the memory reserved for short-lived allocations: per-read metadata, queued accesses,
/// sled's pages, and what the allocator retains of them.
fn compute_transient_bytes(budget_bytes: u64) -> u64 {
    (budget_bytes / TRANSIENT_MEMORY_DIVISOR).min(MAX_TRANSIENT_BYTES)
}

/// Returns the fingerprint of the configuration that a warm state is valid for. The text is stored,
/// so any change to it makes every store start cold.
fn format_fingerprint(
    partitions: &[usize],
    layout: &PageLayout,
    workload: Option<&Workload>,
    policy: PolicyKind,
) -> String {
    let partitions = format_list(partitions);
    let layout = layout.format_fingerprint();
    let workload = format_option(workload.map(Workload::format_fingerprint));
    let policy = match policy {
        PolicyKind::Priority => "Priority",
        PolicyKind::Fifo => "Fifo",
        PolicyKind::Lru => "Lru",
    };
    format!("({partitions}, {layout}, {workload}, {policy})")
}

/// A [`TieredStorage`] that has been sized but not opened.
pub(crate) struct TieredStorageBuilder<'a> {
    /// The partitions and boundary replicas to serve.
    pub assignment: &'a ShardAssignment<'a>,
    /// For each table, its array and the number of its items that are not replicas.
    pub tables: Vec<(ArrayId, usize)>,
    /// The mapping from the items of `tables` to pages.
    pub layout: PageLayout,
    /// The engine's settings.
    pub settings: &'a Settings,
}

/// The memory that a [`TieredStorage`] needs besides its cache, windows and batches.
pub(crate) struct Overhead {
    /// Checksums and per-page metadata.
    pub index_bytes: u64,
    /// I/O buffers, the migration buffer and short-lived allocations.
    pub buffer_bytes: u64,
    migration_buffer_bytes: usize,
}

impl TieredStorageBuilder<'_> {
    /// Returns the total size of all tables.
    pub fn data_bytes(&self) -> u64 {
        self.layout.tables.iter().map(|table| (table.item_count * table.item_bytes) as u64).sum()
    }

    fn compute_overhead(&self, budget_bytes: u64) -> Overhead {
        let (disk_bytes, checksum_bytes) =
            Disk::compute_memory_bytes(budget_bytes, self.data_bytes());
        let migration_buffer_bytes =
            (disk_bytes as usize / 8).next_multiple_of(self.layout.page_bytes);
        // 4 bytes for the cache's page table, and 1 for the bit sets over pages.
        let metadata_bytes_per_page = 5 + self.settings.storage.policy.overhead_bytes().0;
        Overhead {
            index_bytes: checksum_bytes + (self.layout.page_count * metadata_bytes_per_page) as u64,
            buffer_bytes: disk_bytes
                + migration_buffer_bytes as u64
                + compute_transient_bytes(budget_bytes),
            migration_buffer_bytes,
        }
    }

    /// Returns the minimum memory needed under a budget of `budget_bytes`, excluding batches.
    pub fn compute_min_bytes(&self, budget_bytes: u64) -> u64 {
        let Overhead { index_bytes, buffer_bytes, .. } = self.compute_overhead(budget_bytes);
        index_bytes + buffer_bytes + MIN_CACHE_BYTES
    }

    /// Opens the warm state database, if a state directory is configured. Also returns the cache
    /// state that an earlier run saved with the same fingerprint, if any.
    pub fn load_warm_state(&self) -> (Option<WarmState>, Option<InitialCacheState>) {
        let Settings { workload, storage, state_directory, .. } = self.settings;
        let fingerprint = format_fingerprint(
            self.assignment.partitions,
            &self.layout,
            workload.as_ref(),
            storage.policy,
        );
        let opened = state_directory.as_ref().and_then(|directory| {
            WarmState::open(directory, fingerprint.into(), self.layout.page_count)
        });
        opened.map_or((None, None), |(warm_state, saved)| (Some(warm_state), saved))
    }

    /// Opens the files and fills the cache from `initial_state`. If that is `None`, there is no
    /// cache.
    pub fn open(
        self,
        initial_state: Option<InitialCacheState>,
        warm_state: Option<WarmState>,
        memory_pool: &Arc<MemoryPool>,
        metrics: &Arc<Metrics>,
    ) -> Result<TieredStorage> {
        let Overhead { index_bytes, buffer_bytes, migration_buffer_bytes } =
            self.compute_overhead(memory_pool.budget_bytes());
        let mut reservations = vec![
            memory_pool.reserve(MemoryCategory::Index, index_bytes)?,
            memory_pool.reserve(MemoryCategory::Buffers, buffer_bytes)?,
        ];
        let layout = self.layout;
        let options = &self.settings.storage;
        let slot_bytes = (layout.page_bytes + options.policy.overhead_bytes().1) as u64;
        // Windows never need more memory than the pages that do not fit in the cache.
        let uncached_bytes =
            (layout.page_count as u64 * slot_bytes).saturating_sub(memory_pool.max_cache_bytes());
        let window_bytes = initial_state.as_ref().map_or(0, |_| {
            ((memory_pool.max_cache_bytes() as f64 * WINDOW_FRACTION) as u64).min(uncached_bytes)
        });
        reservations.push(memory_pool.reserve(MemoryCategory::Window, window_bytes)?);
        let subgraph_bytes = (window_bytes as f64 * SUBGRAPH_FRACTION) as u64;
        let page_bytes = layout.page_bytes;

        let ShardAssignment { dataset, partitions, replicas, .. } = self.assignment;
        let open_files = |&(array, _): &(ArrayId, usize)| {
            let local_files =
                partitions.iter().map(|&partition| dataset.open_array(partition, array));
            local_files.chain(replicas.open_array(array).transpose()).collect()
        };
        let disk = Disk::open(
            self.tables.iter().map(open_files),
            options.io,
            memory_pool.budget_bytes(),
            metrics.clone(),
        )?;
        let description = format!(
            "in DRAM and on disk; {} start, {} policy, {} reads by {}",
            if initial_state
                .as_ref()
                .is_some_and(|initial_state| initial_state.resident_set.is_some())
            {
                "warm"
            } else {
                "cold"
            },
            options.policy.name(),
            if disk.is_direct { "direct" } else { "buffered" },
            disk.backend.name(),
        );
        let max_slots = initial_state.as_ref().map_or(0, |_| {
            layout.page_count.min((memory_pool.budget_bytes() / slot_bytes) as usize)
        });
        let (cache, writer) =
            PageCache::with_writer(layout.page_count, layout.page_bytes, max_slots)?;
        let backing_store = Arc::new(BackingStore {
            miss_stats: Mutex::new(vec![(0.0, 0.0); layout.tables.len()]),
            layout,
            disk,
            metrics: metrics.clone(),
        });

        let start_migrator = |initial_state: InitialCacheState| {
            let warm_state =
                warm_state.map(|warm_state| warm_state.with_batch_bytes(initial_state.batch_bytes));
            let mut migrator = Migrator {
                policy: options.policy.create_policy(
                    &backing_store.layout,
                    initial_state,
                    (memory_pool.max_cache_bytes() / slot_bytes) as usize,
                )?,
                backing_store: backing_store.clone(),
                cache: writer,
                warm_state,
                memory_pool: memory_pool.clone(),
                reservation: memory_pool.reserve(MemoryCategory::Cache, 0)?,
                slot_bytes,
                buffer: vec![0; migration_buffer_bytes],
                last_shrink_time: None,
            };
            migrator.fill_cache()?;
            let (sender, receiver) = crossbeam_channel::bounded(ACCESS_QUEUE_CAPACITY);
            let thread = std::thread::Builder::new().name("bpb-migration".into());
            thread
                .spawn(move || migrator.run(&receiver))
                .map_err(Error::system("start a thread"))?;
            Ok::<_, Error>(sender)
        };
        let migrator = initial_state.map(start_migrator).transpose()?;
        Ok(TieredStorage {
            backing_store,
            cache,
            migrator,
            buffer_pool: BufferPool::new(window_bytes - subgraph_bytes, page_bytes),
            scratch_pool: ScratchPool::new(
                memory_pool.clone(),
                compute_transient_bytes(memory_pool.budget_bytes()),
            ),
            subgraph_bytes,
            local_item_counts: self.tables.iter().map(|table| table.1).collect(),
            description,
            _reservations: reservations,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warm_state_fingerprint_matches_stored_text() {
        let layout = PageLayout::new(&[(4, 100), (400, 7)]).unwrap();
        let layout_text = "Units { unit_bytes: 400, tables: [\
            TableUnits { item_bytes: 4, items: 100, items_per_unit: 100, first: 0 }, \
            TableUnits { item_bytes: 400, items: 7, items_per_unit: 1, first: 1 }], count: 8 }";
        let workload = Workload::default();
        let workload_text = workload.format_fingerprint();
        assert_eq!(
            format_fingerprint(&[0, 2], &layout, Some(&workload), PolicyKind::Priority),
            format!("([0, 2], {layout_text}, Some({workload_text}), Priority)")
        );
        for (policy, policy_text) in [(PolicyKind::Fifo, "Fifo"), (PolicyKind::Lru, "Lru")] {
            assert_eq!(
                format_fingerprint(&[], &layout, None, policy),
                format!("([], {layout_text}, None, {policy_text})")
            );
        }
    }
}
