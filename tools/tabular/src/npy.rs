//! NumPy arrays of any numeric dtype, byte order and memory order, read in chunks of rows.

use std::fs::File;
use std::io::{BufReader, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use npyz::{DType, Endianness, NpyHeader, Order, TimeUnits, TypeChar};

use crate::cell::{
    Cell, CellBuffer, NANOSECONDS_PER_SECOND, Number, Numeric, describe_rounding,
    find_rounded_integer,
};
use crate::parallel::split_range;
use crate::progress::Progress;
use crate::table::{Block, ColumnKind, ColumnSelection, DecodeJob, Field, SourceLocation, Table};

const BLOCK_VALUES: usize = 1 << 16;
/// NumPy's `NaT`.
const NOT_A_TIME: i64 = i64::MIN;

/// An npy array of at most two dimensions. A one-dimensional array is treated as one column.
pub struct NpyArray {
    /// The name used in error messages.
    pub name: String,
    /// The length of each dimension.
    pub shape: Vec<usize>,
    /// Whether reading rows as `f32` fails on an integer that would be rounded.
    pub is_exact: bool,
    file: File,
    data_offset: u64,
    type_char: TypeChar,
    item_bytes: usize,
    /// The unit of a `datetime64` array.
    tick_nanoseconds: Option<i64>,
    is_big_endian: bool,
    is_column_major: bool,
}

/// Evaluates `body` with `values` bound to the given `rows` of `array`, in their stored type.
macro_rules! with_values {
    ($array:expr, $rows:expr, |$values:ident| $body:expr) => {
        with_values!(@each $array, $rows, $values, $body, (TypeChar::Float, 2) => half::f16, (TypeChar::Float, 4) => f32,
            (TypeChar::Float, _) => f64, (TypeChar::Int, 1) => i8, (TypeChar::Int, 2) => i16, (TypeChar::Int, 4) => i32,
            (TypeChar::Int, _) => i64, (_, 1) => u8, (_, 2) => u16, (_, 4) => u32, _ => u64)
    };
    (@each $array:expr, $rows:expr, $values:ident, $body:expr, $($dtype:pat => $type:ty),*) => {
        match ($array.type_char, $array.item_bytes) {
            $($dtype => {
                let $values = $array.read_raw_values::<$type>($rows)?;
                $body
            })*
        }
    };
}

fn get_tick_nanoseconds(unit: TimeUnits) -> Option<i64> {
    Some(match unit {
        TimeUnits::Week => 7 * 86_400 * NANOSECONDS_PER_SECOND,
        TimeUnits::Day => 86_400 * NANOSECONDS_PER_SECOND,
        TimeUnits::Hour => 3_600 * NANOSECONDS_PER_SECOND,
        TimeUnits::Minute => 60 * NANOSECONDS_PER_SECOND,
        TimeUnits::Second => NANOSECONDS_PER_SECOND,
        TimeUnits::Millisecond => 1_000_000,
        TimeUnits::Microsecond => 1_000,
        TimeUnits::Nanosecond => 1,
        _ => return None,
    })
}

impl NpyArray {
    /// Opens the npy file at `path` and validates its header.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        Self::from_file(File::open(path).context(name.clone())?, name)
    }

    /// Opens an array from `file`, which must be positioned at offset 0. `name` is used in errors.
    pub fn from_file(file: File, name: String) -> Result<Self> {
        Self::read_header(file, name.clone()).context(name)
    }

    fn read_header(file: File, name: String) -> Result<Self> {
        let mut reader = BufReader::new(file);
        let header = NpyHeader::from_reader(&mut reader)
            .context("not an npy file, or its header is corrupt")?;
        let data_offset = reader.stream_position()?;
        let file = reader.into_inner();
        let DType::Plain(dtype) = header.dtype() else {
            bail!("structured dtypes are not supported; expected a numeric dtype")
        };
        let type_char = dtype.type_char();
        let item_bytes = dtype.size_field() as usize;
        let tick_nanoseconds = dtype.time_units().and_then(get_tick_nanoseconds);
        match (type_char, item_bytes) {
            (TypeChar::Bool | TypeChar::Int | TypeChar::Uint, 1 | 2 | 4 | 8)
            | (TypeChar::Float, 2 | 4 | 8) => {}
            (TypeChar::DateTime, _) => ensure!(
                tick_nanoseconds.is_some(),
                "dtype {dtype} is not supported: the datetime64 unit must be between weeks and nanoseconds\n  help: convert it with astype(\"datetime64[s]\")"
            ),
            (TypeChar::Object, _) => bail!(
                "dtype object is not supported: pickled objects are never loaded\n  help: save the array with a numeric dtype"
            ),
            _ => bail!(
                "dtype {dtype} is not supported; expected bool, or an integer or float of at most 64 bits"
            ),
        }
        let shape = Vec::from_iter(header.shape().iter().map(|&length| length as usize));
        ensure!(shape.len() <= 2, "the array has shape {shape:?}; expected at most two dimensions");
        let expected_bytes = shape
            .iter()
            .fold(item_bytes as u64, |bytes, &length| bytes.saturating_mul(length as u64));
        let actual_bytes = file.metadata()?.len().saturating_sub(data_offset);
        ensure!(
            actual_bytes >= expected_bytes,
            "the file is truncated: shape {shape:?} needs {expected_bytes} bytes of data, found {actual_bytes}"
        );
        let is_big_endian = dtype.endianness() == Endianness::Big;
        let is_column_major = header.order() == Order::Fortran;
        Ok(Self {
            name,
            shape,
            is_exact: false,
            file,
            data_offset,
            type_char,
            item_bytes,
            tick_nanoseconds,
            is_big_endian,
            is_column_major,
        })
    }

    /// Returns the length of the first dimension, or 1 for a scalar.
    pub fn row_count(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// Returns the length of the second dimension, or 1 if there is none.
    pub fn column_count(&self) -> usize {
        self.shape.get(1).copied().unwrap_or(1)
    }

    /// Returns whether the dtype is `bool`.
    pub fn is_bool(&self) -> bool {
        self.type_char == TypeChar::Bool
    }

    /// Returns the transposed array, without reading any data.
    pub fn into_transposed(mut self) -> Self {
        (self.shape, self.is_column_major) =
            (vec![self.column_count(), self.row_count()], !self.is_column_major);
        self
    }

    /// Reads the values of `rows` in row-major order and native byte order.
    fn read_raw_values<S: Pod>(&self, rows: Range<usize>) -> Result<Vec<S>> {
        let read_items = |items: Range<usize>| {
            let mut buffer: Vec<S> = bytemuck::zeroed_vec(items.len());
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut buffer);
            let offset = self.data_offset + (items.start * size_of::<S>()) as u64;
            self.file.read_exact_at(bytes, offset).with_context(|| self.name.clone())?;
            if self.is_big_endian {
                for item in bytes.chunks_exact_mut(size_of::<S>()) {
                    item.reverse();
                }
            }
            anyhow::Ok(buffer)
        };
        let width = self.column_count();
        if !self.is_column_major || width == 1 {
            return read_items(rows.start * width..rows.end * width);
        }
        let mut values = bytemuck::zeroed_vec(rows.len() * width);
        for column in 0..width {
            let first = column * self.row_count() + rows.start;
            for (row, value) in
                values.chunks_exact_mut(width).zip(read_items(first..first + rows.len())?)
            {
                row[column] = value;
            }
        }
        Ok(values)
    }

    /// Reads `columns` of `rows` as cells, in row-major order.
    fn read_selected_cells(&self, rows: Range<usize>, columns: &[usize]) -> Result<CellBuffer> {
        let mut cells = CellBuffer::with_capacity(rows.len() * columns.len());
        if columns.is_empty() {
            return Ok(cells);
        }
        if let Some(tick_nanoseconds) = self.tick_nanoseconds {
            for row in self.read_raw_values::<i64>(rows)?.chunks_exact(self.column_count()) {
                for &column in columns {
                    cells.push(match row[column] {
                        NOT_A_TIME => Cell::Missing,
                        ticks => Cell::from_ticks(ticks, tick_nanoseconds)
                            .with_context(|| self.name.clone())?,
                    });
                }
            }
        } else {
            with_values!(
                self,
                rows,
                |values| for row in values.chunks_exact(self.column_count()) {
                    for &column in columns {
                        cells.push_number(row[column].to_number());
                    }
                }
            );
        }
        Ok(cells)
    }

    /// Reads every column of `rows` as cells, in row-major order.
    pub fn read_cells(&self, rows: Range<usize>) -> Result<CellBuffer> {
        self.read_selected_cells(rows, &Vec::from_iter(0..self.column_count()))
    }

    fn check_is_numeric(&self) -> Result<()> {
        ensure!(
            self.tick_nanoseconds.is_none(),
            "{}: the array contains dates, not numbers",
            self.name
        );
        Ok(())
    }

    /// Decodes `columns` of `rows` into `block.numbers`.
    fn decode_numbers(
        &self,
        rows: Range<usize>,
        columns: &[usize],
        block: &mut Block,
    ) -> Result<()> {
        self.check_is_numeric()?;
        with_values!(self, rows, |values| {
            let rows = values.chunks_exact(self.column_count());
            let selected =
                Vec::from_iter(rows.flat_map(|row| columns.iter().map(|&column| row[column])));
            if let Some((index, digits)) = find_rounded_integer(&selected) {
                let column = columns[index % columns.len()];
                block.record_rounding(index / columns.len(), column.to_string(), digits);
            }
            block.numbers = selected.into_iter().map(Numeric::to_f32).collect();
        });
        Ok(())
    }

    /// Reads the values of `rows` as indices or counts. Fails unless they are non-negative
    /// integers.
    pub fn read_indices(&self, rows: Range<usize>) -> Result<Vec<u64>> {
        self.check_is_numeric()?;
        let to_index = |number| match number {
            Number::Integer(integer) => u64::try_from(integer).ok(),
            Number::Float(_) | Number::LargeFloat(_) => None,
        };
        let indices: Option<_> = with_values!(self, rows, |values| values
            .into_iter()
            .map(|value| to_index(value.to_number()))
            .collect());
        indices.with_context(|| format!("{}: expected non-negative integers", self.name))
    }

    /// Reads `rows` as `f32`, in row-major order. If `is_exact` is set, fails on an integer that
    /// `f32` would round.
    pub fn read_floats(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        self.check_is_numeric()?;
        with_values!(self, rows.clone(), |values| {
            if self.is_exact
                && let Some((index, digits)) = find_rounded_integer(&values)
            {
                let location = self.describe_row(rows.start + index / self.column_count());
                bail!("{location}: {}", describe_rounding(&digits));
            }
            Ok(values.into_iter().map(Numeric::to_f32).collect())
        })
    }

    /// Returns the array's name and the index `row`, for an error message.
    pub fn describe_row(&self, row: usize) -> String {
        format!("{}, row {row}", self.name)
    }

    /// Converts the array to a table. Error messages call each row a `row_noun`, such as "edge".
    pub fn into_table(self, row_noun: &'static str) -> Table {
        let name = self.name.clone();
        let array = Arc::new(self);
        let fields = vec![
            Field { name: String::new(), kind: ColumnKind::Number };
            array.column_count().min(BLOCK_VALUES)
        ];
        Table::new(name, fields, move |selection: Arc<ColumnSelection>| {
            let progress =
                Progress::new(format!("reading {}", array.name), array.row_count() as u64);
            let blocks = split_range(
                0..array.row_count(),
                BLOCK_VALUES.div_ceil(array.column_count().max(1)),
            );
            Ok(Box::new(blocks.map(move |rows| {
                progress.advance(rows.len() as u64);
                let array = array.clone();
                let selection = selection.clone();
                Box::new(move || {
                    let location = SourceLocation::Rows {
                        file: array.name.clone(),
                        unit: row_noun,
                        first: rows.start,
                    };
                    let mut block = Block::new(&selection, rows.len(), location);
                    block.cells = array.read_selected_cells(rows.clone(), &selection.cells)?;
                    block.labels = array.read_selected_cells(rows.clone(), &selection.labels)?;
                    block.label_offsets = (1..=block.labels.len())
                        .filter(|end| end % selection.labels.len() == 0)
                        .collect();
                    if !selection.numbers.is_empty() {
                        array.decode_numbers(rows, &selection.numbers, &mut block)?;
                    }
                    Ok(block)
                }) as DecodeJob
            })))
        })
    }
}
