//! The schema of a dataset. The JSON form of these types is part of the format (`docs/format.md`).

use std::collections::HashSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::limits::{
    MAX_CLASSES, MAX_COLUMN_WIDTH, MAX_EDGE_TYPES, MAX_NODE_TYPES, MAX_NODES, MAX_PARTITIONS,
};
use crate::{EdgeTypeId, NodeTypeId, TimeUnit};

/// Returns the formatted message as an error unless `condition` holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

/// The node types, edge types, columns and partition sizes of a dataset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    /// The number of partitions.
    #[serde(rename = "pieces")]
    pub partition_count: usize,
    /// The size of a node id in neighbor lists: 4 or 8.
    pub id_bytes: usize,
    /// The node types. Node ids are assigned type by type, in this order.
    pub node_types: Vec<NodeType>,
    /// The edge types.
    pub edge_types: Vec<EdgeType>,
}

/// The columns and partition sizes of one type of node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeType {
    /// The name that the user gave the type.
    pub name: String,
    /// Partition `p` has the type-local ids `partition_offsets[p]..partition_offsets[p + 1]`.
    #[serde(rename = "piece_starts")]
    pub partition_offsets: Vec<u64>,
    /// The numbers of training, validation and test nodes in each partition.
    #[serde(rename = "piece_splits")]
    pub partition_split_counts: Vec<[u64; 3]>,
    /// The columns, each with one row per node.
    pub columns: Vec<Column>,
}

/// The endpoints, columns and degree statistics of one type of edge.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EdgeType {
    /// The name of the relation. Types with different endpoints may share it.
    pub name: String,
    /// The source node type.
    pub source: NodeTypeId,
    /// The destination node type.
    pub destination: NodeTypeId,
    /// Entry `[p][q]` counts the edges with a destination in partition `p` and a source in `q`.
    #[serde(rename = "links")]
    pub partition_edge_counts: Vec<Vec<u64>>,
    /// Entry `b` counts the nodes whose in-degree has `b` significant bits.
    pub degree_histogram: Vec<u64>,
    /// The largest in-degree.
    pub max_degree: u64,
    /// The edge type that has this type's edges reversed, which may be this type.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reverse: Option<EdgeTypeId>,
    /// The columns, each with one row per edge.
    pub columns: Vec<Column>,
}

/// A fixed-width or text attribute, with one row for each node or edge of a type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    /// The name, which is unique within the type.
    pub name: String,
    /// What the values mean.
    pub role: Role,
    /// The stored type of the values.
    pub dtype: Dtype,
    /// The number of values in a row.
    pub width: usize,
    /// For classification labels, the classes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub classes: Option<Classes>,
    /// For quantized values, the parameters that dequantize them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scaling: Option<Scaling>,
    /// The input tables' columns that a row was made from, in order. Their widths sum to `width`.
    /// It is empty if none of them has a name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<InputColumn>,
    /// For labels of width 1: whether the input's shape was `[N, 1]`, and not `[N]`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_unit_axis: bool,
    /// For a time column, the unit of its values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_unit: Option<TimeUnit>,
    /// For a weight column, whether some weight is negative.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_negative_values: bool,
}

/// A column of an input table, or a whole input array.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputColumn {
    /// The name in the header. It is empty for an array or for a table without a header.
    pub name: String,
    /// The number of values that it contributes to a row.
    pub width: usize,
}

/// The meaning of a column's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The user's id of a node, or the index of an edge in the input.
    Id,
    /// A node's index in the input, as `u32`, unless that is its id.
    InputIndex,
    /// Input features of a model.
    Features,
    /// Prediction targets.
    Label,
    /// A [`Split`] as `u8`, or 0 for none.
    Split,
    /// An edge's [`SiblingSplits`](crate::SiblingSplits).
    SiblingSplits,
    /// A node's in-degree in this edge type, excluding self-loops, as `f32`.
    Degree(EdgeTypeId),
    /// An edge's weight, as `f32`.
    Weight,
    /// A time, as `i64` or `f64`.
    Time,
    /// Data that BPB stores without interpreting it.
    Other,
}

/// The stored type of a column's values. Numbers are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    /// An unsigned 8-bit integer.
    U8,
    /// A signed 8-bit integer.
    I8,
    /// An unsigned 16-bit integer.
    U16,
    /// A signed 16-bit integer.
    I16,
    /// An unsigned 32-bit integer.
    U32,
    /// A signed 32-bit integer.
    I32,
    /// An unsigned 64-bit integer.
    U64,
    /// A signed 64-bit integer.
    I64,
    /// An IEEE 754 half-precision float.
    F16,
    /// A bfloat16: the high 16 bits of an `f32`.
    Bf16,
    /// An IEEE 754 single-precision float.
    F32,
    /// An IEEE 754 double-precision float.
    F64,
    /// A variable-length UTF-8 string.
    Text,
}

