//! The ids that nodes had in the user's input files.

use std::fmt;

use bpb_core::{Error, Result};
use bpb_sampling::TopologySource;
use bpb_wire::{ColumnId, Dtype, NodeId, NodeTypeId, Role};
use bytemuck::Pod;

use super::RoutingSource;
use crate::FeatureSource;

/// A node's id in the user's input.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(untagged)]
pub enum UserId {
    /// An integer id. `i128` represents every `i64` and every `u64`.
    Integer(i128),
    /// A string id.
    Text(String),
}

impl fmt::Display for UserId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(id) => id.fmt(f),
            Self::Text(id) => id.fmt(f),
        }
    }
}

impl RoutingSource {
    /// Reads the user's id of each of `nodes`, which must all have the same type.
    pub(crate) fn read_user_ids(&self, nodes: &[NodeId]) -> Result<Vec<UserId>> {
        self.validator().check_nodes(nodes)?;
        let node_type =
            nodes.first().map_or(NodeTypeId::FIRST, |&node| self.node_map().get_node_type(node));
        let describe_missing_column = || Error::BadRequest("the dataset has no id column".into());
        let (column_id, column) = self
            .schema()
            .find_node_column(node_type, Role::Id)
            .ok_or_else(describe_missing_column)?;
        self.validator().check_rows(column_id, nodes)?;
        match column.dtype {
            Dtype::U32 => self.read_integer_ids::<u32>(column_id, nodes),
            Dtype::I64 => self.read_integer_ids::<i64>(column_id, nodes),
            Dtype::U64 => self.read_integer_ids::<u64>(column_id, nodes),
            _ => {
                self.validator().check_text_column(column_id)?;
                Ok(self.read_texts(column_id, nodes)?.into_iter().map(UserId::Text).collect())
            }
        }
    }

    fn read_integer_ids<T: Pod + Into<i128>>(
        &self,
        column: ColumnId,
        nodes: &[NodeId],
    ) -> Result<Vec<UserId>> {
        let mut ids = vec![T::zeroed(); nodes.len()];
        let output = bytemuck::cast_slice_mut(&mut ids);
        self.validator().check_row_output(column, nodes.len(), output)?;
        self.gather_rows(column, nodes, Default::default(), output)?;
        Ok(ids.into_iter().map(|id| UserId::Integer(id.into())).collect())
    }
}
