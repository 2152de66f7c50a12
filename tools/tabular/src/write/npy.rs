//! Writes each field to its own npy file.

use std::fs::File;
use std::io::BufWriter;

use anyhow::Result;
use npyz::{DType, NpyWriter, WriteOptions, WriterBuilder};

use super::{Encoder, Field, FieldType, FieldValues};

enum ArrayWriter {
    Integers(NpyWriter<i64, BufWriter<File>>),
    Unsigned(NpyWriter<u64, BufWriter<File>>),
    Texts(NpyWriter<str, BufWriter<File>>),
    Floats(NpyWriter<f32, BufWriter<File>>),
}

/// Writes one npy array per field.
pub struct NpyEncoder(Vec<ArrayWriter>);

impl NpyEncoder {
    /// Writes the headers of arrays with `row_count` rows. `files` correspond to `fields`.
    pub fn new(files: [File; 2], fields: &[Field], row_count: usize) -> Result<Self> {
        fn begin_array<T: npyz::Serialize + ?Sized>(
            file: File,
            dtype: &str,
            shape: &[u64],
        ) -> Result<NpyWriter<T, BufWriter<File>>> {
            let options = WriteOptions::new().dtype(DType::Plain(dtype.parse()?)).shape(shape);
            Ok(options.writer(BufWriter::with_capacity(1 << 20, file)).begin_nd()?)
        }
        let row_count = row_count as u64;
        let create_writer = |(file, field): (File, &Field)| {
            Ok(match field.kind {
                FieldType::Integer => {
                    ArrayWriter::Integers(begin_array(file, "<i8", &[row_count])?)
                }
                FieldType::Unsigned => {
                    ArrayWriter::Unsigned(begin_array(file, "<u8", &[row_count])?)
                }
                FieldType::Text(max_length) => ArrayWriter::Texts(begin_array(
                    file,
                    &format!("<U{}", max_length.max(1)),
                    &[row_count],
                )?),
                FieldType::Floats(width) => {
                    ArrayWriter::Floats(begin_array(file, "<f4", &[row_count, width as u64])?)
                }
            })
        };
        Ok(Self(files.into_iter().zip(fields).map(create_writer).collect::<Result<_>>()?))
    }
}

impl Encoder for NpyEncoder {
    fn write_rows(&mut self, _: usize, values: Vec<FieldValues>) -> Result<()> {
        for pair in self.0.iter_mut().zip(values) {
            match pair {
                (ArrayWriter::Integers(array), FieldValues::Integers(values)) => {
                    array.extend(values.into_iter().map(|value| value as i64))
                }
                (ArrayWriter::Unsigned(array), FieldValues::Integers(values)) => {
                    array.extend(values.into_iter().map(|value| value as u64))
                }
                (ArrayWriter::Texts(array), FieldValues::Texts(values)) => {
                    values.iter().try_for_each(|value| array.push(value))
                }
                (ArrayWriter::Floats(array), FieldValues::Floats(values)) => array.extend(values),
                _ => unreachable!("the values have their field's type"),
            }?;
        }
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(self.0.into_iter().try_for_each(|array| match array {
            ArrayWriter::Integers(array) => array.finish(),
            ArrayWriter::Unsigned(array) => array.finish(),
            ArrayWriter::Texts(array) => array.finish(),
            ArrayWriter::Floats(array) => array.finish(),
        })?)
    }
}
