//! The features that were read from the parts of one table.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bpb_tabular::table::Table;
use bpb_wire::InputColumn;
use bpb_wire::limits::MAX_COLUMN_WIDTH;
use hashbrown::HashMap;

use crate::input::{RowSource, SpooledRows};

/// Node features from a table, stored in a scratch file in the table's row order.
pub struct FeatureTable {
    /// The feature rows, in the order in which they were read.
    pub spool: SpooledRows,
    /// The feature columns of the first part.
    inputs: Vec<InputColumn>,
    /// Each node's row in `spool`, if the table was joined by id.
    pub node_rows: Option<Vec<u32>>,
}

fn describe_input(table: &Table, column: usize) -> InputColumn {
    let field = &table.fields[column];
    InputColumn { name: field.name.clone(), width: field.kind.width() }
}

impl FeatureTable {
    /// Creates an empty table for the feature `columns` of `table`, which is the first part.
    pub fn new(scratch: &Path, name: &str, table: &Table, columns: &[usize]) -> Result<Self> {
        let inputs = Vec::from_iter(columns.iter().map(|&column| describe_input(table, column)));
        let width = inputs.iter().map(|input| input.width).sum();
        ensure!(
            width <= MAX_COLUMN_WIDTH,
            "{}: a row has {width} features, and the limit is {MAX_COLUMN_WIDTH}",
            table.name
        );
        Ok(Self { spool: SpooledRows::new(scratch, name, width)?, inputs, node_rows: None })
    }

    /// Orders the feature `columns` of a part like the first part's: by name, or by position if
    /// either has no names.
    pub fn match_columns(&self, table: &Table, columns: &[usize]) -> Result<Vec<usize>> {
        let describe_mismatch = |cause: String| {
            format!(
                "{}: its numeric columns differ from those of the files before it: {cause}",
                table.name
            )
        };
        let is_named = self.inputs.iter().any(|input| !input.name.is_empty())
            && table.fields.iter().any(|field| !field.name.is_empty());
        let get_key = |name: &str| if is_named { name.to_lowercase() } else { String::new() };
        let mut remaining = HashMap::<String, Vec<usize>>::new();
        for &column in columns.iter().rev() {
            remaining.entry(get_key(&table.fields[column].name)).or_default().push(column);
        }
        let mut ordered = Vec::with_capacity(columns.len());
        for (index, input) in self.inputs.iter().enumerate() {
            let column = remaining.get_mut(&get_key(&input.name)).and_then(Vec::pop);
            let column = column.filter(|&column| table.fields[column].kind.width() == input.width);
            ordered.push(column.with_context(|| {
                describe_mismatch(format!(
                    "feature {index}, {:?}, of width {} is missing",
                    input.name, input.width
                ))
            })?);
        }
        let extra = remaining.into_values().flatten().min();
        ensure!(
            extra.is_none(),
            describe_mismatch(format!(
                "column {} is not in the earlier files",
                table.describe_column(extra.unwrap_or(0))
            ))
        );
        Ok(ordered)
    }
}

impl RowSource for FeatureTable {
    fn width(&self) -> usize {
        self.spool.width()
    }

    fn read_rows(&self, nodes: Range<usize>) -> Result<Vec<f32>> {
        let Some(node_rows) = &self.node_rows else { return self.spool.read_rows(nodes) };
        let mut values = Vec::with_capacity(nodes.len() * self.width());
        for run in node_rows[nodes].chunk_by(|row, next| row + 1 == *next) {
            let first = run[0] as usize;
            values.extend(self.spool.read_rows(first..first + run.len())?);
        }
        Ok(values)
    }

    fn describe_location(&self, node: usize) -> String {
        self.spool
            .describe_location(self.node_rows.as_ref().map_or(node, |rows| rows[node] as usize))
    }

    fn list_inputs(&self) -> Vec<InputColumn> {
        if self.inputs.iter().all(|input| input.name.is_empty()) {
            return self.spool.list_inputs();
        }
        self.inputs.clone()
    }
}
