//! A store's runtime statistics. The field names are the keys of the JSON report.

use std::fmt;

/// Counts of the items that were served, by the tier that they were read from.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    serde::Serialize,
)]
pub struct ReadCounts {
    /// Items that were in DRAM.
    pub dram: u64,
    /// Items that were read ahead from disk for a prefetch window.
    pub window: u64,
    /// Items that were read from disk on demand.
    pub disk: u64,
}

/// Counts of the accesses to other stores' data, by how they were served.
#[derive(
    Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize, serde::Serialize,
)]
pub struct TrafficStats {
    /// Rows accessed on remote nodes. Those neither replicated nor fetched were already buffered.
    pub remote_rows: u64,
    /// Remote rows that were served by boundary replicas.
    pub replica_rows: u64,
    /// The subset of `replica_rows` that was not in DRAM.
    pub replica_rows_from_disk: u64,
    /// Remote rows that were fetched from other stores.
    pub fetched_rows: u64,
    /// Remote neighbor lists that were served by boundary replicas.
    pub replica_lists: u64,
    /// Remote neighbor lists that other stores sampled.
    pub fetched_lists: u64,
    /// Requests that were sent to other stores.
    pub requests: u64,
    /// Requests that failed and were retried, at the same store or at another replica.
    pub retries: u64,
    /// The size of this store's boundary replicas.
    pub replica_bytes: u64,
}

/// A snapshot of a store's statistics. Counters are cumulative since the store started.
#[derive(
    Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize, serde::Serialize,
)]
pub struct StoreStats {
    /// A human-readable description of where the data is stored.
    pub storage: String,
    /// Column rows that were served.
    pub rows: ReadCounts,
    /// Neighbor lists that were served, counted in edges.
    pub lists: ReadCounts,
    /// Accesses to other stores' data.
    pub traffic: TrafficStats,
    /// Pages requested from disk. A page is a row of the widest column, or as many bytes of edges.
    pub disk_units: u64,
    /// Disk reads that were issued for those pages, after merging.
    pub disk_requests: u64,
    /// Bytes read from disk.
    pub disk_bytes: u64,
    /// Time during which at least one disk read was in flight.
    pub disk_busy_ms: u64,
    /// Groups of disk reads that failed.
    pub disk_errors: u64,
    /// Disk reads that are currently in flight.
    pub queue_depth: u64,
    /// Pages that were migrated into DRAM.
    pub migrations: u64,
    /// Batches that were built.
    pub batches: u64,
    /// Total time spent building batches.
    pub batch_ms: u64,
    /// The memory budget.
    pub dram_bytes: u64,
    /// Reserved memory, by category label.
    #[serde(serialize_with = "serialize_as_map")]
    pub memory_bytes: Vec<(String, u64)>,
}

fn serialize_as_map<S: serde::Serializer>(
    pairs: &[(String, u64)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(key, value)| (key, value)))
}

impl ReadCounts {
    /// Returns each tier's display label and count.
    pub fn counts_by_tier(&self) -> [(&'static str, u64); 3] {
        [("in DRAM", self.dram), ("read ahead", self.window), ("from disk", self.disk)]
    }
}

impl fmt::Display for ReadCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: u64 = self.counts_by_tier().iter().map(|(_, count)| count).sum();
        let percentages = self.counts_by_tier().map(|(tier, count)| {
            format!("{:.1}% {tier}", 100.0 * count as f64 / total.max(1) as f64)
        });
        write!(f, "{total}: {}", percentages.join(", "))
    }
}

impl fmt::Display for TrafficStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { remote_rows, replica_lists, fetched_lists, requests, retries, .. } = self;
        let [replicated, from_disk, fetched] =
            [self.replica_rows, self.replica_rows_from_disk, self.fetched_rows]
                .map(|count| 100.0 * count as f64 / (*remote_rows).max(1) as f64);
        write!(
            f,
            "{remote_rows} rows: {replicated:.1}% from {} MiB of replicas ({from_disk:.1}% from disk), {fetched:.1}% fetched; {replica_lists} lists replicated, {fetched_lists} fetched; {requests} requests, {retries} retries",
            self.replica_bytes >> 20
        )
    }
}

impl fmt::Display for StoreStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            disk_units, disk_requests, disk_errors, queue_depth, migrations, batches, ..
        } = self;
        writeln!(f, "{}\n  rows     {}\n  edges    {}", self.storage, self.rows, self.lists)?;
        if self.traffic.requests + self.traffic.replica_bytes > 0 {
            writeln!(f, "  remote   {}", self.traffic)?;
        }
        let disk_mebibytes = self.disk_bytes >> 20;
        let busy_seconds = self.disk_busy_ms as f64 / 1e3;
        writeln!(
            f,
            "  disk     {disk_units} units in {disk_mebibytes} MiB by {disk_requests} reads in {busy_seconds:.1} s, {queue_depth} in flight, {disk_errors} errors, {migrations} migrations"
        )?;
        writeln!(
            f,
            "  batches  {batches}, of {:.1} ms each",
            self.batch_ms as f64 / (*batches).max(1) as f64
        )?;
        write!(f, "  memory   of {} MiB", self.dram_bytes >> 20)?;
        self.memory_bytes
            .iter()
            .try_for_each(|(category, bytes)| write!(f, ", {category} {}", bytes >> 20))
    }
}
