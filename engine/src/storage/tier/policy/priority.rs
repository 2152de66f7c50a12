//! The default policy, which caches the pages that save the most time per byte.
//!
//! A page's frequency starts as its planned access probability, weighted as if it had been observed
//! for many rounds. In each round it decays and the observed access count is added. If the counts
//! disagree with the frequencies, the decay is immediate. All pages have one size, so ranking by
//! frequency times measured miss cost also gives DUCATI's split of memory between rows and lists.
//!
//! When consecutive batches are correlated, as LABOR's are, recent accesses predict better than the
//! frequencies. They are blended in to the extent that they have predicted the counts.

use std::ops::Range;

use bpb_core::Result;
use bpb_core::memory::{Arena, prefetch};
use fixedbitset::FixedBitSet;
use half::bf16;

use super::{CachePolicy, InitialCacheState};
use crate::storage::PageLayout;

/// The time constant of the frequencies' decay, and the weight of the plan, in rounds.
const DECAY_ROUNDS: f32 = 64.0;
/// The time constant of the recent access rates, in rounds.
const RECENT_ROUNDS: f32 = 3.0;
/// Recent accesses are ignored unless they predict more than this fraction of the counts.
const MIN_RECENCY_FRACTION: f32 = 0.1;
/// Agreement between frequencies and counts below this value indicates a workload shift.
const MIN_AGREEMENT: f64 = 0.75;
/// Adjacent ids share a cluster, so a region's mean is a prior for its rarely accessed pages.
const REGION_PAGES: usize = 64;
const REGION_WEIGHT: f32 = 0.5;
/// A page replaces another only if its value is more than this many times as high.
const REPLACEMENT_MARGIN: f32 = 1.5;
/// No page is replaced unless the round's swaps together save this fraction of all reads.
const MIN_GAIN_FRACTION: f32 = 0.004;
/// A value's histogram bucket is its exponent and the first three bits of its mantissa.
const BUCKET_SHIFT: u32 = 20;
const PREFETCH_DISTANCE: usize = 32;
const BUCKET_COUNT: usize = 1 << (31 - BUCKET_SHIFT);

/// Ranks pages by decayed access frequency times miss cost.
pub struct PriorityPolicy {
    tables: Vec<Range<usize>>,
    frequencies: Vec<f32>,
    /// Each page's moving average of accesses per round.
    recent_rates: Vec<bf16>,
    /// The weight of `recent_rates` relative to `frequencies`.
    recent_weight: f32,
    /// Each page's accesses in the current round.
    access_counts: Arena<u16>,
    total_access_count: usize,
    /// Deduplicates the pages of one read. It is empty between calls.
    seen: FixedBitSet,
    target_resident_set: FixedBitSet,
    capacity: Option<usize>,
}

impl PriorityPolicy {
    /// Creates a policy whose frequencies start in proportion to the initial priorities.
    pub fn new(
        layout: &PageLayout,
        InitialCacheState { priorities, resident_set, .. }: InitialCacheState,
    ) -> Result<Self> {
        let create_empty_set = || FixedBitSet::with_capacity(layout.page_count);
        let mut policy = Self {
            tables: layout.tables.iter().map(|table| table.page_range()).collect(),
            frequencies: priorities,
            recent_rates: vec![bf16::ZERO; layout.page_count],
            recent_weight: 0.0,
            access_counts: Arena::new(layout.page_count)?,
            total_access_count: 0,
            seen: create_empty_set(),
            target_resident_set: resident_set.unwrap_or_else(create_empty_set),
            capacity: None,
        };
        let total: f64 = policy.frequencies.iter().copied().map(f64::from).sum();
        let scale = if total > 0.0 {
            DECAY_ROUNDS * (policy.accesses_per_round() as f64 / total) as f32
        } else {
            0.0
        };
        for frequency in policy.frequencies.iter_mut() {
            *frequency *= scale;
        }
        Ok(policy)
    }

    /// Ending a round scans all pages a few times, so a round lasts for about as many accesses.
    fn accesses_per_round(&self) -> usize {
        (self.frequencies.len() / 2).max(1024)
    }

