//! BPB's storage engine: it stores a graph's partitions, and builds batches from them.
//!
//! Each of these layers uses only the ones before it:
//!
//! 1. [`storage`] has the local partitions, in DRAM and on disk.
//! 2. [`remote`] reads the partitions of other stores.
//! 3. [`RoutingSource`] composes the two. Like them, it implements
//!    [`TopologySource`](bpb_sampling::TopologySource) and [`FeatureSource`].
//! 4. [`planner`] estimates access probabilities, and divides the budgets.
//! 5. [`BatchBuilder`] and [`Lookahead`] build and prefetch batches.
//! 6. [`Engine`] opens these parts for a client or a store.
//! 7. [`server`] is the `bpb-store` daemon.

pub mod args;
mod batch;
pub mod config;
mod engine;
mod feature_source;
pub mod memory_pool;
mod metrics;
mod node_set;
mod partition_map;
pub mod planner;
pub mod remote;
mod routing;
pub mod server;
pub mod storage;

pub use batch::{BatchBuilder, BatchContext, Lookahead, MAX_OPEN_WINDOWS, PinFn, PinGuard, Slot};
pub use bpb_core::{Error, PathContext, Result};
pub use config::{
    EdgeIds, IoBackend, PolicyKind, ReplicaOptions, ReplicaPolicy, Settings, StorageOptions, Task,
    TaskOptions, TypeFanouts, UncachedReplicaSource, Workload,
};
pub use engine::Engine;
pub use feature_source::FeatureSource;
pub use node_set::NodeSet;
pub use partition_map::{NodeMap, PartitionMap};
pub use planner::SlotPlan;
pub use routing::{RoutingSource, UserId};
