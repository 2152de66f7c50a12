//! Reads a split from a table, which may have an id column and a mask column.

use anyhow::{Context, Result, ensure};
use bpb_tabular::keys::{IdColumnFinder, build_missing_id_error};
use bpb_tabular::names;
use bpb_tabular::table::{ColumnKind, ColumnSelection, Table};
use bpb_wire::Split;

use super::SplitReader;
use crate::read::nodes::node_splits::SplitColumn;
use crate::read::split_names::get_split_names;

const UNREAD_TOPIC: &str = "unread split columns";
const MASK_HELP: &str =
    "help: if the column is a mask, name it \"mask\"; otherwise keep only the id column";

fn select_cells(cells: [usize; 2]) -> ColumnSelection {
    ColumnSelection { cells: cells.into(), ..ColumnSelection::default() }
}

impl SplitReader<'_> {
    /// Reads a list of ids, a mask in the nodes' order, or ids with a mask or with split names.
    pub fn add_split_table(&mut self, split: Split, table: Table) -> Result<()> {
        let mut other_columns = table.list_data_columns();
        let mask = table.find_column(get_split_names(split)).or(table.find_column(names::MASK));
        let membership = mask.map(|column| (column, SplitColumn::Mask(split)));
        let membership = membership
            .or(table.find_column(names::SPLIT).map(|column| (column, SplitColumn::Names)));
        let excluded = Vec::from_iter(membership.map(|(column, _)| column));
        let requested_id = self.columns.select_id_column(self.options, &table);
        let search = IdColumnFinder { excluded: &excluded, ..self.columns.build_id_finder() };
        let id = match requested_id.or_else(|| search.find_by_name(&table)) {
            Some(column) => Some(column),
            None if other_columns.len() == 1 => search.find_index(&table),
            None => {
                Some(search.find_optional(&table)?.ok_or_else(|| build_missing_id_error(&table))?)
            }
        };
        other_columns.retain(|&column| Some(column) != id);

        let Some(id) = id else {
            self.notes.add_unread_columns(UNREAD_TOPIC, &table, &other_columns);
            return self.add_split(split, table, other_columns[0], false).map(drop);
        };
        // With an unnamed index, a single column called "train" may list the ids.
        let is_index = names::is_unnamed_index(&table.fields[id].name) && table.fields.len() == 2;
        if let [other] = other_columns[..]
            && (is_index || membership.is_none())
            && membership.is_none_or(|(_, kind)| matches!(kind, SplitColumn::Mask(_)))
            && table.fields[other].kind != ColumnKind::Composite
            && !matches!(table.fields[other].kind, ColumnKind::Vector(_))
            && !names::is_label_like(&table.fields[other].name)
        {
            return self.add_split_pair(split, table, [id, other]);
        }
        self.notes.add_unread_columns(UNREAD_TOPIC, &table, &[&excluded[..], &[id]].concat());
        let Some((column, kind)) = membership else {
            let name = table.name.clone();
            let row_count = self.add_split(split, table, id, false)?;
            ensure!(
                other_columns.len() <= 1 || row_count < self.nodes.len(),
                "{name}: the table lists every node, so another column may be a mask that selects the split\n  {MASK_HELP}"
            );
            return Ok(());
        };
        table.for_each_row(select_cells([id, column]), |row| {
            let node = self.nodes.lookup_node(row.cell(0))?;
            match kind.parse_cell(row.cell(1))? {
                Some(found) if found == split => self.assign_split(node as usize, split),
                _ => Ok(()),
            }
        })
    }

    /// Reads ids and one more column. If the ids are an unnamed data frame index, the other column
    /// is a mask or the actual list of ids. Otherwise it is ignored, or an error if it may be a
    /// mask.
    fn add_split_pair(&mut self, split: Split, table: Table, columns: [usize; 2]) -> Result<()> {
        let is_index = table.index.columns.contains(&columns[0])
            && names::is_unnamed_index(&table.fields[columns[0]].name);
        let description = format!("{}: column {}", table.name, table.describe_column(columns[1]));
        if !is_index {
            self.notes.add_unread_columns(UNREAD_TOPIC, &table, &columns[..1]);
        }
        let mut is_mask = true;
        let mut has_false = false;
        // The split's nodes if the second column is a mask, and if it is not.
        let mut interpretations = [Ok(Vec::new()), Ok(Vec::new())];
        table.for_each_row(select_cells(columns), |row| {
            let mask_value = row.cell(1).parse_bool();
            is_mask &= mask_value.is_some();
            has_false |= mask_value == Some(false);
            let masked = (mask_value == Some(true)).then(|| row.cell(0));
            for (interpretation, id) in
                interpretations.iter_mut().zip([masked, Some(row.cell(is_index.into()))])
            {
                if let (Ok(nodes), Some(id)) = (&mut *interpretation, id) {
                    match self.nodes.lookup_node(id).with_context(|| row.describe_location()) {
                        Ok(node) => nodes.push(node),
                        Err(error) => *interpretation = Err(error),
                    }
                }
            }
            Ok(())
        })?;
        ensure!(
            is_index || !(is_mask && has_false),
            "{description} contains only true and false, so it may be a mask that selects the split\n  {MASK_HELP}"
        );
        let [masked, listed] = interpretations;
        for node in if is_mask { masked? } else { listed? } {
            self.assign_split(node as usize, split).with_context(|| description.clone())?;
        }
        Ok(())
    }
}
