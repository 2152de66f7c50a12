//! Tables of any format, read as blocks of rows that are decoded in parallel.

mod block;
mod frame;

use std::sync::Arc;

use anyhow::{Context, Result};

use crate::names;
use crate::parallel::map_in_order;

pub use block::{Block, ColumnSelection, Row};
pub(crate) use block::{SourceLocation, count_lines, get_line_number};
pub use frame::FrameIndex;

/// The number of rows that are sampled to infer each column's type.
pub(crate) const SAMPLE_ROWS: usize = 1000;

/// The inferred type of a column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnKind {
    /// One number or boolean per cell.
    Number,
    /// A list of this many numbers in each cell.
    Vector(usize),
    /// Text or dates.
    Other,
    /// A struct, a list of text or any other type that is not one cell.
    Composite,
}

impl ColumnKind {
    /// Returns the number of feature values per cell, which is 0 for a non-numeric column.
    pub fn width(self) -> usize {
        match self {
            Self::Number => 1,
            Self::Vector(width) => width,
            Self::Other | Self::Composite => 0,
        }
    }
}

/// The name and type of a column.
#[derive(Clone, Debug)]
pub struct Field {
    /// The column name, which is empty if the table has no header.
    pub name: String,
    /// The column type.
    pub kind: ColumnKind,
}

/// A closure that decodes one block. It may run on any thread.
pub(crate) type DecodeJob = Box<dyn FnOnce() -> Result<Block> + Send>;
type DecodeJobs = Box<dyn Iterator<Item = DecodeJob> + Send>;

/// An open table, whose rows can be read once.
pub struct Table {
    /// The name used in error messages, usually the path.
    pub name: String,
    /// The columns, in order.
    pub fields: Vec<Field>,
    /// The memory that the format's reader uses in addition to the decoded blocks.
    pub buffer_bytes: u64,
    /// The columns that store a pandas or R data frame index.
    pub index: FrameIndex,
    /// Whether the cells were parsed from text, and so may contain stray quotes or brackets.
    pub is_text: bool,
    /// Whether its rows look like the two rows of a `[2, E]` array.
    pub may_be_transposed: bool,
    /// Whether reading fails on an integer in [`ColumnSelection::numbers`] that `f32` would round.
    pub is_exact: bool,
    /// The number of leading `fields` that are stored in the file.
    stored_column_count: usize,
    /// Returns one job per block, in row order, for a selection.
    pub(crate) create_jobs: Box<dyn FnOnce(Arc<ColumnSelection>) -> Result<DecodeJobs> + Send>,
}

impl Table {
    /// Creates a table. `create_jobs` returns one job per block, in row order, for a selection.
    pub(crate) fn new(
        name: String,
        fields: Vec<Field>,
        create_jobs: impl FnOnce(Arc<ColumnSelection>) -> Result<DecodeJobs> + Send + 'static,
    ) -> Self {
        Self {
            name,
            index: FrameIndex::from_fields(&fields),
            stored_column_count: fields.len(),
            fields,
            buffer_bytes: 0,
            is_text: false,
            may_be_transposed: false,
            is_exact: false,
            create_jobs: Box::new(create_jobs),
        }
    }

    /// Returns all columns except a data frame's index and those that the header leaves unnamed.
    pub fn list_data_columns(&self) -> Vec<usize> {
        let has_header = self.fields.iter().any(|field| !field.name.is_empty());
        (0..self.fields.len())
            .filter(|&column| !(has_header && names::is_unnamed_index(&self.fields[column].name)))
            .filter(|column| !self.index.columns.contains(column))
            .collect()
    }

    /// Returns whether the table has a header other than the default 0, 1, 2, ... of pandas.
    pub fn has_column_names(&self) -> bool {
        let names = self.fields[..self.stored_column_count].iter().map(|field| &field.name);
        names
            .filter(|name| !names::is_unnamed_index(name))
            .enumerate()
            .any(|(index, name)| name.parse() != Ok(index))
    }

    /// Returns whether column roles may be inferred from positions: the table has no column names,
    /// or at most two columns. A named index counts as a column.
    pub fn allows_positional_roles(&self) -> bool {
        let named = self.fields[..self.stored_column_count]
            .iter()
            .filter(|field| !names::is_unnamed_index(&field.name));
        !self.has_column_names() || named.count() <= 2
    }