/// The classes of a label column.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Classes {
    /// The number of classes.
    pub count: u32,
    /// The name of each class. It is empty if the input's labels were the class indices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
}

/// Dequantization parameters: value `j` of a row represents `stored * scale[j] + offset[j]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scaling {
    /// The multiplier for each value of a row.
    pub scale: Vec<f32>,
    /// The addend for each value of a row.
    pub offset: Vec<f32>,
}

/// The subset that a node or an edge belongs to. The discriminant is the stored value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Split {
    /// The training set.
    Train = 1,
    /// The validation set.
    Valid = 2,
    /// The test set.
    Test = 3,
}

impl Split {
    /// Every split, in the order of their discriminants.
    pub const ALL: [Self; 3] = [Self::Train, Self::Valid, Self::Test];

    /// Returns the name that flags and reports use.
    pub fn name(self) -> &'static str {
        ["train", "valid", "test"][self.index()]
    }

    /// Returns the index of this split in [`Self::ALL`].
    pub fn index(self) -> usize {
        self as usize - 1
    }
}

impl Dtype {
    /// Returns the size of one value, or 1 for text, whose length is counted in bytes.
    pub fn size_bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Text => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    /// Returns the name that the manifest uses, such as `f32`.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Column {
    /// Creates a column without classes, scaling or other optional metadata.
    pub fn new(name: &str, role: Role, dtype: Dtype, width: usize) -> Self {
        Self {
            name: name.to_owned(),
            role,
            dtype,
            width,
            classes: None,
            scaling: None,
            inputs: Vec::new(),
            has_unit_axis: false,
            time_unit: None,
            has_negative_values: false,
        }
    }

    /// Returns the size of one row of a fixed-width column.
    pub fn row_bytes(&self) -> usize {
        self.width * self.dtype.size_bytes()
    }

    /// Checks that the column's role, dtype, width and metadata are consistent.
    fn validate(&self) -> Result<(), String> {
        let Self { role, dtype, width, .. } = *self;
        let is_scalar = |expected| dtype == expected && width == 1;
        let is_valid_for_role = match role {
            Role::Id => {
                [Dtype::U32, Dtype::U64, Dtype::I64, Dtype::Text].into_iter().any(is_scalar)
            }
            Role::Split | Role::SiblingSplits => is_scalar(Dtype::U8),
            Role::InputIndex => is_scalar(Dtype::U32),
            Role::Degree(_) | Role::Weight => is_scalar(Dtype::F32),
            Role::Time => is_scalar(Dtype::I64) || is_scalar(Dtype::F64),
            _ => dtype != Dtype::Text || width == 1,
        };
        ensure!(
            is_valid_for_role,
            "dtype {dtype:?} with width {width} is invalid for role {role:?}"
        );
        ensure!(
            (1..=MAX_COLUMN_WIDTH).contains(&width),
            "width is {width}, expected 1 to {MAX_COLUMN_WIDTH}"
        );
        let input_width =
            self.inputs.iter().try_fold(0usize, |sum, input| sum.checked_add(input.width));
        ensure!(
            self.inputs.is_empty() || input_width == Some(width),
            "the widths of the inputs do not sum to width {width}"
        );
        if let Some(Classes { count, names }) = &self.classes {
            ensure!(
                (1..=MAX_CLASSES).contains(count),
                "the class count is {count}, expected 1 to {MAX_CLASSES}"
            );
            ensure!(
                names.is_empty() || names.len() == *count as usize,
                "there are {} class names, expected {count}",
                names.len()
            );
            ensure!(
                is_scalar(Dtype::I32) || (dtype == Dtype::I8 && width == *count as usize),
                "labels are {dtype:?} with width {width}, expected one I32 or {count} I8 values"
            );
        }
        if let Some(Scaling { scale, offset }) = &self.scaling {
            ensure!(scale.len() == width, "scale has {} values, expected {width}", scale.len());
            ensure!(offset.len() == width, "offset has {} values, expected {width}", offset.len());
        }
        Ok(())
    }
}

impl NodeType {
    /// Returns the number of nodes of this type.
    pub fn node_count(&self) -> u64 {
        self.partition_offsets.last().copied().unwrap_or(0)
    }

    /// Returns the type-local ids of the nodes in `partition`.
    pub fn partition_id_range(&self, partition: usize) -> Range<u64> {
        self.partition_offsets[partition]..self.partition_offsets[partition + 1]
    }

    /// Returns the number of nodes of this type in `partition`.
    pub fn partition_node_count(&self, partition: usize) -> u64 {
        self.partition_offsets[partition + 1] - self.partition_offsets[partition]
    }

    /// Returns the number of nodes of this type in `split`.
    pub fn split_count(&self, split: Split) -> u64 {
        self.partition_split_counts.iter().map(|counts| counts[split.index()]).sum()
    }

