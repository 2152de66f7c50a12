//! Detects the node id column of a table.

use anyhow::{Error, Result, anyhow};

use crate::names;
use crate::table::Table;

/// The context for detecting a table's id column when `--id-column` does not select one.
#[derive(Default)]
pub struct IdColumnFinder<'a> {
    /// The name of the id column in the node table.
    pub node_table_name: Option<&'a str>,
    /// The name of the node type, after which the id column may be named.
    pub node_type: &'a str,
    /// Columns that have another role.
    pub excluded: &'a [usize],
    /// The number of rows in the table's earlier parts.
    pub first_row: usize,
}

/// Returns the error for a table whose id column is not recognised.
pub fn build_missing_id_error(table: &Table) -> Error {
    anyhow!(
        "{}: cannot identify the node id column; {}\n  help: pass --id-column, or name that column \"id\"",
        table.name,
        table.describe_columns()
    )
}

impl IdColumnFinder<'_> {
    /// Returns the columns that may hold the ids, in the table's order.
    pub fn list_candidates(&self, table: &Table) -> Vec<usize> {
        let mut columns = table.list_data_columns();
        columns.retain(|column| !self.excluded.contains(column));
        columns
    }

    /// Finds a column with a name that means "this table's id", or else a named pandas index.
    pub fn find_by_name(&self, table: &Table) -> Option<usize> {
        let file_name = table.name.rsplit('/').next().unwrap_or_default();
        let stem = file_name.split('.').next().unwrap_or_default();
        let qualified = [self.node_type, stem, stem.trim_end_matches('s')]
            .into_iter()
            .filter(|prefix| !prefix.is_empty())
            .map(|prefix| format!("{prefix}id"));
        let known_names = self.node_table_name.into_iter().chain(names::ID.iter().copied());
        let named_index = table
            .index
            .get_column()
            .filter(|&column| !names::is_unnamed_index(&table.fields[column].name));
        let find = |name: &str| {
            table.find_column(&[name]).filter(|column| !self.excluded.contains(column))
        };
        known_names
            .filter_map(find)
            .chain(named_index.filter(|column| !self.excluded.contains(column)))
            .chain(qualified.filter_map(|name| find(&name)))
            .chain(find(self.node_type))
            .next()
    }

    /// Finds an unnamed index whose values are not just row numbers.
    pub fn find_index(&self, table: &Table) -> Option<usize> {
        table.index.get_column().filter(|column| {
            !table.index.is_row_numbers(self.first_row) && !self.excluded.contains(column)
        })
    }

    fn list_key_columns(&self, table: &Table) -> Vec<usize> {
        let mut columns = self.list_candidates(table);
        columns.retain(|&column| names::is_key_like(&table.fields[column].name));
        columns
    }

    /// Finds the id column of a node table. Fails if there is none, or if it is ambiguous.
    pub fn find_required(&self, table: &Table) -> Result<usize> {
        if let Some(column) = self.find_by_name(table) {
            return Ok(column);
        }
        // In a text file, saved row numbers are the first column, so they are the default ids.
        let saved_index = table.index.get_column().filter(|_| table.is_text);
        let has_ids_in_index = self.find_index(table).is_some();
        let found =
            match (&self.list_key_columns(table)[..], self.find_index(table).or(saved_index)) {
                ([], Some(index)) => Some(index),
                _ if has_ids_in_index || !table.allows_positional_roles() => None,
                (&[key], _) => Some(key),
                _ => self
                    .list_candidates(table)
                    .into_iter()
                    .find(|&column| !names::is_label_like(&table.fields[column].name)),
            };
        found.ok_or_else(|| build_missing_id_error(table))
    }

    /// Finds the id column of a table that may instead be in node order. A column that is named
    /// like a key is never skipped: if it does not contain node ids, the join fails.
    pub fn find_optional(&self, table: &Table) -> Result<Option<usize>> {
        match (self.find_by_name(table), &self.list_key_columns(table)[..]) {
            (Some(column), _) | (None, &[column]) => Ok(Some(column)),
            (None, []) if table.index.columns.len() <= 1 => Ok(self.find_index(table)),
            (None, _) => Err(build_missing_id_error(table)),
        }
    }

    /// Finds the column of a list of nodes. A single column is the list, whatever its index is.
    pub fn find_list_column(&self, table: &Table) -> Result<usize> {
        let columns = self.list_candidates(table);
        if let [only] = columns[..] {
            return Ok(self.find_by_name(table).unwrap_or(only));
        }
        let first = columns.first().copied().filter(|_| table.allows_positional_roles());
        self.find_optional(table)?.or(first).ok_or_else(|| build_missing_id_error(table))
    }
}
