//! Error messages for the scratch files that inference and metrics spill to.

use std::path::Path;

/// Returns the context of an error on a scratch file in `directory`.
pub fn describe_spill_failure(directory: &Path) -> String {
    format!(
        "cannot write a scratch file in {} (--scratch selects another directory)",
        directory.display()
    )
}