    /// Names the columns of a part without a header after `header`, if their number matches.
    /// A part with a header replaces `header`.
    pub fn share_header(&mut self, header: &mut Vec<String>) {
        if self.fields.iter().any(|field| !field.name.is_empty()) {
            *header = self.fields.iter().map(|field| field.name.clone()).collect();
        } else if header.len() == self.fields.len() {
            for (field, name) in self.fields.iter_mut().zip(header) {
                field.name.clone_from(name);
            }
            self.index = FrameIndex::from_fields(&self.fields);
        }
    }

    /// Returns the column that matches the earliest of `names`, ignoring case and punctuation.
    pub fn find_column(&self, names: &[&str]) -> Option<usize> {
        names.iter().find_map(|name| {
            self.fields.iter().position(|field| names::matches_name(field.name.as_bytes(), &[name]))
        })
    }

    /// Resolves the option value `column` by exact name, then by normalized name or by index.
    pub fn resolve_column(&self, column: &str) -> Result<usize> {
        let column_count = self.fields.len();
        // Parquet stores an index after the frame's last column.
        let end = (0..column_count).rfind(|column| !self.index.columns.contains(column));
        let end = end.map_or(column_count, |last| last + 1);
        let by_index = || {
            column.parse::<isize>().ok().and_then(|index| {
                if index < 0 { end.checked_add_signed(index) } else { Some(index as usize) }
            })
        };
        let exact_match = self.fields.iter().position(|field| field.name == column);
        exact_match
            .or_else(|| self.find_column(&[column]).filter(|_| by_index().is_none()))
            .or_else(by_index)
            .filter(|&found| found < column_count)
            .with_context(|| {
                format!("{}: there is no column {column:?}; {}", self.name, self.describe_columns())
            })
    }

    /// Lists the first columns for an error message.
    pub fn describe_columns(&self) -> String {
        let column_count = self.fields.len();
        let first_columns =
            Vec::from_iter((0..column_count.min(12)).map(|column| self.describe_column(column)));
        format!("its {column_count} columns start with {}", first_columns.join(", "))
    }

    /// Resolves the `requested` column or, if it is `None`, finds one of `default_names`.
    pub fn resolve_or_find_column(
        &self,
        requested: Option<&str>,
        default_names: &[&str],
    ) -> Result<Option<usize>> {
        requested.map_or(Ok(self.find_column(default_names)), |column| {
            self.resolve_column(column).map(Some)
        })
    }

    /// Returns the quoted name of `column` for a message, or its index if it has no name.
    pub fn describe_column(&self, column: usize) -> String {
        describe_column(&self.fields, column)
    }

    /// Decodes blocks and applies `map` in parallel, then passes the results to `consume` in order.
    pub fn read_blocks<T: Send>(
        self,
        selection: ColumnSelection,
        map: impl Fn(Block) -> Result<T> + Sync,
        consume: impl FnMut(T) -> Result<()> + Send,
    ) -> Result<()> {
        let is_exact = self.is_exact;
        let decode = |job: DecodeJob| {
            let block = job()?;
            if is_exact {
                block.check_rounding()?;
            }
            map(block)
        };
        map_in_order((self.create_jobs)(Arc::new(selection))?, decode, consume)
    }

    /// Calls `visit` with each row in order, and adds the row's location to any error.
    pub fn for_each_row(
        self,
        selection: ColumnSelection,
        mut visit: impl FnMut(Row<'_>) -> Result<()> + Send,
    ) -> Result<()> {
        self.read_blocks(selection, Ok, |block| {
            block.iter().try_for_each(|row| visit(row).with_context(|| row.describe_location()))
        })
    }
}

/// Returns the quoted name of `column` among `fields`, or its index if it has no name.
pub(crate) fn describe_column(fields: &[Field], column: usize) -> String {
    match &fields[column].name[..] {
        "" => column.to_string(),
        name => format!("{name:?}"),
    }
}

/// Returns a job that fails with `error`.
pub(crate) fn build_failing_job(error: anyhow::Error) -> DecodeJob {
    Box::new(|| Err(error))
}
