//! The steps of opening a shard within a memory budget.

use std::sync::Arc;

use bpb_core::Result;

use crate::config::{EdgeIds, Settings};
use crate::memory_pool::{MemoryCategory, MemoryPool};
use crate::metrics::Metrics;
use crate::planner::{ShardBudget, SlotPlan, plan_initial_state};
use crate::storage::{Shard, ShardAssignment, ShardIndex, Tables};

/// Opens the data of `assignment`: resident in DRAM if it fits, and tiered otherwise.
///
/// `get_reserved_bytes` maps a budget to the part of it that the rest of the engine uses. Fails if
/// the budget is too small even for tiered storage.
pub(super) fn open_shard(
    assignment: &ShardAssignment<'_>,
    settings: &Settings,
    get_reserved_bytes: &dyn Fn(u64) -> u64,
    memory_pool: &Arc<MemoryPool>,
    metrics: &Arc<Metrics>,
) -> Result<(Arc<Shard>, SlotPlan)> {
    let &ShardAssignment { dataset, partitions, replicas, .. } = assignment;
    let workload = settings.workload.as_ref();
    let has_edge_ids = workload.is_none_or(|workload| workload.edge_ids != EdgeIds::Never);
    let mut index = ShardIndex::new(dataset, partitions, replicas, has_edge_ids)?;
    let storage_builder = index.create_storage_builder(assignment, settings)?;

    let budget = ShardBudget::new(&index, &storage_builder, memory_pool, get_reserved_bytes)?;
    let may_be_tiered = !budget.fits_worst_case();
    if may_be_tiered {
        budget.check_planning()?;
    }
    index.load_offsets(dataset, partitions, replicas)?;

    let (warm_state, initial_state) = match workload {
        Some(workload) if may_be_tiered => {
            let (warm_state, saved_state) = storage_builder.load_warm_state();
            let plan_cold_start =
                || plan_initial_state(assignment, &index, &storage_builder.layout, workload);
            (warm_state, Some(saved_state.map_or_else(plan_cold_start, Ok)?))
        }
        _ => (None, None),
    };
    let plan = budget.plan_residency(initial_state.as_ref().map(|state| state.batch_bytes))?;

    let resident_bytes =
        if plan.is_resident { storage_builder.data_bytes() } else { replicas.memory_bytes() };
    let reservations = [
        memory_pool.reserve(MemoryCategory::Index, index.memory_bytes())?,
        memory_pool.reserve(MemoryCategory::Resident, resident_bytes)?,
    ];
    let tables = if plan.is_resident {
        drop(initial_state);
        Tables::load_resident(assignment, &index)?
    } else {
        let batch_bytes = plan.compute_expected_batch_bytes(memory_pool.max_cache_bytes());
        memory_pool.set_expected_batch_bytes(batch_bytes);
        let storage = storage_builder.open(initial_state, warm_state, memory_pool, metrics)?;
        Tables::Tiered(Box::new(storage))
    };
    metrics.traffic.replica_bytes.set(replicas.total_bytes() as i64);
    let shard =
        Shard::new(index, tables, dataset.manifest().clone(), metrics.clone(), reservations);
    Ok((Arc::new(shard), plan.slot_plan))
}
