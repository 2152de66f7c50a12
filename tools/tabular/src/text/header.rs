//! Distinguishes title lines and the header from data rows.
//!
//! Mistaking a row for a header would drop it silently, and the reverse would add a spurious node.
//! Each decision therefore needs evidence; without any, the user must pass `--header`.

use anyhow::Result;

use super::dialect::Line;
use crate::cell::{Cell, is_missing_marker};
use crate::names;
use crate::number::is_number;

/// The maximum number of leading lines that are examined for titles and a header.
const MAX_TITLE_LINES: usize = 16;

/// The first lines of a table, from which its header is detected.
pub struct HeaderSample<'a> {
    /// The sampled lines, without comments.
    pub lines: &'a [&'a Line],
    /// The most common number of cells per line.
    pub width: usize,
    /// Column names from the options.
    pub requested_columns: &'a [String],
    /// Returns whether a cell is the id of a known node.
    pub is_id: &'a dyn Fn(&[u8]) -> bool,
}

/// The result of header detection, as indices into [`HeaderSample::lines`].
pub struct HeaderPosition {
    /// The header line, if there is one.
    pub header: Option<usize>,
    /// The first data row.
    pub first_row: usize,
}

fn is_text_value(cell: &[u8]) -> bool {
    !is_missing_marker(cell) && !is_number(cell)
}

fn has_digit(cell: &[u8]) -> bool {
    cell.iter().any(u8::is_ascii_digit)
}

/// A data frame's columns may be called 0, 1, 2 and so on. No other number belongs in a header.
fn has_only_column_indices(line: &Line) -> bool {
    let numbers =
        line.cells.iter().filter(|cell| is_number(cell)).map(|cell| Cell::from_text(cell));
    [0, 1]
        .into_iter()
        .any(|first| numbers.clone().zip(first..).all(|(cell, count)| cell == Cell::Integer(count)))
}

/// Returns whether `line` is the header that pandas writes for unnamed columns: `,0,1`.
fn is_unnamed_frame(line: &Line) -> bool {
    line.cell(0).is_empty()
        && line.cell(1) == b"0"
        && line.cell(2) == b"1"
        && has_only_column_indices(line)
}

