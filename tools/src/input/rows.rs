//! Matrices of `f32` that are read in ranges of rows.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use bpb_wire::InputColumn;

use crate::spill::Spool;

/// A matrix of `f32` with one row per node or edge, which any thread may read.
pub trait RowSource: Send + Sync {
    /// Returns the number of values in a row.
    fn width(&self) -> usize;

    /// Returns the values of `rows`, in row-major order.
    fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>>;

    /// Describes the location of `row` in the input files, for error messages.
    fn describe_location(&self, row: usize) -> String;

    /// Returns the input columns that make up a row, in order.
    fn list_inputs(&self) -> Vec<InputColumn> {
        vec![InputColumn { name: String::new(), width: self.width() }]
    }
}

/// A [`RowSource`] with its number of rows.
pub struct SizedRows {
    /// The number of rows.
    pub row_count: usize,
    /// The values of the rows.
    pub rows: Box<dyn RowSource>,
}

/// Rows that were read sequentially and stored in a scratch file.
pub struct SpooledRows {
    name: String,
    width: usize,
    values: Spool<f32>,
}

impl SpooledRows {
    /// Creates an empty matrix with `width` columns. `name` identifies it in error messages.
    pub fn new(scratch_directory: &Path, name: &str, width: usize) -> Result<Self> {
        Ok(Self { name: name.to_owned(), width, values: Spool::new(scratch_directory)? })
    }

    /// Appends `values`, in row-major order.
    pub fn append(&mut self, values: &[f32]) -> Result<()> {
        self.values.append(values)
    }
}

impl RowSource for SpooledRows {
    fn width(&self) -> usize {
        self.width
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.values.read_range(rows.start * self.width..rows.end * self.width)
    }

    fn describe_location(&self, row: usize) -> String {
        format!("{}, row {row}", self.name)
    }
}

impl From<SpooledRows> for SizedRows {
    fn from(rows: SpooledRows) -> Self {
        Self { row_count: rows.values.len() / rows.width, rows: Box::new(rows) }
    }
}
