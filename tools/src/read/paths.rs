//! Expands input paths to files, without the datasets that lie among them.

use std::path::PathBuf;

use anyhow::Result;
use bpb_tabular::files::FileListing;

use crate::output_directory::is_dataset_entry;

/// Returns the files that the files, globs and directories in `input_paths` expand to.
pub fn list_parts(input_paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    Ok(FileListing::new(input_paths, is_dataset_entry)?.parts)
}

/// Like [`list_parts`], and also prints a warning for each skipped entry that may hold rows.
pub fn expand_paths(input_paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let listing = FileListing::new(input_paths, is_dataset_entry)?;
    listing.warn_about_skipped();
    Ok(listing.parts)
}
