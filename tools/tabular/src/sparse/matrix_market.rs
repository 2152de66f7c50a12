//! The reader for Matrix Market (`.mtx`) files.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::{Entry, EntryVisitor, SparseMatrix, check_coordinates};
use crate::cell::Cell;
use crate::files;
use crate::table::ColumnSelection;
use crate::text::open_space_delimited;

const MAX_LINE_BYTES: u64 = 1 << 20;

/// Parses the header of the Matrix Market file at `path`. The entries are read on demand.
pub fn open(path: &Path) -> Result<SparseMatrix> {
    let name = path.display().to_string();
    let mut reader = BufReader::new(files::open_text(path)?);
    let mut line_count = 0;
    let mut read_tokens = || {
        let mut line = Vec::new();
        ensure!(
            reader
                .by_ref()
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut line)
                .context(name.clone())?
                > 0,
            "{name}: the file ends before its size line"
        );
        line_count += 1;
        Ok(Vec::from_iter(String::from_utf8_lossy(&line).split_whitespace().map(str::to_lowercase)))
    };
    let banner = read_tokens()?;
    let ["%%matrixmarket", "matrix", format, field, symmetry] =
        Vec::from_iter(banner.iter().map(String::as_str))[..]
    else {
        bail!(
            "{name}, line 1: expected the banner \"%%MatrixMarket matrix FORMAT FIELD SYMMETRY\""
        );
    };
    let is_dense = format == "array";
    let has_values = field != "pattern";
    // The factor that converts an off-diagonal entry to the entry at the transposed position.
    let mirror_sign = match (format, field, symmetry) {
        ("coordinate", "pattern", _)
        | ("coordinate" | "array", "real" | "double" | "integer", _) => match symmetry {
            "general" => None,
            "symmetric" => Some(1.0),
            "skew-symmetric" => Some(-1.0),
            _ => bail!("{name}, line 1: symmetry {symmetry:?} is not supported"),
        },
        _ => {
            bail!("{name}, line 1: format {format:?} with field {field:?} is not supported")
        }
    };
    let sizes = loop {
        let tokens = read_tokens()?;
        if tokens.first().is_some_and(|token| !token.starts_with('%')) {
            break tokens
                .iter()
                .map(|token| token.parse().ok())
                .collect::<Option<Vec<usize>>>()
                .unwrap_or_default();
        }
    };
    let (shape, declared_count) = match (&sizes[..], is_dense) {
        (&[rows, columns], true) => ([rows, columns], None),
        (&[rows, columns, entries], false) => ([rows, columns], Some(entries)),
        _ => bail!(
            "{name}, line {line_count}: invalid size line: expected the numbers of rows, columns and (unless dense) entries"
        ),
    };
    ensure!(
        mirror_sign.is_none() || shape[0] == shape[1],
        "{name}, line {line_count}: a symmetric matrix must be square"
    );

    let index_column_count = if is_dense { 0 } else { 2 };
    let mut table = open_space_delimited(
        name.clone(),
        Box::new(reader),
        line_count + 1,
        index_column_count + usize::from(has_values),
    );
    let selection = ColumnSelection {
        cells: (0..index_column_count).collect(),
        numbers: Vec::from_iter(has_values.then_some(index_column_count)),
        labels: Vec::new(),
    };
    let stream = move |visit: EntryVisitor<'_>, is_exact: bool| {
        table.is_exact = is_exact;
        // A dense matrix is column-major, and stores only its lower triangle if it has a symmetry.
        let first_row = move |column: usize| {
            mirror_sign.map_or(0, |sign: f32| column + usize::from(sign < 0.0))
        };
        let mut dense_coordinates = (0..shape[1]).flat_map(move |column| {
            (first_row(column)..shape[0]).map(move |row| [row as u32, column as u32])
        });
        let name = table.name.clone();
        let mut entry_count = 0;
        table.read_blocks(selection, Ok, |block| {
            let mut entries = Vec::new();
            for (index, line) in block.iter().enumerate() {
                let coordinates = match (!is_dense).then(|| (line.cell(0), line.cell(1))) {
                    None => dense_coordinates.next(),
                    Some((Cell::Integer(row @ 1..), Cell::Integer(column @ 1..))) => {
                        check_coordinates(row - 1, column - 1, shape)
                    }
                    Some(_) => None,
                };
                let [row, column] = coordinates.with_context(|| {
                    format!(
                        "{}: the entry is outside the shape {shape:?} (indices start at 1)",
                        line.describe_location()
                    )
                })?;
                let value = block.numbers.get(index).copied().unwrap_or(1.0);
                if !is_dense || value != 0.0 {
                    entries.push(Entry { row, column, value });
                    entries.extend(mirror_sign.filter(|_| row != column).map(|sign| Entry {
                        row: column,
                        column: row,
                        value: sign * value,
                    }));
                }
            }
            entry_count += block.row_count();
            visit(&entries)
        })?;
        let is_complete = declared_count.map_or_else(
            || dense_coordinates.next().is_none(),
            |declared_count| declared_count == entry_count,
        );
        ensure!(
            is_complete,
            "{name}: the file has {entry_count} entries, which does not match its size line"
        );
        Ok(())
    };
    Ok(SparseMatrix {
        name,
        row_count: shape[0],
        column_count: shape[1],
        first_index: 1,
        stream: Box::new(stream),
    })
}
