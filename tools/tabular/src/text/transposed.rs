//! A `[2, E]` array saved as text: a row of sources, then a row of destinations.
//!
//! The rows can be larger than memory, so each has its own reader.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bpb_wire::limits::MAX_TEXT_BYTES;

use super::dialect::{self, trim_cell};
use crate::cell::{Cell, CellBuffer};
use crate::files;
use crate::names;
use crate::table::{
    Block, ColumnKind, ColumnSelection, DecodeJob, Field, SourceLocation, Table, build_failing_job,
};

const BLOCK_EDGES: usize = 1 << 15;
/// The length of the prefix of each line that is examined for the separator and the header.
const PREFIX_BYTES: u64 = 1024;

/// Reads the cells of one line.
struct RowReader {
    input: BufReader<Box<dyn Read + Send>>,
    separator: u8,
    cell: Vec<u8>,
    is_finished: bool,
}

impl RowReader {
    fn open(path: &Path, line_index: usize, separator: u8) -> Result<Self> {
        let mut input = BufReader::new(files::open_text(path)?);
        for _ in 0..line_index {
            input.skip_until(b'\n')?;
        }
        Ok(Self { input, separator, cell: Vec::new(), is_finished: false })
    }

    fn read_cell(&mut self) -> Result<Option<Cell<'_>>> {
        while !self.is_finished {
            self.cell.clear();
            let terminator = loop {
                match (&mut self.input).bytes().next().transpose()? {
                    None | Some(b'\n') => break None,
                    Some(b'\t') if self.separator == b' ' => break Some(b' '),
                    Some(byte) if byte == self.separator => break Some(byte),
                    Some(byte) => self.cell.push(byte),
                }
                ensure!(
                    self.cell.len() <= MAX_TEXT_BYTES,
                    "an id is longer than {MAX_TEXT_BYTES} bytes\n  help: pass --separator"
                );
            };
            self.is_finished = terminator.is_none();
            // Runs of spaces and a trailing delimiter do not produce a cell.
            if !trim_cell(&self.cell).is_empty() || terminator.is_some_and(|byte| byte != b' ') {
                return Ok(Some(Cell::from_text(match trim_cell(&self.cell) {
                    [b'"', inner @ .., b'"'] => inner,
                    cell => cell,
                })));
            }
        }
        Ok(None)
    }
}

/// Returns the index and a prefix of each of the first `max_count` lines that hold data.
fn list_data_lines(path: &Path, max_count: usize) -> Result<Vec<(usize, Vec<u8>)>> {
    let mut input = BufReader::new(files::open_text(path)?);
    let mut lines = Vec::new();
    for line_index in 0.. {
        let mut prefix = Vec::new();
        (&mut input).take(PREFIX_BYTES).read_until(b'\n', &mut prefix)?;
        if prefix.is_empty() || lines.len() == max_count {
            break;
        }
        if !prefix.ends_with(b"\n") {
            input.skip_until(b'\n')?;
        }
        if !prefix.trim_ascii().is_empty() && !dialect::is_comment(&prefix) {
            lines.push((line_index, prefix));
        }
    }
    Ok(lines)
}

/// Returns `None` unless `reader` contains 0, 1, 2 and so on, the default column names of pandas.
/// Otherwise returns whether an unnamed index column precedes them.
fn parse_numbered_header(mut reader: RowReader) -> Result<Option<bool>> {
    let mut has_index = false;
    let mut expected = 0;
    while let Some(cell) = reader.read_cell()? {
        match cell {
            Cell::Missing if expected == 0 && !has_index => has_index = true,
            Cell::Integer(number) if number == expected => expected += 1,
            _ => return Ok(None),
        }
    }
    Ok(Some(has_index))
}

fn open_rows(path: &Path, separator: Option<u8>) -> Result<[RowReader; 2]> {
    let lines = list_data_lines(path, 4)?;
    let first = lines.first().map_or(&[][..], |(_, prefix)| prefix);
    let separator = separator
        .or_else(|| dialect::SEPARATORS.into_iter().find(|separator| first.contains(separator)))
        .unwrap_or(b' ');
    let open = |line: usize| RowReader::open(path, lines[line].0, separator);
    let has_names = first
        .split(|&byte| byte == separator)
        .all(|cell| names::is_known_column_name(cell.trim_ascii()));
    if lines.len() == 2 && !has_names {
        return Ok([open(0)?, open(1)?]);
    }
    if lines.len() == 3
        && let Some(has_index) = parse_numbered_header(open(0)?)?
    {
        let mut rows = [open(1)?, open(2)?];
        for row in rows.iter_mut().filter(|_| has_index) {
            row.read_cell()?;
        }
        return Ok(rows);
    }
    bail!(
        "--edge-layout columns needs exactly two rows, the sources and the destinations\n  help: omit --edge-layout for a table with one row per edge"
    )
}

fn read_block(rows: &mut [RowReader; 2]) -> Result<CellBuffer> {
    let [sources, destinations] = rows;
    let mut cells = CellBuffer::default();
    for _ in 0..BLOCK_EDGES {
        match (sources.read_cell()?, destinations.read_cell()?) {
            (Some(source), Some(destination)) => {
                cells.push(source);
                cells.push(destination);
            }
            (None, None) => break,
            _ => bail!("the row of sources and the row of destinations differ in length"),
        }
    }
    Ok(cells)
}

fn build_block(cells: &CellBuffer, selection: &ColumnSelection, location: SourceLocation) -> Block {
    let mut block = Block::new(selection, cells.len() / 2, location);
    for edge in 0..block.row_count() {
        for column in &selection.cells {
            block.cells.push(cells.get(2 * edge + column));
        }
    }
    block
}

/// Opens the file as a table of two columns. Only [`ColumnSelection::cells`] can be read from it.
pub fn open_transposed(path: &Path, separator: Option<u8>) -> Result<Table> {
    let file = path.display().to_string();
    let mut rows = open_rows(path, separator).context(file.clone())?;
    let fields = vec![Field { name: String::new(), kind: ColumnKind::Other }; 2];
    let mut table = Table::new(file.clone(), fields, move |selection| {
        let mut edge_count = 0;
        Ok(Box::new(std::iter::from_fn(move || match read_block(&mut rows) {
            Ok(cells) if cells.is_empty() => None,
            Ok(cells) => {
                let location =
                    SourceLocation::Rows { file: file.clone(), unit: "edge", first: edge_count };
                edge_count += cells.len() / 2;
                let selection = selection.clone();
                Some(Box::new(move || Ok(build_block(&cells, &selection, location))) as DecodeJob)
            }
            Err(error) => Some(build_failing_job(error.context(file.clone()))),
        })))
    });
    table.is_text = true;
    Ok(table)
}
