//! The flags of `bpb ingest` and `bpb generate`.

use std::path::PathBuf;

use bpb_tabular::{DecimalSeparator, parse_separator};
use bpb_wire::limits::MAX_PARTITIONS;
use bytesize::ByteSize;

use super::choice::{Choice, build_choice_parser};
use crate::ingest::{FeatureDtype, Normalization, OutputOptions};
use crate::read::{EdgeLayout, InputOptions, LabelKind, SplitFractions, SplitMethod, TableHints};

const SPLIT_METHODS: &[Choice<SplitMethod>] = &[
    Choice::new("random", SplitMethod::Random).with_help("Each pair of nodes falls in one split"),
    Choice::new("time", SplitMethod::Time).with_help(
        "Each edge falls in the split of its own time, and the earliest are for training",
    ),
];
const LABEL_KINDS: &[Choice<LabelKind>] = &[
    Choice::new("name", LabelKind::Name)
        .with_help("Class names: each distinct label is a class, including -1 or 2.5"),
    Choice::new("value", LabelKind::Value)
        .with_help("Regression targets, even if all of them are integers"),
];
const EDGE_LAYOUTS: &[Choice<EdgeLayout>] = &[
    Choice::new("columns", EdgeLayout::Columns)
        .with_help("[2, E], like PyG's edge_index: a row of sources, then a row of destinations"),
    Choice::new("rows", EdgeLayout::Rows).with_help("[E, 2]: one row per edge"),
];
const DECIMAL_SEPARATORS: &[Choice<DecimalSeparator>] = &[
    Choice::new("point", DecimalSeparator::Point).with_help("1,234.5"),
    Choice::new("comma", DecimalSeparator::Comma).with_help("1.234,5"),
];
const NORMALIZATIONS: &[Choice<Normalization>] = &[Choice::new("l1", Normalization::L1)
    .with_help("Divide each row by the sum of its absolute values")];
const FEATURE_DTYPES: &[Choice<FeatureDtype>] = &[
    Choice::new("f32", FeatureDtype::F32),
    Choice::new("f16", FeatureDtype::F16),
    Choice::new("bf16", FeatureDtype::Bf16),
    Choice::new("int8", FeatureDtype::Int8)
        .with_help("Quantized to 255 steps over each feature's range"),
];

