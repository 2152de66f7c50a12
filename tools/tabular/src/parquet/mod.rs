//! The reader for Parquet files. A list column is read as a vector.

mod pandas;
mod values;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::{DataType, Schema, TimeUnit};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type as PhysicalType;
use parquet::file::metadata::RowGroupMetaData;

use crate::cell::{Cell, CellBuffer, Number};
use crate::names;
use crate::progress::Progress;
use crate::table::{
    Block, ColumnKind, ColumnSelection, DecodeJob, Field, FrameIndex, SAMPLE_ROWS, SourceLocation,
    Table, build_failing_job, describe_column,
};
use crate::text::push_delimited_labels;
use pandas::{IndexLevel, RangeIndex};
use values::{FloatColumn, convert_int96_to_cells, convert_to_cells, is_numeric, is_text_or_date};

const BLOCK_VALUES: usize = 1 << 17;
/// The reader's memory per column: one page and one dictionary, at the writers' default sizes.
const COLUMN_BYTES: u64 = 5 << 19;

struct ParquetFile {
    file: File,
    metadata: ArrowReaderMetadata,
}

/// Returns `metadata` with the types of some columns replaced.
fn override_types(
    metadata: &ArrowReaderMetadata,
    get_type: impl Fn(usize) -> Option<DataType>,
) -> Result<ArrowReaderMetadata> {
    let fields = metadata.schema().fields();
    if (0..fields.len()).all(|column| get_type(column).is_none()) {
        return Ok(metadata.clone());
    }
    let fields = fields.iter().enumerate().map(|(column, field)| {
        let data_type = get_type(column).unwrap_or_else(|| field.data_type().clone());
        (**field).clone().with_data_type(data_type)
    });
    let options = ArrowReaderOptions::new().with_schema(Schema::new(Vec::from_iter(fields)).into());
    Ok(ArrowReaderMetadata::try_new(metadata.metadata().clone(), options)?)
}

impl ParquetFile {
    fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        // Without the writer's Arrow schema, dictionaries and all list types decode to the basic
        // types.
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let physical_metadata = ArrowReaderMetadata::load(&file, options)?;
        // Only that schema distinguishes Date64 values and timestamps in seconds from integers.
        let writer_metadata =
            ArrowReaderMetadata::try_new(physical_metadata.metadata().clone(), Default::default());
        let metadata = override_types(&physical_metadata, |column| {
            let data_type =
                writer_metadata.as_ref().ok()?.schema().fields().get(column)?.data_type();
            let is_date = matches!(data_type, DataType::Date64 | DataType::Timestamp(..));
            let is_integer =
                *physical_metadata.schema().field(column).data_type() == DataType::Int64;
            (is_date && is_integer).then(|| data_type.clone())
        })?;
        Ok(Self { file, metadata })
    }

    fn is_int96(&self, column: usize) -> bool {
        let roots = self.metadata.parquet_schema().root_schema().get_fields();
        roots[column].is_primitive()
            && roots[column].get_physical_type() == PhysicalType::INT96
            && matches!(self.metadata.schema().field(column).data_type(), DataType::Timestamp(..))
    }

    /// Returns the same file with its INT96 columns decoded as seconds.
    fn with_int96_as_seconds(&self) -> Result<Self> {
        let metadata = override_types(&self.metadata, |column| {
            self.is_int96(column).then_some(DataType::Timestamp(TimeUnit::Second, None))
        })?;
        Ok(Self { file: self.file.try_clone()?, metadata })
    }

    fn read_batches(
        &self,
        columns: &[usize],
        batch_rows: usize,
    ) -> Result<ParquetRecordBatchReader> {
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(
            self.file.try_clone()?,
            self.metadata.clone(),
        );
        let projection = ProjectionMask::roots(builder.parquet_schema(), columns.iter().copied());
        Ok(builder.with_projection(projection).with_batch_size(batch_rows).build()?)
    }

    fn read_sample(&self, column: usize, row_count: usize) -> Result<ArrayRef> {
        let batch = self.read_batches(&[column], row_count)?.next();
        Ok(batch.context("the file has fewer rows than its metadata declares")??.column(0).clone())
    }

    fn read_field(&self, column: usize) -> Result<Field> {
        let field = self.metadata.schema().field(column);
        let kind = match field.data_type() {
            DataType::List(item) if is_numeric(item.data_type()) => {
                let sample = self.read_sample(column, 16)?;
                let mut lengths = sample.as_list::<i32>().offsets().lengths();
                ColumnKind::Vector(lengths.find(|&length| length > 0).unwrap_or(1))
            }
            data_type if is_numeric(data_type) => ColumnKind::Number,
            data_type if is_text_or_date(data_type) => ColumnKind::Other,
            _ => ColumnKind::Composite,
        };
        Ok(Field { name: field.name().clone(), kind })
    }

    /// Finds the pandas index. A `RangeIndex` is appended to `fields` as a computed column.
    fn read_index(
        &self,
        fields: &mut Vec<Field>,
        row_count: usize,
    ) -> Result<(FrameIndex, Option<RangeIndex>)> {
        let mut index = FrameIndex::from_fields(fields);
        let mut range = None;
        for level in pandas::read_index_levels(self.metadata.metadata().file_metadata())? {
            match level {
                IndexLevel::Stored(name) => {
                    let column = fields.iter().position(|field| field.name == name);
                    index.columns.extend(column.filter(|column| !index.columns.contains(column)));
                }
                IndexLevel::Range(level) if range.is_none() && level.is_informative(row_count) => {
                    // `set_index(drop=False)` keeps a stored column of the same name.
                    if fields.iter().all(|field| field.name != level.get_name()) {
                        index.columns.push(fields.len());
                        fields.push(Field { name: level.get_name(), kind: ColumnKind::Number });
                        range = Some(level);
                    }
                }
                IndexLevel::Range(_) => {}
            }
        }
        if let Some(column) = index.get_column()
            && names::is_unnamed_index(&fields[column].name)
            && fields[column].kind == ColumnKind::Number
        {
            let sample = match &range {
                Some(range) => compute_range(range, 0, row_count.min(SAMPLE_ROWS)),
                None => convert_to_cells(&self.read_sample(column, SAMPLE_ROWS)?)?,
            };
            index.counter_start =
                index.find_counter_start((0..sample.len()).map(|row| sample.get(row)));
        }
        Ok((index, range))
    }
}

