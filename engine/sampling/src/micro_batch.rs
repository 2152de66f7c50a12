//! Splits a sampled batch into micro-batches that fit a memory limit.
//!
//! A micro-batch keeps the edges that its nodes have in the full batch, so a model computes the
//! same outputs for its seeds in either.

use std::collections::VecDeque;

use bpb_wire::BatchShape;

use crate::Subgraph;

const UNVISITED: u32 = u32::MAX;

/// Extracts micro-batches from a subgraph, into reused buffers.
#[derive(Default)]
pub struct MicroBatchSplitter {
    /// The micro-batch that was extracted last.
    pub micro_batch: Subgraph,
    /// For each node of the full batch: its distance from the micro-batch's seeds during sizing,
    /// and its index in the micro-batch during extraction.
    node_marks: Vec<u32>,
    /// For each node of the micro-batch, its index in the full batch.
    full_batch_indices: Vec<u32>,
}

impl MicroBatchSplitter {
    /// Extracts the micro-batch that starts at `first_seed`. It is sized to divide the remaining
    /// seeds into the estimated minimum number of equal parts. If the first seed alone fails
    /// `fits_limit`, the error is the shape of its subgraph.
    pub fn split_next(
        &mut self,
        full_batch: &Subgraph,
        first_seed: usize,
        fits_limit: impl Fn(&BatchShape) -> bool,
    ) -> Result<(), BatchShape> {
        let hop_count = full_batch.shape.hop_count();
        let mut shape = BatchShape {
            nodes_per_hop: vec![0; hop_count + 1],
            edges_per_hop: vec![0; hop_count],
            ..full_batch.shape.clone()
        };
        self.clear_marks(full_batch);
        let fitting_seeds = (first_seed..full_batch.shape.seed_count()).take_while(|&seed| {
            self.add_seed(full_batch, seed, &mut shape);
            fits_limit(&shape)
        });
        match fitting_seeds.count() {
            0 => return Err(shape),
            // Sizes are equalized: a short last part would finish before the next step is sampled.
            max_seed_count => {
                let remaining_count = full_batch.shape.seed_count() - first_seed;
                self.extract_micro_batch(
                    full_batch,
                    first_seed,
                    remaining_count.div_ceil(remaining_count.div_ceil(max_seed_count)),
                )
            }
        }
        Ok(())
    }

    fn clear_marks(&mut self, full_batch: &Subgraph) {
        self.node_marks.clear();
        self.node_marks.resize(full_batch.nodes.len(), UNVISITED);
    }

    /// Adds the subgraph of `seed` to `shape`. Nodes whose distance decreases move to an earlier
    /// hop.
    fn add_seed(&mut self, full_batch: &Subgraph, seed: usize, shape: &mut BatchShape) {
        let hop_count = shape.hop_count() as u32;
        let mut visit_node = |node: u32, distance: u32, queue: &mut VecDeque<_>| {
            let old_distance = self.node_marks[node as usize];
            if old_distance <= distance {
                return;
            }
            self.node_marks[node as usize] = distance;
            shape.nodes_per_hop[distance as usize] += 1;
            if old_distance != UNVISITED {
                shape.nodes_per_hop[old_distance as usize] -= 1;
            }
            if distance < hop_count {
                let edge_count = full_batch.get_sources(node as usize).len() as u32;
                shape.edges_per_hop[distance as usize] += edge_count;
                if old_distance < hop_count {
                    shape.edges_per_hop[old_distance as usize] -= edge_count;
                }
                queue.push_back((node, distance));
            }
        };
        let mut queue = VecDeque::new();
        visit_node(seed as u32, 0, &mut queue);
        while let Some((node, distance)) = queue.pop_front() {
            for &source in full_batch.get_sources(node as usize).iter() {
                visit_node(source, distance + 1, &mut queue);
            }
        }
    }

    fn extract_micro_batch(&mut self, full_batch: &Subgraph, first_seed: usize, seed_count: usize) {
        self.clear_marks(full_batch);
        let Self { micro_batch, node_marks, full_batch_indices } = self;
        micro_batch
            .reset(&full_batch.nodes[first_seed..][..seed_count], full_batch.shape.is_disjoint);
        micro_batch.words_per_edge = full_batch.words_per_edge;
        full_batch_indices.clear();
        full_batch_indices.extend(first_seed as u32..(first_seed + seed_count) as u32);
        for (index, &seed) in (0..).zip(&*full_batch_indices) {
            node_marks[seed as usize] = index;
        }
        for _ in 0..full_batch.shape.hop_count() {
            let old_node_count = full_batch_indices.len();
            let old_edge_count = micro_batch.sources.len();
            for target in micro_batch.offsets.len() - 1..old_node_count {
                for &source in full_batch.get_sources(full_batch_indices[target] as usize) {
                    if node_marks[source as usize] == UNVISITED {
                        node_marks[source as usize] = full_batch_indices.len() as u32;
                        full_batch_indices.push(source);
                    }
                    micro_batch.sources.push(node_marks[source as usize]);
                }
                let edge_range = full_batch.edge_range(full_batch_indices[target] as usize);
                micro_batch.edge_attributes.extend_from_slice(
                    &full_batch.edge_attributes[edge_range.start * full_batch.words_per_edge
                        ..edge_range.end * full_batch.words_per_edge],
                );
                micro_batch.offsets.push(micro_batch.sources.len() as u32);
            }
            micro_batch
                .shape
                .nodes_per_hop
                .push((full_batch_indices.len() - old_node_count) as u32);
            micro_batch
                .shape
                .edges_per_hop
                .push((micro_batch.sources.len() - old_edge_count) as u32);
        }
        micro_batch.nodes.extend(
            full_batch_indices[seed_count..].iter().map(|&index| full_batch.nodes[index as usize]),
        );
        let seed_indices = full_batch_indices[seed_count..]
            .iter()
            .map_while(|&index| full_batch.seed_indices.get(index as usize));
        micro_batch
            .seed_indices
            .extend(seed_indices.map(|seed_index| seed_index - first_seed as u32));
    }

    /// Returns the heap memory that the buffers use.
    pub fn memory_bytes(&self) -> u64 {
        self.micro_batch.memory_bytes()
            + 4 * (self.node_marks.capacity() + self.full_batch_indices.capacity()) as u64
    }
}
