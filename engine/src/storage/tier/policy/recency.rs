//! FIFO and LRU: every miss is admitted, and the oldest page is evicted.

use fixedbitset::FixedBitSet;
use lru::LruCache;

use super::CachePolicy;

/// A FIFO or LRU policy.
pub struct RecencyPolicy {
    /// Whether a hit moves its page to the front of `order`: true for LRU, false for FIFO.
    promotes_on_hit: bool,
    order: LruCache<u32, ()>,
    target_resident_set: FixedBitSet,
    capacity: usize,
    has_changed: bool,
}

impl RecencyPolicy {
    /// Creates a policy for `capacity` of `page_count` pages, which starts with `resident_set`.
    pub fn new(
        page_count: usize,
        promotes_on_hit: bool,
        resident_set: Option<FixedBitSet>,
        capacity: usize,
    ) -> Self {
        let mut policy = Self {
            promotes_on_hit,
            order: LruCache::unbounded(),
            target_resident_set: FixedBitSet::with_capacity(page_count),
            capacity,
            has_changed: false,
        };
        for page in resident_set.into_iter().flat_map(FixedBitSet::into_ones) {
            policy.record_accesses(&[page as u32]);
        }
        policy
    }

    fn evict_to_capacity(&mut self) {
        while self.order.len() > self.capacity {
            self.target_resident_set
                .remove(self.order.pop_lru().expect("it is not empty").0 as usize);
            self.has_changed = true;
        }
    }
}

impl CachePolicy for RecencyPolicy {
    fn record_accesses(&mut self, pages: &[u32]) {
        // Hits are promoted first, so that the misses of the same read do not evict them.
        if self.promotes_on_hit {
            for page in pages.iter().filter(|&&page| self.target_resident_set[page as usize]) {
                self.order.promote(page);
            }
        }
        for page in Vec::from_iter(
            pages.iter().copied().filter(|&page| !self.target_resident_set[page as usize]),
        ) {
            if !self.target_resident_set.put(page as usize) {
                self.order.push(page, ());
                self.has_changed = true;
                self.evict_to_capacity();
            }
        }
    }

    fn update_target(&mut self, capacity: usize, _miss_costs: &[f32]) -> bool {
        self.capacity = capacity;
        self.evict_to_capacity();
        std::mem::take(&mut self.has_changed)
    }

    fn target_resident_set(&self) -> &FixedBitSet {
        &self.target_resident_set
    }
}
