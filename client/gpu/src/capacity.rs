//! The fixed lengths of a batch's buffers, which let a captured graph serve batches of any smaller
//! size.

use bpb_engine::{Error, Result};
use bpb_wire::limits::MAX_BATCH_ITEMS;
use bpb_wire::{BatchShape, BatchSpec, MemoryFootprint, Schema};

use crate::Counts;

/// `Overflow` of `batch.h`. The third kind is that of staged rows.
const NODE_OVERFLOW: u64 = 1;
const EDGE_OVERFLOW: u64 = 2;
/// A length that overflowed grows to this multiple of what was required.
const GROWTH_FACTOR: f64 = 1.125;
/// An estimate exceeds the largest sample by this factor, these standard deviations and these
/// items.
const MARGIN_FACTOR: f64 = 1.02;
const MARGIN_DEVIATIONS: f64 = 3.0;
const MARGIN_ITEMS: usize = 32;
/// Sizes are probed at multiples of this length, so that alignment cancels out.
const PROBE_LENGTH: usize = 1 << 16;
/// Bounds what aligning every array adds to a size that is linear in the lengths.
const ALIGNMENT_SLACK_BYTES: u64 = 16 << 10;

/// The lengths of a batch's buffers. `nodes` and `edges` are cumulative over hops, and so sorted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Entry `h` is the number of nodes within `h` hops of the seeds.
    pub nodes: Vec<usize>,
    /// Entry `h` is the number of edges within `h` hops of the seeds.
    pub edges: Vec<usize>,
    /// The number of rows that are not in the device cache.
    pub staged_rows: usize,
}

impl Capacity {
    /// Returns a capacity for `hop_count` hops in which every length is zero.
    pub fn empty(hop_count: usize) -> Self {
        Self { nodes: vec![0; hop_count + 1], edges: vec![0; hop_count + 1], staged_rows: 0 }
    }

    /// Returns the lengths that `seed_count` seeds need before any hop is sampled.
    pub(crate) fn from_seed_count(hop_count: usize, seed_count: usize) -> Self {
        Self { nodes: vec![seed_count; hop_count + 1], ..Self::empty(hop_count) }
    }

    /// Returns the exact lengths of a batch without staged rows.
    pub fn from_shape(shape: &BatchShape) -> Self {
        let edges_within = |hops| shape.edges_per_hop[..hops].iter().sum::<u32>() as usize;
        Self {
            nodes: (0..=shape.hop_count()).map(|hops| shape.count_nodes_within(hops)).collect(),
            edges: (0..=shape.hop_count()).map(edges_within).collect(),
            staged_rows: 0,
        }
    }

    /// Returns lengths that no batch of `spec` with at most `seed_count` seeds exceeds.
    pub fn get_upper_bound(schema: &Schema, spec: &BatchSpec, seed_count: usize) -> Self {
        let max_node_count = (schema.node_count() as usize + seed_count).min(MAX_BATCH_ITEMS);
        let mut bound = Self { nodes: vec![seed_count], edges: vec![0], staged_rows: 0 };
        let mut frontier_length = seed_count;
        for (hop, &fanout) in spec.fanouts.iter().enumerate() {
            let max_degree =
                spec.sampling_options.compute_max_edges_per_node(schema, hop, fanout) as usize;
            let edge_count = frontier_length.saturating_mul(max_degree).min(MAX_BATCH_ITEMS);
            frontier_length = edge_count.min(schema.node_count() as usize);
            bound.nodes.push((bound.nodes[hop] + frontier_length).min(max_node_count));
            bound.edges.push((bound.edges[hop] + edge_count).min(MAX_BATCH_ITEMS));
        }
        bound.with_all_rows_staged()
    }

    /// Returns lengths that batches like `samples` rarely exceed. `samples` is not empty.
    pub(crate) fn estimate_from_samples(samples: &[Self]) -> Self {
        let estimate_length = |get_length: &dyn Fn(&Self) -> usize| {
            let lengths = Vec::from_iter(samples.iter().map(|sample| get_length(sample) as f64));
            let mean = lengths.iter().sum::<f64>() / lengths.len() as f64;
            let squares = lengths.iter().map(|length| (length - mean).powi(2)).sum::<f64>();
            let deviation = (squares / lengths.len() as f64).sqrt();
            let largest = lengths.iter().copied().fold(0.0, f64::max);
            (MARGIN_FACTOR * largest + MARGIN_DEVIATIONS * deviation) as usize + MARGIN_ITEMS
        };
        let hops = 0..=samples[0].hop_count();
        let mut estimate = Self {
            nodes: hops.clone().map(|hop| estimate_length(&|sample| sample.nodes[hop])).collect(),
            edges: hops.map(|hop| estimate_length(&|sample| sample.edges[hop])).collect(),
            staged_rows: estimate_length(&|sample| sample.staged_rows),
        };
        estimate.edges[0] = 0;
        estimate.make_monotonic();
        estimate
    }

