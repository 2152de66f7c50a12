//! LABOR (Balın and Çatalyürek, 2023): every node has one random variate, and each list selects the
//! neighbors with the smallest. Each sample is uniform, and the overlap between samples is maximal.
//!
//! Consecutive batches are correlated because only some variates change between them: each node has
//! a phase, and switches to its next variate when the age passes that phase.

use multiversion::multiversion;

use crate::random::{fmix32, fold_in};

const GOLDEN_RATIO: u32 = 0x9E37_79B9;
/// Lists are padded to a multiple of this, which is the width of the compiler's vectorized loops.
const LANES: usize = 64;
/// In a list of at most this length, an edge's index replaces the low bits of its variate.
const MAX_SHORT_LIST_LENGTH: usize = 1 << 12;
/// Up to this sample size, one scan of the list per selection is faster than partitioning it.
const MAX_SCAN_COUNT: usize = 32;
/// [`SmallestValues`] partitions its buffer at most once in this many values.
const MIN_SELECTION_SLACK: usize = 64;

/// Selects the smallest values of a sequence, in memory proportional to their number.
#[derive(Default)]
pub(crate) struct SmallestValues<T>(Vec<T>);

impl<T: Copy + Ord> SmallestValues<T> {
    /// Returns the `count` smallest of `values`, ascending.
    #[inline]
    pub fn select(&mut self, count: usize, values: impl Iterator<Item = T>) -> &[T] {
        let buffer = &mut self.0;
        let max_length = count + count.max(MIN_SELECTION_SLACK);
        let mut threshold = None;
        buffer.clear();
        for value in values {
            if threshold.is_none_or(|threshold| value < threshold) {
                buffer.push(value);
                if buffer.len() == max_length {
                    threshold = Some(*buffer.select_nth_unstable(count).1);
                    buffer.truncate(count);
                }
            }
        }
        if buffer.len() > count {
            buffer.select_nth_unstable(count);
            buffer.truncate(count);
        }
        buffer.sort_unstable();
        buffer
    }
}

/// Folds `source` to the 32 bits that its variate depends on.
#[inline(always)]
fn fold_id(source: u64) -> u32 {
    source as u32 ^ fmix32((source >> 32) as u32)
}

/// Computes the nodes' variates at one age.
#[derive(Clone, Copy)]
struct VariateGenerator {
    /// The RNG keys of the current generation of variates and of the next.
    rng_keys: [u32; 2],
    /// Nodes whose phase is below this use the next generation.
    progress: u32,
}

impl VariateGenerator {
    /// Returns the variate of `id`. A parallel edge gets a distinct one, so that each copy counts.
    #[inline(always)]
    fn compute_variate(self, id: u32, previous_id: u32, edge_index: u32) -> u32 {
        let id = if id == previous_id { id ^ edge_index.wrapping_mul(GOLDEN_RATIO) } else { id };
        let is_renewed = id.wrapping_mul(GOLDEN_RATIO) < self.progress;
        fmix32(id ^ if is_renewed { self.rng_keys[1] } else { self.rng_keys[0] })
    }
}

/// Selects the neighbors with the smallest variates.
pub struct LaborSampler {
    variates: VariateGenerator,
    pub(crate) sample_size: usize,
    /// The folded ids of a short list, preceded by an id that differs from the first.
    ids: Vec<u32>,
    ranks: Vec<u32>,
    smallest: SmallestValues<(u32, usize)>,
    selected: Vec<usize>,
}

impl LaborSampler {
    /// The maximum length of a list that is copied into a buffer. A longer list is streamed.
    pub const MAX_BUFFERED_EDGES: usize = MAX_SHORT_LIST_LENGTH;

    /// Creates a sampler of `sample_size` edges per list, with the variates of `rng_key` at `age`.
    pub fn new(rng_key: u64, age: u64, sample_size: usize) -> Self {
        let rng_keys = [0, 1].map(|generation_offset| {
            fold_in(rng_key, ((age >> 32) + generation_offset) % (1 << 32)) as u32
        });
        let (ids, ranks, smallest, selected) = Default::default();
        Self {
            variates: VariateGenerator { rng_keys, progress: age as u32 },
            sample_size,
            ids,
            ranks,
            smallest,
            selected,
        }
    }

