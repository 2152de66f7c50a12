//! Blocks of consecutive decoded rows of a table.

use anyhow::{Result, bail};

use crate::cell::{Cell, CellBuffer, describe_rounding};

/// The columns to decode, grouped by output type.
#[derive(Default)]
pub struct ColumnSelection {
    /// Columns that yield one cell per row.
    pub cells: Vec<usize>,
    /// Columns that yield any number of cells per row.
    pub labels: Vec<usize>,
    /// Columns that yield finite numbers. A vector column yields each of its elements.
    pub numbers: Vec<usize>,
}

/// The location of a block's rows in their file, for error messages.
pub(crate) enum SourceLocation {
    /// Rows of a binary file, from the zero-based index `first`. Messages call each row a `unit`.
    Rows { file: String, unit: &'static str, first: usize },
    /// Records at the byte offsets `starts` of `text`, which begins at line `first`. Line numbers
    /// are computed only when a message needs one.
    Lines { file: String, first: u64, text: Vec<u8>, starts: Vec<u32> },
}

/// Counts the line breaks in `text`. CR counts as one only if `text` contains no LF.
pub fn count_lines(text: &[u8]) -> u64 {
    match memchr::memchr_iter(b'\n', text).count() {
        0 => memchr::memchr_iter(b'\r', text).count() as u64,
        line_count => line_count as u64,
    }
}

/// Returns the line number of the record at offset `start` of `text`, which begins at `first_line`.
pub fn get_line_number(first_line: u64, text: &[u8], start: usize) -> u64 {
    let line_break_bytes =
        text[start..].iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
    first_line + count_lines(&text[..start + line_break_bytes])
}

impl SourceLocation {
    /// Returns the file name and the row or line number of the block's `row`.
    pub fn describe_row(&self, row: usize) -> String {
        match self {
            Self::Rows { file, unit, first } => format!("{file}, {unit} {}", first + row),
            Self::Lines { file, first, text, starts } => {
                format!("{file}, line {}", get_line_number(*first, text, starts[row] as usize))
            }
        }
    }
}

/// The decoded values of consecutive rows, in row-major order.
pub struct Block {
    /// The values of [`ColumnSelection::cells`].
    pub cells: CellBuffer,
    /// The values of [`ColumnSelection::labels`].
    pub labels: CellBuffer,
    /// The end offset of each row in `labels`.
    pub label_offsets: Vec<usize>,
    /// The values of [`ColumnSelection::numbers`].
    pub numbers: Vec<f32>,
    /// The location of the rows in their file.
    pub(crate) location: SourceLocation,
    /// The number of rows.
    pub(crate) row_count: usize,
    cells_per_row: usize,
    /// The first integer in `numbers` that `f32` rounded.
    pub(crate) first_rounding: Option<RoundedInteger>,
}

/// An integer that was rounded in [`Block::numbers`].
pub(crate) struct RoundedInteger {
    row: usize,
    column: String,
    digits: String,
}

impl Block {
    /// Creates a block of `row_count` rows, whose values the caller must fill in.
    pub(crate) fn new(
        selection: &ColumnSelection,
        row_count: usize,
        location: SourceLocation,
    ) -> Self {
        let (cells, labels) = Default::default();
        Self {
            cells,
            labels,
            label_offsets: Vec::new(),
            numbers: Vec::new(),
            location,
            row_count,
            cells_per_row: selection.cells.len(),
            first_rounding: None,
        }
    }

    /// Records that `f32` rounded the integer `digits`, unless an earlier row has such a value.
    pub(crate) fn record_rounding(&mut self, row: usize, column: String, digits: String) {
        if self.first_rounding.as_ref().is_none_or(|first| row < first.row) {
            self.first_rounding = Some(RoundedInteger { row, column, digits });
        }
    }

    /// Fails if an integer in `numbers` was rounded.
    pub(crate) fn check_rounding(&self) -> Result<()> {
        let Some(RoundedInteger { row, column, digits }) = &self.first_rounding else {
            return Ok(());
        };
        bail!(
            "{}: column {column}: {}, or exclude the column",
            self.location.describe_row(*row),
            describe_rounding(digits)
        )
    }

    /// Returns the number of rows.
    #[inline]
    pub fn row_count(&self) -> usize {
        self.row_count
    }

    /// Returns an iterator over the rows.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Row<'_>> {
        (0..self.row_count).map(|index| Row { block: self, index })
    }
}

/// A view of one row of a [`Block`].
#[derive(Clone, Copy)]
pub struct Row<'a> {
    block: &'a Block,
    index: usize,
}

impl<'a> Row<'a> {
    /// Returns the value of the column at `position` in [`ColumnSelection::cells`].
    #[inline]
    pub fn cell(self, position: usize) -> Cell<'a> {
        self.block.cells.get(self.index * self.block.cells_per_row + position)
    }

    /// Returns the row's values of all columns in [`ColumnSelection::labels`].
    #[inline]
    pub fn labels(self) -> impl Iterator<Item = Cell<'a>> {
        let Block { labels, label_offsets: label_ends, .. } = self.block;
        (self.index.checked_sub(1).map_or(0, |previous_row| label_ends[previous_row])
            ..label_ends[self.index])
            .map(|index| labels.get(index))
    }

    /// Returns the file name and the row or line number, for an error message.
    pub fn describe_location(self) -> String {
        self.block.location.describe_row(self.index)
    }
}
