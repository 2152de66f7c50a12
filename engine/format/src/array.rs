//! The arrays that make up a partition: their file names, their sizes and their valid values.

use bpb_wire::{
    Column, ColumnId, Dtype, EdgeAttributeSet, EdgeTypeId, NodeTypeId, Role, Schema, Split,
};
use bytemuck::cast_slice;

/// The nodes or the edges of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// The nodes of this node type.
    Nodes(NodeTypeId),
    /// The edges of this edge type.
    Edges(EdgeTypeId),
}

/// Identifies one array of a partition. Each array is stored in a separate file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArrayId {
    /// The rows of the column with this index, or the concatenated bytes of a text column.
    Values(Table, usize),
    /// The `u64` end offset of each row of the text column with this index.
    TextOffsets(Table, usize),
    /// The `u64` end offset of each destination's neighbor list, for this edge type.
    ListOffsets(EdgeTypeId),
    /// The source node of each edge, for this edge type.
    Sources(EdgeTypeId),
}

impl Table {
    fn get_columns(self, schema: &Schema) -> &[Column] {
        match self {
            Self::Nodes(node_type) => &schema.node_types[node_type].columns,
            Self::Edges(edge_type) => &schema.edge_types[edge_type].columns,
        }
    }

    fn count_rows(self, schema: &Schema, partition: usize) -> u64 {
        match self {
            Self::Nodes(node_type) => schema.node_types[node_type].partition_node_count(partition),
            Self::Edges(edge_type) => schema.edge_types[edge_type].partition_edge_count(partition),
        }
    }

    fn file_prefix(self) -> String {
        match self {
            Self::Nodes(node_type) => format!("nodes{node_type}"),
            Self::Edges(edge_type) => format!("edges{edge_type}"),
        }
    }
}

impl ArrayId {
    /// Lists the arrays that every partition has.
    pub fn list_all(schema: &Schema) -> Vec<Self> {
        let edge_types = schema.edge_type_ids();
        let mut arrays: Vec<_> = edge_types
            .clone()
            .flat_map(|edge_type| [Self::ListOffsets(edge_type), Self::Sources(edge_type)])
            .collect();
        for table in schema.node_type_ids().map(Table::Nodes).chain(edge_types.map(Table::Edges)) {
            for (index, column) in table.get_columns(schema).iter().enumerate() {
                arrays.push(Self::Values(table, index));
                arrays.extend(
                    (column.dtype == Dtype::Text).then_some(Self::TextOffsets(table, index)),
                );
            }
        }
        arrays
    }

    /// Returns the values array of the node column `id`. Panics if the column does not exist.
    pub fn from_node_column(schema: &Schema, id: ColumnId) -> Self {
        let (node_type, _) = schema.get_node_column(id).expect("the column exists");
        let earlier_column_count: usize =
            schema.node_types[..node_type.index()].iter().map(|nodes| nodes.columns.len()).sum();
        Self::Values(Table::Nodes(node_type), id.0 as usize - earlier_column_count)
    }

    /// Iterates over the role, array and row size of each `edge_type` column that sampling can
    /// return.
    pub fn iter_edge_attributes(
        schema: &Schema,
        edge_type: EdgeTypeId,
    ) -> impl Iterator<Item = (Role, Self, usize)> {
        EdgeAttributeSet::ROLES.into_iter().filter_map(move |role| {
            let (index, column) = schema.edge_types[edge_type].find_column(role)?;
            (column.dtype != Dtype::Text)
                .then(|| (role, Self::Values(Table::Edges(edge_type), index), column.row_bytes()))
        })
    }

    /// Returns the array's file name. It contains only indices, so user input never becomes a path.
    pub fn file_name(self, partition: usize) -> String {
        let (table, suffix) = match self {
            Self::Values(table, column) => (table, format!("column{column}")),
            Self::TextOffsets(table, column) => (table, format!("column{column}.ends")),
            Self::ListOffsets(edge_type) => (Table::Edges(edge_type), "ends".to_owned()),
            Self::Sources(edge_type) => (Table::Edges(edge_type), "sources".to_owned()),
        };
        format!("{partition:04}.{}.{suffix}", table.file_prefix())
    }

