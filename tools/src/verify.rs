//! Implements `bpb verify`, which reads and checks every byte of a dataset.

use std::path::Path;

use anyhow::{Result, bail};
use bpb_format::Dataset;
use bpb_tabular::progress::Progress;
use bytesize::ByteSize;

const MAX_LISTED_ERRORS: usize = 20;

/// Verifies the dataset in `dataset_directory` and returns a one-line summary. On failure, the
/// error names up to `MAX_LISTED_ERRORS` corrupt files.
pub fn verify_dataset(dataset_directory: &Path) -> Result<String> {
    let dataset = Dataset::open(dataset_directory)?;
    let partition_count = dataset.schema().partition_count;
    let bytes = dataset.manifest().total_bytes();
    let progress = Progress::new("verifying", bytes);
    let errors = dataset.verify_arrays(|bytes| progress.advance(bytes));
    if !errors.is_empty() {
        let messages =
            Vec::from_iter(errors.iter().take(MAX_LISTED_ERRORS).map(ToString::to_string));
        bail!(
            "{}\nbad files in {}: {}",
            messages.join("\n"),
            dataset_directory.display(),
            errors.len()
        );
    }
    Ok(format!(
        "{}: ok, {} in {partition_count} partitions",
        dataset_directory.display(),
        ByteSize(bytes)
    ))
}