/// The arguments of `bpb generate`.
#[derive(Debug, clap::Args)]
pub struct GenerateArgs {
    /// The output directory and storage options.
    #[command(flatten)]
    pub output: OutputArgs,
    /// The number of nodes in the graph
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub nodes: u32,
    /// The random seed
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

/// The arguments of `bpb ingest`.
#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("graph").required(true).args(["from", "edges"]))]
pub struct IngestArgs {
    /// The output directory and storage options.
    #[command(flatten)]
    pub output: OutputArgs,
    /// The input files and their parsing options.
    #[command(flatten)]
    pub input: InputArgs,
}

/// Input files and how to read them. FILE may be repeated, a quoted glob or a directory of parts.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Input")]
#[group(id = "input")]
pub struct InputArgs {
    /// Read the whole graph from a TOML schema, a directory of npy files, an npz file, or an OGB,
    /// GraphBolt, DGL, LINQS or Matrix Market dataset
    #[arg(long, value_name = "PATH", visible_alias = "schema", conflicts_with_all = ["edges", "nodes", "features", "labels"])]
    pub from: Option<PathBuf>,
    /// Edge list: a table (CSV, TSV, SNAP, Parquet), an edge_index array or a sparse adjacency
    /// matrix
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub edges: Vec<PathBuf>,
    /// Node table: an id column, and optional label and split columns; other numeric columns are
    /// features
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub nodes: Vec<PathBuf>,
    /// Node features: one row per node in node order, or a table with an id column
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub features: Vec<PathBuf>,
    /// Node labels: one per node in node order, or a table of ids and labels
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub labels: Vec<PathBuf>,
    /// Training nodes: a list of ids or a boolean mask
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub train: Vec<PathBuf>,
    /// Validation nodes: a list of ids or a boolean mask
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub valid: Vec<PathBuf>,
    /// Test nodes: a list of ids or a boolean mask
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub test: Vec<PathBuf>,
    /// Split the labelled nodes at random into train, validation and test fractions, such as
    /// 0.6,0.2,0.2
    #[arg(long, value_name = "FRACTIONS", conflicts_with_all = ["train", "valid", "test", "split_name"])]
    pub split: Option<SplitFractions>,
    /// Edge times: one number or date per edge, in edge order
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub edge_times: Vec<PathBuf>,
    /// Edge weights: one number per edge, in edge order
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub edge_weights: Vec<PathBuf>,
    /// Edge features: one row per edge, in edge order
    #[arg(long, value_name = "FILE")]
    pub edge_features: Vec<PathBuf>,
    /// Split the edges for link prediction into train, validation and test fractions, such as
    /// 0.85,0.05,0.1
    #[arg(long, value_name = "FRACTIONS")]
    pub edge_split: Option<SplitFractions>,
    /// How --edge-split assigns edges to splits
    #[arg(
        long,
        value_parser = build_choice_parser(SPLIT_METHODS),
        value_name = "RULE",
        default_value = "random",
        ignore_case = true,
        requires = "edge_split"
    )]
    pub edge_split_by: SplitMethod,
    /// Random seed for --split and --edge-split
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Predefined split to use: the name of an OGB split directory, or the index of a mask
    /// [default: the first]
    #[arg(long, value_name = "NAME")]
    pub split_name: Option<String>,
    /// Make the graph undirected by adding each missing reverse edge
    #[arg(long)]
    pub undirected: bool,
    /// Do not add reverse edges (the default, except for undirected OGB datasets)
    #[arg(long, conflicts_with = "undirected")]
    pub directed: bool,
    /// Skip and count edges whose source or destination is missing or unknown, instead of failing
    #[arg(long)]
    pub drop_dangling: bool,
    /// Precomputed partitioning: one partition index per node (METIS or KaMinPar output), or a
    /// table of ids and partition indices
    #[arg(long, value_name = "FILE", conflicts_with = "pieces")]
    pub assignment: Option<PathBuf>,
    /// Column roles and text parsing options.
    #[command(flatten)]
    pub hints: TableArgs,
}

impl From<InputArgs> for InputOptions {
    fn from(args: InputArgs) -> Self {
        Self {
            from: args.from,
            edges: args.edges,
            nodes: args.nodes,
            features: args.features,
            labels: args.labels,
            train: args.train,
            valid: args.valid,
            test: args.test,
            split: args.split,
            edge_times: args.edge_times,
            edge_weights: args.edge_weights,
            edge_features: args.edge_features,
            edge_split: args.edge_split,
            edge_split_by: args.edge_split_by,
            seed: args.seed,
            split_name: args.split_name,
            undirected: args.undirected,
            directed: args.directed,
            drop_dangling: args.drop_dangling,
            assignment: args.assignment,
            hints: args.hints.into(),
        }
    }
}

