//! Uniform sampling of a node's edges.

use std::hint::select_unpredictable;

use bpb_wire::{Fanout, NodeId};

use crate::random::{fold_in, uniform_index};

/// Up to this sample size, a linear search for duplicates is faster than a bitmap of the edges.
const MAX_LINEAR_SEARCH_COUNT: u64 = 32;

/// Samples edges without replacement by Floyd's algorithm, whose cost depends on the fanout and not
/// on the degree.
#[derive(Default)]
pub struct UniformSampler {
    /// One bit per edge of the current node. Every bit is clear between calls.
    selected_bits: Vec<u64>,
}

impl UniformSampler {
    /// Appends to `output` the indices that `node` samples from `first_edge..first_edge + degree`.
    #[inline]
    pub fn sample_edges(
        &mut self,
        fanout: Fanout,
        rng_key: u64,
        node: NodeId,
        first_edge: u64,
        degree: u64,
        output: &mut Vec<u64>,
    ) {
        let count = match fanout {
            Fanout::AtMost(count) if u64::from(count) < degree => u64::from(count),
            _ => return output.extend(first_edge..first_edge + degree),
        };
        let rng_key = fold_in(rng_key, node.0);
        let start = output.len();
        output.extend(
            (degree - count..degree)
                .map(|last| first_edge + uniform_index(rng_key, last, last + 1)),
        );
        let selected = &mut output[start..];
        // A duplicate is replaced by the upper bound of the range that it was drawn from.
        let replacement = first_edge + degree - count;
        // The next two cases avoid branching on random values, which would be mispredicted.
        if degree <= 64 {
            let mut selected_bits = 0u64;
            for (edge, replacement) in selected.iter_mut().zip(replacement..) {
                *edge = select_unpredictable(
                    selected_bits >> (*edge - first_edge) & 1 == 1,
                    replacement,
                    *edge,
                );
                selected_bits |= 1 << (*edge - first_edge);
            }
            return;
        }
        if count <= MAX_LINEAR_SEARCH_COUNT {
            for index in 1..selected.len() {
                let edge = selected[index];
                let is_duplicate = selected[..index]
                    .iter()
                    .fold(false, |is_duplicate, &earlier| is_duplicate | (earlier == edge));
                selected[index] =
                    select_unpredictable(is_duplicate, replacement + index as u64, edge);
            }
            return;
        }
        self.selected_bits.resize(self.selected_bits.len().max(degree.div_ceil(64) as usize), 0);
        let locate_bit =
            |edge: u64| (((edge - first_edge) / 64) as usize, 1u64 << ((edge - first_edge) % 64));
        for (edge, replacement) in selected.iter_mut().zip(replacement..) {
            let (word, mask) = locate_bit(*edge);
            if self.selected_bits[word] & mask != 0 {
                *edge = replacement;
            }
            let (word, mask) = locate_bit(*edge);
            self.selected_bits[word] |= mask;
        }
        for &edge in selected.iter() {
            self.selected_bits[locate_bit(edge).0] = 0;
        }
    }
}
