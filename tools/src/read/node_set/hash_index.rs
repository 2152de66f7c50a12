//! A hash table from 64-bit keys to nodes, designed for hundreds of millions of lookups.
//!
//! A general-purpose table costs two dependent cache misses and two TLB misses per lookup. This one
//! uses huge pages, costs one cache miss, and lets the caller prefetch it.

use std::hash::BuildHasher;

use anyhow::Result;
use bpb_core::memory::{Arena, prefetch};
use bytemuck::{Pod, Zeroable};
use hashbrown::DefaultHashBuilder;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(4))]
struct Entry {
    key: u64,
    /// The node plus one; zero in an empty slot.
    node_plus_one: u32,
}

/// A linear-probing multimap: a key may be inserted more than once.
pub struct HashIndex {
    entries: Arena<Entry>,
    len: usize,
    hasher: DefaultHashBuilder,
}

impl HashIndex {
    /// Creates an empty table.
    pub fn new() -> Result<Self> {
        Ok(Self { entries: Arena::new(16)?, len: 0, hasher: DefaultHashBuilder::default() })
    }

    #[inline]
    fn get_initial_slot(&self, key: u64) -> usize {
        self.hasher.hash_one(key) as usize & (self.entries.len() - 1)
    }

    /// Prefetches the first slots that a lookup of `key` probes.
    #[inline]
    pub fn prefetch(&self, key: u64) {
        let slot = self.get_initial_slot(key);
        prefetch(&self.entries, slot);
        prefetch(&self.entries, slot + 2);
    }

    /// Returns the first node under `key` for which `is_match` returns true.
    #[inline]
    pub fn find(&self, key: u64, is_match: impl Fn(u32) -> bool) -> Option<u32> {
        let entries = &self.entries[..];
        let mut slot = self.get_initial_slot(key);
        loop {
            let node = entries[slot].node_plus_one.checked_sub(1)?;
            if { entries[slot].key } == key && is_match(node) {
                return Some(node);
            }
            slot = (slot + 1) & (entries.len() - 1);
        }
    }

    /// Inserts `node` under `key`. The table doubles when it is more than two thirds full.
    pub fn insert(&mut self, key: u64, node: u32) -> Result<()> {
        self.len += 1;
        if 3 * self.len > 2 * self.entries.len() {
            let new_entries = Arena::new(2 * self.entries.len())?;
            let old_entries = std::mem::replace(&mut self.entries, new_entries);
            for &entry in old_entries.iter().filter(|entry| entry.node_plus_one != 0) {
                self.insert_entry(entry);
            }
        }
        self.insert_entry(Entry { key, node_plus_one: node + 1 });
        Ok(())
    }

    fn insert_entry(&mut self, entry: Entry) {
        let mut slot = self.get_initial_slot(entry.key);
        while self.entries[slot].node_plus_one != 0 {
            slot = (slot + 1) & (self.entries.len() - 1);
        }
        self.entries[slot] = entry;
    }
}
