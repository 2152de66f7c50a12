//! Reads the nodes of a split from a list of ids or a mask.

mod split_table;

use anyhow::{Context, Result, ensure};
use bpb_tabular::npy::NpyArray;
use bpb_tabular::table::{ColumnSelection, Table};
use bpb_wire::Split;

use super::columns::ColumnResolver;
use super::node_splits::NodeSplits;
use crate::read::node_set::NodeSet;
use crate::read::notes::NotesBuilder;
use crate::read::options::InputOptions;

/// Borrows the parts of a node type's builder that reading a split needs.
pub struct SplitReader<'a> {
    /// The options of the node type.
    pub options: &'a InputOptions,
    /// The nodes, all of which have been read.
    pub nodes: &'a NodeSet,
    /// The resolver of a table's id column.
    pub columns: &'a mut ColumnResolver,
    /// The splits that nodes are assigned to.
    pub splits: &'a mut NodeSplits,
    /// The notes of the node type.
    pub notes: &'a mut NotesBuilder,
}

impl SplitReader<'_> {
    fn assign_split(&mut self, node: usize, split: Split) -> Result<()> {
        self.splits.assign_node(self.nodes, node, split)
    }

    /// Reads `split` from an array of ids, a mask, or several masks, of which `--split-name`
    /// selects one.
    pub fn add_split_array(&mut self, split: Split, array: NpyArray) -> Result<()> {
        let node_count = self.nodes.len();
        let is_transposed = array.row_count() == 1
            || (array.row_count() != node_count && array.column_count() == node_count);
        let array = if is_transposed { array.into_transposed() } else { array };
        let mask_count = array.column_count();
        let is_mask = array.is_bool();
        let table = array.into_table("row");
        let mut column = 0;
        if mask_count > 1 {
            let mask_index = self
                .options
                .split_name
                .as_deref()
                .map_or(Some(0), |name| name.parse().ok())
                .filter(|&mask| mask < mask_count);
            let mask_index = mask_index.with_context(|| {
                format!(
                    "{} has the masks 0 to {}; --split-name must be one of these indices",
                    table.name,
                    mask_count - 1
                )
            })?;
            self.notes.set_text("split", format!("mask {mask_index} of {mask_count}"));
            column = mask_index;
        }
        ensure!(mask_count > 0, "{}: the array has no columns", table.name);
        self.add_split(split, table, column, is_mask || mask_count > 1).map(drop)
    }

    /// Reads `column`, which contains ids or one boolean per node. Returns its row count.
    fn add_split(
        &mut self,
        split: Split,
        table: Table,
        column: usize,
        must_be_mask: bool,
    ) -> Result<usize> {
        let name = table.name.clone();
        // Zeros and ones may be ids or a mask, so both are tracked until the row count is known.
        let node_count = self.nodes.len();
        let mut row_count = 0;
        let mut mask = Some(Vec::new());
        let mut id_error = None;
        let mut splits_from_ids = self.splits.clone();
        table.for_each_row(
            ColumnSelection { cells: vec![column], ..ColumnSelection::default() },
            |row| {
                let cell = row.cell(0);
                mask = mask.take().zip(cell.parse_bool().filter(|_| row_count < node_count)).map(
                    |(mut mask, is_selected)| {
                        mask.push(is_selected);
                        mask
                    },
                );
                row_count += 1;
                if id_error.is_none() {
                    id_error = self
                        .nodes
                        .lookup_node(cell)
                        .and_then(|node| {
                            splits_from_ids.assign_node(self.nodes, node as usize, split)
                        })
                        .with_context(|| row.describe_location())
                        .err();
                }
                Ok(())
            },
        )?;
        match mask.filter(|_| {
            row_count == node_count && (must_be_mask || node_count > 2 || id_error.is_some())
        }) {
            Some(mask) => (0..node_count).filter(|&row| mask[row]).try_for_each(|row| {
                self.nodes
                    .get_node_at_row(row)
                    .and_then(|node| self.assign_split(node as usize, split))
                    .with_context(|| format!("{name}, row {row}"))
            }),
            None => {
                ensure!(
                    !must_be_mask,
                    "{name} is a mask of {row_count} rows, but there are {node_count} nodes"
                );
                *self.splits = splits_from_ids;
                id_error.map_or(Ok(()), Err)
            }
        }?;
        Ok(row_count)
    }
}