/// Overrides for the table properties that are otherwise detected from each file.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(
    next_help_heading = "Tables (COLUMN is a name or a zero-based index; -1 is the last column)"
)]
pub struct TableArgs {
    /// Column of node ids [default: a column named like "id", or the pandas index; otherwise the
    /// first column, if the table has no header or only two columns]
    #[arg(long, value_name = "COLUMN", allow_negative_numbers = true)]
    pub id_column: Option<String>,
    /// Columns of node labels [default: a column named like "label"]
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',', allow_negative_numbers = true)]
    pub label_column: Vec<String>,
    /// Columns of node features, in this order [default: every numeric column that is not an id,
    /// foreign key, label or split]
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',', allow_negative_numbers = true)]
    pub feature_columns: Vec<String>,
    /// Numeric columns to exclude from the node features
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',', allow_negative_numbers = true)]
    pub ignore_columns: Vec<String>,
    /// Column of source node ids [default: a column named like "source"; otherwise the first
    /// column, if the table has no header or only two columns]
    #[arg(long, value_name = "COLUMN", allow_negative_numbers = true)]
    pub source_column: Option<String>,
    /// Column of destination node ids [default: a column named like "target"; otherwise the second
    /// column, if the table has no header or only two columns]
    #[arg(long, value_name = "COLUMN", allow_negative_numbers = true)]
    pub destination_column: Option<String>,
    /// Column of edge times, or "none" [default: a column named like "time"]
    #[arg(long, value_name = "COLUMN", allow_negative_numbers = true)]
    pub time_column: Option<String>,
    /// Column of edge weights, or "none" [default: a column named "weight"]
    #[arg(long, value_name = "COLUMN", allow_negative_numbers = true)]
    pub weight_column: Option<String>,
    /// Columns of edge features, or "none" [default: a column named like "feat"]
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',', allow_negative_numbers = true)]
    pub edge_feature_columns: Vec<String>,
    /// Date format in strptime syntax, such as %d/%m/%Y [default: ISO 8601 or another unambiguous
    /// format]
    #[arg(long, value_name = "FORMAT")]
    pub time_format: Option<String>,
    /// Label type: class names or regression targets [default: classes, unless a label is not an
    /// integer]
    #[arg(long, value_parser = build_choice_parser(LABEL_KINDS), value_name = "KIND")]
    pub label_kind: Option<LabelKind>,
    /// Delimiter between the labels of a multi-label cell, such as | in drama|crime
    #[arg(long, value_name = "CHAR")]
    pub label_separator: Option<char>,
    /// Orientation of an ambiguous edge list: a [2, 2] array, or a [2, E] array saved as text
    #[arg(long, value_parser = build_choice_parser(EDGE_LAYOUTS), value_name = "LAYOUT")]
    pub edge_layout: Option<EdgeLayout>,
    /// Column delimiter of text tables: one character, "tab" or "space" [default: auto-detected]
    #[arg(long, value_name = "CHAR", value_parser = parse_separator)]
    pub separator: Option<u8>,
    /// Whether text tables have a header row [default: auto-detected]
    #[arg(long, value_name = "yes|no", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub header: Option<bool>,
    /// Decimal separator of text tables [default: auto-detected]
    #[arg(long, value_parser = build_choice_parser(DECIMAL_SEPARATORS), value_name = "MARK")]
    pub decimal: Option<DecimalSeparator>,
}

impl From<TableArgs> for TableHints {
    fn from(args: TableArgs) -> Self {
        Self {
            id_column: args.id_column,
            label_column: args.label_column,
            feature_columns: args.feature_columns,
            ignore_columns: args.ignore_columns,
            source_column: args.source_column,
            destination_column: args.destination_column,
            time_column: args.time_column,
            weight_column: args.weight_column,
            edge_feature_columns: args.edge_feature_columns,
            time_format: args.time_format,
            label_kind: args.label_kind,
            label_separator: args.label_separator,
            edge_layout: args.edge_layout,
            separator: args.separator,
            header: args.header,
            decimal: args.decimal,
        }
    }
}

/// The location and storage format of a dataset, and the resources for writing it.
#[derive(Debug, clap::Args)]
pub struct OutputArgs {
    /// The dataset's output directory
    pub out: PathBuf,
    /// Replace the dataset in OUT, once the new one is complete
    #[arg(long)]
    pub overwrite: bool,
    /// Normalize each node's feature vector
    #[arg(long, value_parser = build_choice_parser(NORMALIZATIONS), ignore_case = true)]
    pub normalize: Option<Normalization>,
    /// The data type of features on disk, in memory and on the network [default: f32]
    #[arg(long, value_parser = build_choice_parser(FEATURE_DTYPES), ignore_case = true)]
    pub dtype: Option<FeatureDtype>,
    /// The number of partitions [default: 64; fewer for a very small graph, more for a very large one]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_PARTITIONS as i64))]
    pub pieces: Option<u16>,
    /// The memory limit, such as 4GiB [default: three quarters of the available memory]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<ByteSize>,
    /// The maximum number of threads [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
}

impl From<OutputArgs> for OutputOptions {
    fn from(args: OutputArgs) -> Self {
        Self {
            directory: args.out,
            overwrite: args.overwrite,
            normalize: args.normalize,
            dtype: args.dtype,
            partition_count: args.pieces,
            memory: args.memory,
            threads: args.threads,
        }
    }
}
