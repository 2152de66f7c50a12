//! Delimiter detection and record parsing for text tables.

use std::collections::BTreeMap;

use anyhow::Result;
use bpb_wire::limits::MAX_COLUMN_WIDTH;
use csv::{ByteRecord, Reader, ReaderBuilder};

use crate::number::is_number;

/// The candidate delimiters, in order of preference. A space matches any run of spaces and tabs.
pub const SEPARATORS: [u8; 5] = *b"\t;|, ";
/// The number of rows that are sampled to detect the delimiter.
const SAMPLE_ROWS: usize = 200;
/// The maximum cells kept per sampled row: enough to detect that a row exceeds `MAX_COLUMN_WIDTH`.
const MAX_CELLS: usize = MAX_COLUMN_WIDTH + 64;

/// Parses the value of `--separator`.
pub fn parse_separator(text: &str) -> Result<u8, &'static str> {
    match (text.to_lowercase().as_str(), text.as_bytes()) {
        ("tab" | "\\t", _) => Ok(b'\t'),
        ("space", _) => Ok(b' '),
        (_, &[byte]) => Ok(byte),
        _ => Err("expected one ASCII character, \"tab\" or \"space\""),
    }
}

/// Replaces tabs with spaces if `separator` is a space. Call it before [`build_csv_reader`].
pub fn normalize_whitespace(text: &mut [u8], separator: u8) {
    if separator == b' ' {
        for byte in text.iter_mut() {
            *byte = if *byte == b'\t' { b' ' } else { *byte };
        }
    }
}

/// Returns a CSV reader over `text` that accepts ragged rows and treats no row as a header.
pub fn build_csv_reader(text: &[u8], separator: u8) -> Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .buffer_capacity(1 << 16)
        .from_reader(text)
}

/// Returns `cell` without its padding, and without the quotes that padding hid from the parser.
#[inline]
pub fn trim_cell(cell: &[u8]) -> &[u8] {
    match cell {
        [b'!'..=b'~', .., b'!'..=b'~'] | [b'!'..=b'~'] => cell,
        _ => match str::from_utf8(cell).map_or(cell.trim_ascii(), |text| text.trim().as_bytes()) {
            [b'"', inner @ .., b'"'] if cell[0] != b'"' => inner,
            cell => cell,
        },
    }
}

/// Removes the empty cells that runs of spaces produce, if `separator` is a space.
#[inline]
pub fn remove_empty_cells(record: &mut ByteRecord, separator: u8) {
    if separator == b' ' && record.iter().any(<[u8]>::is_empty) {
        *record = record.iter().filter(|cell| !cell.is_empty()).collect();
    }
}

/// Returns whether the first record of `text` is a comment. `#tag` is not one: it may be an id.
#[inline]
pub fn is_comment(text: &[u8]) -> bool {
    let start = text.iter().position(|byte| !byte.is_ascii_whitespace()).unwrap_or(text.len());
    matches!(
        text[start..],
        [b'#' | b'%'] | [b'#' | b'%', b' ' | b'\t' | b'\r' | b'\n' | b'#' | b'%' | b'-' | b'=', ..]
    )
}

/// A record near the start of a file.
pub struct Line {
    /// The offset of the record's first byte, or of a line break before it.
    pub start: usize,
    /// The trimmed cells.
    pub cells: Vec<Vec<u8>>,
    /// Whether the record is a comment.
    pub is_comment: bool,
}

impl Line {
    /// Returns the number of non-empty cells.
    pub fn count_non_empty(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// Returns the cell at `column`, or an empty slice if the line is shorter.
    pub fn cell(&self, column: usize) -> &[u8] {
        self.cells.get(column).map_or(&[], Vec::as_slice)
    }
}

/// Parses the first `max_count` records of `text` that are not blank.
pub fn parse_lines(text: &[u8], separator: u8, max_count: usize) -> Vec<Line> {
    let mut text = text.to_vec();
    normalize_whitespace(&mut text, separator);
    let line = |mut record: ByteRecord| {
        let start = record.position().map_or(0, |position| position.byte() as usize);
        remove_empty_cells(&mut record, separator);
        Line {
            start,
            cells: record.iter().take(MAX_CELLS).map(|cell| trim_cell(cell).to_vec()).collect(),
            is_comment: is_comment(&text[start..]),
        }
    };
    build_csv_reader(&text, separator)
        .into_byte_records()
        .map_while(Result::ok)
        .map(line)
        .filter(|line| line.count_non_empty() > 0)
        .take(max_count)
        .collect()
}

/// Returns the most common number of cells per record, and the number of records that have it.
pub fn find_modal_width<'a>(lines: impl Iterator<Item = &'a Line>) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    for line in lines {
        *counts.entry(line.cells.len()).or_insert(0) += 1;
    }
    counts.into_iter().max_by_key(|&(_, count)| count).unwrap_or((0, 0))
}

/// Returns the delimiter that gives most rows one width, with the fewest other delimiters in cells.
pub fn detect_separator(text: &[u8]) -> u8 {
    let score_separator = |separator: u8| {
        let mut lines = parse_lines(text, separator, SAMPLE_ROWS);
        lines.retain(|line| !line.is_comment);
        let (width, row_count) = find_modal_width(lines.iter().filter(|line| line.cells.len() > 1));
        let cells = Vec::from_iter(
            lines.iter().filter(|line| line.cells.len() == width).flat_map(|line| &line.cells),
        );
        let text_cells = Vec::from_iter(cells.iter().filter(|cell| !is_number(cell)));
        let is_unsplit = |cell: &[u8]| SEPARATORS[..4].iter().any(|other| cell.contains(other));
        let unsplit_count = text_cells.iter().filter(|cell| is_unsplit(cell)).count();
        // A title is outweighed by the rows below it, even by one.
        let is_last_full_width = lines.last().is_some_and(|line| line.cells.len() == width);
        (2 * row_count > lines.len() || (is_last_full_width && lines.len() <= 8))
            .then(|| (row_count, unsplit_count as f64 / cells.len() as f64))
    };
    let candidates = Vec::from_iter(
        SEPARATORS
            .into_iter()
            .filter_map(|separator| Some((separator, score_separator(separator)?))),
    );
    let max_row_count = candidates.iter().map(|(_, score)| score.0).max().unwrap_or(0);
    let plausible =
        candidates.into_iter().filter(|(_, score)| 10 * (score.0 + 2) >= 9 * max_row_count);
    let best = plausible.reduce(|best, next| if next.1.1 < best.1.1 { next } else { best });
    // A single column has no delimiter; a tab is the least likely to be part of a cell.
    best.map_or(b'\t', |(separator, _)| separator)
}
