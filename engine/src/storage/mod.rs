//! The local part of the graph: a shard of partitions and boundary replicas, whose tables are
//! either resident in DRAM or tiered between DRAM and disk.

mod assignment;
mod replicas;
mod shard;
mod tier;

pub(crate) use assignment::ShardAssignment;
pub(crate) use replicas::BoundaryReplicas;
pub use replicas::{ReplicaSelection, ScoredNodes};
pub(crate) use shard::{
    Frontier, RowLocations, Shard, ShardIndex, Tables, get_fanout_and_key, reads_full_lists,
    sample_edge_positions,
};
pub use tier::{CachePolicy, InitialCacheState, PageLayout};
pub(crate) use tier::{ReadAheadBuffer, TieredStorage, TieredStorageBuilder};