    fn end_round(&mut self) {
        let mut total = [0.0; 2];
        let mut squares = [0.0; 2];
        let mut dot_product = 0.0;
        for (&frequency, &count) in self.frequencies.iter().zip(&*self.access_counts) {
            let values = [f64::from(frequency), f64::from(count)];
            for side in 0..2 {
                (total[side], squares[side]) =
                    (total[side] + values[side], squares[side] + values[side] * values[side]);
            }
            dot_product += values[0] * values[1];
        }
        // The mean frequency of the accessed pages, and the mean count of the frequent ones, each
        // relative to its expectation if both agreed. Sampling noise adds one to the second moment.
        let [frequency_ratio, count_ratio] = [0, 1].map(|side| {
            let expected = squares[side] / total[side] - 1.0;
            if expected > 1.0 && total[0] > 0.0 {
                dot_product / total[1 - side] / expected
            } else {
                1.0
            }
        });
        let agreement = frequency_ratio.min((frequency_ratio * count_ratio).sqrt());
        let decay =
            (agreement / MIN_AGREEMENT).min(1.0).powi(4) as f32 * (1.0 - 1.0 / DECAY_ROUNDS);
        self.fit_recent_weight((total[1] / total[0].max(1e-20)) as f32);
        for (frequency, count) in self.frequencies.iter_mut().zip(&mut *self.access_counts) {
            // The lower bound avoids subnormal numbers, which are slow.
            *frequency = (*frequency * decay).max(1e-20) + f32::from(std::mem::take(count));
        }
        self.total_access_count = 0;
    }

    /// Fits, by least squares, the blend of frequencies and recent rates that best predicts this
    /// round's counts. `count_scale` converts a frequency to an expected count.
    fn fit_recent_weight(&mut self, count_scale: f32) {
        let mut covariance = 0.0;
        let mut variance = 1e-20;
        for ((&frequency, recent), &count) in
            self.frequencies.iter().zip(&mut self.recent_rates).zip(&*self.access_counts)
        {
            let expected = frequency * count_scale;
            let recent_rate = recent.to_f32();
            let count = f32::from(count);
            // The most frequent pages stay cached in any case, so they are weighted less.
            let scale = (recent_rate - expected) / (1.0 + 4.0 * expected);
            covariance += f64::from(scale * (count - expected));
            variance += f64::from(scale * (recent_rate - expected));
            *recent = bf16::from_f32(recent_rate + (count - recent_rate) / RECENT_ROUNDS);
        }
        let fraction = ((covariance / variance) as f32).min(0.98);
        self.recent_weight = if fraction > MIN_RECENCY_FRACTION {
            fraction / (1.0 - fraction) / count_scale
        } else {
            0.0
        };
    }

    /// Calls `visit` with each page and the histogram bucket of its value.
    fn visit_buckets(
        tables: &[Range<usize>],
        frequencies: &[f32],
        recent_rates: &[bf16],
        recent_weight: f32,
        miss_costs: &[f32],
        mut visit: impl FnMut(usize, usize),
    ) {
        for (table, cost) in tables.iter().zip(miss_costs) {
            for (region, first_page) in frequencies[table.clone()]
                .chunks(REGION_PAGES)
                .zip(table.clone().step_by(REGION_PAGES))
            {
                let mean = region.iter().sum::<f32>() / region.len() as f32;
                // The prior saturates: in a frequently accessed region, a page's own count
                // suffices.
                let region_prior = REGION_WEIGHT * mean / (1.0 + mean / 2.0);
                for (page, frequency) in (first_page..).zip(region) {
                    let rate =
                        frequency + region_prior + recent_weight * recent_rates[page].to_f32();
                    visit(page, ((rate * cost).to_bits() >> BUCKET_SHIFT) as usize % BUCKET_COUNT);
                }
            }
        }
    }