fn compute_range(range: &RangeIndex, first_row: usize, row_count: usize) -> CellBuffer {
    let mut cells = CellBuffer::with_capacity(row_count);
    for row in first_row..first_row + row_count {
        cells.push_number(Number::Integer(range.get_value(row)));
    }
    cells
}

/// Opens the Parquet file at `path`, or returns `None` if it has no rows.
pub fn open(path: &Path, label_separator: Option<char>) -> Result<Option<Table>> {
    build_table(path, label_separator).with_context(|| path.display().to_string())
}

fn build_table(path: &Path, label_separator: Option<char>) -> Result<Option<Table>> {
    let name = path.display().to_string();
    let file = ParquetFile::open(path)?;
    let Ok(row_count @ 1..) = usize::try_from(file.metadata.metadata().file_metadata().num_rows())
    else {
        return Ok(None);
    };
    let group_bytes = |group: &RowGroupMetaData| {
        group
            .columns()
            .iter()
            .map(|column| (column.uncompressed_size() as u64 / 4 * 5).min(COLUMN_BYTES))
            .sum::<u64>()
    };
    let buffer_bytes =
        file.metadata.metadata().row_groups().iter().map(group_bytes).max().unwrap_or(0);
    let stored_count = file.metadata.schema().fields().len();
    let mut fields =
        (0..stored_count).map(|column| file.read_field(column)).collect::<Result<Vec<_>>>()?;
    let (index, range) = file.read_index(&mut fields, row_count)?;

    let mut table = Table::new(name.clone(), fields.clone(), move |selection| {
        let mut columns = [&selection.cells[..], &selection.labels, &selection.numbers].concat();
        columns.retain(|&column| column < stored_count);
        columns.sort_unstable();
        columns.dedup();
        let width: usize = columns.iter().map(|&column| fields[column].kind.width().max(1)).sum();
        let batch_rows = BLOCK_VALUES.div_ceil(width.max(1));
        let batches = file.read_batches(&columns, batch_rows).context(name.clone())?;
        let int96_columns =
            Vec::from_iter(columns.iter().copied().filter(|&column| file.is_int96(column)));
        let mut second_batches = (!int96_columns.is_empty())
            .then(|| file.with_int96_as_seconds()?.read_batches(&int96_columns, batch_rows))
            .transpose()
            .context(name.clone())?;
        let progress = Progress::new(format!("reading {name}"), row_count as u64);
        let decoder = Arc::new(Decoder {
            file: name,
            fields,
            columns,
            int96_columns,
            range,
            selection,
            label_separator,
        });
        let mut next_row = 0;
        Ok(Box::new(batches.map(move |values| {
            let int96_seconds = second_batches.as_mut().and_then(Iterator::next).transpose();
            match values.and_then(|values| Ok((values, int96_seconds?))) {
                Ok((values, int96_seconds)) => {
                    let batch = Batch { first_row: next_row, values, int96_seconds };
                    next_row += batch.values.num_rows();
                    progress.advance(batch.values.num_rows() as u64);
                    let decoder = decoder.clone();
                    Box::new(move || decoder.decode(&batch)) as DecodeJob
                }
                Err(error) => {
                    build_failing_job(anyhow::Error::new(error).context(decoder.file.clone()))
                }
            }
        })))
    });
    table.buffer_bytes = buffer_bytes;
    table.may_be_transposed = row_count == 2;
    table.index = index;
    Ok(Some(table))
}

struct Batch {
    first_row: usize,
    values: RecordBatch,
    /// The same rows of [`Decoder::int96_columns`], decoded as seconds.
    int96_seconds: Option<RecordBatch>,
}

