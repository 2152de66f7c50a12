//! Planning: the probability that a batch accesses each node, and the division of budgets by it.
//!
//! `seeds` and `propagation` are the one estimator of those probabilities. With the `dense`
//! accumulator it ranks a shard's pages, and with the `sparse` one it selects boundary replicas and
//! the contents of device caches.

mod allocation;
mod budget;
mod dense;
mod log_misses;
mod propagation;
mod replicas;
mod residency;
mod seeds;
mod sparse;
mod step_memory;
mod trace;

pub use allocation::{ReplicaCandidate, select_candidates};
pub use budget::{RemoteMemoryBudget, SlotPlan};
pub(crate) use budget::{count_affordable_slots, estimate_demand};
pub(crate) use dense::plan_initial_state;
pub(crate) use log_misses::LogMissProbabilities;
pub use replicas::{ReplicaPlanner, read_total_degrees};
pub(crate) use residency::ShardBudget;
pub use seeds::compute_uniform_seed_probability;
pub use sparse::{AccessProbabilities, NodeAccess};
pub use trace::AccessTracer;

pub use crate::storage::{ReplicaSelection, ScoredNodes};
