//! Choosing whether a shard's tables are resident in DRAM or tiered, and how many batch slots fit
//! beside them.

use std::ops::RangeInclusive;

use bpb_core::{Error, Result};

use super::step_memory::estimate_max_batch_bytes;
use super::{SlotPlan, count_affordable_slots, dense};
use crate::memory_pool::MemoryPool;
use crate::storage::{ShardIndex, TieredStorageBuilder};

/// The batch slots that a store assumes when it decides whether its tables can be resident.
const DEFAULT_SLOT_COUNT: usize = 3;
/// Resident tables cannot shrink, so they leave this many times the planned memory for batches.
const RESIDENT_HEADROOM: f64 = 1.25;

/// Fails if `budget_bytes` is below `get_required_bytes(budget_bytes)`. The error gives a budget
/// that would suffice.
fn check_budget(budget_bytes: u64, get_required_bytes: impl Fn(u64) -> u64) -> Result<()> {
    if get_required_bytes(budget_bytes) <= budget_bytes {
        return Ok(());
    }
    // Buffers grow with the budget, so a sufficient budget is found by fixed-point iteration.
    let required_bytes =
        (0..32).fold(budget_bytes, |bytes, _| get_required_bytes(bytes).next_multiple_of(1 << 20));
    Err(Error::OverBudget { needed: required_bytes, budget: budget_bytes, transient_bytes: 0 })
}

/// The decisions about a shard's memory.
pub(crate) struct ResidencyPlan {
    /// Whether every table is loaded into DRAM. Otherwise the tables are tiered.
    pub is_resident: bool,
    /// The decision about the workload's slot count.
    pub slot_plan: SlotPlan,
    slot_count: usize,
    /// The expected memory of one batch, or 0 if it was not estimated.
    batch_bytes: u64,
}

/// Compares the memory that a shard needs with the budget, before the shard is opened.
pub(crate) struct ShardBudget<'a> {
    storage_builder: &'a TieredStorageBuilder<'a>,
    memory_pool: &'a MemoryPool,
    /// Maps a budget to the part of it that the rest of the engine uses.
    get_reserved_bytes: &'a dyn Fn(u64) -> u64,
    index_bytes: u64,
    /// The working memory of estimating access probabilities.
    planning_bytes: u64,
    /// The memory of the largest possible batch. It is `None` without a workload.
    max_batch_bytes: Option<u64>,
    /// The workload's acceptable slot counts, if it has any.
    requested_slots: Option<RangeInclusive<usize>>,
}

impl<'a> ShardBudget<'a> {
    /// Sizes the shard of `index`. Fails if the workload does not match the schema.
    pub fn new(
        index: &ShardIndex,
        storage_builder: &'a TieredStorageBuilder<'a>,
        memory_pool: &'a MemoryPool,
        get_reserved_bytes: &'a dyn Fn(u64) -> u64,
    ) -> Result<Self> {
        let mut budget = Self {
            storage_builder,
            memory_pool,
            get_reserved_bytes,
            index_bytes: index.memory_bytes(),
            planning_bytes: 0,
            max_batch_bytes: None,
            requested_slots: None,
        };
        if let Some(workload) = &storage_builder.settings.workload {
            let schema = storage_builder.assignment.dataset.schema();
            let options =
                workload.task_options.resolve_sampling_options(schema, workload.fanouts.len())?;
            budget.max_batch_bytes = Some(estimate_max_batch_bytes(schema, workload, &options));
            budget.planning_bytes =
                (index.row_count + index.replica_rows.len()) as u64 * dense::BYTES_PER_NODE;
            budget.requested_slots = workload.slots.clone();
        }
        Ok(budget)
    }

    fn min_slots(&self) -> usize {
        self.requested_slots.as_ref().map_or(0, |range| *range.start())
    }

    fn max_slots(&self) -> usize {
        self.requested_slots.as_ref().map_or(DEFAULT_SLOT_COUNT, |range| *range.end())
    }