    /// Returns the first column that has `role`.
    pub fn find_column(&self, role: Role) -> Option<&Column> {
        self.columns.iter().find(|column| column.role == role)
    }
}

impl EdgeType {
    /// Returns the number of edges of this type.
    pub fn edge_count(&self) -> u64 {
        self.partition_edge_counts.iter().flatten().sum()
    }

    /// Returns the first column that has `role`, with its index in `columns`.
    pub fn find_column(&self, role: Role) -> Option<(usize, &Column)> {
        self.columns.iter().enumerate().find(|(_, column)| column.role == role)
    }

    /// Returns the number of edges of this type whose destination is in `partition`.
    pub fn partition_edge_count(&self, partition: usize) -> u64 {
        self.partition_edge_counts[partition].iter().sum()
    }
}

impl Schema {
    /// Checks every value that other code uses as an index or as the size of an allocation. The
    /// error describes the first invalid value.
    pub fn validate(&self) -> Result<(), String> {
        let partition_count = self.partition_count;
        let node_type_count = self.node_types.len();
        let edge_type_count = self.edge_types.len();
        ensure!(
            (1..=MAX_PARTITIONS).contains(&partition_count),
            "the partition count is {partition_count}, expected 1 to {MAX_PARTITIONS}"
        );
        ensure!(matches!(self.id_bytes, 4 | 8), "id_bytes is {}, expected 4 or 8", self.id_bytes);
        ensure!(
            (1..=MAX_NODE_TYPES).contains(&node_type_count),
            "there are {node_type_count} node types, expected 1 to {MAX_NODE_TYPES}"
        );
        ensure!(
            edge_type_count <= MAX_EDGE_TYPES,
            "there are {edge_type_count} edge types, and the limit is {MAX_EDGE_TYPES}"
        );
        for nodes in &self.node_types {
            self.validate_node_type(nodes)
                .map_err(|reason| format!("node type {:?}: {reason}", nodes.name))?;
        }
        for edges in &self.edge_types {
            self.validate_edge_type(edges)
                .map_err(|reason| format!("edge type {:?}: {reason}", edges.name))?;
        }
        let node_count = self.node_count();
        ensure!(
            node_count <= MAX_NODES,
            "there are {node_count} nodes, and the limit is {MAX_NODES}"
        );
        Ok(())
    }

    fn validate_node_type(&self, nodes: &NodeType) -> Result<(), String> {
        let partition_count = self.partition_count;
        let offsets = &nodes.partition_offsets;
        ensure!(
            offsets.len() == partition_count + 1,
            "there are {} partition offsets, expected {}",
            offsets.len(),
            partition_count + 1
        );
        ensure!(offsets[0] == 0, "the first partition offset is {}, expected 0", offsets[0]);
        ensure!(offsets.is_sorted(), "the partition offsets are not sorted");
        let max_nodes = if self.id_bytes == 4 { 1 << 32 } else { MAX_NODES };
        ensure!(
            nodes.node_count() <= max_nodes,
            "there are {} nodes, and the limit is {max_nodes}",
            nodes.node_count()
        );
        ensure!(
            nodes.partition_split_counts.len() == partition_count,
            "there are split counts for {} partitions, expected {partition_count}",
            nodes.partition_split_counts.len()
        );
        validate_columns(&nodes.columns)
    }

    fn validate_edge_type(&self, edges: &EdgeType) -> Result<(), String> {
        let partition_count = self.partition_count;
        for node_type in [edges.source, edges.destination] {
            ensure!(
                node_type.index() < self.node_types.len(),
                "node type index {node_type} is out of range"
            );
        }
        if let Some(reverse) = edges.reverse {
            let has_swapped_endpoints = |other: &EdgeType| {
                (other.source, other.destination) == (edges.destination, edges.source)
            };
            ensure!(
                self.edge_types.get(reverse.index()).is_some_and(has_swapped_endpoints),
                "reverse {reverse} is not an edge type with the opposite endpoints"
            );
        }
        ensure!(
            edges.partition_edge_counts.len() == partition_count
                && edges.partition_edge_counts.iter().all(|row| row.len() == partition_count),
            "the partition edge counts are not a {partition_count} x {partition_count} matrix"
        );
        ensure!(
            edges.partition_edge_counts.iter().flatten().all(|&count| count < 1 << 40),
            "a partition edge count is 2^40 or more"
        );
        validate_columns(&edges.columns)
    }
}
fn validate_columns(columns: &[Column]) -> Result<(), String> {
    let mut names = HashSet::new();
    for column in columns {
        ensure!(names.insert(&column.name), "duplicate column name {:?}", column.name);
        column.validate().map_err(|reason| format!("column {:?}: {reason}", column.name))?;
    }
    Ok(())
}