    /// Returns the indices of the selected edges, by variate. `list` must exceed the sample size.
    #[inline]
    pub fn sample_edges<T: Copy + Into<u64>>(&mut self, list: &[T]) -> &[usize] {
        if list.len() > MAX_SHORT_LIST_LENGTH || self.sample_size > MAX_SCAN_COUNT {
            return self.sample_streaming(list.iter().map(|&source| source.into()).enumerate());
        }
        let padded_length = list.len().next_multiple_of(LANES);
        if self.ranks.len() < padded_length {
            self.ids.resize(padded_length + 1, 0);
            self.ranks.resize(padded_length, 0);
        }
        for (id, &source) in self.ids[1..].iter_mut().zip(list) {
            *id = fold_id(source.into());
        }
        self.ids[0] = !self.ids[1];
        self.selected.resize(self.sample_size, 0);
        select_by_scanning(
            self.variates,
            &self.ids,
            list.len() as u32,
            &mut self.ranks[..padded_length],
            &mut self.selected,
        );
        &self.selected
    }

    /// Samples like [`Self::sample_edges`] from more than [`Self::MAX_BUFFERED_EDGES`] edges, in
    /// memory that is independent of their number. `edges` yields sorted indices, each with its
    /// source.
    pub fn sample_streaming(&mut self, edges: impl Iterator<Item = (usize, u64)>) -> &[usize] {
        let variates = self.variates;
        let mut previous_id = None;
        let ranks = edges.enumerate().map(|(index, (edge_index, source))| {
            let id = fold_id(source);
            (
                variates.compute_variate(id, previous_id.replace(id).unwrap_or(!id), index as u32),
                edge_index,
            )
        });
        let smallest = self.smallest.select(self.sample_size, ranks);
        self.selected.clear();
        self.selected.extend(smallest.iter().map(|&(_, edge_index)| edge_index));
        &self.selected
    }
}

#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn select_by_scanning(
    variates: VariateGenerator,
    ids: &[u32],
    length: u32,
    ranks: &mut [u32],
    selected: &mut [usize],
) {
    const INDEX_MASK: u32 = MAX_SHORT_LIST_LENGTH as u32 - 1;
    let padded_length = ranks.len() / LANES * LANES;
    let ranks = &mut ranks[..padded_length];
    let previous = &ids[..padded_length];
    let ids = &ids[1..=padded_length];
    for index in 0..padded_length {
        let edge_index = index as u32;
        let rank = variates.compute_variate(ids[index], previous[index], edge_index) & !INDEX_MASK
            | edge_index;
        ranks[index] = if edge_index < length { rank } else { u32::MAX };
    }
    // Subtracting `floor` wraps the ranks that are already selected around to the largest values.
    let mut floor = 0u32;
    for selected in selected {
        let min_rank =
            ranks.iter().fold(u32::MAX, |min_rank, rank| min_rank.min(rank.wrapping_sub(floor)));
        let rank = min_rank.wrapping_add(floor);
        (*selected, floor) = ((rank & INDEX_MASK) as usize, rank.wrapping_add(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_list_selects_indices_of_smallest_variates() {
        let mut list = Vec::from_iter((0..20_000).map(|index| fold_in(7, index) as u32 % 15_000));
        list.sort_unstable();
        for count in [0, 1, 15, 33, 5000, 19_999] {
            let mut labor = LaborSampler::new(3, 1 << 31, count);
            let get_variate = |edge_index: usize| {
                let previous = edge_index.checked_sub(1).map(|index| fold_id(list[index].into()));
                let id = fold_id(list[edge_index].into());
                labor.variates.compute_variate(id, previous.unwrap_or(!id), edge_index as u32)
            };
            let mut expected = Vec::from_iter(0..list.len());
            expected.sort_by_cached_key(|&edge_index| get_variate(edge_index));
            assert_eq!(labor.sample_edges(&list), &expected[..count]);
        }
    }
}
