//! An engine's counters, exported to Prometheus and to `bpb inspect`.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use bpb_wire::{ReadCounts, StoreStats, TrafficStats};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::memory_pool::{MemoryCategory, MemoryPool};

type Labels = Vec<(&'static str, String)>;

/// Counters of the items that were served, by the tier that they were read from.
#[derive(Default)]
pub struct ReadCounters {
    /// Items that were in DRAM.
    pub dram: Counter,
    /// Items that were read ahead from disk for a prefetch window.
    pub window: Counter,
    /// Items that were read from disk on demand.
    pub disk: Counter,
    /// The subset of `window` and `disk` that was read from boundary replicas.
    pub cold_replicas: Counter,
}

/// The live counters behind [`TrafficStats`].
#[derive(Default)]
pub struct TrafficCounters {
    /// Rows accessed on remote nodes.
    pub remote_rows: Counter,
    /// Remote rows that were served by boundary replicas.
    pub replica_rows: Counter,
    /// Remote rows that were fetched from other stores.
    pub fetched_rows: Counter,
    /// Remote neighbor lists that were served by boundary replicas.
    pub replica_lists: Counter,
    /// Remote neighbor lists that other stores sampled.
    pub fetched_lists: Counter,
    /// Requests that were sent to other stores.
    pub requests: Counter,
    /// Requests that failed and were retried.
    pub retries: Counter,
    /// The size of the boundary replicas.
    pub replica_bytes: Gauge,
    /// Time spent fetching remote rows.
    pub fetching_seconds: Counter<f64, AtomicU64>,
}

/// All counters of one engine.
#[derive(Default)]
pub struct Metrics {
    /// Column rows that were served.
    pub rows: ReadCounters,
    /// Neighbor lists that were served, counted in edges.
    pub lists: ReadCounters,
    /// Accesses to other stores' data.
    pub traffic: TrafficCounters,
    /// Pages that were requested from disk.
    pub disk_pages: Counter,
    /// Disk reads that were issued, after merging.
    pub disk_requests: Counter,
    /// Bytes read from disk.
    pub disk_bytes: Counter,
    /// Time during which at least one disk read was in flight.
    pub disk_busy_seconds: Counter<f64, AtomicU64>,
    /// Groups of disk reads that failed.
    pub disk_errors: Counter,
    /// Disk reads that are currently in flight.
    pub queue_depth: Gauge,
    /// The latency of each group of disk reads.
    pub read_seconds: LatencyHistogram,
    /// Pages that were migrated into DRAM.
    pub admitted_pages: Counter,
    /// Pages that were evicted from DRAM.
    pub evicted_pages: Counter,
    batch_seconds: LatencyHistogram,
    /// This and `batch_microseconds` duplicate the histogram's totals, which cannot be read.
    batches: Counter,
    batch_microseconds: Counter,
}

/// A histogram of seconds, with exponential buckets from 0.1 ms to 13 s.
pub struct LatencyHistogram(pub Histogram);

impl Default for LatencyHistogram {
    fn default() -> Self {
        Self(Histogram::new(exponential_buckets(1e-4, 2.0, 18)))
    }
}

/// Returns the label of `category` in metrics and JSON reports, which is part of the public
/// interface.
fn get_category_label(category: MemoryCategory) -> &'static str {
    match category {
        MemoryCategory::Index => "index",
        MemoryCategory::Resident => "resident",
        MemoryCategory::Cache => "cache",
        MemoryCategory::Window => "window",
        MemoryCategory::Batches => "batches",
        MemoryCategory::Buffers => "buffers",
        MemoryCategory::Connections => "connections",
    }
}

fn collect_memory_usage(memory_pool: &MemoryPool) -> Vec<(String, u64)> {
    MemoryCategory::ALL
        .map(|category| (get_category_label(category).to_owned(), memory_pool.used_bytes(category)))
        .into()
}

impl Metrics {
    /// Records that building one batch took `duration`.
    pub fn record_batch(&self, duration: Duration) {
        self.batch_seconds.0.observe(duration.as_secs_f64());
        self.batches.inc();
        self.batch_microseconds.inc_by(duration.as_micros() as u64);
    }

