//! Writes the columns that identify each node in the user's input.

use std::str::FromStr;

use anyhow::Result;
use bpb_wire::{Column, Dtype, Role};

use super::columns::ColumnWriter;
use crate::input::UserIds;

/// Writes each node's index in the input, unless that is its id.
pub fn write_input_indices(ids: &UserIds, columns: &mut ColumnWriter<'_>) -> Result<()> {
    if (0..ids.len()).all(|node| ids.parse_integer::<usize>(node) == Some(node)) {
        return Ok(());
    }
    let column = Column::new("node_index", Role::InputIndex, Dtype::U32, 1);
    columns.write_scalars(column, |_, node| node as u32)
}

/// Writes the id column in the narrowest type that represents every id losslessly.
pub fn write_ids(ids: &UserIds, columns: &mut ColumnWriter<'_>) -> Result<()> {
    fn try_write_integers<T: FromStr + TryFrom<u64> + bytemuck::Pod>(
        ids: &UserIds,
        columns: &mut ColumnWriter<'_>,
        dtype: Dtype,
    ) -> Option<Result<()>> {
        let all_fit = (0..ids.len()).all(|node| ids.parse_integer::<T>(node).is_some());
        all_fit.then(|| {
            columns.write_scalars(Column::new("id", Role::Id, dtype, 1), |_, node| {
                ids.parse_integer::<T>(node).expect("every id fits in T")
            })
        })
    }
    try_write_integers::<u32>(ids, columns, Dtype::U32)
        .or_else(|| try_write_integers::<i64>(ids, columns, Dtype::I64))
        .or_else(|| try_write_integers::<u64>(ids, columns, Dtype::U64))
        .unwrap_or_else(|| {
            columns
                .write_texts(Column::new("id", Role::Id, Dtype::Text, 1), |node| ids.get_text(node))
        })
}
