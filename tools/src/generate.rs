//! Generates a synthetic graph. Its communities determine both edges and labels, and one node's
//! features are too noisy to predict its label, so a model must aggregate over neighbors.

use std::ops::Range;

use anyhow::Result;
use bpb_format::Dataset;
use bpb_sampling::random::{fold_in, uniform_index};
use bpb_tabular::parallel::{map_in_order, split_range};
use bpb_wire::Split;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;

use crate::ingest::{OutputOptions, build_dataset};
use crate::input::{
    EdgeInput, EdgeList, GraphInput, GraphSize, HOMOGENEOUS_TYPE_NAMES, IngestResources, Labels,
    NodeInput, NodePair, Notes, RowSource, UserIds,
};

const FEATURE_WIDTH: usize = 64;
const CLASS_COUNT: u64 = 16;
const COMMUNITY_SIZE: u64 = 100;
/// Each entry is a block size in nodes, and the probability that a link is drawn within that block.
const BLOCK_PROBABILITIES: [(u64, f64); 3] =
    [(COMMUNITY_SIZE, 0.7), (50 * COMMUNITY_SIZE, 0.25), (u64::MAX, 0.05)];
/// The mean number of links that a node draws. Each link adds an edge in both directions.
const MEAN_LINKS_PER_NODE: f64 = 10.0;
/// The fraction of nodes whose label is drawn independently of their community's label.
const LABEL_NOISE: f64 = 0.05;
/// The standard deviation of a class centroid in each feature. That of the noise is 1.
const SIGNAL_SCALE: f32 = 0.2;

/// A graph in which a node's data is a pure function of `rng_key` and the node's index.
#[derive(Clone, Copy)]
struct SyntheticGraph {
    node_count: u64,
    rng_key: u64,
}

/// Identifies an independent random stream. The variants' order determines the generated data.
enum RngStream {
    Links,
    Label,
    Community,
    Features,
    Centroid,
}

impl SyntheticGraph {
    fn create_rng(self, stream: RngStream, index: u64) -> Xoshiro256PlusPlus {
        Xoshiro256PlusPlus::seed_from_u64(fold_in(fold_in(self.rng_key, stream as u64), index))
    }

    fn compute_label(self, node: u64) -> u64 {
        let mut node_rng = self.create_rng(RngStream::Label, node);
        let mut rng = if node_rng.random_bool(LABEL_NOISE) {
            node_rng
        } else {
            self.create_rng(RngStream::Community, node / COMMUNITY_SIZE)
        };
        rng.random_range(0..CLASS_COUNT)
    }

    /// Assigns a fifth of the nodes each to training, validation and test, and the rest to none.
    fn compute_split(self, node: u64) -> u8 {
        Split::ALL.get((node % 5) as usize).map_or(0, |&split| split as u8)
    }

    fn push_edges(self, node: u64, edges: &mut Vec<NodePair>) {
        let mut rng = self.create_rng(RngStream::Links, node);
        // The activity is log-normal, with a mean of 1.
        let activity = (rng.sample::<f64, _>(StandardNormal) - 0.5).exp();
        let mut neighbors =
            Vec::from_iter((0..(activity * MEAN_LINKS_PER_NODE).ceil() as u64).map(|_| {
                let mut remaining_probability = rng.random::<f64>();
                let is_selected = |(_, probability): &&(u64, f64)| {
                    remaining_probability -= probability;
                    remaining_probability < 0.0
                };
                let block_size =
                    BLOCK_PROBABILITIES.iter().find(is_selected).map_or(u64::MAX, |entry| entry.0);
                let block_start = node / block_size * block_size;
                block_start
                    + uniform_index(rng.random(), 0, block_size.min(self.node_count - block_start))
            }));
        neighbors.sort_unstable();
        neighbors.dedup();
        for neighbor in neighbors.into_iter().filter(|&neighbor| neighbor != node) {
            edges.extend([[node as u32, neighbor as u32], [neighbor as u32, node as u32]]);
        }
    }

    fn build_input(self, resources: IngestResources<'_>) -> Result<GraphInput> {
        let expected_edges = self.node_count * 2 * MEAN_LINKS_PER_NODE as u64;
        resources.check_size(GraphSize {
            node_count: self.node_count,
            edge_count: expected_edges,
            row_bytes: 4 * FEATURE_WIDTH as u64,
            ..GraphSize::default()
        })?;
        let mut edges = EdgeList::new(resources.scratch_directory)?;
        let generate_edges = |nodes: Range<usize>| {
            let mut pairs = Vec::new();
            for node in nodes {
                self.push_edges(node as u64, &mut pairs);
            }
            Ok(pairs)
        };
        map_in_order(split_range(0..self.node_count as usize, 4096), generate_edges, |pairs| {
            edges.append(&pairs)
        })?;
        let nodes = NodeInput {
            name: HOMOGENEOUS_TYPE_NAMES[0].into(),
            ids: UserIds::from_row_count(self.node_count as usize),
            features: Some(Box::new(self)),
            labels: Some(Labels::MultiClass {
                names: Vec::new(),
                classes: (0..self.node_count).map(|node| self.compute_label(node) as i32).collect(),
            }),
            splits: Some((0..self.node_count).map(|node| self.compute_split(node)).collect()),
            ..NodeInput::default()
        };
        Ok(GraphInput {
            nodes: vec![nodes],
            edges: vec![(
                EdgeInput { name: HOMOGENEOUS_TYPE_NAMES[1].into(), ..EdgeInput::default() },
                edges,
            )],
            notes: Notes::from([("origin".into(), "synthetic, from `bpb generate`".into())]),
        })
    }
}

impl RowSource for SyntheticGraph {
    fn width(&self) -> usize {
        FEATURE_WIDTH
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let sample_normals = |stream, index| {
            self.create_rng(stream, index).sample_iter::<f32, _>(StandardNormal).take(FEATURE_WIDTH)
        };
        let generate_row = |node: usize| {
            let centroid = sample_normals(RngStream::Centroid, self.compute_label(node as u64));
            centroid
                .zip(sample_normals(RngStream::Features, node as u64))
                .map(|(centroid, noise)| SIGNAL_SCALE * centroid + noise)
        };
        Ok(rows.flat_map(generate_row).collect())
    }

    fn describe_location(&self, row: usize) -> String {
        format!("generated node {row}")
    }
}

/// Generates a graph of `node_count` nodes from the random `seed`, and writes it as a dataset.
pub fn generate_dataset(output: &OutputOptions, node_count: u32, seed: u64) -> Result<Dataset> {
    let graph = SyntheticGraph { node_count: node_count.into(), rng_key: seed };
    build_dataset(output, |resources| graph.build_input(resources))
}
