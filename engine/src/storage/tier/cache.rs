//! The DRAM cache of pages.
//!
//! Readers take no lock. To reuse a slot, the single writer removes its page from the page table
//! and then waits for every reader that started earlier, so no reader observes a slot changing.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use bpb_core::Result;
use bpb_core::memory::{Arena, prefetch, prefetch_row};
use fixedbitset::FixedBitSet;

/// Fixed-size slots for pages, with a lock-free page table.
pub struct PageCache {
    /// Each page's slot plus one, or zero if it is not cached. Accessed only through atomics.
    page_table: Arena<u32>,
    slots: Arena<u8>,
    page_bytes: usize,
    /// Each reader holds a clone of the generation in which it started.
    generation: ArcSwap<Generation>,
}

/// The readers that started between two evictions.
#[derive(Default)]
struct Generation {
    /// It is set when the last reference to this generation is dropped.
    has_ended: Arc<OnceLock<()>>,
}

impl Drop for Generation {
    fn drop(&mut self) {
        let _ = self.has_ended.set(());
    }
}

/// A read guard that keeps the pages it returns valid. Drop it promptly: eviction waits for it.
pub struct CacheView<'a> {
    page_table: &'a [AtomicU32],
    slots: *const u8,
    page_bytes: usize,
    _generation: Arc<Generation>,
}

/// The only handle that modifies a [`PageCache`].
pub struct CacheWriter {
    cache: Arc<PageCache>,
    /// The pages that are cached.
    pub resident_set: FixedBitSet,
    occupied_slots: FixedBitSet,
    /// Slots from this index on are unused and have no resident memory.
    slot_limit: usize,
}

impl PageCache {
    /// Creates an empty cache and its writer. A slot's memory becomes resident on first use.
    pub fn with_writer(
        page_count: usize,
        page_bytes: usize,
        max_slots: usize,
    ) -> Result<(Arc<Self>, CacheWriter)> {
        let cache = Arc::new(Self {
            page_table: Arena::new(page_count)?,
            slots: Arena::new(max_slots * page_bytes)?,
            page_bytes,
            generation: ArcSwap::default(),
        });
        let resident_set = FixedBitSet::with_capacity(page_count);
        let occupied_slots = FixedBitSet::with_capacity(max_slots);
        Ok((cache.clone(), CacheWriter { cache, resident_set, occupied_slots, slot_limit: 0 }))
    }

    fn page_table(&self) -> &[AtomicU32] {
        // SAFETY: the arena is writable, aligned and this long, and is only accessed atomically.
        unsafe {
            std::slice::from_raw_parts(
                self.page_table.as_raw().cast(),
                self.page_table.item_count(),
            )
        }
    }

    /// Returns a read guard in the current generation.
    pub fn view(&self) -> CacheView<'_> {
        let generation = self.generation.load_full();
        CacheView {
            page_table: self.page_table(),
            slots: self.slots.as_raw(),
            page_bytes: self.page_bytes,
            _generation: generation,
        }
    }
}

impl CacheView<'_> {
    /// Returns the bytes of `page`, or `None` if it is not cached.
    #[inline]
    pub fn get(&self, page: u32) -> Option<&[u8]> {
        let slot = self.page_table[page as usize].load(Ordering::Acquire).checked_sub(1)?;
        // SAFETY: the page table refers only to slots of the arena, each filled before it was
        // published, and the writer does not modify the slot until this view is dropped.
        Some(unsafe {
            std::slice::from_raw_parts(
                self.slots.add(slot as usize * self.page_bytes),
                self.page_bytes,
            )
        })
    }

    /// Prefetches the page table entry of `page` into the CPU cache.
    #[inline]
    pub fn prefetch_entry(&self, page: u32) {
        prefetch(self.page_table, page as usize);
    }

    /// Prefetches `length` bytes at `offset` of `page` into the CPU cache, if the page is cached.
    #[inline]
    pub fn prefetch_bytes(&self, page: u32, offset: usize, length: usize) {
        if let Some(bytes) = self.get(page) {
            prefetch_row(bytes, offset, length);
        }
    }
}

impl CacheWriter {
    /// Returns the current capacity, in slots.
    pub fn slot_limit(&self) -> usize {
        self.slot_limit
    }

