//! Computes exact ROC-AUC in bounded memory, by an external sort of the scores.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use crate::distributed::ProcessGroup;
use crate::scratch::describe_spill_failure;

/// A key holds the label column, then the score's 32 bits in sort order, then 1 for a positive.
type Key = u64;
const KEY_BYTES: usize = size_of::<Key>();
const COLUMN_SHIFT: u32 = 33;
/// The minimum number of keys in a spilled run, and in one read of it.
const MIN_RUN_KEYS: usize = 1 << 16;
const MIN_READ_KEYS: usize = 1 << 9;
/// The number of keys that a rank receives in one round of the exchange, at most.
const ROUND_KEYS: usize = 1 << 18;

/// When and where scores spill to disk.
#[derive(Clone, Debug)]
pub struct SpillOptions {
    /// The memory limit of one [`ScoreSet`].
    pub buffer_bytes: u64,
    /// The directory in which the scratch file is created.
    pub directory: PathBuf,
}

/// The scores of binary decisions. The default keeps all of them in memory.
#[derive(Debug, Default)]
pub struct ScoreSet {
    buffer: Vec<Key>,
    spill_options: Option<SpillOptions>,
    /// An unnamed file of sorted runs, and each run's range of key indices in it.
    file: Option<File>,
    runs: Vec<Range<usize>>,
}

/// Reads the keys of one run in chunks.
struct RunReader {
    unread: Range<usize>,
    chunk: std::vec::IntoIter<Key>,
}

impl ScoreSet {
    /// Creates an empty set that spills as `spill_options` says.
    pub fn new(spill_options: SpillOptions) -> Self {
        Self { spill_options: Some(spill_options), ..Self::default() }
    }

    /// Adds a score of the label column `column`. [`Self::reserve`] enforces the memory limit.
    #[inline]
    pub fn push(&mut self, column: usize, score: f32, is_positive: bool) {
        // Adding zero turns -0 into 0, with which it ties.
        let bits = (score + 0.0).to_bits();
        let ordered_bits = if bits >> 31 == 1 { !bits } else { bits | 1 << 31 };
        self.buffer.push(
            (column as Key) << COLUMN_SHIFT | Key::from(ordered_bits) << 1 | Key::from(is_positive),
        );
    }

    /// Spills the buffer if `count` more scores would exceed its limit.
    pub fn reserve(&mut self, count: usize) -> Result<()> {
        let Some(options) = &self.spill_options else { return Ok(()) };
        let max_keys = (options.buffer_bytes as usize / KEY_BYTES).max(MIN_RUN_KEYS);
        if self.buffer.len() + count > max_keys {
            self.spill_buffer()?;
        }
        Ok(())
    }

    fn spill_buffer(&mut self) -> Result<()> {
        let Some(options) = self.spill_options.as_ref().filter(|_| !self.buffer.is_empty()) else {
            return Ok(());
        };
        let describe = || describe_spill_failure(&options.directory);
        let file = match &mut self.file {
            Some(file) => file,
            file => file.insert(tempfile::tempfile_in(&options.directory).with_context(describe)?),
        };
        let start = self.runs.last().map_or(0, |run| run.end);
        self.buffer.par_sort_unstable();
        file.write_all_at(cast_slice(&self.buffer), (start * KEY_BYTES) as u64)
            .with_context(describe)?;
        self.runs.push(start..start + self.buffer.len());
        self.buffer.clear();
        Ok(())
    }

    /// Reads at most `max_count` keys from the front of `unread`, and advances that range.
    fn read_keys(&self, unread: &mut Range<usize>, max_count: usize) -> Result<Vec<Key>> {
        let mut keys = vec![0; unread.len().min(max_count)];
        if let Some(file) = &self.file {
            file.read_exact_at(cast_slice_mut(&mut keys), (unread.start * KEY_BYTES) as u64)
                .context("cannot read the scratch file of evaluation scores")?;
        }
        unread.start += keys.len();
        Ok(keys)
    }

    /// Exchanges scores so that each column is complete on one rank. Every rank calls this.
    pub fn partition_by_column(
        mut self,
        group: &ProcessGroup,
        options: SpillOptions,
    ) -> Result<Self> {
        let rank_count = group.rank.count;
        let mut unread = 0..self.runs.last().map_or(0, |run| run.end);
        let chunk_keys = ROUND_KEYS.div_ceil(rank_count);
        let local_rounds =
            unread.len().div_ceil(chunk_keys) + self.buffer.len().div_ceil(chunk_keys);
        let mut received = Self::new(options);
        for _ in 0..group.all_gather(&local_rounds)?.into_iter().max().unwrap_or(0) {
            let keys = if unread.is_empty() {
                self.buffer.split_off(self.buffer.len().saturating_sub(chunk_keys))
            } else {
                self.read_keys(&mut unread, chunk_keys)?
            };
            let mut messages = vec![Vec::new(); rank_count];
            for key in keys {
                messages[(key >> COLUMN_SHIFT) as usize % rank_count].extend(key.to_ne_bytes());
            }
            for message in group.all_to_all(messages)? {
                received.reserve(message.len() / KEY_BYTES)?;
                let keys = message.as_chunks().0.iter().copied().map(Key::from_ne_bytes);
                received.buffer.extend(keys);
            }
        }
        Ok(received)
    }

