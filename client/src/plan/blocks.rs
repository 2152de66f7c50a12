//! Feature-oriented sampling: a batch is restricted to a few id ranges, so its rows are contiguous.
//!
//! Ingestion gives neighbors nearby ids, so a range retains many of its nodes' edges. Nearby nodes
//! also tend to share a class, so the seeds are divided into equal strata, and each stratum
//! supplies the centre of one range.

use std::ops::Range;
use std::sync::Arc;

use bpb_sampling::random::{fold_in, uniform_index};
use bpb_wire::limits::{MAX_BLOCKS, MAX_REQUEST_NODES};
use bpb_wire::{NodeId, SamplerInput, SamplingMethod};

/// Chooses the id ranges (blocks) and the seeds of each step.
pub(super) struct BlockSampler {
    /// Sorted by id.
    seeds: Arc<[NodeId]>,
    block_count: usize,
    /// Maximum distance of a block's ids from its centre.
    radius: u64,
    /// The fraction of the seeds within the blocks that a step takes.
    seed_fraction: f64,
    /// Number of steps per epoch.
    pub step_count: usize,
}

impl BlockSampler {
    /// Creates a sampler of `block_count` blocks with `node_count` ids in total. An epoch has
    /// `step_count` steps, or more if the blocks contain too few seeds.
    pub fn new(
        seeds: Arc<[NodeId]>,
        block_count: usize,
        node_count: u64,
        step_count: usize,
    ) -> Self {
        let block_count = block_count.clamp(1, MAX_BLOCKS.min(seeds.len()));
        let radius = (node_count / block_count as u64 / 2).min(u64::MAX / 4);
        let sampler = Self { seeds, block_count, radius, seed_fraction: 1.0, step_count };
        // A sample of some thousands of seeds estimates the mean with enough precision.
        let sample = sampler.seeds.iter().step_by(sampler.seeds.len().div_ceil(1 << 14));
        let mean_probability =
            sample.clone().map(|&seed| sampler.compute_inclusion_probability(seed)).sum::<f64>()
                / sample.len() as f64;
        let step_count = step_count.max(mean_probability.recip().round() as usize);
        Self {
            seed_fraction: (mean_probability * step_count as f64).recip().min(1.0),
            step_count,
            ..sampler
        }
    }

    fn get_block_around(&self, centre: NodeId) -> Range<u64> {
        centre.0.saturating_sub(self.radius)..centre.0 + self.radius + 1
    }

    /// Returns the range of indices of the seeds whose ids are in `ids`.
    fn find_seed_indices(&self, ids: &Range<u64>) -> Range<usize> {
        let [start, end] =
            [ids.start, ids.end].map(|id| self.seeds.partition_point(|seed| seed.0 < id));
        start..end
    }

    fn get_stratum(&self, index: usize) -> Range<usize> {
        let [start, end] =
            [index, index + 1].map(|index| (index * self.seeds.len()).div_ceil(self.block_count));
        start..end
    }

    /// Returns the probability that a step includes `seed`: that some stratum's centre is within
    /// `radius` of it, and that it is then selected.
    pub fn compute_inclusion_probability(&self, seed: NodeId) -> f64 {
        let nearby_seeds = self.find_seed_indices(&self.get_block_around(seed));
        let strata = (nearby_seeds.start * self.block_count / self.seeds.len()..self.block_count)
            .map(|index| self.get_stratum(index));
        let get_miss_probability = |stratum: Range<usize>| {
            1.0 - (stratum.end.min(nearby_seeds.end) - stratum.start.max(nearby_seeds.start)) as f64
                / stratum.len() as f64
        };
        self.seed_fraction
            * (1.0
                - strata
                    .take_while(|stratum| stratum.start < nearby_seeds.end)
                    .map(get_miss_probability)
                    .product::<f64>())
    }

    /// Returns the step that `rng_key` determines.
    pub fn sample_step(&self, rng_key: u64) -> SamplerInput {
        let sample_block = |index| {
            let stratum = &self.seeds[self.get_stratum(index)];
            self.get_block_around(
                stratum[uniform_index(
                    fold_in(rng_key, u64::MAX - 1),
                    index as u64,
                    stratum.len() as u64,
                ) as usize],
            )
        };
        let mut blocks = Vec::from_iter((0..self.block_count).map(sample_block));
        blocks.dedup_by(|later, earlier| {
            let overlaps = later.start <= earlier.end;
            if overlaps {
                earlier.end = later.end;
            }
            overlaps
        });
        let candidate_seeds = Vec::from_iter(
            blocks.iter().flat_map(|block| &self.seeds[self.find_seed_indices(block)]),
        );
        // Systematic sampling from a random start spreads the seeds over the blocks. If it selects
        // none, the step takes one seed, which slightly biases the loss weights.
        let start = fold_in(rng_key, u64::MAX) as f64 / 2f64.powi(64);
        let indices = (0..)
            .map(|sample_index| ((start + f64::from(sample_index)) / self.seed_fraction) as usize);
        let mut seeds = Vec::from_iter(
            indices
                .map_while(|index| candidate_seeds.get(index).copied().copied())
                .take(MAX_REQUEST_NODES),
        );
        if seeds.is_empty() {
            seeds.push(
                *candidate_seeds
                    [(start * candidate_seeds.len() as f64) as usize % candidate_seeds.len()],
            );
        }
        SamplerInput {
            method: SamplingMethod::Block { blocks },
            ..SamplerInput::new(seeds, rng_key)
        }
    }
}