    /// Updates the target set, and returns whether it changed. Histograms of the values find the
    /// best and worst pages without sorting.
    fn select_pages(&mut self, capacity: usize, miss_costs: &[f32]) -> bool {
        let mut histograms = [vec![0usize; BUCKET_COUNT], vec![0; BUCKET_COUNT]];
        Self::visit_buckets(
            &self.tables,
            &self.frequencies,
            &self.recent_rates,
            self.recent_weight,
            miss_costs,
            |page, bucket| histograms[usize::from(self.target_resident_set[page])][bucket] += 1,
        );
        let [mut admissions, mut evictions] = plan_replacements(histograms, capacity);
        if admissions.iter().chain(&evictions).all(|&count| count == 0) {
            return false;
        }
        Self::visit_buckets(
            &self.tables,
            &self.frequencies,
            &self.recent_rates,
            self.recent_weight,
            miss_costs,
            |page, bucket| {
                let remaining_count = if self.target_resident_set[page] {
                    &mut evictions[bucket]
                } else {
                    &mut admissions[bucket]
                };
                if *remaining_count > 0 {
                    *remaining_count -= 1;
                    self.target_resident_set.toggle(page);
                }
            },
        );
        true
    }
}

/// Given the histograms of uncached and cached pages, returns each bucket's admissions and
/// evictions.
fn plan_replacements(histograms: [Vec<usize>; 2], capacity: usize) -> [Vec<usize>; 2] {
    let get_bucket_value = |bucket: usize| f32::from_bits((bucket as u32) << BUCKET_SHIFT);
    let total: f32 = (0..BUCKET_COUNT)
        .filter(|&bucket| histograms[0][bucket] + histograms[1][bucket] > 0)
        .map(|bucket| {
            (histograms[0][bucket] + histograms[1][bucket]) as f32 * get_bucket_value(bucket)
        })
        .sum();
    let [mut uncached, mut cached] = histograms.clone();
    let resident_count: usize = cached.iter().sum();
    let take_from_bucket = |mut remaining: usize, count: &mut usize| {
        let taken = remaining.min(*count);
        (remaining, *count) = (remaining - taken, *count - taken);
        remaining
    };
    uncached.iter_mut().rev().fold(capacity.saturating_sub(resident_count), take_from_bucket);
    cached.iter_mut().fold(resident_count.saturating_sub(capacity), take_from_bucket);

    let unswapped = [uncached.clone(), cached.clone()];
    let mut gain = 0.0;
    while let (Some(best), Some(worst)) =
        (uncached.iter().rposition(|&count| count > 0), cached.iter().position(|&count| count > 0))
    {
        if get_bucket_value(best) <= REPLACEMENT_MARGIN * get_bucket_value(worst) {
            break;
        }
        let swap_count = uncached[best].min(cached[worst]);
        (uncached[best], cached[worst]) = (uncached[best] - swap_count, cached[worst] - swap_count);
        gain += swap_count as f32 * (get_bucket_value(best) - get_bucket_value(worst));
    }
    let unchanged = if gain > MIN_GAIN_FRACTION * total { [uncached, cached] } else { unswapped };
    [0, 1].map(|side| {
        histograms[side]
            .iter()
            .zip(&unchanged[side])
            .map(|(total_count, unchanged)| total_count - unchanged)
            .collect()
    })
}

impl CachePolicy for PriorityPolicy {
    fn record_accesses(&mut self, pages: &[u32]) {
        // A read fetches a page once, however many of its items it requests.
        let counts = &mut self.access_counts[..];
        for (index, &page) in pages.iter().enumerate() {
            prefetch(
                counts,
                pages.get(index + PREFETCH_DISTANCE).copied().unwrap_or(page) as usize,
            );
            let is_new = !self.seen.put(page as usize);
            counts[page as usize] = counts[page as usize].saturating_add(is_new.into());
            self.total_access_count += usize::from(is_new);
        }
        for &page in pages.iter() {
            self.seen.remove(page as usize);
        }
    }

    fn update_target(&mut self, capacity: usize, miss_costs: &[f32]) -> bool {
        let is_due = self.total_access_count >= self.accesses_per_round();
        if is_due {
            self.end_round();
        }
        (self.capacity.replace(capacity) != Some(capacity) || is_due)
            && self.select_pages(capacity, miss_costs)
    }

    fn target_resident_set(&self) -> &FixedBitSet {
        &self.target_resident_set
    }

    fn priorities(&self) -> &[f32] {
        &self.frequencies
    }
}
