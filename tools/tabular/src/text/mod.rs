//! The reader for delimited text: CSV, TSV and space-separated edge lists.

mod attributes;
mod dialect;
mod header;
mod transposed;

use std::io::{Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::ByteRecord;

use crate::cell::{Cell, CellBuffer, F32_INTEGER_LIMIT, F64_INTEGER_LIMIT};
use crate::files;
use crate::number::{self, DecimalSeparator};
use crate::table::{
    Block, ColumnKind, ColumnSelection, DecodeJob, Field, FrameIndex, SAMPLE_ROWS, SourceLocation,
    Table, build_failing_job, count_lines, describe_column, get_line_number,
};
use attributes::AttributeReader;
use dialect::{Line, trim_cell};
use header::{HeaderPosition, HeaderSample};

pub use dialect::parse_separator;
pub use transposed::open_transposed;

const BLOCK_BYTES: usize = 1 << 19;
const MAX_RECORD_BYTES: usize = 8 << 20;

/// Options for parsing text tables. Those that are `None` are detected from each file.
#[derive(Clone, Default)]
pub struct TextOptions {
    /// The column delimiter. A space matches any run of spaces and tabs.
    pub separator: Option<u8>,
    /// Whether the table has a header row.
    pub header: Option<bool>,
    /// The decimal separator.
    pub decimal: Option<DecimalSeparator>,
    /// Column names from the options, which help to identify the header row.
    pub requested_columns: Vec<String>,
    /// The delimiter between the labels of a multi-label cell. It is never detected.
    pub label_separator: Option<char>,
}

/// Decodes the records of one file.
struct RecordDecoder {
    file: String,
    separator: u8,
    decimal: Option<DecimalSeparator>,
    label_separator: Option<char>,
    fields: Vec<Field>,
    /// The columns whose integers are written with a decimal comma, as `2,0`.
    comma_integer_columns: Vec<usize>,
    /// The header row. Concatenated files repeat it, and the repetitions are skipped.
    header: Option<Vec<Vec<u8>>>,
}

/// Splits a text stream into blocks of complete records.
struct BlockSplitter {
    reader: Box<dyn Read + Send>,
    pending: Vec<u8>,
    line_number: u64,
    is_eof: bool,
}

impl BlockSplitter {
    /// Reads until `pending` starts with a complete block, and returns that block's length in
    /// bytes.
    fn fill_buffer(&mut self, separator: u8) -> Result<usize> {
        loop {
            let requested_bytes = BLOCK_BYTES.max(2 * self.pending.len().min(MAX_RECORD_BYTES))
                - self.pending.len().min(BLOCK_BYTES);
            self.pending.reserve(requested_bytes);
            self.is_eof = self.is_eof
                || self
                    .reader
                    .by_ref()
                    .take(requested_bytes as u64)
                    .read_to_end(&mut self.pending)?
                    < requested_bytes;
            if self.is_eof {
                return Ok(self.pending.len());
            }
            let text = &self.pending[..];
            let mut end = memchr::memrchr(b'\n', text)
                .or_else(|| memchr::memrchr(b'\r', text))
                .map_or(0, |offset| offset + 1);
            if memchr::memchr(b'"', &text[..end]).is_some() {
                // A quoted cell may hold line breaks, so only the parser knows where a record
                // starts.
                let mut reader = dialect::build_csv_reader(text, separator);
                let mut record = ByteRecord::new();
                while reader.read_byte_record(&mut record)? {
                    end = record.position().map_or(0, |position| position.byte() as usize);
                }
                // The parser stops between a CR and its LF.
                end += usize::from(end > 0 && text.get(end) == Some(&b'\n'));
            }
            if end > 0 {
                return Ok(end);
            }
            ensure!(
                text.len() < MAX_RECORD_BYTES,
                "the row at line {} is longer than {MAX_RECORD_BYTES} bytes\n  help: check for an unclosed quote; for edges saved as a row of sources and a row of destinations, pass --edge-layout columns",
                self.line_number
            );
        }
    }

    /// Removes the first `length` bytes, and returns them with their first line's number.
    fn take_block(&mut self, length: usize) -> (u64, Vec<u8>) {
        let rest = self.pending.split_off(length);
        let first_line = self.line_number;
        let text = std::mem::replace(&mut self.pending, rest);
        self.line_number += count_lines(&text);
        (first_line, text)
    }

    fn into_table(mut self, decoder: RecordDecoder) -> Table {
        Table::new(decoder.file.clone(), decoder.fields.clone(), move |selection| {
            let decoder = Arc::new(decoder);
            Ok(Box::new(std::iter::from_fn(move || {
                let (first_line, text) = match self.fill_buffer(decoder.separator) {
                    Ok(0) => return None,
                    Ok(length) => self.take_block(length),
                    Err(error) => {
                        (self.pending, self.is_eof) = (Vec::new(), true);
                        return Some(build_failing_job(error.context(decoder.file.clone())));
                    }
                };
                let decoder = decoder.clone();
                let selection = selection.clone();
                Some(Box::new(move || decoder.decode(first_line, text, &selection)) as DecodeJob)
            })))
        })
    }
}

/// Opens `reader`, which is at line `line`, as rows of `width` space-separated numbers.
pub fn open_space_delimited(
    file: String,
    reader: Box<dyn Read + Send>,
    line: u64,
    width: usize,
) -> Table {
    let fields = vec![Field { name: String::new(), kind: ColumnKind::Number }; width];
    let decoder = RecordDecoder {
        file,
        separator: b' ',
        decimal: None,
        label_separator: None,
        fields,
        comma_integer_columns: Vec::new(),
        header: None,
    };
    BlockSplitter { reader, pending: Vec::new(), line_number: line, is_eof: false }
        .into_table(decoder)
}

/// Opens the text table at `path`, detecting its delimiter, header and column types. Returns `None`
/// if it has no rows. `is_id` helps to distinguish a data row from a header.
pub fn open(
    path: &Path,
    options: &TextOptions,
    is_id: &dyn Fn(&[u8]) -> bool,
) -> Result<Option<Table>> {
    let file = path.display().to_string();
    let mut splitter = BlockSplitter {
        reader: files::open_text(path)?,
        pending: Vec::new(),
        line_number: 1,
        is_eof: false,
    };
    let mut length =
        splitter.fill_buffer(options.separator.unwrap_or(b',')).context(file.clone())?;
    check_is_text(&file, &splitter.pending[..length])?;
    let mut options = options.clone();
    let mut attribute_names = None;
    if let Some(keys) = attributes::find_common_keys(&splitter.pending[..length]) {
        attribute_names = Some(attributes::list_column_names(&keys));
        let input = Cursor::new(splitter.pending).chain(splitter.reader);
        let reader = Box::new(AttributeReader::new(input, keys));
        splitter = BlockSplitter { reader, pending: Vec::new(), line_number: 1, is_eof: false };
        length = splitter.fill_buffer(b'\t').context(file.clone())?;
        options.separator = Some(b'\t');
        options.header = Some(false);
        options.decimal = Some(DecimalSeparator::Point);
    }
    let sample = &splitter.pending[..length];
    // Excel declares the delimiter in a first line such as `sep=;`.
    let (skipped_bytes, declared_separator) = match sample {
        [b's', b'e', b'p', b'=', separator, b'\r' | b'\n', ..] => (5, Some(*separator)),
        _ => (0, None),
    };
    let sample = &sample[skipped_bytes..];
    let separator = options
        .separator
        .or(declared_separator)
        .unwrap_or_else(|| dialect::detect_separator(sample));
    let all_lines = dialect::parse_lines(sample, separator, SAMPLE_ROWS);
    let lines = Vec::from_iter(all_lines.iter().filter(|line| !line.is_comment));
    if lines.is_empty() {
        ensure!(splitter.is_eof, "{file}: no row was found in the first {length} bytes");
        return Ok(None);
    }

    // Trailing delimiters do not add columns.
    let mut width = dialect::find_modal_width(
        lines.iter().copied().filter(|line| line.cells.len() > 1 || separator == b'\t'),
    )
    .0
    .max(1);
    while width > 1 && lines.iter().all(|line| line.cell(width - 1).is_empty()) {
        width -= 1;
    }
    let sample_lines =
        HeaderSample { lines: &lines, width, requested_columns: &options.requested_columns, is_id };
    let HeaderPosition { header, first_row } = match sample_lines.detect_header(options.header) {
        Ok(position) => position,
        Err(index) => bail!(
            "{file}, line {}: cannot determine whether this is a header or a data row\n  help: pass --header yes or --header no",
            get_line_number(1, sample, lines[index].start)
        ),
    };
    let rows = &lines[first_row..];
    let Some(start) = rows.first().map(|line| line.start) else { return Ok(None) };
    // R quotes the empty name above its row numbers, and pandas does not.
    let is_from_r = header
        .is_some_and(|index| sample[lines[index].start..].trim_ascii_start().starts_with(b"\"\""));
    let header = header.map(|index| lines[index].cells.clone());
    // A header determines the width, regardless of how many rows are ragged.
    let width = header.as_ref().map_or(width, |names| {
        let named_width =
            names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        named_width.max(width.min(names.len()))
    });
    let names = attribute_names
        .or_else(|| header.clone())
        .or_else(|| {
            parse_comment_header(&all_lines, start, width).filter(|_| options.header.is_none())
        })
        .unwrap_or_default();

    let cells = rows.iter().flat_map(|line| line.cells.iter().map(Vec::as_slice));
    let decimal = options.decimal.map_or_else(
        || number::detect_decimal_separator(cells).context(file.clone()),
        |decimal| Ok(Some(decimal)),
    )?;
    let field = |column: usize| Field {
        name: names
            .get(column)
            .map(|name| String::from_utf8_lossy(name).into_owned())
            .unwrap_or_default(),
        kind: number::infer_column_kind(rows.iter().map(|line| line.cell(column)), decimal),
    };
    let fields = Vec::from_iter((0..width).map(field));
    let may_be_transposed = looks_transposed(rows, &fields, splitter.is_eof);
    // The parser reports a record's start as the end of the previous one, which may be between a
    // CR and its LF.
    let start = start + usize::from(sample.get(start) == Some(&b'\n'));
    splitter.take_block(skipped_bytes + start);
    let has_comma_integers = |&column: &usize| {
        let mut cells = rows.iter().map(|line| line.cell(column));
        decimal == Some(DecimalSeparator::Comma)
            && cells.clone().any(|cell| cell.contains(&b','))
            && cells.all(|cell| !strip_zero_fraction(cell).contains(&b','))
    };
    let comma_integer_columns = (0..width).filter(has_comma_integers).collect();
    let label_separator = options.label_separator;
    let mut table = splitter.into_table(RecordDecoder {
        file,
        separator,
        decimal,
        label_separator,
        fields,
        comma_integer_columns,
        header,
    });
    table.is_text = true;
    table.may_be_transposed = may_be_transposed;

    let index = &mut table.index;
    let find_start = |index: &FrameIndex, column: usize| {
        index.find_counter_start(rows.iter().map(|line| Cell::from_text(line.cell(column))))
    };
    index.first_row_number = u64::from(is_from_r && find_start(index, 0) != Some(0));
    // A frame that was loaded and saved again has new row numbers before its former index.
    if index.columns.len() == 2
        && find_start(index, index.columns[0]) == Some(index.first_row_number)
    {
        index.columns.remove(0);
    }
    index.counter_start = index.get_column().and_then(|column| find_start(index, column));
    Ok(Some(table))
}

/// Returns `2` for `2,0`, and any other text unchanged.
fn strip_zero_fraction(text: &[u8]) -> &[u8] {
    let Some(comma) = memchr::memchr(b',', text) else { return text };
    let integer = &text[..comma];
    let fraction = &text[comma + 1..];
    let is_zero = !fraction.is_empty() && fraction.iter().all(|&digit| digit == b'0');
    let is_exact = matches!(Cell::from_text(integer), Cell::Integer(..F64_INTEGER_LIMIT));
    if is_zero && is_exact { integer } else { text }
}

/// Rejects binary files and UTF-16 without a byte-order mark. NUL bytes in a later cell of valid
/// text matter only if that cell is read.
fn check_is_text(file: &str, sample: &[u8]) -> Result<()> {
    let Some(offset) = memchr::memchr(0, sample) else { return Ok(()) };
    let follows_separator =
        sample[..offset].iter().any(|byte| dialect::SEPARATORS.contains(byte) || *byte == b'\n');
    let is_control = |byte: &&u8| (1..b'\t').contains(*byte);
    ensure!(
        follows_separator
            && str::from_utf8(sample).is_ok()
            && sample.iter().find(is_control).is_none(),
        "{file}, line {}: found a NUL byte, so the file is not text or a supported binary format\n  help: save it as UTF-8 text, Parquet, npy or npz",
        1 + count_lines(&sample[..offset])
    );
    Ok(())
}

/// Returns whether the sampled `rows` can be the sources and destinations of a `[2, E]` array:
/// there are two, optionally below column indices, and they contain only integers or only text.
/// `is_complete` is false if the file continues after the sample.
fn looks_transposed(rows: &[&Line], fields: &[Field], is_complete: bool) -> bool {
    let is_numbered = |line: &Line| {
        let mut cells = line.cells.iter().zip(0..);
        fields.len() > 3
            && cells.all(|(cell, number)| Cell::from_text(cell) == Cell::Integer(number))
    };
    let rows = &rows[usize::from((rows.len() == 3 || !is_complete) && is_numbered(rows[0]))..];
    let mut cells = rows.iter().flat_map(|line| &line.cells).filter(|cell| !cell.is_empty());
    (rows.len() == 2 || (rows.len() < 2 && !is_complete))
        && (fields.iter().all(|field| field.kind == ColumnKind::Other)
            || cells.all(|cell| number::parse(cell, None).is_some_and(|id| id.fract() == 0.0)))
}

/// Returns the names in the last comment before `first_row_offset`, such as `# source target`, as
/// SNAP and `numpy.savetxt` write them. There must be exactly `width` names.
fn parse_comment_header(
    lines: &[Line],
    first_row_offset: usize,
    width: usize,
) -> Option<Vec<Vec<u8>>> {
    let mut names =
        lines.iter().rfind(|line| line.is_comment && line.start < first_row_offset)?.cells.clone();
    names[0] = trim_cell(&names[0][1..]).to_vec();
    names.retain(|name| !name.is_empty());
    (names.len() == width).then_some(names)
}

impl RecordDecoder {
    fn decode(
        &self,
        first_line: u64,
        mut text: Vec<u8>,
        selection: &ColumnSelection,
    ) -> Result<Block> {
        dialect::normalize_whitespace(&mut text, self.separator);
        let mut block = Block::new(
            selection,
            0,
            SourceLocation::Rows { file: String::new(), unit: "", first: 0 },
        );
        let mut reader = dialect::build_csv_reader(&text, self.separator);
        let mut record = ByteRecord::new();
        let mut starts = Vec::new();
        while reader.read_byte_record(&mut record)? {
            let start = record.position().map_or(0, |position| position.byte() as usize);
            let is_ordinary = record.len() == self.fields.len()
                && matches!(record[0], [b'0'..=b'9', ..])
                && self.separator != b' ';
            if !is_ordinary {
                dialect::remove_empty_cells(&mut record, self.separator);
                if self.is_skipped(&record, &text[start..]) {
                    continue;
                }
            }
            self.decode_record(&record, starts.len(), selection, &mut block).with_context(
                || format!("{}, line {}", self.file, get_line_number(first_line, &text, start)),
            )?;
            starts.push(start as u32);
        }
        drop(reader);
        (block.row_count, block.location) = (
            starts.len(),
            SourceLocation::Lines { file: self.file.clone(), first: first_line, text, starts },
        );
        Ok(block)
    }

    fn is_skipped(&self, record: &ByteRecord, text: &[u8]) -> bool {
        // In a single column, `""` is a row with no value.
        let is_blank = record.iter().all(|cell| trim_cell(cell).is_empty())
            && !(self.fields.len() == 1 && text.trim_ascii_start().starts_with(b"\"\""));
        is_blank
            || dialect::is_comment(text)
            || self.header.as_ref().is_some_and(|names| {
                record.iter().map(trim_cell).eq(names.iter().map(Vec::as_slice))
            })
    }

    #[inline]
    fn decode_record(
        &self,
        record: &ByteRecord,
        row: usize,
        selection: &ColumnSelection,
        block: &mut Block,
    ) -> Result<()> {
        let width = self.fields.len();
        if record.len() != width
            && (record.len() < width
                || record.iter().skip(width).any(|cell| !trim_cell(cell).is_empty()))
        {
            bail!(
                "ragged row: found {} columns, expected {width}\n  help: if the wrong delimiter was detected, pass --separator",
                record.len()
            );
        }
        for &column in &selection.cells {
            let mut text = trim_cell(&record[column]);
            if self.comma_integer_columns.contains(&column) {
                text = strip_zero_fraction(text);
            }
            block.cells.push(Cell::from_text(text));
        }
        for &column in &selection.labels {
            self.push_labels(
                trim_cell(&record[column]),
                self.fields[column].kind,
                &mut block.labels,
            );
        }
        block.label_offsets.extend((!selection.labels.is_empty()).then_some(block.labels.len()));
        for &column in &selection.numbers {
            let text = trim_cell(&record[column]);
            let start_length = block.numbers.len();
            let mut push = |text, decimal| match number::parse(text, decimal)
                .map(|value| value as f32)
            {
                Some(value) if value.is_finite() => {
                    block.numbers.push(value);
                    if value.abs() >= F32_INTEGER_LIMIT as f32 && block.first_rounding.is_none() {
                        self.detect_rounding(text, decimal, row, column, block);
                    }
                    Ok(())
                }
                _ => Err(self.build_number_error(text, column)),
            };
            match self.fields[column].kind {
                ColumnKind::Vector(width) => {
                    number::split_vector(text).try_for_each(|item| push(item, None))?;
                    let actual_width = block.numbers.len() - start_length;
                    ensure!(
                        actual_width == width,
                        "column {} has {actual_width} numbers, but earlier rows have {width}",
                        describe_column(&self.fields, column)
                    );
                }
                _ => push(text, self.decimal)?,
            }
        }
        Ok(())
    }

    /// Records `text` in `block` if it is an integer that `f32` rounds.
    fn detect_rounding(
        &self,
        text: &[u8],
        decimal: Option<DecimalSeparator>,
        row: usize,
        column: usize,
        block: &mut Block,
    ) {
        if let Some(normalized) = decimal.unwrap_or(DecimalSeparator::Point).normalize(text)
            && Cell::Text(&normalized).is_rounded_by_f32()
        {
            let digits = String::from_utf8_lossy(&normalized).into_owned();
            block.record_rounding(row, describe_column(&self.fields, column), digits);
        }
    }

    #[cold]
    fn build_number_error(&self, text: &[u8], column: usize) -> anyhow::Error {
        let help = if text.contains(&b',') || self.decimal == Some(DecimalSeparator::Comma) {
            "pass --decimal to set the decimal separator, or "
        } else {
            ""
        };
        let value = Cell::from_text(text);
        let column = describe_column(&self.fields, column);
        anyhow!(
            "column {column} contains {value}, which is not a finite number\n  help: {help}pass --ignore-columns to exclude the column"
        )
    }

    fn push_labels(&self, text: &[u8], kind: ColumnKind, labels: &mut CellBuffer) {
        if let Some(separator) = self.label_separator {
            return push_delimited_labels(text, separator, labels);
        }
        let has_separators =
            kind == ColumnKind::Number && memchr::memchr2(b',', b'.', text).is_some();
        let normalized =
            self.decimal.filter(|_| has_separators).and_then(|decimal| decimal.normalize(text));
        match (kind, normalized) {
            (ColumnKind::Vector(_), _) => {
                for item in number::split_vector(text) {
                    labels.push(Cell::from_text(item));
                }
            }
            // The digits are kept, since a time can have more of them than `f64`.
            (_, Some(normalized)) if number::parse(&normalized, None).is_some() => {
                labels.push(Cell::from_text(&normalized))
            }
            _ => labels.push(Cell::from_text(text)),
        }
    }
}

/// Splits a multi-label cell such as `drama|crime` at `separator`, and appends it to `labels`.
pub fn push_delimited_labels(text: &[u8], separator: char, labels: &mut CellBuffer) {
    let mut bytes = [0; 4];
    let separator = separator.encode_utf8(&mut bytes).as_bytes();
    let mut start = 0;
    for end in memchr::memmem::find_iter(text, separator).chain([text.len()]) {
        labels.push(Cell::from_text(trim_cell(&text[start..end])));
        start = end + separator.len();
    }
}