    /// Returns the largest capacity that [`Self::resize`] accepts.
    pub fn max_slots(&self) -> usize {
        self.occupied_slots.len()
    }

    /// Returns the number of unoccupied slots below the limit.
    pub fn count_free_slots(&self) -> usize {
        self.slot_limit - self.occupied_slots.count_ones(..)
    }

    /// Evicts `pages`, and waits for their readers. Returns how many of them were cached.
    pub fn evict_pages(&mut self, pages: impl Iterator<Item = usize>) -> usize {
        let mut evicted_count = 0;
        for page in pages {
            if let Some(slot) =
                self.cache.page_table()[page].swap(0, Ordering::Relaxed).checked_sub(1)
            {
                self.resident_set.remove(page);
                self.occupied_slots.remove(slot as usize);
                evicted_count += 1;
            }
        }
        // A reader that loads the new generation synchronizes with this swap, so it sees the zeros.
        let previous_generation = self.cache.generation.swap(Arc::default());
        let has_ended = previous_generation.has_ended.clone();
        drop(previous_generation);
        // The wait is short: a view lasts for a copy between buffers, and never blocks.
        has_ended.wait();
        evicted_count
    }

    /// Copies uncached `pages` into free slots. `bytes` contains one full page for each.
    pub fn admit_pages(&mut self, pages: &[u32], bytes: &[u8]) {
        let slots = Vec::from_iter(
            self.occupied_slots
                .zeroes()
                .take_while(|&slot| slot < self.slot_limit)
                .take(pages.len()),
        );
        for ((&page, bytes), slot) in
            pages.iter().zip(bytes.chunks_exact(self.cache.page_bytes)).zip(slots)
        {
            assert!(!self.resident_set.put(page as usize));
            self.occupied_slots.insert(slot);
            // SAFETY: the slot is within the arena, is not in the page table, and has no readers.
            unsafe {
                self.cache
                    .slots
                    .as_raw()
                    .add(slot * bytes.len())
                    .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
            };
            self.cache.page_table()[page as usize].store(slot as u32 + 1, Ordering::Release);
        }
    }

    /// Sets the capacity to `slot_limit` slots. Returns the number of pages evicted.
    pub fn resize(&mut self, slot_limit: usize) -> usize {
        assert!(slot_limit <= self.max_slots());
        if std::mem::replace(&mut self.slot_limit, slot_limit) <= slot_limit {
            return 0;
        }
        let cache = self.cache.clone();
        let pages_beyond_limit = (0..cache.page_table().len())
            .filter(|&page| cache.page_table()[page].load(Ordering::Relaxed) as usize > slot_limit);
        let evicted_count = self.evict_pages(pages_beyond_limit);
        // SAFETY: no slot from the limit on is in the page table or has readers.
        unsafe { cache.slots.release_from(slot_limit * cache.page_bytes) };
        evicted_count
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn reader_never_observes_slot_reuse_during_eviction() {
        let (cache, mut writer) = PageCache::with_writer(64, 4096, 8).unwrap();
        let is_done = AtomicBool::new(false);
        let hit_count = AtomicU32::new(0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    let view = cache.view();
                    let found =
                        Vec::from_iter((0..64).filter_map(|page| Some((page, view.get(page)?))));
                    std::thread::yield_now();
                    assert!(found.iter().all(|(page, bytes)| {
                        bytes.iter().all(|&byte| u32::from(byte) == *page + 1)
                    }));
                    hit_count.fetch_add(found.len() as u32, Ordering::Relaxed);
                }
            });
            for round in (0..200_000)
                .take_while(|&round| round < 1000 || hit_count.load(Ordering::Relaxed) < 1000)
            {
                writer.resize(4 + round % 5);
                writer.evict_pages(writer.resident_set.clone().into_ones());
                let pages = [0, 1, 2, 3].map(|index| (4 * round as u32 + index) % 64);
                writer.admit_pages(
                    &pages,
                    &Vec::from_iter(pages.iter().flat_map(|&page| [page as u8 + 1; 4096])),
                );
                std::thread::yield_now();
            }
            is_done.store(true, Ordering::Relaxed);
        });
        assert!(hit_count.into_inner() >= 1000);
    }
}