struct Decoder {
    file: String,
    fields: Vec<Field>,
    /// The table's columns that a batch has, ascending.
    columns: Vec<usize>,
    /// Those of `columns` that are stored as INT96.
    int96_columns: Vec<usize>,
    /// The values of the last column, if it is computed.
    range: Option<RangeIndex>,
    selection: Arc<ColumnSelection>,
    label_separator: Option<char>,
}

impl Decoder {
    /// Returns the stored values of `column`, or `None` for the computed column.
    fn get_array<'a>(&self, batch: &'a Batch, column: usize) -> Option<&'a dyn Array> {
        self.columns.binary_search(&column).ok().map(|index| &**batch.values.column(index))
    }

    /// Returns the values of `column` with lists flattened, and each row's offset among them.
    fn flatten_column<'a>(
        &self,
        batch: &'a Batch,
        column: usize,
    ) -> (Option<&'a dyn Array>, Vec<usize>) {
        let array = self.get_array(batch, column);
        match array.and_then(|array| array.as_list_opt::<i32>()) {
            Some(list) => (
                Some(list.values()),
                list.offsets().iter().map(|&offset| offset as usize).collect(),
            ),
            None => (array, (0..=batch.values.num_rows()).collect()),
        }
    }

    fn convert_column(
        &self,
        batch: &Batch,
        column: usize,
        values: Option<&dyn Array>,
    ) -> Result<CellBuffer> {
        let cells = match (values, self.int96_columns.binary_search(&column)) {
            (None, _) => {
                let range = self.range.as_ref().expect("only a range is not stored");
                Ok(compute_range(range, batch.first_row, batch.values.num_rows()))
            }
            (Some(values), Ok(index)) => {
                let seconds = batch.int96_seconds.as_ref().context("the column is truncated");
                seconds.map(|seconds| convert_int96_to_cells(values, seconds.column(index)))
            }
            (Some(values), Err(_)) => convert_to_cells(values),
        };
        cells.with_context(|| {
            format!("{}, column {}", self.file, describe_column(&self.fields, column))
        })
    }

    fn decode(&self, batch: &Batch) -> Result<Block> {
        let row_count = batch.values.num_rows();
        let location =
            SourceLocation::Rows { file: self.file.clone(), unit: "row", first: batch.first_row };
        let mut block = Block::new(&self.selection, row_count, location);
        let convert =
            |&column: &usize| self.convert_column(batch, column, self.get_array(batch, column));
        let columns = self.selection.cells.iter().map(convert).collect::<Result<Vec<_>>>()?;
        block.cells = CellBuffer::with_capacity(row_count * columns.len());
        for row in 0..row_count {
            for cells in &columns {
                block.cells.push(cells.get(row));
            }
        }
        self.decode_labels(batch, &mut block)?;
        self.decode_numbers(batch, &mut block)?;
        Ok(block)
    }

    fn decode_labels(&self, batch: &Batch, block: &mut Block) -> Result<()> {
        let lists = self.selection.labels.iter().map(|&column| {
            let (values, offsets) = self.flatten_column(batch, column);
            Ok((self.convert_column(batch, column, values)?, offsets))
        });
        let lists = lists.collect::<Result<Vec<_>>>()?;
        for row in (0..block.row_count()).filter(|_| !lists.is_empty()) {
            for cell in lists.iter().flat_map(|(cells, offsets)| {
                (offsets[row]..offsets[row + 1]).map(|index| cells.get(index))
            }) {
                match (cell, self.label_separator) {
                    (Cell::Text(text), Some(separator)) => {
                        push_delimited_labels(text, separator, &mut block.labels)
                    }
                    _ => block.labels.push(cell),
                }
            }
            block.label_offsets.push(block.labels.len());
        }
        Ok(())
    }

    fn decode_numbers(&self, batch: &Batch, block: &mut Block) -> Result<()> {
        let get_width = |&column: &usize| self.fields[column].kind.width();
        let row_width: usize = self.selection.numbers.iter().map(get_width).sum();
        let mut numbers = vec![0.0; block.row_count() * row_width];
        let mut start = 0;
        for &column in &self.selection.numbers {
            let (values, offsets) = self.flatten_column(batch, column);
            let width = get_width(&column);
            let floats = match values {
                Some(values) => FloatColumn::from_array(values)?,
                None => FloatColumn::from_cells(&self.convert_column(batch, column, None)?),
            };
            for (row, output) in numbers.chunks_exact_mut(row_width).enumerate() {
                let values = &floats.values[offsets[row]..offsets[row + 1]];
                let describe_location = || {
                    format!(
                        "{}: column {}",
                        block.location.describe_row(row),
                        describe_column(&self.fields, column)
                    )
                };
                ensure!(
                    values.len() == width,
                    "{} has {} numbers, but earlier rows have {width}",
                    describe_location(),
                    values.len()
                );
                ensure!(
                    values.iter().all(|value| value.is_finite()),
                    "{} contains a null or a number that is not finite",
                    describe_location()
                );
                output[start..][..width].copy_from_slice(values);
            }
            if let Some((index, digits)) = floats.first_rounded {
                block.record_rounding(index / width, describe_column(&self.fields, column), digits);
            }
            start += width;
        }
        block.numbers = numbers;
        Ok(())
    }
}
