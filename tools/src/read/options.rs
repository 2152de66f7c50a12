//! The options that describe the input files.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::Result;
use bpb_tabular::keys::EndpointColumnFinder;
use bpb_tabular::{DecimalSeparator, TextOptions};
use serde::Deserialize;

use crate::input::SplitMethod;

/// The input files and how to read them. Each field has the name of its flag and of its key in a
/// TOML schema. A path may be a file, a glob or a directory of parts.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct InputOptions {
    /// Read the whole graph from a TOML schema, a directory of npy files, an npz file, or an OGB,
    /// GraphBolt, DGL, LINQS or Matrix Market dataset.
    pub from: Option<PathBuf>,
    /// Edge list: a table (CSV, TSV, SNAP, Parquet), an edge_index array or a sparse adjacency
    /// matrix.
    pub edges: Vec<PathBuf>,
    /// Node table: an id column, and optional label and split columns; other numeric columns are
    /// features.
    pub nodes: Vec<PathBuf>,
    /// Node features: one row per node in node order, or a table with an id column.
    pub features: Vec<PathBuf>,
    /// Node labels: one per node in node order, or a table of ids and labels.
    pub labels: Vec<PathBuf>,
    /// Training nodes: a list of ids or a boolean mask.
    pub train: Vec<PathBuf>,
    /// Validation nodes: a list of ids or a boolean mask.
    pub valid: Vec<PathBuf>,
    /// Test nodes: a list of ids or a boolean mask.
    pub test: Vec<PathBuf>,
    /// Split the labelled nodes at random into train, validation and test fractions, such as
    /// 0.6,0.2,0.2.
    pub split: Option<SplitFractions>,
    /// Edge times: one number or date per edge, in edge order.
    pub edge_times: Vec<PathBuf>,
    /// Edge weights: one number per edge, in edge order.
    pub edge_weights: Vec<PathBuf>,
    /// Edge features: one row per edge, in edge order.
    pub edge_features: Vec<PathBuf>,
    /// Split the edges for link prediction into train, validation and test fractions, such as
    /// 0.85,0.05,0.1.
    pub edge_split: Option<SplitFractions>,
    /// How `--edge-split` assigns edges to splits.
    pub edge_split_by: SplitMethod,
    /// Random seed for `--split` and `--edge-split`.
    pub seed: u64,
    /// Predefined split to use: the name of an OGB split directory, or the index of a mask.
    /// Default: the first.
    pub split_name: Option<String>,
    /// Make the graph undirected by adding each missing reverse edge.
    pub undirected: bool,
    /// Do not add reverse edges (the default, except for undirected OGB datasets).
    pub directed: bool,
    /// Skip and count edges whose source or destination is missing or unknown, instead of failing.
    pub drop_dangling: bool,
    /// Precomputed partitioning: one partition index per node (METIS or KaMinPar output), or a
    /// table of ids and partition indices.
    pub assignment: Option<PathBuf>,
    /// Column roles and text parsing options.
    #[serde(flatten)]
    pub hints: TableHints,
}

impl InputOptions {
    /// Returns the paths of each option that names files, except `--from`.
    pub(crate) fn list_path_groups(&self) -> [&[PathBuf]; 11] {
        [
            &self.edges,
            &self.nodes,
            &self.features,
            &self.labels,
            &self.train,
            &self.valid,
            &self.test,
            &self.edge_times,
            &self.edge_weights,
            &self.edge_features,
            self.assignment.as_slice(),
        ]
    }

    /// Returns whether any option is set that can only describe a single node type or edge type.
    pub(super) fn has_per_type_options(&self) -> bool {
        let Self { train, valid, test, edge_times, edge_weights, edge_features, hints, .. } = self;
        let columns = [
            &hints.id_column,
            &hints.source_column,
            &hints.destination_column,
            &hints.time_column,
            &hints.weight_column,
        ];
        [train, valid, test, edge_times, edge_weights, edge_features]
            .iter()
            .any(|paths| !paths.is_empty())
            || [
                &hints.label_column,
                &hints.feature_columns,
                &hints.ignore_columns,
                &hints.edge_feature_columns,
            ]
            .iter()
            .any(|columns| !columns.is_empty())
            || columns.iter().any(|column| column.is_some())
            || self.assignment.is_some()
    }
}

