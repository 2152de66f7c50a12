//! Tracks which column options have matched a column.

use anyhow::{Result, bail};
use bpb_tabular::table::Table;
use hashbrown::{HashMap, HashSet};

use crate::read::options::{TableHints, is_column_index};

/// An option that may select columns in any of a node type's tables.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ColumnOption {
    /// `--id-column`.
    Id,
    /// `--label-column`.
    Label,
    /// `--feature-columns`.
    Feature,
    /// `--ignore-columns`.
    Ignore,
}

impl ColumnOption {
    /// Returns the option's flag, and its values in `hints`.
    fn get_values(self, hints: &TableHints) -> (&'static str, &[String]) {
        match self {
            Self::Id => ("--id-column", hints.id_column.as_slice()),
            Self::Label => ("--label-column", &hints.label_column),
            Self::Feature => ("--feature-columns", &hints.feature_columns),
            Self::Ignore => ("--ignore-columns", &hints.ignore_columns),
        }
    }
}

/// Tracks which values of the [`ColumnOption`]s have matched a column.
#[derive(Default)]
pub struct ColumnOptionUsage {
    matched: HashSet<(ColumnOption, String)>,
    /// The error from the first table that lacks each value.
    errors: HashMap<String, String>,
}

impl ColumnOptionUsage {
    /// Returns the distinct columns of `table` that `option` selects, in the option's order.
    /// Unless `accepts_indices` is set, numeric values refer to another table and are skipped.
    pub fn select_columns(
        &mut self,
        hints: &TableHints,
        option: ColumnOption,
        table: &Table,
        accepts_indices: bool,
    ) -> Vec<usize> {
        let (_, values) = option.get_values(hints);
        let mut columns = Vec::new();
        for value in values.iter().filter(|value| accepts_indices || !is_column_index(value)) {
            match table.resolve_column(value) {
                Ok(column) => {
                    self.matched.insert((option, value.clone()));
                    columns.extend(Some(column).filter(|column| !columns.contains(column)));
                }
                Err(error) => {
                    self.errors.entry_ref(value).or_insert_with(|| error.to_string());
                }
            }
        }
        columns
    }

    /// Fails if a value of `option` has matched no column.
    pub fn check_all_matched(&self, hints: &TableHints, option: ColumnOption) -> Result<()> {
        let (flag, values) = option.get_values(hints);
        let is_unmatched = |value: &&String| !self.matched.contains(&(option, (*value).clone()));
        let Some(value) = values.iter().find(is_unmatched) else { return Ok(()) };
        match self.errors.get(value) {
            Some(error) => bail!("{error}\n  help: correct or remove {flag}"),
            None => bail!(
                "{flag} {value} cannot apply: no table of nodes, features or labels has that column\n  help: remove the option"
            ),
        }
    }
}