    fn make_monotonic(&mut self) {
        for hop in 1..=self.hop_count() {
            self.nodes[hop] = self.nodes[hop].max(self.nodes[hop - 1]);
            self.edges[hop] = self.edges[hop].max(self.edges[hop - 1]);
        }
    }

    /// Returns the number of hops.
    pub fn hop_count(&self) -> usize {
        self.nodes.len() - 1
    }

    /// Returns a capacity in which every row may miss the cache.
    pub fn with_all_rows_staged(self) -> Self {
        Self { staged_rows: self.nodes[self.hop_count()], ..self }
    }

    fn combine(&self, other: &Self, select: fn(usize, usize) -> usize) -> Self {
        let combine = |left: &[usize], right: &[usize]| {
            left.iter().zip(right).map(|(&left, &right)| select(left, right)).collect()
        };
        Self {
            nodes: combine(&self.nodes, &other.nodes),
            edges: combine(&self.edges, &other.edges),
            staged_rows: select(self.staged_rows, other.staged_rows),
        }
    }

    /// Returns the larger of each length, for the hops that both have.
    pub fn union(&self, other: &Self) -> Self {
        self.combine(other, usize::max)
    }

    /// Returns the smaller of each length, for the hops that both have.
    pub fn intersection(&self, other: &Self) -> Self {
        self.combine(other, usize::min)
    }

    /// Returns whether every length is at least the corresponding length of `other`.
    pub fn contains(&self, other: &Self) -> bool {
        self.union(other) == *self
    }

    pub(crate) fn scale(&self, factor: f64) -> Self {
        let scale = |&length: &usize| (length as f64 * factor).ceil() as usize;
        Self {
            nodes: self.nodes.iter().map(scale).collect(),
            edges: self.edges.iter().map(scale).collect(),
            staged_rows: scale(&self.staged_rows),
        }
    }

    /// Returns a capacity that holds `required`, with a margin limited by `bound`.
    pub(crate) fn grow(&self, required: &Self, bound: &Self) -> Self {
        self.union(&required.scale(GROWTH_FACTOR).intersection(bound)).union(required)
    }

    /// Returns the lengths that the batch with `counts` is known to need, if it overflowed.
    pub(crate) fn find_overflow(&self, counts: &Counts) -> Result<Option<Self>> {
        let length = counts.required_length as usize;
        let hop = counts.overflow_hop as usize;
        let mut required = Self::empty(self.hop_count());
        match counts.overflow {
            0 => return Ok(None),
            NODE_OVERFLOW => required.nodes[hop] = length,
            EDGE_OVERFLOW => required.edges[hop + 1] = length,
            _ => required.staged_rows = length,
        }
        if length > MAX_BATCH_ITEMS {
            return Err(Error::BadRequest(format!(
                "a batch needs {length} nodes or edges, and the limit is {MAX_BATCH_ITEMS}\n  help: lower the batch size or the fanouts"
            )));
        }
        required.make_monotonic();
        Ok(Some(required))
    }

    /// Returns what `footprint` gives for a batch with these lengths.
    pub fn get_footprint_bytes(&self, footprint: &MemoryFootprint) -> u64 {
        let sum_bytes = |lengths: &[usize], bytes: &[u64]| {
            let earlier_lengths = [0].iter().chain(lengths);
            let added =
                lengths.iter().zip(earlier_lengths).map(|(length, earlier)| length - earlier);
            added.zip(bytes).map(|(count, bytes)| count as u64 * bytes).sum::<u64>()
        };
        footprint.fixed_bytes
            + sum_bytes(&self.nodes, &footprint.node_bytes)
            + sum_bytes(&self.edges[1..], &footprint.edge_bytes)
    }

    /// Expresses `get_bytes`, which must be linear in the lengths except for alignment, as the
    /// footprint by which the engine splits batches. Every row counts as staged.
    pub(crate) fn to_footprint(
        hop_count: usize,
        get_bytes: impl Fn(&Self) -> usize,
    ) -> MemoryFootprint {
        let fixed_bytes = get_bytes(&Self::empty(hop_count));
        let probe = |change: &dyn Fn(&mut Self)| {
            let mut capacity = Self::empty(hop_count);
            change(&mut capacity);
            let bytes = get_bytes(&capacity.with_all_rows_staged());
            (bytes - fixed_bytes).div_ceil(PROBE_LENGTH) as u64
        };
        MemoryFootprint {
            fixed_bytes: fixed_bytes as u64 + ALIGNMENT_SLACK_BYTES,
            node_bytes: (0..=hop_count)
                .map(|hop| probe(&|capacity| capacity.nodes[hop..].fill(PROBE_LENGTH)))
                .collect(),
            edge_bytes: (1..=hop_count)
                .map(|hop| probe(&|capacity| capacity.edges[hop..].fill(PROBE_LENGTH)))
                .collect(),
        }
    }
}
