//! A random split of edges in which all edges between two nodes get the same split.

use bpb_wire::{Split, SplitThresholds};

use crate::random::fold_in;

/// Assigns a split to each unordered pair of nodes, by a hash of the pair.
#[derive(Clone, Copy)]
pub struct PairSplitter {
    thresholds: SplitThresholds,
    rng_key: u64,
}

impl PairSplitter {
    /// Creates the splitter that `thresholds` and the random `seed` determine.
    pub fn new(thresholds: SplitThresholds, seed: u64) -> Self {
        Self { thresholds, rng_key: fold_in(seed, 2) }
    }

    /// Returns the [`Split`] of the pair as a `u8`, or 0 for none. The order of the nodes is
    /// ignored.
    #[inline]
    pub fn get_split(&self, first_node: u64, second_node: u64) -> u8 {
        let hash = fold_in(
            self.rng_key,
            first_node.min(second_node).rotate_left(32) ^ first_node.max(second_node),
        ) >> 32;
        let exceeded_count: u8 =
            self.thresholds.0.iter().map(|&threshold| u8::from(hash >= threshold)).sum();
        (Split::Train as u8 + exceeded_count) % 4
    }
}