    /// Returns whether resident tables leave memory for `slot_count` batches of `batch_bytes`.
    fn fits_resident(&self, slot_count: usize, batch_bytes: u64) -> bool {
        let bytes =
            self.storage_builder.data_bytes() + slot_count as u64 * batch_bytes + self.index_bytes;
        self.memory_pool.check_available(bytes).is_ok()
    }

    /// Returns whether resident tables leave memory for the largest possible batches. No access
    /// probabilities are needed then.
    pub fn fits_worst_case(&self) -> bool {
        self.max_batch_bytes.is_some_and(|bytes| self.fits_resident(self.max_slots(), bytes))
    }

    /// Returns the minimum memory of tiered tables under `budget_bytes`, excluding batches.
    fn compute_tiered_bytes(&self, budget_bytes: u64) -> u64 {
        self.index_bytes
            + self.storage_builder.assignment.replicas.memory_bytes()
            + self.storage_builder.compute_min_bytes(budget_bytes)
    }

    /// Fails unless the budget holds tiered tables, and the fewest slots of `batch_bytes`.
    fn check_tiered(&self, batch_bytes: u64) -> Result<()> {
        // Planning finishes before the cache and the batches allocate their memory.
        let working_bytes = self.planning_bytes.max(self.min_slots() as u64 * batch_bytes);
        check_budget(self.memory_pool.budget_bytes(), |budget_bytes| {
            (self.get_reserved_bytes)(budget_bytes)
                + self.compute_tiered_bytes(budget_bytes)
                + working_bytes
        })
    }

    /// Fails unless the budget suffices to estimate the access probabilities.
    pub fn check_planning(&self) -> Result<()> {
        // Batch sizes are unknown without a plan, so this error assumes the worst case.
        self.check_tiered(0).or_else(|_| self.check_tiered(self.max_batch_bytes.unwrap_or(0)))
    }

    /// Returns the number of slots of `batch_bytes` to use beside tiered tables.
    fn count_tiered_slots(&self, batch_bytes: u64) -> usize {
        if self.requested_slots.is_none() {
            return self.max_slots();
        }
        let tiered_bytes = self.compute_tiered_bytes(self.memory_pool.budget_bytes());
        let available_bytes = self.memory_pool.available_bytes().saturating_sub(tiered_bytes);
        count_affordable_slots(available_bytes, batch_bytes)
            .max(self.min_slots())
            .min(self.max_slots())
    }

    /// Chooses the residency and the slot count, given the expected memory of a batch if that was
    /// estimated. Fails if the budget is too small even for tiered tables.
    pub fn plan_residency(&self, batch_bytes: Option<u64>) -> Result<ResidencyPlan> {
        let mut is_resident = self.fits_worst_case();
        let mut slot_count = self.max_slots();
        if let Some(batch_bytes) = batch_bytes {
            // Resident tables are preferred unless they leave fewer slots than tiered storage does.
            let tiered_slots = self.count_tiered_slots(batch_bytes);
            let padded_bytes = (RESIDENT_HEADROOM * batch_bytes as f64) as u64;
            let resident_slots = (tiered_slots..=self.max_slots())
                .rfind(|&count| self.fits_resident(count, padded_bytes));
            is_resident = resident_slots.is_some();
            slot_count = resident_slots.unwrap_or(tiered_slots);
        }
        let batch_bytes = batch_bytes.unwrap_or(0);
        if !is_resident {
            self.check_tiered(batch_bytes)?;
        }
        let slot_plan = match self.requested_slots {
            None => SlotPlan::Unplanned,
            Some(_) if slot_count < self.max_slots() => SlotPlan::Limited(slot_count),
            Some(_) => SlotPlan::AsRequested,
        };
        Ok(ResidencyPlan { is_resident, slot_plan, slot_count, batch_bytes })
    }
}

impl ResidencyPlan {
    /// Returns the memory that a cache of at most `max_cache_bytes` should leave free for batches.
    pub fn compute_expected_batch_bytes(&self, max_cache_bytes: u64) -> u64 {
        match self.slot_plan {
            // A store's trainers may request different batches, or none.
            SlotPlan::Unplanned => self.batch_bytes.min(max_cache_bytes / 4),
            _ => self.slot_count as u64 * self.batch_bytes,
        }
    }
}
