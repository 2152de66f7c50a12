//! Writes a table of ids and values as CSV, Parquet or npy.

mod csv;
mod npy;
mod parquet;

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

/// The file format of a table that is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// CSV with a header row.
    Csv,
    /// Apache Parquet.
    Parquet,
    /// A NumPy array, which holds one field. The ids are written to a second file.
    Npy,
}

impl Format {
    /// Returns the format that the extension of `path` names, ignoring case.
    pub fn from_path(path: &Path) -> Result<Self> {
        Ok(
            match path
                .extension()
                .map(|extension| extension.to_ascii_lowercase())
                .as_ref()
                .and_then(|extension| extension.to_str())
            {
                Some("csv") => Self::Csv,
                Some("parquet") => Self::Parquet,
                Some("npy") => Self::Npy,
                _ => bail!("{}: the file name must end in .csv, .parquet or .npy", path.display()),
            },
        )
    }

    /// Returns the files that a table at `path` writes.
    pub fn list_outputs(self, path: &Path) -> Vec<PathBuf> {
        [path.into()].into_iter().chain((self == Self::Npy).then(|| get_ids_path(path))).collect()
    }
}

/// Returns the path of the file that holds the ids of the npy file `path`.
fn get_ids_path(path: &Path) -> PathBuf {
    path.with_extension("ids.npy")
}

/// The data type of a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldType {
    /// A signed 64-bit integer.
    Integer,
    /// An unsigned 64-bit integer. Only ids can exceed 2⁶³.
    Unsigned,
    /// A string. Only npy uses the maximum length, which is in characters.
    Text(usize),
    /// The given number of `f32` values per row.
    Floats(usize),
}

/// A named value that is written for every row.
pub struct Field {
    /// The column name, or the prefix of the column names if the field has several.
    pub name: String,
    /// The data type.
    pub kind: FieldType,
    /// The name of each component of a float vector. It is empty if they have no names.
    pub component_names: Vec<String>,
}

impl Field {
    /// Creates a field whose components have no names.
    pub fn new(name: &str, kind: FieldType) -> Self {
        Self { name: name.into(), kind, component_names: Vec::new() }
    }

    /// Returns one column name for each component of the field.
    fn list_column_names(&self) -> Vec<String> {
        match self.kind {
            FieldType::Floats(width) if width > 1 || !self.component_names.is_empty() => {
                let get_component_name = |index: usize| {
                    self.component_names.get(index).cloned().unwrap_or_else(|| index.to_string())
                };
                (0..width)
                    .map(|index| format!("{}_{}", self.name, get_component_name(index)))
                    .collect()
            }
            _ => vec![self.name.clone()],
        }
    }
}

/// The values of one field for consecutive rows.
pub enum FieldValues {
    /// One signed or unsigned integer per row.
    Integers(Vec<i128>),
    /// One string per row.
    Texts(Vec<String>),
    /// A row-major matrix with the field's width.
    Floats(Vec<f32>),
}

/// Writes rows in one file format.
trait Encoder {
    /// Appends `row_count` rows. `values` has one entry per field, starting with the ids.
    fn write_rows(&mut self, row_count: usize, values: Vec<FieldValues>) -> Result<()>;

    /// Flushes the buffered rows and completes the file.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// Writes a table to temporary files, which are renamed only when they are complete.
pub struct TableWriter {
    files: Vec<(NamedTempFile, PathBuf)>,
    encoder: Box<dyn Encoder>,
}

/// Creates a temporary file in the directory of `path`.
fn create_partial_file(path: &Path) -> Result<NamedTempFile> {
    let directory =
        std::path::absolute(path).with_context(|| path.display().to_string())?.with_file_name("");
    tempfile::Builder::new()
        .prefix(".bpb-partial")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(&directory)
        .with_context(|| directory.display().to_string())
}

impl TableWriter {
    /// Starts a table of `row_count` rows at `path`, whose extension selects the format. The first
    /// of `fields` holds the ids. An npy table has exactly one other field.
    pub fn create(path: &Path, fields: &[Field], row_count: usize) -> Result<Self> {
        let format = Format::from_path(path)?;
        let mut files = Vec::new();
        let mut create_file = |path: PathBuf| -> Result<File> {
            let file = create_partial_file(&path)?;
            let handle = file.as_file().try_clone().with_context(|| path.display().to_string());
            files.push((file, path));
            handle
        };
        let file = create_file(path.into())?;
        let encoder: Box<dyn Encoder> = match format {
            Format::Csv => Box::new(csv::CsvEncoder::new(file, fields)?),
            Format::Parquet => Box::new(parquet::ParquetEncoder::new(file, fields)?),
            Format::Npy => {
                let id_file = create_file(get_ids_path(path))?;
                Box::new(npy::NpyEncoder::new([id_file, file], fields, row_count)?)
            }
        };
        Ok(Self { files, encoder })
    }

    /// Returns the directory that the table is written to.
    pub fn get_directory(&self) -> &Path {
        self.files[0].0.path().parent().expect("the path is absolute")
    }

    /// Appends `row_count` rows. `values` has one entry per field.
    pub fn write_rows(&mut self, row_count: usize, values: Vec<FieldValues>) -> Result<()> {
        self.encoder
            .write_rows(row_count, values)
            .with_context(|| format!("cannot write {}", self.files[0].1.display()))
    }

    /// Syncs the files, renames them to their final paths, and returns those paths.
    pub fn finish(self) -> Result<Vec<PathBuf>> {
        self.encoder
            .finish()
            .with_context(|| format!("cannot write {}", self.files[0].1.display()))?;
        let mut paths = Vec::new();
        for (file, path) in self.files {
            let describe_path = || path.display().to_string();
            file.as_file().sync_all().with_context(describe_path)?;
            file.persist(&path).map_err(|failure| failure.error).with_context(describe_path)?;
            paths.push(path);
        }
        Ok(paths)
    }
}
