//! A small in-memory graph that serves as the tests' oracle.

use std::fs;
use std::path::Path;

use bpb_client::Graph;
use bpb_wire::{NodeId, Role};
use bytemuck::Pod;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::{DatasetContents, NodeContents, TestDirectory, run_bpb};

/// Writes an npy file without the product's code, so that its reader is tested independently.
pub fn write_npy_bytes(
    path: impl AsRef<Path>,
    dtype: &str,
    is_fortran_order: bool,
    shape: &[usize],
    bytes: &[u8],
) {
    let order = if is_fortran_order { "True" } else { "False" };
    let shape = String::from_iter(shape.iter().map(|length| format!("{length},")));
    let header = format!(
        "{:<117}\n",
        format!("{{'descr': '{dtype}', 'fortran_order': {order}, 'shape': ({shape}), }}")
    );
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), bytes].concat()).unwrap();
}

/// Writes `values` of a primitive number type as a little-endian npy file in C order.
pub fn write_npy<T: Pod>(path: impl AsRef<Path>, shape: &[usize], values: &[T]) {
    let dtype = format!("<{}{}", &std::any::type_name::<T>()[..1], size_of::<T>());
    write_npy_bytes(path, &dtype, false, shape, bytemuck::cast_slice(values));
}

/// A homogeneous graph as an edge list with dense features.
#[derive(Clone)]
pub struct ReferenceGraph {
    /// The number of nodes.
    pub node_count: usize,
    /// The source and destination of each edge.
    pub edges: Vec<[i64; 2]>,
    /// The number of features per node.
    pub feature_width: usize,
    /// The feature matrix in row-major order.
    pub features: Vec<f32>,
    /// The class of each node, or -1 for an unlabeled node.
    pub labels: Vec<i64>,
    /// The training, validation and test nodes.
    pub splits: [Vec<i64>; 3],
}

impl ReferenceGraph {
    /// The number of classes in a random graph.
    pub const CLASS_COUNT: i64 = 5;
    /// The node of a random graph that has an edge from every third node.
    pub const HUB: i64 = 0;
    /// The node of a random graph that has no edges.
    pub const ISOLATED: i64 = 1;
    /// The node of a random graph that has two self-loops.
    pub const SELF_LOOPED: i64 = 2;

    /// Generates a directed graph with a hub, an isolated node, self-loops, duplicate edges and
    /// some unlabeled nodes. The first half of the nodes is the training split.
    pub fn random(node_count: usize, width: usize, seed: u64) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let node_end = node_count as i64;
        let mut edges = vec![
            [Self::SELF_LOOPED; 2],
            [Self::SELF_LOOPED; 2],
            [3, Self::SELF_LOOPED],
            [4, 5],
            [4, 5],
        ];
        edges.extend((2..node_end).step_by(3).map(|source| [source, Self::HUB]));
        edges.extend(
            (0..6 * node_count)
                .map(|_| [rng.random_range(2..node_end), rng.random_range(2..node_end)]),
        );
        Self {
            node_count,
            edges,
            feature_width: width,
            features: (0..node_count * width).map(|_| rng.random_range(-1.0..1.0)).collect(),
            labels: (0..node_end)
                .map(|node| if node % 17 == 16 { -1 } else { node % Self::CLASS_COUNT })
                .collect(),
            splits: [
                0..node_end / 2,
                node_end / 2..node_end * 3 / 4,
                node_end * 3 / 4..node_end - 1,
            ]
            .map(Vec::from_iter),
        }
    }

    /// Writes the graph to `directory` as the npy files that `bpb ingest --from` reads.
    pub fn write_arrays(&self, directory: &Path) {
        let endpoints = Vec::from_iter(
            [0, 1].into_iter().flat_map(|end| self.edges.iter().map(move |edge| edge[end])),
        );
        write_npy(directory.join("edges.npy"), &[2, self.edges.len()], &endpoints);
        write_npy(
            directory.join("features.npy"),
            &[self.node_count, self.feature_width],
            &self.features,
        );
        write_npy(directory.join("labels.npy"), &[self.node_count], &self.labels);
        for (name, nodes) in ["train.npy", "valid.npy", "test.npy"].into_iter().zip(&self.splits) {
            write_npy(directory.join(name), &[nodes.len()], nodes);
        }
    }

    /// Returns the features of `node`.
    pub fn get_features(&self, node: usize) -> &[f32] {
        &self.features[node * self.feature_width..][..self.feature_width]
    }

    /// Returns the sorted in-neighbors of `node`.
    pub fn list_in_neighbors(&self, node: usize) -> Vec<usize> {
        let mut sources = Vec::from_iter(
            self.edges.iter().filter(|edge| edge[1] == node as i64).map(|edge| edge[0] as usize),
        );
        sources.sort_unstable();
        sources
    }

    /// Returns the expected contents of this graph's dataset, if node `n` has the id `format_id(n)`.
    pub fn to_contents(&self, format_id: impl Fn(usize) -> String) -> DatasetContents {
        let build_entry = |node: usize| {
            let mut incoming =
                Vec::from_iter(self.list_in_neighbors(node).into_iter().map(&format_id));
            incoming.sort();
            let class = (self.labels[node] >= 0).then(|| self.labels[node].to_string());
            (
                format_id(node),
                NodeContents {
                    features: self.get_features(node).into(),
                    class,
                    split: self.find_split(node).map_or(0, |split| split as u8 + 1),
                    in_neighbors: incoming,
                },
            )
        };
        (0..self.node_count).map(build_entry).collect()
    }

    /// Returns the index of `node`'s split in `splits`.
    pub fn find_split(&self, node: usize) -> Option<usize> {
        self.splits.iter().position(|split| split.contains(&(node as i64)))
    }
}

/// A temporary directory with a graph in `input/`, ingested to `dataset/`.
pub struct Fixture {
    /// The directory that contains both.
    pub directory: TestDirectory,
    /// The input graph.
    pub reference: ReferenceGraph,
}

impl AsRef<Path> for Fixture {
    fn as_ref(&self) -> &Path {
        self.directory.as_ref()
    }
}

impl Fixture {
    /// Writes `reference` to a new directory and ingests it.
    pub fn new(reference: ReferenceGraph) -> Self {
        let directory = TestDirectory::default();
        reference.write_arrays(&directory.path("input"));
        run_bpb(&directory, "ingest dataset --from input").assert_success();
        Self { directory, reference }
    }

    /// Creates a fixture of 600 nodes with 7 features each.
    pub fn small() -> Self {
        Self::new(ReferenceGraph::random(600, 7, 1))
    }

    /// Returns the absolute path of the entry `name`.
    pub fn path(&self, name: &str) -> std::path::PathBuf {
        self.directory.path(name)
    }

    /// Opens the dataset with an embedded engine.
    pub fn open(&self) -> Graph {
        Graph::open(&self.path("dataset"), Default::default()).unwrap()
    }

    /// Returns the input id of each internal node id, and the inverse mapping.
    pub fn read_id_maps(&self, graph: &Graph) -> (Vec<usize>, Vec<NodeId>) {
        let mut nodes = Vec::from_iter((0..self.reference.node_count as u64).map(NodeId));
        let ids = graph.read_rows::<u32>(graph.column(Role::Id).unwrap().0, &nodes).unwrap();
        nodes.sort_by_key(|node| ids[node.0 as usize]);
        (ids.into_iter().map(|id| id as usize).collect(), nodes)
    }
}
