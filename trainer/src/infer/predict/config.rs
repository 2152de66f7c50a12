//! The inputs and the result of prediction.

use std::fmt;
use std::path::PathBuf;

use bpb_wire::{Split, TargetEdgeFilter};
use serde::{Deserialize, Serialize};

use crate::infer::InferenceConfig;

/// What is written for each node or pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputKind {
    /// The class, the regression values or the link probability.
    Prediction,
    /// The same, with each class's probability.
    Scores,
    /// The raw outputs of the last layer.
    Logits,
    /// The last hidden layer's rows, or for a link model the last layer's.
    Embeddings,
}

/// The configuration of `bpb-train predict`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PredictConfig {
    /// A dataset directory or a cluster file.
    pub source: PathBuf,
    /// The output directory of a training run, or a model file.
    pub model_directory: PathBuf,
    /// The `.csv`, `.parquet` or `.npy` file to write.
    pub output_path: PathBuf,
    /// What to write.
    pub output_kind: OutputKind,
    /// A file that lists the nodes to predict for.
    pub nodes_path: Option<PathBuf>,
    /// A file that lists the pairs to score.
    pub pairs_path: Option<PathBuf>,
    /// The node type whose embeddings are written. The default is the predicted type.
    pub node_type: Option<String>,
    /// The name of the split whose nodes or links to predict for.
    pub split_name: Option<String>,
    /// The bit mask of the splits whose edges a link model sees, if not the default.
    pub visible_splits: Option<u8>,
    /// Further edge types in which hidden pairs stay visible.
    pub kept_edge_types: Vec<String>,
    /// Whether a heterogeneous or link model uses layer-wise inference instead of sampling.
    pub is_exact: bool,
    /// Whether the dataset may differ from the one that the model was trained on.
    pub allows_other_dataset: bool,
    /// The number of threads. The default is one for each core.
    pub thread_count: Option<u16>,
    /// The resources of layer-wise inference.
    pub inference: InferenceConfig,
}

impl PredictConfig {
    pub(super) fn get_split(&self) -> Option<Split> {
        Split::ALL.into_iter().find(|split| Some(split.name()) == self.split_name.as_deref())
    }

    /// Returns `default`, with the visible splits replaced if they were given.
    pub(super) fn choose_link_filter(&self, default: TargetEdgeFilter) -> TargetEdgeFilter {
        TargetEdgeFilter {
            visible_splits: self.visible_splits.unwrap_or(default.visible_splits),
            ..default
        }
    }
}

/// The report of `bpb-train predict`.
#[derive(Debug, Serialize, Deserialize)]
pub struct PredictionReport {
    /// The number of nodes or pairs that rank 0 wrote, or that another rank computed.
    #[serde(rename = "nodes")]
    pub row_count: usize,
    /// The files that were written, which only rank 0 does.
    pub files: Vec<PathBuf>,
    /// The time spent on the model's outputs.
    pub inference_seconds: f64,
    /// The time of the whole command.
    pub seconds: f64,
    /// The size of the tables that were on disk, in MiB.
    pub spilled_mb: u64,
    /// The process's peak resident memory, in MiB.
    pub peak_rss_mb: u64,
}

impl fmt::Display for PredictionReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { row_count, seconds, spilled_mb, peak_rss_mb, .. } = self;
        if self.files.is_empty() {
            return write!(f, "computed {row_count} nodes for rank 0 in {seconds:.1} s");
        }
        let files =
            Vec::from_iter(self.files.iter().map(|file| file.display().to_string())).join(" and ");
        write!(
            f,
            "wrote {row_count} rows to {files} in {seconds:.1} s; peak memory {peak_rss_mb} MiB, {spilled_mb} MiB spilled"
        )
    }
}
