//! The command-line flags that the binaries share. Each group converts into its configuration type.

use bytesize::ByteSize;
use clap::builder::PossibleValue;

use crate::config::{
    IoBackend, PolicyKind, ReplicaOptions, ReplicaPolicy, StorageOptions, Task, TaskOptions,
    TypeFanouts, UncachedReplicaSource,
};

/// The flags of [`StorageOptions`].
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Storage")]
pub struct StorageArgs {
    /// Memory budget for rows, adjacency lists and batches, such as 64GiB; data that does not fit is read from disk [default: most of the available memory]
    #[arg(long, value_name = "SIZE")]
    pub dram: Option<ByteSize>,
    /// Cache policy that selects the rows and adjacency lists to keep in memory
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub policy: PolicyKind,
    /// Memory for buffering rows fetched from other stores; 0 fetches them for each batch [default: in a store, an eighth of --dram up to 128MiB; otherwise a quarter]
    #[arg(long, value_name = "SIZE")]
    pub staging: Option<ByteSize>,
    /// I/O backend for disk reads
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub io: IoBackend,
}

impl From<StorageArgs> for StorageOptions {
    fn from(args: StorageArgs) -> Self {
        let StorageArgs { dram, policy, staging, io } = args;
        Self { dram, policy, staging, io }
    }
}

/// The flags of [`TaskOptions`].
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Types and links")]
pub struct TaskArgs {
    /// Prediction task
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub task: Task,
    /// Target edge type for link prediction, as NAME or SOURCE:NAME:DESTINATION [default: the only one]
    #[arg(long, value_name = "TYPE")]
    pub edge_type: Option<String>,
    /// Per-edge-type fanouts that override --fanouts, such as 'cites=10,5;writes=2,0'
    #[arg(long, value_name = "LIST")]
    pub type_fanouts: Option<TypeFanouts>,
}

impl From<TaskArgs> for TaskOptions {
    fn from(args: TaskArgs) -> Self {
        let TaskArgs { task, edge_type, type_fanouts } = args;
        Self { task, edge_type, type_fanouts }
    }
}

/// The flags of [`ReplicaOptions`].
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Replicas")]
pub struct ReplicaArgs {
    /// Maximum disk space for this store's boundary replicas [default: the fraction given by `replicas` in the cluster file]
    #[arg(long, value_name = "SIZE")]
    pub nvme: Option<ByteSize>,
    /// Criterion for selecting boundary replicas
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub replica_policy: ReplicaPolicy,
    /// Source of a replicated row that is not cached in DRAM
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub cold_replicas: UncachedReplicaSource,
}

impl From<ReplicaArgs> for ReplicaOptions {
    fn from(args: ReplicaArgs) -> Self {
        let ReplicaArgs { nvme, replica_policy, cold_replicas } = args;
        Self { nvme, replica_policy, cold_replicas }
    }
}

/// Gives each variant of a configuration enum its flag value, its aliases and its help text.
macro_rules! impl_value_enum {
    ($name:ident { $($variant:ident = $value:literal $(| $alias:literal)*: $help:literal,)* }) => {
        impl clap::ValueEnum for $name {
            fn value_variants<'a>() -> &'a [Self] {
                &[$(Self::$variant),*]
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                Some(match self {
                    $(Self::$variant => PossibleValue::new($value)$(.alias($alias))*.help($help),)*
                })
            }
        }
    };
}

impl_value_enum!(PolicyKind {
    Priority = "priority": "Rank pages by estimated access probability, corrected by observed accesses",
    Fifo = "fifo": "Keep the pages most recently read from disk, as in BGL",
    Lru = "lru": "Keep the most recently used pages",
});

impl_value_enum!(IoBackend {
    Auto = "auto": "Use io_uring if it is permitted, and pread otherwise",
    Uring = "uring" | "io_uring" | "io-uring": "Use io_uring, which needs Linux 5.11",
    Pread = "pread": "Use a pool of threads that call pread",
});

impl_value_enum!(ReplicaPolicy {
    Priority = "priority": "Rows and adjacency lists, by the probability that this store's batches access them",
    Rows = "rows": "Only rows, by the probability that this store's batches access them",
    Degree = "degree": "The rows of the reachable nodes with the highest degree",
    Halo = "halo": "The rows of this store's one-hop halo, by their number of edges into the store",
    None = "none": "No replicas",
});

impl_value_enum!(UncachedReplicaSource {
    Auto = "auto": "Use the source that has been measured to be faster",
    Disk = "disk": "Read from this store's disk",
    Peer = "peer": "Fetch from the store that owns the row",
});

impl_value_enum!(Task {
    Node = "node": "Node prediction: the seeds are nodes",
    Link = "link": "Link prediction: the seeds are the endpoints of edges and of negative pairs",
});
