//! The flags of `bpb-train predict`.

use std::path::PathBuf;

use bpb_wire::TargetEdgeFilter;

use super::{InferenceOptions, RankOptions};
use crate::infer::predict::{OutputKind, PredictConfig};

const EXAMPLES: &str = "Examples:
  bpb-train predict graph --model-dir run --output classes.csv
  bpb-train predict graph --model-dir run --output scores.parquet --scores --nodes new-users.csv
  bpb-train predict graph --model-dir run --output embeddings.npy --embeddings
  bpb-train predict graph --model-dir links --output scores.csv --pairs candidates.csv";

/// Write a trained model's classes, scores or embeddings
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct PredictOptions {
    /// A dataset directory or a cluster.toml
    pub source: PathBuf,
    /// The directory that training was given as --out
    #[arg(long, value_name = "DIR")]
    pub model_dir: PathBuf,
    /// The file to write: .csv, .parquet or .npy
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// Also write each class's probability
    #[arg(long, group = "output_kind")]
    pub scores: bool,
    /// Write the last layer's raw outputs instead
    #[arg(long, group = "output_kind")]
    pub logits: bool,
    /// Write the last hidden layer's outputs instead
    #[arg(long, group = "output_kind")]
    pub embeddings: bool,
    /// Only these nodes, in this order: a table or an array of ids [default: all]
    #[arg(long, value_name = "FILE", conflicts_with = "split")]
    pub nodes: Option<PathBuf>,
    /// For a link model: a table of the pairs to score
    #[arg(long, value_name = "FILE", conflicts_with_all = ["nodes", "split", "embeddings"])]
    pub pairs: Option<PathBuf>,
    /// With --embeddings on a heterogeneous graph: the node type to write [default: the predicted type]
    #[arg(long, value_name = "TYPE", requires = "embeddings")]
    pub node_type: Option<String>,
    /// Only the nodes, or the links, of this split
    #[arg(long, value_parser = ["train", "valid", "test"])]
    pub split: Option<String>,
    /// For a link model: the splits whose edges it sees; valid includes train [default: train for --embeddings, all for --pairs, and what --split may see]
    #[arg(long, value_name = "train|valid|all", value_parser = TargetEdgeFilter::parse_visible_splits)]
    pub visible_edges: Option<u8>,
    /// For a link model: edge types in which hidden pairs stay visible [default: as in training]
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',')]
    pub keep_edge_types: Vec<String>,
    /// For a heterogeneous or link model: use every visible edge, layer by layer, instead of sampling with training's fanouts; other models always do
    #[arg(long)]
    pub exact: bool,
    /// Allow a dataset other than the one that the model was trained on; features and types are matched by name
    #[arg(long)]
    pub other_dataset: bool,
    /// Number of worker threads [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// Print the results as one JSON object
    #[arg(long)]
    pub json: bool,
    /// The resources of layer-wise inference.
    #[command(flatten)]
    pub inference: InferenceOptions,
    /// How the ranks connect.
    #[command(flatten)]
    pub ranks: RankOptions,
}

impl PredictOptions {
    pub(super) fn to_config(&self) -> PredictConfig {
        let output_kind = match self {
            Self { embeddings: true, .. } => OutputKind::Embeddings,
            Self { logits: true, .. } => OutputKind::Logits,
            Self { scores: true, .. } => OutputKind::Scores,
            _ => OutputKind::Prediction,
        };
        PredictConfig {
            source: self.source.clone(),
            model_directory: self.model_dir.clone(),
            output_path: self.output.clone(),
            output_kind,
            nodes_path: self.nodes.clone(),
            pairs_path: self.pairs.clone(),
            node_type: self.node_type.clone(),
            split_name: self.split.clone(),
            visible_splits: self.visible_edges,
            kept_edge_types: self.keep_edge_types.clone(),
            is_exact: self.exact,
            allows_other_dataset: self.other_dataset,
            thread_count: self.threads,
            inference: self.inference.to_config(),
        }
    }
}
