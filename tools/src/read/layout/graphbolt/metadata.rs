//! The contents of `metadata.yaml`.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bpb_tabular::names;
use bpb_tabular::npy::NpyArray;
use bpb_wire::Split;
use serde::Deserialize;

/// The top level of `metadata.yaml`.
#[derive(Deserialize)]
pub struct Metadata {
    /// The graph structure, which a preprocessed dataset omits.
    pub graph: Option<Graph>,
    /// The node and edge attributes.
    #[serde(default)]
    pub feature_data: Vec<ArrayEntry>,
    /// The tasks, each with its training, validation and test sets.
    #[serde(default)]
    pub tasks: Vec<Task>,
}

/// The `graph` section.
#[derive(Deserialize)]
pub struct Graph {
    /// The node count of each node type.
    pub nodes: Vec<NodeCount>,
    /// The edge file of each edge type.
    pub edges: Vec<ArrayEntry>,
    /// The attributes that GraphBolt samples by, such as times and probabilities.
    #[serde(default)]
    pub feature_data: Vec<ArrayEntry>,
}

/// One entry of `graph.nodes`.
#[derive(Deserialize)]
pub struct NodeCount {
    /// The node type, or `None` in a homogeneous graph.
    pub r#type: Option<String>,
    /// The number of nodes.
    pub num: usize,
}

/// An entry that refers to an array file.
#[derive(Deserialize)]
pub struct ArrayEntry {
    domain: Option<String>,
    /// The node type or edge type, or `None` if the entry does not specify one.
    pub r#type: Option<String>,
    /// The attribute name, such as `feat` or `seeds`.
    pub name: Option<String>,
    /// The file format: `numpy`, `csv` or `torch`.
    pub format: String,
    /// The file's path, relative to the directory of `metadata.yaml`.
    pub path: PathBuf,
    /// Whether the array has been added to the dataset.
    #[serde(skip)]
    pub is_read: Cell<bool>,
}

/// One entry of `tasks`.
#[derive(Deserialize)]
pub struct Task {
    /// The task's name, if it has one.
    pub name: Option<String>,
    #[serde(default)]
    train_set: Vec<ItemSet>,
    #[serde(default)]
    validation_set: Vec<ItemSet>,
    #[serde(default)]
    test_set: Vec<ItemSet>,
}

/// The training, validation or test items of one type.
#[derive(Deserialize)]
pub struct ItemSet {
    /// The node type or edge type, or `None` in a homogeneous graph.
    pub r#type: Option<String>,
    /// The set's arrays, such as its seeds and labels.
    pub data: Vec<ArrayEntry>,
}

impl ArrayEntry {
    /// Returns whether the entry's name is one of `names`, ignoring case and punctuation.
    pub fn is_named(&self, names: &[&str]) -> bool {
        self.name.as_ref().is_some_and(|name| names::matches_name(name.as_bytes(), names))
    }

    /// Returns whether it is an attribute of the node or edge type `type_name` in `domain`.
    pub fn belongs_to(&self, domain: &str, type_name: &Option<String>) -> bool {
        self.domain.as_deref() == Some(domain)
            && (self.r#type == *type_name || self.r#type.is_none())
    }

    /// Opens the array, whose path is relative to the directory of `metadata_path`.
    pub fn open(&self, metadata_path: &Path) -> Result<NpyArray> {
        let path = metadata_path.with_file_name(&self.path);
        ensure!(
            self.format == "numpy",
            "{}: format {:?} is not supported; torch files are pickles, which can run code\n  help: save the array with numpy.save",
            path.display(),
            self.format
        );
        NpyArray::open(&path)
    }

    /// Opens the array for the caller to add to the dataset.
    pub fn open_and_mark_read(&self, metadata_path: &Path) -> Result<NpyArray> {
        self.is_read.set(true);
        self.open(metadata_path)
    }
}

impl Task {
    /// Returns every item set of the task with its split.
    pub fn list_sets(&self) -> impl Iterator<Item = (Split, &ItemSet)> {
        let splits =
            Split::ALL.into_iter().zip([&self.train_set, &self.validation_set, &self.test_set]);
        splits.flat_map(|(split, sets)| sets.iter().map(move |set| (split, set)))
    }

    /// Returns the number of nodes in each seed: 1 for a node task, and 2 for a link task.
    pub fn read_seed_width(&self, metadata_path: &Path) -> Result<Option<usize>> {
        let seeds = self.list_sets().find_map(|(_, set)| set.get_seeds());
        seeds.map(|seeds| Ok(seeds.open(metadata_path)?.column_count())).transpose()
    }
}

impl ItemSet {
    /// Returns the array of seeds, which DGL 2.1 names `seed_nodes` or `node_pairs`.
    pub fn get_seeds(&self) -> Option<&ArrayEntry> {
        self.data.iter().find(|data| data.is_named(&["seeds", "seed_nodes", "node_pairs"]))
    }

    /// Returns the array of labels, if the set has one.
    pub fn get_labels(&self) -> Option<&ArrayEntry> {
        self.data.iter().find(|data| data.is_named(names::LABEL))
    }

    /// Returns whether the set belongs to `type_name`. A set without a type belongs to every type.
    pub fn has_type(&self, type_name: &Option<String>) -> bool {
        self.r#type == *type_name || self.r#type.is_none()
    }
}