    /// Returns a snapshot of the counters. `storage` describes where the data is stored.
    pub fn collect_stats(&self, memory_pool: &MemoryPool, storage: &str) -> StoreStats {
        let get_read_counts = |counters: &ReadCounters| ReadCounts {
            dram: counters.dram.get(),
            window: counters.window.get(),
            disk: counters.disk.get(),
        };
        StoreStats {
            storage: storage.to_owned(),
            rows: get_read_counts(&self.rows),
            lists: get_read_counts(&self.lists),
            traffic: TrafficStats {
                remote_rows: self.traffic.remote_rows.get(),
                replica_rows: self.traffic.replica_rows.get(),
                replica_rows_from_disk: self.rows.cold_replicas.get(),
                fetched_rows: self.traffic.fetched_rows.get(),
                replica_lists: self.traffic.replica_lists.get(),
                fetched_lists: self.traffic.fetched_lists.get(),
                requests: self.traffic.requests.get(),
                retries: self.traffic.retries.get(),
                replica_bytes: self.traffic.replica_bytes.get() as u64,
            },
            disk_units: self.disk_pages.get(),
            disk_requests: self.disk_requests.get(),
            disk_bytes: self.disk_bytes.get(),
            disk_busy_ms: (self.disk_busy_seconds.get() * 1e3) as u64,
            disk_errors: self.disk_errors.get(),
            queue_depth: self.queue_depth.get() as u64,
            migrations: self.admitted_pages.get(),
            batches: self.batches.get(),
            batch_ms: self.batch_microseconds.get() / 1000,
            dram_bytes: memory_pool.budget_bytes(),
            memory_bytes: collect_memory_usage(memory_pool),
        }
    }

    /// Encodes the counters and the memory usage in the OpenMetrics text format.
    pub fn encode_text(&self, memory_pool: &MemoryPool) -> String {
        let mut registry = Registry::with_prefix("bpb");
        let hits = Family::<Labels, Counter>::default();
        for (kind, counters) in [("rows", &self.rows), ("lists", &self.lists)] {
            for (tier, counter) in
                [("dram", &counters.dram), ("window", &counters.window), ("disk", &counters.disk)]
            {
                hits.get_or_create(&vec![("kind", kind.into()), ("tier", tier.into())])
                    .inc_by(counter.get());
            }
        }
        let memory = Family::<Labels, Gauge>::default();
        let budget = Gauge::<i64>::default();
        for (category, bytes) in collect_memory_usage(memory_pool) {
            memory.get_or_create(&vec![("use", category)]).set(bytes as i64);
        }
        budget.set(memory_pool.budget_bytes().try_into().unwrap_or(i64::MAX));

        registry.register("hits", "Rows and edges served, by storage tier", hits);
        let traffic = &self.traffic;
        for (name, help, counter) in [
            ("remote_rows", "Rows accessed on other stores' nodes", &traffic.remote_rows),
            ("replica_rows", "Rows served by boundary replicas", &traffic.replica_rows),
            ("replica_rows_from_disk", "Replica rows read from disk", &self.rows.cold_replicas),
            ("fetched_rows", "Rows fetched from other stores", &traffic.fetched_rows),
            ("replica_lists", "Neighbor lists served by boundary replicas", &traffic.replica_lists),
            ("fetched_lists", "Neighbor lists sampled by other stores", &traffic.fetched_lists),
            ("peer_requests", "Requests sent to other stores", &traffic.requests),
            ("peer_retries", "Requests to other stores that were retried", &traffic.retries),
        ] {
            registry.register(name, help, counter.clone());
        }
        registry.register(
            "replica_bytes",
            "Size of the boundary replicas",
            traffic.replica_bytes.clone(),
        );
        registry.register("disk_units", "Pages requested from the disk", self.disk_pages.clone());
        registry.register("disk_requests", "Reads sent to the disk", self.disk_requests.clone());
        registry.register("disk_bytes", "Bytes read from the disk", self.disk_bytes.clone());
        registry.register(
            "disk_busy_seconds",
            "Time with a read in flight",
            self.disk_busy_seconds.clone(),
        );
        registry.register("disk_errors", "Groups of reads that failed", self.disk_errors.clone());
        registry.register("disk_queue_depth", "Reads in flight", self.queue_depth.clone());
        registry.register(
            "disk_latency_seconds",
            "Latency of a group of reads",
            self.read_seconds.0.clone(),
        );
        registry.register("migrations", "Pages migrated into DRAM", self.admitted_pages.clone());
        registry.register("evictions", "Pages evicted from DRAM", self.evicted_pages.clone());
        registry.register(
            "batch_latency_seconds",
            "Time to build a batch",
            self.batch_seconds.0.clone(),
        );
        registry.register("memory_bytes", "Memory counted against the budget, by category", memory);
        registry.register("dram_budget_bytes", "Memory budget", budget);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("writing to a String cannot fail");
        text
    }
}