    /// Returns the payload size that `schema` implies, or `None` for text, which may have any size.
    pub(crate) fn compute_expected_bytes(self, schema: &Schema, partition: usize) -> Option<u64> {
        let (table, row_bytes) = match self {
            Self::Values(table, column) => {
                let column = &table.get_columns(schema)[column];
                (table, (column.dtype != Dtype::Text).then(|| column.row_bytes())?)
            }
            Self::TextOffsets(table, _) => (table, 8),
            Self::ListOffsets(edge_type) => {
                (Table::Nodes(schema.edge_types[edge_type].destination), 8)
            }
            Self::Sources(edge_type) => (Table::Edges(edge_type), schema.id_bytes),
        };
        Some(table.count_rows(schema, partition).saturating_mul(row_bytes as u64))
    }

    /// Creates the array's validator. `get_array_bytes` gives the size of an array of the
    /// partition.
    pub(crate) fn build_validator(
        self,
        schema: &Schema,
        get_array_bytes: impl Fn(Self) -> u64,
    ) -> ValueValidator {
        match self {
            Self::ListOffsets(edge_type) => ValueValidator::Offsets {
                last_offset: 0,
                expected_total: get_array_bytes(Self::Sources(edge_type)) / schema.id_bytes as u64,
            },
            Self::TextOffsets(table, column) => ValueValidator::Offsets {
                last_offset: 0,
                expected_total: get_array_bytes(Self::Values(table, column)),
            },
            Self::Sources(edge_type) => ValueValidator::NodeIds {
                id_bytes: schema.id_bytes,
                node_count: schema.node_types[schema.edge_types[edge_type].source].node_count(),
            },
            Self::Values(table, column) => match &table.get_columns(schema)[column] {
                Column { role: Role::Split, .. } => ValueValidator::Splits,
                Column { dtype: Dtype::I32, classes: Some(classes), .. } => {
                    ValueValidator::Classes(classes.count)
                }
                _ => ValueValidator::Unconstrained,
            },
        }
    }
}

/// Validates an array's values. Checksums prove only that the bytes are the ones written; this
/// proves that they are safe to use as indices, whoever wrote them.
pub(crate) enum ValueValidator {
    Unconstrained,
    Offsets { last_offset: u64, expected_total: u64 },
    NodeIds { id_bytes: usize, node_count: u64 },
    Classes(u32),
    Splits,
}

impl ValueValidator {
    /// Validates the next chunk of the array. `bytes` must be aligned for the array's values.
    pub(crate) fn validate_chunk(&mut self, bytes: &[u8]) -> Result<(), String> {
        match self {
            Self::Unconstrained => {}
            Self::Offsets { last_offset, .. } => {
                for &offset in cast_slice::<_, u64>(bytes) {
                    if offset < std::mem::replace(last_offset, offset) {
                        return Err("the offsets are not sorted".into());
                    }
                }
            }
            Self::NodeIds { id_bytes, node_count } => {
                let max_id = match id_bytes {
                    4 => cast_slice::<_, u32>(bytes).iter().copied().max().map(u64::from),
                    _ => cast_slice::<_, u64>(bytes).iter().copied().max(),
                };
                if let Some(node) = max_id.filter(|node| node >= node_count) {
                    return Err(format!(
                        "an edge comes from node {node}, but there are {node_count} nodes"
                    ));
                }
            }
            Self::Classes(class_count) => {
                let valid_classes = -1..*class_count as i32;
                if let Some(class) =
                    cast_slice::<_, i32>(bytes).iter().find(|class| !valid_classes.contains(class))
                {
                    return Err(format!("a label is {class}, but there are {class_count} classes"));
                }
            }
            Self::Splits => {
                if let Some(split) = bytes.iter().find(|&&split| split > Split::Test as u8) {
                    return Err(format!("a split is {split}, expected 0 to 3"));
                }
            }
        }
        Ok(())
    }

    /// Checks the conditions that apply to the complete array.
    pub(crate) fn finish(&self) -> Result<(), String> {
        match self {
            Self::Offsets { last_offset, expected_total } if last_offset != expected_total => {
                Err(format!("the last offset is {last_offset}, expected {expected_total}"))
            }
            _ => Ok(()),
        }
    }
}
