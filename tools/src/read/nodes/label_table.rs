//! Reads labels from files that are separate from the node table.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bpb_tabular::files::{self, Format};
use bpb_tabular::npy::NpyArray;
use bpb_tabular::parallel::split_range;
use bpb_tabular::sparse::SparseMatrix;
use bpb_tabular::table::{ColumnSelection, Table};

use super::NodeTypeBuilder;
use super::columns::LabelColumns;
use super::row_order::{RowOrderCheck, check_parts_agree};
use crate::read::matrix::{convert_array, densify_matrix};
use crate::read::options::is_column_index;

/// The state that the parts of one label table share.
#[derive(Default)]
struct LabelParts {
    row_count: usize,
    has_ids: Option<bool>,
    order_check: RowOrderCheck,
    header: Vec<String>,
}

impl NodeTypeBuilder<'_> {
    /// Sets the labels from `array`, which has one row per node in node order.
    pub fn add_label_array(&mut self, array: NpyArray) -> Result<()> {
        let array = if array.row_count() == 1 && self.nodes.len() != 1 {
            array.into_transposed()
        } else {
            array
        };
        self.set_node_count(&array.name, array.row_count())?;
        if array.column_count() > 1 {
            self.label_rows = Some(convert_array(array, self.context.is_exact)?.rows);
            return Ok(());
        }
        let columns = LabelColumns { id: None, labels: vec![0], declared: Vec::new() };
        self.add_label_table(array.into_table("row"), columns, &mut LabelParts::default())
    }

    /// Sets the labels from `matrix`, which has one row per node in node order.
    pub fn add_label_matrix(&mut self, matrix: SparseMatrix) -> Result<()> {
        self.set_node_count(&matrix.name, matrix.row_count)?;
        self.label_rows =
            Some(densify_matrix(matrix, self.context.resources, self.context.is_exact)?.rows);
        Ok(())
    }

    /// Assigns row `i` of `labels` to the node `seeds[i]`. Both have the same row count.
    pub fn add_seed_labels(&mut self, seeds: &NpyArray, labels: &NpyArray) -> Result<()> {
        let width = labels.column_count();
        self.labels.has_multiple_columns |= width > 1;
        for rows in split_range(0..seeds.row_count(), (1usize << 16).div_ceil(width.max(1))) {
            let ids = seeds.read_cells(rows.clone())?;
            let cells = labels.read_cells(rows.clone())?;
            for index in 0..rows.len() {
                let seed_labels =
                    (index * width..(index + 1) * width).map(|cell_index| cells.get(cell_index));
                let describe_location = || format!("{}, row {}", seeds.name, rows.start + index);
                let result = self.nodes.lookup_node(ids.get(index)).and_then(|node| {
                    self.labels.set_labels(node as usize, seed_labels, describe_location)
                });
                result.with_context(describe_location)?;
            }
            self.context.resources.budget.check_size(self.estimate_size())?;
        }
        Ok(())
    }

    /// Sets the names of the classes that the labels give as numbers.
    pub fn set_class_names(&mut self, class_names: Vec<String>) {
        self.labels.class_names = class_names;
    }

    /// Reads the labels from `paths`. Call it after reading the node table and the features.
    pub fn read_labels(&mut self, paths: &[PathBuf]) -> Result<()> {
        let label_column = self.context.options.hints.label_column.first();
        let format = if let [path] = paths { Some(files::detect_format(path)?) } else { None };
        match (format, label_column) {
            (Some(Format::Npy), None) => {
                let array = NpyArray::open(&paths[0])?;
                self.has_label_axis = matches!(array.shape[..], [_, 1]);
                self.add_label_array(array)?;
            }
            (Some(Format::Npz | Format::MatrixMarket), None) => {
                self.add_label_matrix(SparseMatrix::open(
                    &paths[0],
                    self.context.resources.to_scratch_space(),
                )?)?;
            }
            (Some(Format::Npy | Format::Npz | Format::MatrixMarket), Some(column))
                if !is_column_index(column) =>
            {
                bail!(
                    "{}: --label-column {column} cannot apply: an array has no column names\n  help: remove the option; to exclude a column of the node table from the features, pass --ignore-columns",
                    paths[0].display()
                )
            }
            _ => self.read_label_tables(paths)?,
        }
        // A layout passes the same options to all its node types, and they need not apply to each.
        if self.context.options.from.is_none() {
            self.columns.check_column_options(&self.context.options)?;
        }
        Ok(())
    }

    fn read_label_tables(&mut self, paths: &[PathBuf]) -> Result<()> {
        let mut parts = LabelParts::default();
        for path in paths {
            let Some(mut table) = self.open_table(path)? else { continue };
            table.share_header(&mut parts.header);
            let columns =
                self.columns.find_label_columns(&self.context.options, &table, parts.row_count)?;
            check_parts_agree(&table, &mut parts.has_ids, columns.id.is_some())?;
            let used = Vec::from_iter(columns.labels.iter().copied().chain(columns.id));
            self.notes.add_unread_columns("unread label table columns", &table, &used);
            if table.has_column_names() {
                self.notes.add_columns("label column", &table, &columns.labels);
            }
            self.add_label_table(table, columns, &mut parts)?;
        }
        if let Some(first) = paths.first().filter(|_| parts.has_ids != Some(true)) {
            self.set_node_count(&first.display().to_string(), parts.row_count)?;
            parts.order_check.finish(parts.row_count, false)?;
        }
        Ok(())
    }

    fn add_label_table(
        &mut self,
        table: Table,
        columns: LabelColumns,
        parts: &mut LabelParts,
    ) -> Result<()> {
        let LabelColumns { id, labels, declared } = columns;
        let cells = match id {
            Some(column) => vec![column],
            None => parts.order_check.start_part(&table, &declared),
        };
        self.labels.has_multiple_columns |= labels.len() > 1;
        self.nodes.set_checks_id_syntax(table.is_text);
        table.for_each_row(ColumnSelection { cells, labels, numbers: Vec::new() }, |row| {
            let node = if id.is_some() {
                let id = row.cell(0);
                self.nodes
                    .get_or_insert_node(id)?
                    .with_context(|| self.nodes.describe_unknown_id(id))? as usize
            } else {
                parts.order_check.check_row(row, &self.nodes)?;
                parts.row_count
            };
            parts.row_count += 1;
            if parts.row_count.is_multiple_of(1 << 12) {
                self.context.resources.budget.check_size(self.estimate_size())?;
            }
            self.labels.set_labels(node, row.labels(), || row.describe_location())
        })
    }
}
