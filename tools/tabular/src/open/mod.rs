//! Opens a file of any supported format as a table.

mod partitions;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::files::{self, Format, hive};
use crate::npy::NpyArray;
use crate::parquet;
use crate::table::Table;
use crate::text::{self, TextOptions};

/// Opens `path` as a table, or returns `None` if it has no rows. `is_id` helps to distinguish a
/// data row from a header.
pub fn open_table(
    path: &Path,
    options: &TextOptions,
    is_id: &dyn Fn(&[u8]) -> bool,
) -> Result<Option<Table>> {
    let partitions = hive::list_partitions(path);
    // Messages name the file without the marker of the table's root.
    let path = &PathBuf::from_iter(path.components());
    let table = match files::detect_format(path)? {
        Format::Text => text::open(path, options, is_id)?,
        Format::Parquet => parquet::open(path, options.label_separator)?,
        Format::Npy => return Ok(Some(NpyArray::open(path)?.into_table("row"))),
        Format::Npz | Format::MatrixMarket => {
            bail!("{}: expected a table, found an npz or Matrix Market file", path.display())
        }
    };
    Ok(table.map(|table| partitions::append_partition_columns(table, partitions)))
}
