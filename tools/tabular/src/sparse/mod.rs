//! Sparse matrices, read as a stream of entries.

mod matrix_market;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::{Pod, Zeroable};

use crate::files::{self, Format};
use crate::npy::NpyArray;
use crate::npz::{NpzArchive, ScratchSpace};
use crate::parallel::split_range;

const BLOCK_ENTRIES: usize = 1 << 16;

/// One stored entry of a sparse matrix.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    /// The zero-based row index.
    pub row: u32,
    /// The zero-based column index.
    pub column: u32,
    /// The stored value, which may be zero.
    pub value: f32,
}

/// A callback that receives the entries of a matrix in chunks.
type EntryVisitor<'a> = &'a mut (dyn FnMut(&[Entry]) -> Result<()> + Send);
/// Passes every entry, bounds-checked, to the visitor. If the `bool` argument is set, it fails on
/// an integer that `f32` would round.
type EntryStream = Box<dyn FnOnce(EntryVisitor<'_>, bool) -> Result<()> + Send>;

/// A sparse matrix whose entries can be read once.
pub struct SparseMatrix {
    /// The name used in error messages.
    pub name: String,
    /// The number of rows.
    pub row_count: usize,
    /// The number of columns.
    pub column_count: usize,
    /// The index of the first row in the file's convention: 0 or 1.
    pub first_index: u64,
    /// The function that reads the entries.
    stream: EntryStream,
}

/// Returns `[row, column]` if that position is within `shape`.
fn check_coordinates(row: u64, column: u64, shape: [usize; 2]) -> Option<[u32; 2]> {
    (row < shape[0] as u64 && column < shape[1] as u64).then_some([row as u32, column as u32])
}

impl SparseMatrix {
    /// Opens a SciPy npz file or a Matrix Market file.
    pub fn open(path: &Path, scratch: ScratchSpace<'_>) -> Result<Self> {
        match files::detect_format(path)? {
            Format::Npz => {
                let mut npz = NpzArchive::open(path, scratch)?;
                let matrix = Self::from_npz(&mut npz, "")?;
                for member in npz.list_unread_members() {
                    eprintln!(
                        "warning: {}[{member}] is not read: it is not part of the sparse matrix",
                        npz.name
                    );
                }
                Ok(matrix)
            }
            _ => matrix_market::open(path),
        }
    }

    /// Opens the members that `scipy.sparse.save_npz` writes, whose keys start with `prefix`. The
    /// format defaults to CSR.
    pub fn from_npz(npz: &mut NpzArchive<'_>, prefix: &str) -> Result<Self> {
        let name = npz.name.clone();
        let key = |part: &str| format!("{prefix}{part}");
        if !npz.contains_key(&key("shape")) {
            return Err(npz.build_missing_member_error("SciPy sparse matrix"));
        }
        let format = npz.read_strings(&key("format")).and_then(|mut names| names.pop());
        ensure!(
            format.is_some() || !npz.contains_key(&key("format")),
            "{name}: the sparse matrix's \"format\" member is not a string"
        );
        let shape = npz.open_array(&key("shape"))?;
        ensure!(shape.shape == [2], "{}: a sparse matrix must have two dimensions", shape.name);
        let shape = shape.read_indices(0..2).map(|shape| [shape[0] as usize, shape[1] as usize])?;
        let mut values = npz.open_array(&key("data"))?;
        let (major, minor, is_column_major) = match format.as_deref().unwrap_or("csr") {
            "coo" => (
                MajorIndex::Explicit(npz.open_array(&key("row"))?),
                npz.open_array(&key("col"))?,
                false,
            ),
            format @ ("csr" | "csc") => {
                let is_column_major = format == "csc";
                let major = MajorIndex::from_indptr(
                    npz.open_array(&key("indptr"))?,
                    shape[usize::from(is_column_major)],
                    values.row_count(),
                )?;
                (major, npz.open_array(&key("indices"))?, is_column_major)
            }
            other => {
                bail!(
                    "{name}: sparse format {other:?} is not supported\n  help: save the matrix as CSR, CSC or COO"
                )
            }
        };
        let has_entry_count = |array: &NpyArray| array.shape == [values.row_count()];
        ensure!(
            has_entry_count(&values)
                && has_entry_count(&minor)
                && !matches!(&major, MajorIndex::Explicit(rows) if !has_entry_count(rows)),
            "{name}: the data and index arrays differ in length"
        );

        let stream = move |visit: EntryVisitor<'_>, is_exact: bool| {
            let mut major = major;
            values.is_exact = is_exact;
            for chunk in split_range(0..values.row_count(), BLOCK_ENTRIES) {
                let majors = major.read(chunk.clone())?;
                let minors = minor.read_indices(chunk.clone())?;
                let entry = |(((index, major), minor), value)| {
                    let (row, column) =
                        if is_column_major { (minor, major) } else { (major, minor) };
                    let describe_error = || {
                        format!(
                            "{}, entry {index}: ({row}, {column}) is outside the shape {shape:?}",
                            values.name
                        )
                    };
                    check_coordinates(row, column, shape)
                        .map(|[row, column]| Entry { row, column, value })
                        .with_context(describe_error)
                };
                visit(
                    &chunk
                        .clone()
                        .zip(majors)
                        .zip(minors)
                        .zip(values.read_floats(chunk)?)
                        .map(entry)
                        .collect::<Result<Vec<_>>>()?,
                )?;
            }
            Ok(())
        };
        Ok(Self {
            name,
            row_count: shape[0],
            column_count: shape[1],
            first_index: 0,
            stream: Box::new(stream),
        })
    }

    /// Calls `visit` with each chunk of entries. With `is_exact`, an integer that `f32` would round
    /// fails.
    pub fn for_each_chunk(
        self,
        is_exact: bool,
        mut visit: impl FnMut(&[Entry]) -> Result<()> + Send,
    ) -> Result<()> {
        (self.stream)(&mut visit, is_exact)
    }
}

/// The major-axis index of each entry: explicit in COO, and compressed to offsets in CSR and CSC.
enum MajorIndex {
    Explicit(NpyArray),
    Compressed { offsets: Vec<u64>, current: usize },
}

impl MajorIndex {
    fn from_indptr(array: NpyArray, major_length: usize, entry_count: usize) -> Result<Self> {
        ensure!(
            array.shape == [major_length.saturating_add(1)],
            "{}: the length of indptr does not match the matrix's shape",
            array.name
        );
        let offsets = array.read_indices(0..array.row_count())?;
        ensure!(
            offsets[0] == 0 && offsets.is_sorted() && offsets[major_length] == entry_count as u64,
            "{}: the offsets must be non-decreasing from 0 to {entry_count}",
            array.name
        );
        Ok(Self::Compressed { offsets, current: 0 })
    }

    /// Returns the major index of each of `entries`. Ranges must be requested in ascending order.
    fn read(&mut self, entries: std::ops::Range<usize>) -> Result<Vec<u64>> {
        match self {
            Self::Explicit(array) => array.read_indices(entries),
            Self::Compressed { offsets, current } => Ok(Vec::from_iter(entries.map(|entry| {
                while offsets[*current + 1] <= entry as u64 {
                    *current += 1;
                }
                *current as u64
            }))),
        }
    }
}
