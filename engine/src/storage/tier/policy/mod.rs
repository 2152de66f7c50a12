//! Cache policies, which choose the pages to keep in DRAM. A policy is a pure state machine without
//! data, threads or a clock, so the same code runs in a store and on a recorded trace.

mod priority;
mod recency;

use bpb_core::Result;
use fixedbitset::FixedBitSet;

use super::PageLayout;
use crate::config::PolicyKind;

/// Chooses the set of pages that the cache should contain.
pub trait CachePolicy: Send {
    /// Records the `pages` that one read accessed. They may contain duplicates.
    fn record_accesses(&mut self, pages: &[u32]);

    /// Updates the target set to at most `capacity` pages, and returns whether it may have changed.
    /// `miss_costs` contains the relative cost of a miss in each table.
    fn update_target(&mut self, capacity: usize, miss_costs: &[f32]) -> bool;

    /// Returns the pages that the cache should contain.
    fn target_resident_set(&self) -> &FixedBitSet;

    /// Returns each page's priority, or an empty slice if the policy has no priorities.
    fn priorities(&self) -> &[f32] {
        &[]
    }
}

/// The initial state of a [`CachePolicy`].
pub struct InitialCacheState {
    /// For each page, a value proportional to its expected access frequency.
    pub priorities: Vec<f32>,
    /// The pages that an earlier run had cached. It is `None` on a cold start.
    pub resident_set: Option<FixedBitSet>,
    /// The expected memory of one batch, which the cache leaves free.
    pub batch_bytes: u64,
}

impl PolicyKind {
    /// Creates a policy of this kind for the pages of `layout` and a cache of `capacity` pages.
    pub fn create_policy(
        self,
        layout: &PageLayout,
        initial_state: InitialCacheState,
        capacity: usize,
    ) -> Result<Box<dyn CachePolicy>> {
        Ok(match self {
            Self::Priority => Box::new(priority::PriorityPolicy::new(layout, initial_state)?),
            Self::Fifo | Self::Lru => Box::new(recency::RecencyPolicy::new(
                layout.page_count,
                self == Self::Lru,
                initial_state.resident_set,
                capacity,
            )),
        })
    }

    /// Returns the policy's memory overhead per page, and additionally per cached page.
    pub fn overhead_bytes(self) -> (usize, usize) {
        match self {
            Self::Priority => (9, 0),
            // A linked-list node, and an entry of a hash table that may be half empty.
            Self::Fifo | Self::Lru => (1, 72),
        }
    }

    /// Returns the policy's name in reports, which is also its `--policy` value.
    pub fn name(self) -> String {
        let name = match self {
            Self::Priority => "priority",
            Self::Fifo => "fifo",
            Self::Lru => "lru",
        };
        name.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn policy_names_match_report_text() {
        let kinds = [PolicyKind::Priority, PolicyKind::Fifo, PolicyKind::Lru];
        assert_eq!(kinds.map(PolicyKind::name), ["priority", "fifo", "lru"]);
    }
}
