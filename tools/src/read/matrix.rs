//! Feature matrices: from arrays and sparse matrices, concatenated, and with selected columns.

use std::ops::Range;

use anyhow::{Result, ensure};
use bpb_tabular::names;
use bpb_tabular::npy::NpyArray;
use bpb_tabular::sparse::{Entry, SparseMatrix};
use bpb_wire::InputColumn;
use bpb_wire::limits::MAX_COLUMN_WIDTH;

use super::options::is_column_index;
use crate::input::{GraphSize, IngestResources, RowSource, SizedRows, SpooledRows};
use crate::spill::{Buckets, Runs};

/// The number of values that are densified at a time, unless that would exceed `MAX_BUCKETS`.
const BUCKET_VALUES: usize = 1 << 18;

const MAX_BUCKETS: usize = 4096;

/// Returns the rows of `array`, and fails if its width is out of range. With `is_exact`, reading an
/// integer that `f32` would round fails.
pub fn convert_array(mut array: NpyArray, is_exact: bool) -> Result<SizedRows> {
    let width = array.column_count();
    ensure!(
        (1..=MAX_COLUMN_WIDTH).contains(&width),
        "{}: the array has {width} columns; expected 1 to {MAX_COLUMN_WIDTH}",
        array.name
    );
    array.is_exact = is_exact;
    Ok(SizedRows { row_count: array.row_count(), rows: Box::new(array) })
}

impl RowSource for NpyArray {
    fn width(&self) -> usize {
        self.column_count()
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.read_floats(rows)
    }

    fn describe_location(&self, row: usize) -> String {
        self.describe_row(row)
    }
}

/// Converts `matrix` to dense rows in a scratch file. Duplicate entries are summed, as in SciPy.
pub fn densify_matrix(
    matrix: SparseMatrix,
    resources: IngestResources<'_>,
    is_exact: bool,
) -> Result<SizedRows> {
    let row_count = matrix.row_count;
    let width = matrix.column_count;
    ensure!(
        (1..=MAX_COLUMN_WIDTH).contains(&width),
        "{}: the matrix has {width} columns; expected 1 to {MAX_COLUMN_WIDTH}",
        matrix.name
    );
    resources.check_size(GraphSize {
        node_count: row_count as u64,
        row_bytes: 4 * width as u64,
        ..GraphSize::default()
    })?;
    let mut rows = SpooledRows::new(resources.scratch_directory, &matrix.name, width)?;
    let buckets = Buckets::new(
        &[0, row_count as u64],
        BUCKET_VALUES.max(row_count * width / MAX_BUCKETS),
        |_| width,
    )?;
    let runs = Runs::new(resources.scratch_directory, &buckets, size_of::<Entry>())?;
    let mut chunk_count = 0;
    matrix.for_each_chunk(is_exact, |entries| {
        chunk_count += 1;
        runs.write_run(
            chunk_count,
            entries,
            &Vec::from_iter(entries.iter().map(|entry| buckets.get_bucket_index(entry.row) as u16)),
        )
    })?;
    for bucket in 0..buckets.len() {
        let bucket_rows = buckets.get_node_range(bucket);
        let mut values = vec![0.0; bucket_rows.len() * width];
        for Entry { row, column, value } in runs.read_bucket(bucket)? {
            values[(row as usize - bucket_rows.start) * width + column as usize] += value;
        }
        rows.append(&values)?;
    }
    Ok(rows.into())
}

/// The row-wise concatenation of several matrices.
struct RowConcat {
    parts: Vec<(Range<usize>, Box<dyn RowSource>)>,
}

/// Concatenates `matrices`, which must not be empty, row-wise. Fails if their widths differ.
pub fn concat_rows(matrices: Vec<SizedRows>) -> Result<SizedRows> {
    let width = matrices[0].rows.width();
    let mut total_row_count = 0;
    let mut parts = Vec::new();
    for SizedRows { row_count, rows } in matrices {
        ensure!(
            rows.width() == width,
            "{}: the row has {} features, but earlier rows have {width}",
            rows.describe_location(0),
            rows.width()
        );
        parts.push((total_row_count..total_row_count + row_count, rows));
        total_row_count += row_count;
    }
    let rows = if parts.len() == 1 { parts.remove(0).1 } else { Box::new(RowConcat { parts }) };
    Ok(SizedRows { row_count: total_row_count, rows })
}

impl RowSource for RowConcat {
    fn width(&self) -> usize {
        self.parts[0].1.width()
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        for (part_rows, part) in &self.parts {
            let to_part_row =
                |row: usize| row.clamp(part_rows.start, part_rows.end) - part_rows.start;
            values.extend(part.read_rows(to_part_row(rows.start)..to_part_row(rows.end))?);
        }
        Ok(values)
    }