/// Overrides for the table properties that are otherwise detected from each file. A column is a
/// name or a zero-based index, where -1 is the last column.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct TableHints {
    /// Column of node ids. Default: a column named like "id", or the pandas index; otherwise the
    /// first column, if the table has no header or only two columns.
    pub id_column: Option<String>,
    /// Columns of node labels. Default: a column named like "label".
    pub label_column: Vec<String>,
    /// Columns of node features, in this order. Default: every numeric column that is not an id,
    /// foreign key, label or split.
    pub feature_columns: Vec<String>,
    /// Numeric columns to exclude from the node features.
    pub ignore_columns: Vec<String>,
    /// Column of source node ids. Default: a column named like "source"; otherwise the first
    /// column, if the table has no header or only two columns.
    pub source_column: Option<String>,
    /// Column of destination node ids. Default: a column named like "target"; otherwise the second
    /// column, if the table has no header or only two columns.
    pub destination_column: Option<String>,
    /// Column of edge times, or "none". Default: a column named like "time".
    pub time_column: Option<String>,
    /// Column of edge weights, or "none". Default: a column named "weight".
    pub weight_column: Option<String>,
    /// Columns of edge features, or "none". Default: a column named like "feat".
    pub edge_feature_columns: Vec<String>,
    /// Date format in strptime syntax, such as %d/%m/%Y. Default: ISO 8601 or another unambiguous
    /// format.
    pub time_format: Option<String>,
    /// Label type: class names or regression targets. Default: classes, unless a label is not an
    /// integer.
    pub label_kind: Option<LabelKind>,
    /// Delimiter between the labels of a multi-label cell, such as | in drama|crime.
    pub label_separator: Option<char>,
    /// Orientation of an ambiguous edge list: a `[2, 2]` array, or a `[2, E]` array saved as text.
    pub edge_layout: Option<EdgeLayout>,
    /// Column delimiter of text tables. A space matches any run of blanks. Default: auto-detected.
    pub separator: Option<u8>,
    /// Whether text tables have a header row. Default: auto-detected.
    pub header: Option<bool>,
    /// Decimal separator of text tables. Default: auto-detected.
    pub decimal: Option<DecimalSeparator>,
}

impl TableHints {
    /// Returns the subset of these options that the text parser needs.
    pub(super) fn to_text_options(&self) -> TextOptions {
        let single_columns = [
            &self.id_column,
            &self.source_column,
            &self.destination_column,
            &self.time_column,
            &self.weight_column,
        ];
        let column_lists = self.label_column.iter().chain(&self.feature_columns);
        let requested_columns =
            single_columns.into_iter().flatten().chain(column_lists).cloned().collect();
        TextOptions {
            separator: self.separator,
            header: self.header,
            decimal: self.decimal,
            requested_columns,
            label_separator: self.label_separator,
        }
    }

    /// Returns a finder of the endpoint columns of an edge type between `node_types`.
    pub(super) fn to_endpoint_finder<'a>(
        &'a self,
        node_types: [&'a str; 2],
    ) -> EndpointColumnFinder<'a> {
        EndpointColumnFinder {
            source_column: self.source_column.as_deref(),
            destination_column: self.destination_column.as_deref(),
            node_types,
        }
    }
}

/// Returns whether the option value `column` is an index rather than a name.
pub(super) fn is_column_index(column: &str) -> bool {
    column.parse::<isize>().is_ok()
}

/// The orientation of an edge array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EdgeLayout {
    /// `[2, E]`, like PyG's edge_index: a row of sources, then a row of destinations.
    Columns,
    /// `[E, 2]`: one row per edge.
    Rows,
}

/// How labels are interpreted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LabelKind {
    /// Class names: each distinct label is a class, including -1 or 2.5.
    Name,
    /// Regression targets, even if all of them are integers.
    Value,
}

/// The training, validation and test fractions of `--split` or `--edge-split`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct SplitFractions(pub [f64; 3]);

impl FromStr for SplitFractions {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let fractions = text
            .split(',')
            .map(|fraction| fraction.trim().parse().ok())
            .collect::<Option<Vec<f64>>>();
        let is_valid = |fractions: &[f64; 3]| {
            fractions.iter().all(|&fraction| fraction >= 0.0)
                && fractions.iter().sum::<f64>() <= 1.0 + 1e-9
        };
        let fractions = fractions.and_then(|fractions| fractions.try_into().ok()).filter(is_valid);
        fractions
            .map(Self)
            .ok_or("expected three fractions that sum to at most 1, such as 0.6,0.2,0.2")
    }
}

impl fmt::Display for SplitFractions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{},{}", self.0[0], self.0[1], self.0[2])
    }
}

impl TryFrom<String> for SplitFractions {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}
