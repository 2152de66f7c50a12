//! Finds the id and label columns of a table of labels.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use bpb_tabular::keys::IdColumnFinder;
use bpb_tabular::table::{ColumnKind, Table};
use bpb_tabular::{names, open_table};

use super::ColumnResolver;
use super::roles::find_y_column;
use super::usage::ColumnOption;
use crate::read::options::{InputOptions, is_column_index};
use crate::read::paths::expand_paths;

/// The columns of a label table, grouped by role.
pub struct LabelColumns {
    /// The node id column, or `None` if the table is in node order.
    pub id: Option<usize>,
    /// The label columns.
    pub labels: Vec<usize>,
    /// The columns that options name as labels or ignore.
    pub declared: Vec<usize>,
}

impl ColumnResolver {
    /// Finds the id and label columns of `table`, a part that follows `first_row` rows.
    pub fn find_label_columns(
        &mut self,
        options: &InputOptions,
        table: &Table,
        first_row: usize,
    ) -> Result<LabelColumns> {
        let hints = &options.hints;
        let is_only_table = options.nodes.is_empty() && options.features.is_empty();
        let ignored =
            self.column_options.select_columns(hints, ColumnOption::Ignore, table, is_only_table);
        let mut labels =
            self.column_options.select_columns(hints, ColumnOption::Label, table, true);
        for column in &hints.label_column {
            table.resolve_column(column)?;
        }
        let declared = [&labels[..], &ignored].concat();
        let mut columns = table.list_data_columns();
        columns.retain(|column| !ignored.contains(column));
        if labels.is_empty() {
            labels.extend(
                table
                    .find_column(names::LABEL)
                    .or(find_y_column(table))
                    .filter(|column| !ignored.contains(column)),
            );
        }

        // If there is a node table, a column index refers to it, unless this table has no header.
        let accepts_indices =
            table.fields.len() > 1 && (options.nodes.is_empty() || !table.has_column_names());
        let requested_id = self
            .column_options
            .select_columns(hints, ColumnOption::Id, table, accepts_indices)
            .pop();
        let excluded = [&labels[..], &ignored].concat();
        let search = IdColumnFinder { excluded: &excluded, first_row, ..self.build_id_finder() };
        let first_candidate = search.list_candidates(table).first().copied();
        // A layout's label table is a matrix in the nodes' order, even with two columns.
        let is_pair = columns.len() == 2 && !options.labels.is_empty();
        let is_text = |column: &usize| table.fields[*column].kind == ColumnKind::Other;
        let starts_with_text = !table.has_column_names()
            && columns.len() > 2
            && is_text(&columns[0])
            && !columns[1..].iter().any(is_text);
        let id = match requested_id.or_else(|| search.find_by_name(table)) {
            Some(column) => Some(column),
            None if is_pair || starts_with_text => first_candidate.or(search.find_index(table)),
            None if columns.len() == 1 => search.find_index(table),
            None => search.find_optional(table)?,
        };

        if labels.is_empty() {
            columns.retain(|&column| Some(column) != id);
            ensure!(
                columns.len() == 1 || (!columns.is_empty() && !table.has_column_names()),
                "{}: cannot identify the label column; {}\n  help: pass --label-column, with several columns for multi-label data",
                table.name,
                table.describe_columns()
            );
            labels = columns;
        }
        if let Some(column) = id.filter(|column| labels.contains(column)) {
            bail!(
                "{}: column {} cannot be both the id and a label",
                table.name,
                table.describe_column(column)
            );
        }
        Ok(LabelColumns { id, labels, declared })
    }

    /// Returns the names of the label columns in the `--labels` table, before the nodes are known.
    /// Errors in that table are reported when it is read.
    pub fn peek_label_names(&mut self, options: &InputOptions) -> Vec<String> {
        let hints = &options.hints;
        let mut label_names = hints.label_column.clone();
        let mut text_options = hints.to_text_options();
        // Header detection may be ambiguous without the ids. Assuming a header is safe, because a
        // data row that is mistaken for one matches no column name.
        let mut open = |path: &Path| {
            open_table(path, &text_options, &|_| false).or_else(|_| {
                text_options.header = Some(true);
                open_table(path, &text_options, &|_| false)
            })
        };
        let paths = expand_paths(&options.labels).unwrap_or_default();
        // A pipe can be read only once.
        let mut regular_files = paths.iter().filter(|path| path.is_file());
        if let Some(table) = regular_files.find_map(|path| open(path).ok()?) {
            let columns = self.find_label_columns(options, &table, 0).map(|columns| columns.labels);
            // The id may be recognised only once the node table is known, and is no feature either.
            let columns = columns.unwrap_or_else(|_| table.list_data_columns());
            label_names.extend(columns.iter().map(|&column| table.fields[column].name.clone()));
        }
        label_names.retain(|name| !is_column_index(name));
        label_names
    }
}
