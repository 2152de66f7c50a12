//! Appends a part's Hive partitions to its table as constant columns.

use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::cell::{Cell, CellBuffer};
use crate::files::hive::HivePartition;
use crate::table::{Block, ColumnKind, ColumnSelection, DecodeJob, Field, Table};

/// The maximum number of sibling directories that are examined to infer a partition column's type.
const MAX_SIBLINGS: usize = 1024;

fn parse_number(value: &[u8]) -> Option<f64> {
    fast_float2::parse(value).ok().or_else(|| Cell::from_text(value).parse_bool().map(f64::from))
}

/// Returns the kind of a partition column, which must be the same in every part of the table.
fn infer_kind(partition: &HivePartition) -> ColumnKind {
    let is_numeric = |value: &[u8]| value.is_empty() || parse_number(value).is_some();
    let siblings = fs::read_dir(partition.directory.join("..")).into_iter().flatten().flatten();
    let mut values = siblings
        .take(MAX_SIBLINGS)
        .filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_file()))
        .filter_map(|entry| HivePartition::parse(&entry.path()))
        .filter(|sibling| sibling.key == partition.key && !sibling.value.is_empty())
        .peekable();
    if is_numeric(&partition.value)
        && values.peek().is_some()
        && values.all(|sibling| is_numeric(&sibling.value))
    {
        ColumnKind::Number
    } else {
        ColumnKind::Other
    }
}

/// Returns the value of `partition` as a feature, which must be finite and, if an integer, exact.
fn parse_feature(partition: &HivePartition) -> Result<f32> {
    let value = &partition.value;
    let integer = str::from_utf8(value).ok().and_then(|text| text.parse::<i128>().ok());
    parse_number(value)
        .map(|number| number as f32)
        .filter(|&number| number.is_finite() && integer.is_none_or(|exact| exact == number as i128))
        .with_context(|| {
            format!(
                "{}: the partition column {:?} contains {}, which is not a finite number that f32 can represent\n  help: pass --ignore-columns to exclude the column",
                partition.directory.display(),
                partition.key,
                Cell::from_text(value)
            )
        })
}

/// Where a selected column's values come from.
enum ValueSource<T> {
    /// This many values of each row come from the file.
    File(usize),
    Constant(T),
}

/// Inserts the selected partition columns into the blocks of a file.
struct Interleaver {
    selection: Arc<ColumnSelection>,
    cells: Vec<ValueSource<Vec<u8>>>,
    labels: Vec<ValueSource<Vec<u8>>>,
    numbers: Vec<ValueSource<f32>>,
}

/// Appends one row to `output`: the constants of `sources`, among the file's `cells`.
fn push_row<'a>(
    sources: &[ValueSource<Vec<u8>>],
    mut cells: impl Iterator<Item = Cell<'a>>,
    output: &mut CellBuffer,
) {
    for source in sources {
        match source {
            ValueSource::File(width) => {
                for cell in cells.by_ref().take(*width) {
                    output.push(cell);
                }
            }
            ValueSource::Constant(value) => output.push(Cell::from_text(value)),
        }
    }
    // A list of labels may be longer than the column's width.
    for cell in cells {
        output.push(cell);
    }
}

impl Interleaver {
    fn interleave(&self, input: Block) -> Block {
        let row_count = input.row_count();
        let mut cells = CellBuffer::with_capacity(row_count * self.cells.len());
        let mut labels = CellBuffer::default();
        let mut label_ends = Vec::new();
        let mut numbers = Vec::new();
        let mut file_numbers = input.numbers.iter().copied();
        let is_in_file = |source: &&ValueSource<Vec<u8>>| matches!(source, ValueSource::File(_));
        let file_cell_count = self.cells.iter().filter(is_in_file).count();
        let has_file_labels = self.labels.iter().any(|source| is_in_file(&source));
        for row in input.iter() {
            push_row(&self.cells, (0..file_cell_count).map(|index| row.cell(index)), &mut cells);
            if !self.labels.is_empty() {
                let file_labels = has_file_labels.then(|| row.labels()).into_iter().flatten();
                push_row(&self.labels, file_labels, &mut labels);
                label_ends.push(labels.len());
            }
            for source in &self.numbers {
                match *source {
                    ValueSource::File(width) => numbers.extend(file_numbers.by_ref().take(width)),
                    ValueSource::Constant(number) => numbers.push(number),
                }
            }
        }
        let mut output = Block::new(&self.selection, row_count, input.location);
        output.cells = cells;
        output.labels = labels;
        output.label_offsets = label_ends;
        output.numbers = numbers;
        output.first_rounding = input.first_rounding;
        output
    }
}

/// Returns `table` with a further column for each of `partitions` that its file does not repeat.
pub fn append_partition_columns(mut table: Table, mut partitions: Vec<HivePartition>) -> Table {
    partitions.retain(|partition| {
        !table.fields.iter().any(|field| field.name.eq_ignore_ascii_case(&partition.key))
    });
    if partitions.is_empty() {
        return table;
    }
    // Next to a named column, an unnamed one would be treated as a data frame's index.
    if table.fields.iter().all(|field| field.name.is_empty()) {
        for (index, field) in table.fields.iter_mut().enumerate() {
            field.name = index.to_string();
        }
    }
    // A part of a partitioned table has a row for each edge.
    table.may_be_transposed = false;
    let widths = Vec::from_iter(table.fields.iter().map(|field| field.kind.width().max(1)));
    for partition in &partitions {
        table.fields.push(Field { name: partition.key.clone(), kind: infer_kind(partition) });
    }
    let start_file = table.create_jobs;
    table.create_jobs = Box::new(move |selection: Arc<ColumnSelection>| {
        let get_partition = |column: usize| partitions.get(column.checked_sub(widths.len())?);
        let keep_file_columns = |columns: &[usize]| {
            Vec::from_iter(columns.iter().copied().filter(|&column| column < widths.len()))
        };
        let file_selection = ColumnSelection {
            cells: keep_file_columns(&selection.cells),
            labels: keep_file_columns(&selection.labels),
            numbers: keep_file_columns(&selection.numbers),
        };
        let columns = selection.cells.iter().chain(&selection.labels).chain(&selection.numbers);
        let needs_partitions = columns.copied().any(|column| column >= widths.len());
        let jobs = start_file(Arc::new(file_selection))?;
        if !needs_partitions {
            return Ok(jobs);
        }
        let get_text_source = |column: usize, is_list: bool| match get_partition(column) {
            Some(partition) => ValueSource::Constant(partition.value.clone()),
            None => ValueSource::File(if is_list { widths[column] } else { 1 }),
        };
        let get_number_source = |&column: &usize| match get_partition(column) {
            Some(partition) => parse_feature(partition).map(ValueSource::Constant),
            None => Ok(ValueSource::File(widths[column])),
        };
        let interleaver = Arc::new(Interleaver {
            cells: selection.cells.iter().map(|&column| get_text_source(column, false)).collect(),
            labels: selection.labels.iter().map(|&column| get_text_source(column, true)).collect(),
            numbers: selection.numbers.iter().map(get_number_source).collect::<Result<_>>()?,
            selection,
        });
        Ok(Box::new(jobs.map(move |job| {
            let interleaver = interleaver.clone();
            Box::new(move || Ok(interleaver.interleave(job()?))) as DecodeJob
        })))
    });
    table
}
