//! The configuration of an engine, as plain serde types. [`crate::args`] has the matching flags.

pub(crate) mod fingerprint;
mod storage;
mod task;

use std::ops::RangeInclusive;
use std::path::PathBuf;

use bpb_wire::{Extent, Fanout, Role};
use serde::{Deserialize, Serialize};

pub use storage::{
    IoBackend, PolicyKind, ReplicaOptions, ReplicaPolicy, StorageOptions, UncachedReplicaSource,
};
pub use task::{Task, TaskOptions, TypeFanouts};

/// Whether batches request edge ids. Edge features are treated in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EdgeIds {
    /// They are not served, and use no memory.
    Never,
    /// They are in DRAM if all tables are resident, or once they have been requested.
    Possible,
    /// Batches are expected to request them, so the cache plan includes the ids.
    Expected,
}

/// The batches to plan for. Others are served too, and the cache adapts to the actual requests.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Workload {
    /// The fanout of each hop. The first applies to the seeds.
    pub fanouts: Vec<Fanout>,
    /// The number of seed nodes, or of target edges, in a batch.
    pub batch_size: usize,
    /// The task and its per-type options.
    pub task_options: TaskOptions,
    /// The roles of the node columns that batches read, each with its scope.
    pub columns: Vec<(Role, Extent)>,
    /// Whether batches request edge ids.
    pub edge_ids: EdgeIds,
    /// The acceptable numbers of batches in memory at once, if they are known. The budget must hold
    /// the minimum, and [`crate::Engine::slot_plan`] reports the count that the engine chose.
    pub slots: Option<RangeInclusive<usize>>,
}

impl Workload {
    /// The columns that a model usually reads.
    pub const DEFAULT_COLUMNS: [(Role, Extent); 2] =
        [(Role::Features, Extent::AllNodes), (Role::Label, Extent::Seeds)];
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            fanouts: [15, 10, 5].map(Fanout::AtMost).into(),
            batch_size: 1024,
            task_options: TaskOptions::default(),
            columns: Self::DEFAULT_COLUMNS.into(),
            edge_ids: EdgeIds::Possible,
            slots: None,
        }
    }
}

/// The configuration of an [`crate::Engine`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The memory budget, the cache policy and the I/O backend.
    pub storage: StorageOptions,
    /// If this is `None`, nothing is loaded or cached, which suits a few lookups.
    pub workload: Option<Workload>,
    /// Memory for the rest of the process, which is subtracted from the default budget.
    pub reserve_bytes: u64,
    /// The directory in which the cache's warm state is saved between runs.
    pub state_directory: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            storage: StorageOptions::default(),
            workload: Some(Workload::default()),
            reserve_bytes: 0,
            state_directory: None,
        }
    }
}

impl Settings {
    /// Returns the default settings without a workload.
    pub fn for_lookups() -> Self {
        Self { workload: None, ..Self::default() }
    }
}
