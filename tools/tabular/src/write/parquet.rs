//! Writes a Parquet file. A float vector with named components becomes one column per
//! component, and any other becomes one column of fixed-size lists.

use std::fs::File;
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{
    ArrayRef, FixedSizeListArray, Float32Array, Int64Array, RecordBatch, StringArray, UInt64Array,
};
use arrow_schema::{DataType, Field as Column, Schema};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;

use super::{Encoder, Field, FieldType, FieldValues};

/// A row group is buffered in memory until it exceeds this size.
const ROW_GROUP_BYTES: usize = 32 << 20;

/// Writes rows as Parquet.
pub struct ParquetEncoder {
    writer: ArrowWriter<File>,
    schema: Arc<Schema>,
}

impl ParquetEncoder {
    /// Starts a Parquet file with the columns of `fields`.
    pub fn new(file: File, fields: &[Field]) -> Result<Self> {
        let columns = |field: &Field| {
            let data_type = match field.kind {
                FieldType::Integer => DataType::Int64,
                FieldType::Unsigned => DataType::UInt64,
                FieldType::Text(_) => DataType::Utf8,
                FieldType::Floats(width @ 2..) if field.component_names.is_empty() => {
                    return vec![Column::new(
                        &field.name,
                        DataType::new_fixed_size_list(DataType::Float32, width as i32, false),
                        false,
                    )];
                }
                FieldType::Floats(_) => DataType::Float32,
            };
            field
                .list_column_names()
                .into_iter()
                .map(|name| Column::new(name, data_type.clone(), false))
                .collect()
        };
        let schema = Arc::new(Schema::new(Vec::from_iter(fields.iter().flat_map(columns))));
        let properties = WriterProperties::builder().set_dictionary_enabled(false).build();
        Ok(Self { writer: ArrowWriter::try_new(file, schema.clone(), Some(properties))?, schema })
    }
}

impl Encoder for ParquetEncoder {
    fn write_rows(&mut self, row_count: usize, values: Vec<FieldValues>) -> Result<()> {
        let mut columns = Vec::<ArrayRef>::new();
        for values in values {
            match (values, self.schema.field(columns.len()).data_type()) {
                (FieldValues::Integers(values), DataType::UInt64) => columns.push(Arc::new(
                    UInt64Array::from_iter_values(values.into_iter().map(|value| value as u64)),
                )),
                (FieldValues::Integers(values), _) => columns.push(Arc::new(
                    Int64Array::from_iter_values(values.into_iter().map(|value| value as i64)),
                )),
                (FieldValues::Texts(values), _) => {
                    columns.push(Arc::new(StringArray::from(values)))
                }
                (FieldValues::Floats(values), DataType::FixedSizeList(item, width)) => columns
                    .push(Arc::new(FixedSizeListArray::try_new(
                        item.clone(),
                        *width,
                        Arc::new(Float32Array::from(values)),
                        None,
                    )?)),
                (FieldValues::Floats(values), _) => {
                    let width = values.len() / row_count;
                    let column = |component: usize| {
                        Arc::new(Float32Array::from_iter_values(
                            values[component..].iter().step_by(width).copied(),
                        )) as ArrayRef
                    };
                    columns.extend((0..width).map(column));
                }
            }
        }
        self.writer.write(&RecordBatch::try_new(self.schema.clone(), columns)?)?;
        if self.writer.in_progress_size() > ROW_GROUP_BYTES {
            self.writer.flush()?;
        }
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(self.writer.close().map(drop)?)
    }
}
