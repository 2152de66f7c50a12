//! The configuration of memory, disk and boundary replicas.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize, Serializer};

/// The memory budget, the cache policy and the I/O backend.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StorageOptions {
    /// The memory budget for rows, adjacency lists and batches. Data that does not fit is read from
    /// disk. The default is most of the available memory.
    #[serde(serialize_with = "serialize_exact_size")]
    pub dram: Option<ByteSize>,
    /// The policy that selects the rows and adjacency lists to keep in memory.
    pub policy: PolicyKind,
    /// The memory for rows fetched from other stores. With 0, they are fetched for each batch. The
    /// default is an eighth of `dram` up to 128 MiB in a store, and a quarter in a client.
    #[serde(serialize_with = "serialize_exact_size")]
    pub staging: Option<ByteSize>,
    /// The system interface for disk reads.
    pub io: IoBackend,
}

/// The available cache policies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PolicyKind {
    /// Rank pages by estimated access probability, corrected by observed accesses.
    #[default]
    Priority,
    /// Keep the pages most recently read from disk, as in BGL.
    Fifo,
    /// Keep the most recently used pages.
    Lru,
}

/// The system interface for disk reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IoBackend {
    /// Use io_uring if it is permitted, and pread otherwise.
    #[default]
    Auto,
    /// Use io_uring, which needs Linux 5.11.
    #[serde(alias = "io_uring", alias = "io-uring")]
    Uring,
    /// Use a pool of threads that call pread.
    Pread,
}

/// The selection and the storage of a store's boundary replicas.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ReplicaOptions {
    /// The maximum disk space for the replicas. The default is the cluster file's fraction.
    #[serde(serialize_with = "serialize_exact_size")]
    pub nvme: Option<ByteSize>,
    /// The criterion for selecting the replicas.
    pub replica_policy: ReplicaPolicy,
    /// The source of a replicated row that is not cached in DRAM.
    pub cold_replicas: UncachedReplicaSource,
}

/// The criterion for selecting boundary replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplicaPolicy {
    /// Rows and adjacency lists, by the probability that this store's batches access them.
    #[default]
    Priority,
    /// Only rows, by the probability that this store's batches access them.
    Rows,
    /// The rows of the reachable nodes with the highest degree.
    Degree,
    /// The rows of this store's one-hop halo, by their number of edges into the store.
    Halo,
    /// No replicas.
    None,
}

/// The source of a replicated row that is not cached in DRAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UncachedReplicaSource {
    /// Use the source that has been measured to be faster.
    #[default]
    Auto,
    /// Read from this store's disk.
    Disk,
    /// Fetch from the store that owns the row.
    Peer,
}

/// Serializes `size` as a number of bytes, because the text form of a [`ByteSize`] is rounded.
fn serialize_exact_size<S: Serializer>(
    size: &Option<ByteSize>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    size.map(|size| size.0).serialize(serializer)
}
