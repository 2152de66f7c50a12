//! BGL's proximity order: breadth-first sequences of seeds, rotated and interleaved.

use bpb_sampling::AdjacencyLists;
use bpb_sampling::random::{fold_in, shuffle, uniform_index};
use bpb_wire::{Dtype, Fanout, HopSamplingParams, NodeId, Role};
use fixedbitset::FixedBitSet;

use crate::{Graph, Result};

/// A breadth-first search stays within a region of this many consecutive ids, which ingestion made
/// close in the graph. An unrestricted search would span a small-world graph after a few levels.
const REGION_NODES: u64 = 1024;
/// Limits the edges that are read per seed, which bounds the memory used by hubs.
const NEIGHBOR_SAMPLING: HopSamplingParams = HopSamplingParams::new(Fanout::AtMost(32), 0);
/// Number of seeds per sampling request.
const CHUNK_SEEDS: usize = 1 << 16;
/// Maximum amount by which the total variation distance between a batch's label distribution and
/// the overall one may exceed that of a random batch.
const MAX_EXCESS_DISTANCE: f64 = 0.02;
/// Number of seeds that a batch takes from each sequence if there are no class labels.
const DEFAULT_SEEDS_PER_SEQUENCE: usize = 8;

/// The graph among the seeds that proximity order traverses. Seeds are identified by their indices.
pub(super) struct ProximityOrder {
    /// CSR offsets into `neighbors`, which holds each seed's neighbors among its region's seeds.
    offsets: Vec<usize>,
    neighbors: Vec<u32>,
    /// The index of each region's first seed, followed by the seed count.
    region_offsets: Vec<usize>,
    /// Number of sequences to interleave.
    pub sequence_count: usize,
}

impl ProximityOrder {
    /// Reads the edges among `seeds`, which must be sorted. Without `sequence_count`, the count is
    /// fitted to the class labels if the graph has any.
    pub fn new(
        graph: &Graph,
        seeds: &[NodeId],
        sequence_count: Option<usize>,
        batch_size: usize,
        rng_key: u64,
    ) -> Result<Self> {
        let mut offsets = vec![0];
        let mut neighbors = Vec::new();
        let mut region_offsets = vec![0];
        let mut adjacency = AdjacencyLists::default();
        let mut chunks = seeds.chunks(CHUNK_SEEDS);
        for region in seeds.chunk_by(|a, b| a.0 / REGION_NODES == b.0 / REGION_NODES) {
            let region_start = offsets.len() - 1;
            for seed_index in region_start..region_start + region.len() {
                if seed_index % CHUNK_SEEDS == 0 {
                    graph.sample_neighbors(
                        chunks.next().unwrap_or_default(),
                        &NEIGHBOR_SAMPLING,
                        &mut adjacency,
                    )?;
                }
                let neighbor_list = adjacency.get_neighbors(seed_index % CHUNK_SEEDS).iter();
                neighbors.extend(
                    neighbor_list
                        .filter_map(|node| region.binary_search(node).ok())
                        .map(|index| index as u32),
                );
                offsets.push(neighbors.len());
            }
            region_offsets.push(region_start + region.len());
        }
        let mut proximity = Self {
            offsets,
            neighbors,
            region_offsets,
            sequence_count: sequence_count
                .unwrap_or(batch_size.div_ceil(DEFAULT_SEEDS_PER_SEQUENCE))
                .max(1),
        };
        let labels = graph.column(Role::Label).ok();
        if let Some((labels, _)) =
            labels.filter(|(_, column)| column.dtype == Dtype::I32 && sequence_count.is_none())
        {
            proximity.fit_sequence_count(&graph.read_rows(labels, seeds)?, batch_size, rng_key);
        }
        Ok(proximity)
    }

    /// Selects the minimum sequence count that keeps each batch's class distribution close to the
    /// overall one.
    fn fit_sequence_count(&mut self, classes: &[i32], batch_size: usize, rng_key: u64) {
        let mut random_order = Vec::from_iter(0..classes.len());
        shuffle(&mut random_order, rng_key);
        let max_distance =
            compute_label_distance(classes, &random_order, batch_size) + MAX_EXCESS_DISTANCE;
        let traversal = self.traverse_seeds(rng_key);
        let candidate_counts =
            (0..).map(|power| 1 << power).take_while(|&count| count < batch_size);
        let mut valid_counts = candidate_counts.filter(|&count| {
            compute_label_distance(classes, &interleave_sequences(&traversal, count), batch_size)
                <= max_distance
        });
        self.sequence_count = valid_counts.next().unwrap_or(batch_size);
    }

    /// Returns every seed once: each region is traversed breadth-first from a random root, and the
    /// result is rotated by a random offset.
    fn traverse_seeds(&self, rng_key: u64) -> Vec<usize> {
        let seed_count = self.offsets.len() - 1;
        let mut traversal = Vec::with_capacity(seed_count);
        let mut visited = FixedBitSet::with_capacity(seed_count);
        for region in self.region_offsets.windows(2) {
            let region_start = region[0];
            let region_end = region[1];
            let root = region_start
                + uniform_index(rng_key, region_start as u64, (region_end - region_start) as u64)
                    as usize;
            for root in (root..region_end).chain(region_start..root) {
                let mut queue_head = traversal.len();
                traversal.extend((!visited.put(root)).then_some(root));
                while let Some(&seed) = traversal.get(queue_head) {
                    let neighbors = &self.neighbors[self.offsets[seed]..self.offsets[seed + 1]];
                    traversal.extend(
                        neighbors
                            .iter()
                            .map(|&index| region_start + index as usize)
                            .filter(|&seed| !visited.put(seed)),
                    );
                    queue_head += 1;
                }
            }
        }
        traversal.rotate_left(uniform_index(fold_in(rng_key, 0), 0, seed_count as u64) as usize);
        traversal
    }

    /// Returns the seed indices in the order of the epoch with `rng_key`.
    pub fn generate_order(&self, rng_key: u64) -> Vec<usize> {
        interleave_sequences(&self.traverse_seeds(rng_key), self.sequence_count)
    }
}

/// Splits `traversal` into `sequence_count` sequences, and merges them round-robin.
fn interleave_sequences(traversal: &[usize], sequence_count: usize) -> Vec<usize> {
    let sequence_length = traversal.len().div_ceil(sequence_count);
    (0..sequence_length)
        .flat_map(|offset| traversal[offset..].iter().step_by(sequence_length))
        .copied()
        .collect()
}

/// Returns the mean total variation distance between the class distribution of a complete batch of
/// `order` and that of all seeds.
fn compute_label_distance(classes: &[i32], order: &[usize], batch_size: usize) -> f64 {
    // Entry 0 is for seeds without a label.
    let mut class_counts =
        vec![0; classes.iter().max().map_or(0, |&max_class| max_class + 2) as usize];
    for &class in classes.iter() {
        class_counts[(class + 1) as usize] += 1;
    }
    let batch_distance = |batch: &[usize]| {
        let mut batch_classes =
            Vec::from_iter(batch.iter().map(|&seed| (classes[seed] + 1) as usize));
        batch_classes.sort_unstable();
        let get_excess_frequency = |group: &[usize]| {
            group.len() as f64 / batch_size as f64
                - f64::from(class_counts[group[0]]) / classes.len() as f64
        };
        batch_classes
            .chunk_by(|a, b| a == b)
            .map(|group| get_excess_frequency(group).max(0.0))
            .sum::<f64>()
    };
    order.chunks_exact(batch_size).map(batch_distance).sum::<f64>()
        / (order.len() / batch_size) as f64
}