    /// Calls `visit` with every key, in ascending order.
    fn visit_sorted(mut self, mut visit: impl FnMut(Key)) -> Result<()> {
        if self.runs.is_empty() {
            self.buffer.par_sort_unstable();
            for &key in &self.buffer {
                visit(key);
            }
            return Ok(());
        }
        self.spill_buffer()?;
        self.buffer = Vec::new();
        let chunk_keys = (self.runs[0].len() / self.runs.len()).max(MIN_READ_KEYS);
        let read_next = |reader: &mut RunReader| {
            if reader.chunk.len() == 0 {
                reader.chunk = self.read_keys(&mut reader.unread, chunk_keys)?.into_iter();
            }
            anyhow::Ok(reader.chunk.next())
        };
        let mut readers = Vec::new();
        let mut heap = BinaryHeap::new();
        for (index, run) in self.runs.iter().enumerate() {
            let reader = RunReader { unread: run.clone(), chunk: Default::default() };
            heap.extend(read_next(readers.push_mut(reader))?.map(|key| Reverse((key, index))));
        }
        while let Some(mut smallest) = heap.peek_mut() {
            let Reverse((key, index)) = *smallest;
            visit(key);
            match read_next(&mut readers[index])? {
                Some(next_key) => *smallest = Reverse((next_key, index)),
                None => drop(PeekMut::pop(smallest)),
            }
        }
        Ok(())
    }

    /// Returns the index and ROC-AUC of each column that has both classes, in ascending order.
    /// That is the probability that a positive scores above a negative, with ties counting half.
    pub fn compute_areas(self) -> Result<Vec<(usize, f64)>> {
        let mut columns: Vec<ColumnCounts> = Vec::new();
        self.visit_sorted(|key| {
            let column = (key >> COLUMN_SHIFT) as usize;
            match columns.last_mut().filter(|counts| counts.column == column) {
                Some(counts) => counts.add_key(key),
                None => {
                    columns.push_mut(ColumnCounts { column, ..Default::default() }).add_key(key)
                }
            }
        })?;
        let compute_area = |counts: ColumnCounts| {
            let pair_count = counts.negatives as f64 * counts.positives as f64;
            (pair_count > 0.0).then(|| (counts.column, counts.half_wins as f64 / 2.0 / pair_count))
        };
        Ok(columns.into_iter().filter_map(compute_area).collect())
    }
}

/// Counts one column's keys, which arrive in ascending order: at equal scores, negatives first.
#[derive(Default)]
struct ColumnCounts {
    column: usize,
    negatives: u64,
    positives: u64,
    /// The last key without its class bit, and the number of negatives with a lower score.
    last_score: Key,
    lower_negatives: u64,
    /// Two for each pair whose positive scores higher, and one for each tie.
    half_wins: u128,
}

impl ColumnCounts {
    fn add_key(&mut self, key: Key) {
        if key >> 1 != self.last_score {
            self.last_score = key >> 1;
            self.lower_negatives = self.negatives;
        }
        let is_positive = key & 1;
        self.positives += is_positive;
        self.negatives += 1 - is_positive;
        self.half_wins += u128::from(is_positive * (self.lower_negatives + self.negatives));
    }
}

#[cfg(test)]
mod tests {
    use bpb_sampling::random::uniform_index;

    use super::*;

    #[test]
    fn spilled_scores_give_the_areas_of_the_pairwise_definition() {
        const COLUMNS: usize = 3;
        const LEVELS: [f32; 6] = [-7.5, -1e-30, -0.0, 0.0, 0.25, f32::INFINITY];
        let directory = tempfile::tempdir().unwrap();
        let mut scores =
            ScoreSet::new(SpillOptions { buffer_bytes: 0, directory: directory.path().into() });
        let mut histogram = [[[0.0; LEVELS.len()]; 2]; COLUMNS];
        for index in 0..300_000 {
            let column = index as usize % COLUMNS;
            let level = uniform_index(1, index, LEVELS.len() as u64) as usize;
            let is_positive = uniform_index(2, index, 10) as usize <= level + column;
            histogram[column][usize::from(is_positive)][level] += 1.0;
            scores.reserve(1).unwrap();
            scores.push(column, LEVELS[level], is_positive);
        }
        assert_eq!(scores.runs.len(), 4);
        let expected = histogram.iter().map(|[negatives, positives]| {
            let mut wins = 0.0;
            for (positive, positive_count) in LEVELS.iter().zip(positives) {
                for (negative, negative_count) in LEVELS.iter().zip(negatives) {
                    let win = f64::from(positive > negative) + f64::from(positive >= negative);
                    wins += win / 2.0 * positive_count * negative_count;
                }
            }
            wins / (negatives.iter().sum::<f64>() * positives.iter().sum::<f64>())
        });
        assert_eq!(scores.compute_areas().unwrap(), Vec::from_iter(expected.enumerate()));
    }
}