    fn describe_location(&self, row: usize) -> String {
        let (part_rows, part) = self
            .parts
            .iter()
            .find(|(part_rows, _)| part_rows.contains(&row))
            .expect("the row exists");
        part.describe_location(row - part_rows.start)
    }
}

/// The column-wise concatenation of several matrices.
struct ColumnConcat(Vec<Box<dyn RowSource>>);

/// Concatenates `parts` column-wise, or returns `None` if there are none. Fails if the
/// result is wider than `MAX_COLUMN_WIDTH`.
pub fn concat_columns(mut parts: Vec<Box<dyn RowSource>>) -> Result<Option<Box<dyn RowSource>>> {
    if parts.len() <= 1 {
        return Ok(parts.pop());
    }
    let joined = ColumnConcat(parts);
    ensure!(
        joined.width() <= MAX_COLUMN_WIDTH,
        "a node has {} features, and the limit is {MAX_COLUMN_WIDTH}",
        joined.width()
    );
    Ok(Some(Box::new(joined)))
}

impl RowSource for ColumnConcat {
    fn width(&self) -> usize {
        self.0.iter().map(|part| part.width()).sum()
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; rows.len() * self.width()];
        let mut start = 0;
        for part in &self.0 {
            for (row, part_row) in values
                .chunks_exact_mut(self.width())
                .zip(part.read_rows(rows.clone())?.chunks_exact(part.width()))
            {
                row[start..][..part_row.len()].copy_from_slice(part_row);
            }
            start += part.width();
        }
        Ok(values)
    }

    fn describe_location(&self, row: usize) -> String {
        Vec::from_iter(self.0.iter().map(|part| part.describe_location(row))).join(" with ")
    }

    fn list_inputs(&self) -> Vec<InputColumn> {
        self.0.iter().flat_map(|part| part.list_inputs()).collect()
    }
}

/// A selection of another matrix's input columns, in any order.
struct SelectedInputs {
    rows: Box<dyn RowSource>,
    /// The inputs in their new order, each with its offset in a row of `rows`.
    inputs: Vec<(usize, InputColumn)>,
}

/// Returns each input of `rows` with its offset in a row.
pub fn list_input_offsets(rows: &dyn RowSource) -> Vec<(usize, InputColumn)> {
    let mut offset = 0;
    let mut inputs = Vec::new();
    for input in rows.list_inputs() {
        offset += input.width;
        inputs.push((offset - input.width, input));
    }
    inputs
}

/// Reorders the inputs of `rows`, which may come from several tables, to match `column_names`.
/// Unlisted inputs come last. A list with column indices refers to one table, which is already in
/// order.
pub fn order_by_names(rows: Box<dyn RowSource>, column_names: &[String]) -> Box<dyn RowSource> {
    if column_names.is_empty() || column_names.iter().any(|name| is_column_index(name)) {
        return rows;
    }
    let mut inputs = list_input_offsets(&*rows);
    inputs.sort_by_cached_key(|(_, input)| {
        let is_similar = |name: &String| names::matches_name(input.name.as_bytes(), &[name]);
        let exact_match = column_names.iter().position(|name| *name == input.name);
        exact_match
            .or_else(|| column_names.iter().position(is_similar))
            .unwrap_or(column_names.len())
    });
    if inputs.is_sorted_by_key(|input| input.0) {
        rows
    } else {
        Box::new(SelectedInputs { rows, inputs })
    }
}

/// Returns `rows` without the inputs called `names`, or `None` if it has no others.
pub fn remove_inputs(rows: Box<dyn RowSource>, names: &[String]) -> Option<Box<dyn RowSource>> {
    let mut inputs = list_input_offsets(&*rows);
    inputs.retain(|(_, input)| !names.contains(&input.name));
    (!inputs.is_empty()).then(|| Box::new(SelectedInputs { rows, inputs }) as Box<dyn RowSource>)
}

impl RowSource for SelectedInputs {
    fn width(&self) -> usize {
        self.inputs.iter().map(|(_, input)| input.width).sum()
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(rows.len() * self.width());
        for row in self.rows.read_rows(rows)?.chunks_exact(self.rows.width()) {
            for (offset, input) in &self.inputs {
                values.extend_from_slice(&row[*offset..][..input.width]);
            }
        }
        Ok(values)
    }

    fn describe_location(&self, row: usize) -> String {
        self.rows.describe_location(row)
    }

    fn list_inputs(&self) -> Vec<InputColumn> {
        self.inputs.iter().map(|(_, input)| input.clone()).collect()
    }
}
