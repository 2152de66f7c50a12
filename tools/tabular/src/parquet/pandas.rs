//! The index that pandas describes in a Parquet file's metadata.

use anyhow::{Context, Result};
use parquet::file::metadata::FileMetaData;
use serde::Deserialize;
use serde_json::Value;

use crate::names;

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    index_columns: Vec<IndexLevel>,
}

/// One level of a pandas index.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum IndexLevel {
    /// The name of the stored column that holds the level.
    Stored(String),
    /// A level whose values are computed from a range.
    Range(RangeIndex),
}

/// An index that has no stored column.
#[derive(Clone, Deserialize)]
pub struct RangeIndex {
    #[serde(default)]
    name: Value,
    start: i64,
    stop: i64,
    step: i64,
}

impl RangeIndex {
    /// Returns the index's name, or the name that pandas gives an unnamed level.
    pub fn get_name(&self) -> String {
        self.name.as_str().map_or_else(|| format!("{}0__", names::INDEX_PREFIX), String::from)
    }

    /// Returns the index's value at `row`.
    pub fn get_value(&self, row: usize) -> i128 {
        i128::from(self.start) + i128::from(self.step) * row as i128
    }

    /// Whether it holds more than row numbers for a file of `row_count` rows. A range of another
    /// length was copied from the frame that the rows were selected from; pandas ignores it too.
    pub fn is_informative(&self, row_count: usize) -> bool {
        let is_before_stop = |row| {
            (i128::from(self.stop) - self.get_value(row)).signum() == i128::from(self.step.signum())
        };
        let is_default = !self.name.is_string() && self.start == 0 && self.step == 1;
        !is_default && is_before_stop(row_count - 1) && !is_before_stop(row_count)
    }
}

/// Returns the index's levels, or none for a file that pandas did not write.
pub fn read_index_levels(metadata: &FileMetaData) -> Result<Vec<IndexLevel>> {
    let entry =
        metadata.key_value_metadata().into_iter().flatten().find(|entry| entry.key == "pandas");
    let Some(json) = entry.and_then(|entry| entry.value.as_deref()) else { return Ok(Vec::new()) };
    // Python's encoder writes NaN in `DataFrame.attrs` as a bare word, which JSON does not have.
    let parsed = serde_json::from_str::<Metadata>(json)
        .or_else(|_| serde_json::from_str(&json.replace("NaN", "null")));
    Ok(parsed.context("the pandas metadata is invalid")?.index_columns)
}
