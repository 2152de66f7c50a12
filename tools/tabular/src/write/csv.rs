//! Writes a CSV file with a header row.

use std::borrow::Cow;
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use rayon::prelude::*;

use super::{Encoder, Field, FieldValues};

/// The number of rows that one thread formats at a time.
const CHUNK_ROWS: usize = 256;

/// Writes rows as CSV, formatting them in parallel.
pub struct CsvEncoder {
    file: File,
    /// The number of cells that `escape_formula` has prefixed.
    escaped_count: AtomicUsize,
}

impl CsvEncoder {
    /// Writes the header row for `fields` to `file`.
    pub fn new(file: File, fields: &[Field]) -> Result<Self> {
        let mut header = csv::Writer::from_writer(file);
        header.write_record(fields.iter().flat_map(Field::list_column_names))?;
        Ok(Self { file: header.into_inner()?, escaped_count: 0.into() })
    }

    /// Prefixes `text` with `'` if a spreadsheet would evaluate it as a formula.
    fn escape_formula<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if !text.starts_with(['=', '+', '-', '@', '\t', '\r'])
            || text.parse::<f64>().is_ok_and(f64::is_finite)
        {
            return text.into();
        }
        self.escaped_count.fetch_add(1, Ordering::Relaxed);
        format!("'{text}").into()
    }
}

impl Encoder for CsvEncoder {
    fn write_rows(&mut self, row_count: usize, values: Vec<FieldValues>) -> Result<()> {
        let format_chunk = |first_row: usize| {
            let mut writer = csv::Writer::from_writer(Vec::new());
            let mut number_buffer = Vec::new();
            for row in first_row..row_count.min(first_row + CHUNK_ROWS) {
                for values in &values {
                    match values {
                        FieldValues::Integers(values) => {
                            writer.write_field(values[row].to_string())?
                        }
                        FieldValues::Texts(values) => {
                            writer.write_field(&*self.escape_formula(&values[row]))?
                        }
                        FieldValues::Floats(values) => {
                            for value in &values[row * (values.len() / row_count)..]
                                [..values.len() / row_count]
                            {
                                number_buffer.clear();
                                write!(number_buffer, "{value:?}")?;
                                writer.write_field(&number_buffer)?;
                            }
                        }
                    }
                }
                writer.write_record(None::<&[u8]>)?;
            }
            Ok(writer.into_inner()?)
        };
        let chunks = (0..row_count)
            .into_par_iter()
            .step_by(CHUNK_ROWS)
            .map(format_chunk)
            .collect::<Result<Vec<_>>>()?;
        Ok(self.file.write_all(&chunks.concat())?)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        if let escaped_count @ 1.. = self.escaped_count.into_inner() {
            eprintln!(
                "{escaped_count} ids or names start like a spreadsheet formula, so each is prefixed with '; Parquet and npy keep them unchanged"
            );
        }
        Ok(())
    }
}
