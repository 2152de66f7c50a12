//! Sums the weights of one node's edges, grouped by the label of their targets.

use super::edge::Edge;

const EMPTY: Edge = Edge { target: u32::MAX, weight: 0 };
/// The minimum table size, which keeps collisions rare for nodes with few labels.
const MIN_SLOTS: usize = 4096;

/// A hash table that is sized to the current node, so that it stays in the L1 cache.
#[derive(Default)]
pub struct WeightAccumulator {
    /// The table. Every slot is `EMPTY` between calls.
    slots: Vec<Edge>,
    /// The indices of the occupied slots, in insertion order.
    used_slots: Vec<u32>,
    sums: Vec<Edge>,
}

impl WeightAccumulator {
    /// Returns each distinct target of `edges` with its total weight, in order of first occurrence.
    /// There must be at most `max_labels` distinct targets.
    #[inline]
    pub fn sum_weights(&mut self, max_labels: usize, edges: impl Iterator<Item = Edge>) -> &[Edge] {
        let slot_count = (2 * max_labels).next_power_of_two().max(MIN_SLOTS);
        self.slots.resize(self.slots.len().max(slot_count), EMPTY);
        self.used_slots.resize(self.used_slots.len().max(max_labels + 1), 0);
        let slots = &mut self.slots[..slot_count];
        let used = &mut self.used_slots[..];
        let shift = 64 - slot_count.trailing_zeros();
        let mut count = 0;
        // Whether a label is new is unpredictable, so the loop does not branch on it.
        for edge in edges {
            let mut slot =
                (u64::from(edge.target).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> shift) as usize;
            while (slots[slot].target ^ edge.target).min(!slots[slot].target) != 0 {
                slot = (slot + 1) & (slot_count - 1);
            }
            used[count] = slot as u32;
            count += usize::from(slots[slot].target == EMPTY.target);
            slots[slot] = Edge { weight: slots[slot].weight.saturating_add(edge.weight), ..edge };
        }
        self.sums.clear();
        self.sums.extend(
            used[..count].iter().map(|&slot| std::mem::replace(&mut slots[slot as usize], EMPTY)),
        );
        &self.sums
    }

    /// Returns [`Self::sum_weights`] of `edges`, with each target replaced by `labels[target]`.
    #[inline]
    pub fn sum_by_label(&mut self, edges: &[Edge], labels: &[u32]) -> &[Edge] {
        self.sum_weights(
            edges.len(),
            edges.iter().map(|edge| Edge { target: labels[edge.target as usize], ..*edge }),
        )
    }
}