impl HeaderSample<'_> {
    /// Locates the header and the first data row. `has_header` is the value of `--header`. The
    /// error is the index of a line that may be either.
    pub fn detect_header(&self, has_header: Option<bool>) -> Result<HeaderPosition, usize> {
        let candidate_count = self.lines.len().min(MAX_TITLE_LINES);
        let is_row = |index: usize| {
            !self.lines[index].cells.iter().any(|cell| is_text_value(cell))
                && !is_unnamed_frame(self.lines[index])
                && !self.is_series_header(index)
        };
        let candidates = (0..candidate_count).take_while(|&index| !is_row(index));
        if has_header != Some(false)
            && let Some(header) =
                candidates.clone().find(|&index| self.has_known_column_names(index))
            && (0..header).all(|index| self.is_title(index) || !self.resembles_data_rows(index))
        {
            return Ok(HeaderPosition { header: Some(header), first_row: header + 1 });
        }

        let first =
            candidates.take_while(|&index| self.is_title(index)).count().min(self.lines.len() - 1);
        let is_header = match has_header {
            Some(has_header) => has_header,
            None if is_row(first) || self.resembles_data_rows(first) => false,
            None if self.differs_from_data_rows(first) => true,
            None => return Err(first),
        };
        if !is_header {
            // Without a header below it, a short line of one word may be a corrupt row.
            let is_surely_title = |index: usize| {
                self.lines[index].cells.join(&b' ').trim_ascii().contains(&b' ')
                    || self.is_numeric_below(first, 0)
            };
            return Ok(HeaderPosition {
                header: None,
                first_row: (0..first).find(|&index| !is_surely_title(index)).unwrap_or(first),
            });
        }
        // A title may be as wide as the table; the header is then the last line of text.
        let extra_title_count = (first + 1..candidate_count)
            .take_while(|&index| has_header.is_none() && self.is_text_above_numbers(index))
            .count();
        Ok(HeaderPosition {
            header: Some(first + extra_title_count),
            first_row: first + extra_title_count + 1,
        })
    }

    /// Returns whether the line is the header that pandas writes for a `Series`: `,name` or `,0`.
    /// Above another header, it is an indented title.
    fn is_series_header(&self, index: usize) -> bool {
        let line = self.lines[index];
        self.width == 2
            && line.cell(0).is_empty()
            && (is_text_value(line.cell(1)) || line.cell(1) == b"0")
            && self.lines.get(index + 1).is_some_and(|next| {
                !next.cell(0).is_empty() && !names::is_known_column_name(next.cell(0))
            })
    }

    /// Returns whether the line is text with too few or too many cells to be a row.
    fn is_title(&self, index: usize) -> bool {
        let line = self.lines[index];
        let has_wrong_width = line.cells.len() < self.width
            || line.count_non_empty() > self.width
            || line.count_non_empty() < self.width.min(2);
        has_wrong_width
            && is_text_value(
                line.cells.iter().find(|cell| !cell.is_empty()).map_or(&[], |cell| cell),
            )
            && !(self.is_id)(line.cell(0))
    }

    fn list_cells_below(&self, index: usize, column: usize) -> impl Iterator<Item = &[u8]> + Clone {
        self.lines[index + 1..]
            .iter()
            .map(move |line| line.cell(column))
            .filter(|cell| !is_missing_marker(cell))
    }

    fn is_numeric_below(&self, index: usize, column: usize) -> bool {
        let cell_count = self.list_cells_below(index, column).count();
        let number_count =
            self.list_cells_below(index, column).filter(|cell| is_number(cell)).count();
        2 * number_count > cell_count
    }

    fn has_known_column_names(&self, index: usize) -> bool {
        let line = self.lines[index];
        let requested_names = Vec::from_iter(self.requested_columns.iter().map(String::as_str));
        let is_name = |cell: &Vec<u8>| {
            is_text_value(cell)
                && (names::is_known_column_name(cell)
                    || names::matches_name(cell, &requested_names))
        };
        line.cells.len() >= self.width
            && has_only_column_indices(line)
            && (line.cells.iter().any(is_name)
                || is_unnamed_frame(line)
                || self.is_series_header(index))
            && !(0..self.width).any(|column| self.is_data_value(index, column))
    }

    /// Returns whether the cell is a known id, or text that resembles the cells below it.
    fn is_data_value(&self, index: usize, column: usize) -> bool {
        let line = self.lines[index];
        let cell = self.lines[index].cell(column);
        let strip_digits = |cell: &[u8]| {
            Vec::from_iter(cell.iter().copied().filter(|byte| !byte.is_ascii_digit()))
        };
        // Concatenated files repeat their header. In an edge list, an id may recur in either
        // column.
        let others = self.lines[index + 1..].iter().filter(|other| other.cells != line.cells);
        let columns = if column < 2 { 0..2 } else { column..column + 1 };
        let mut text_values = others
            .flat_map(|other| columns.clone().map(|column| other.cell(column)))
            .filter(|other| is_text_value(other));
        let is_hash = || {
            cell.len() >= 8
                && self
                    .list_cells_below(index, column)
                    .all(|other| other.len() == cell.len() && other != cell)
        };
        is_text_value(cell)
            && ((self.is_id)(cell)
                || text_values.any(|other| {
                    other == cell
                        || (has_digit(cell)
                            && has_digit(other)
                            && strip_digits(other) == strip_digits(cell))
                })
                || (has_digit(cell)
                    && self.list_cells_below(index, column).next().is_some()
                    && is_hash()))
    }

    /// Returns whether the line has values like those below it, and no text above a numeric column.
    fn resembles_data_rows(&self, index: usize) -> bool {
        let line = self.lines[index];
        let matches_column = |column| {
            !is_text_value(line.cell(column))
                || self.list_cells_below(index, column).next().is_none()
                || self.list_cells_below(index, column).any(is_text_value)
        };
        (0..self.width).any(|column| self.is_data_value(index, column))
            || (line.cells.iter().any(|cell| is_number(cell))
                && (0..self.width).all(matches_column))
    }

    fn is_text_above_numbers(&self, index: usize) -> bool {
        let line = self.lines[index];
        !line.cells.iter().any(|cell| is_number(cell))
            && (0..self.width).any(|column| {
                is_text_value(line.cell(column)) && self.is_numeric_below(index, column)
            })
            && !self.resembles_data_rows(index)
    }

    /// Returns whether the line has text where the lines below have numbers, digits or known ids.
    fn differs_from_data_rows(&self, index: usize) -> bool {
        let line = self.lines[index];
        !line.cells.iter().any(|cell| is_number(cell))
            && (0..self.width).filter(|&column| is_text_value(line.cell(column))).any(|column| {
                let cells_below = self.list_cells_below(index, column);
                let all_match = |predicate: &dyn Fn(&[u8]) -> bool| {
                    cells_below.clone().next().is_some() && cells_below.clone().all(predicate)
                };
                self.is_numeric_below(index, column)
                    || all_match(self.is_id)
                    || (!has_digit(line.cell(column)) && all_match(&has_digit))
            })
    }
}
