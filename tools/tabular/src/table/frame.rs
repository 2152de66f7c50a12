//! The index that pandas and R save with a data frame.

use super::Field;
use crate::cell::Cell;
use crate::names;

/// The columns of a table that hold a data frame's index.
#[derive(Clone, Default)]
pub struct FrameIndex {
    /// The index columns: none without an index, and several for a `MultiIndex`.
    pub columns: Vec<usize>,
    /// The first value of an unnamed index whose sampled values count rows.
    pub counter_start: Option<u64>,
    /// The number of a frame's first row: 0 in pandas, 1 in R.
    pub first_row_number: u64,
}

impl FrameIndex {
    /// Finds the index by the column names that pandas and R give it.
    pub fn from_fields(fields: &[Field]) -> Self {
        let has_header = fields.iter().any(|field| !field.name.is_empty());
        let is_index = |&column: &usize| match &fields[column].name[..] {
            "" => has_header && column == 0,
            name => name == "Unnamed: 0" || name.starts_with(names::INDEX_PREFIX),
        };
        Self { columns: (0..fields.len()).filter(is_index).collect(), ..Self::default() }
    }

    /// Returns the index's column, unless it has none or several.
    pub fn get_column(&self) -> Option<usize> {
        self.columns.first().copied().filter(|_| self.columns.len() == 1)
    }

    /// Returns whether `value` can follow `previous` in a row counter. Concatenated frames restart
    /// it.
    pub fn is_next_row_number(first_row_number: u64, previous: u64, value: u64) -> bool {
        value == first_row_number || Some(value) == previous.checked_add(1)
    }

    /// Returns the first of `cells` if they count rows.
    pub fn find_counter_start<'a>(&self, cells: impl Iterator<Item = Cell<'a>>) -> Option<u64> {
        let parse = |cell| if let Cell::Integer(value) = cell { Some(value) } else { None };
        let values = cells.map(parse).collect::<Option<Vec<u64>>>()?;
        let is_counter = values
            .windows(2)
            .all(|pair| Self::is_next_row_number(self.first_row_number, pair[0], pair[1]));
        values.first().copied().filter(|_| is_counter)
    }

    /// Returns whether the index only numbers the rows of a part that follows `first_row` rows.
    pub fn is_row_numbers(&self, first_row: usize) -> bool {
        self.counter_start.is_some_and(|start| {
            start == self.first_row_number || start == self.first_row_number + first_row as u64
        })
    }
}
