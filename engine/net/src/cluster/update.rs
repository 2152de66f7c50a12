//! Writes a cluster's files so that a failure, such as a full disk, changes none of them.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bpb_core::{PathContext, Result};
use tempfile::NamedTempFile;

pub(super) const TEMPORARY_PREFIX: &str = ".bpb-temporary";

/// Files that are written and synced under temporary names. Dropping it removes them.
#[derive(Default)]
pub(super) struct StagedFiles(Vec<(NamedTempFile, PathBuf)>);

impl StagedFiles {
    /// Stages `contents` for `path`. An existing file keeps its permissions, and a new one gets
    /// `mode`.
    pub fn stage_file(&mut self, path: &Path, contents: &str, mode: u32) -> Result<()> {
        let path = std::path::absolute(path).with_path(path)?;
        let mut file = tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(path.parent().unwrap_or(&path))
            .with_path(&path)?;
        let handle = file.as_file_mut();
        if let Ok(existing) = fs::metadata(&path) {
            handle.set_permissions(existing.permissions()).with_path(&path)?;
        }
        handle.write_all(contents.as_bytes()).and_then(|()| handle.sync_all()).with_path(&path)?;
        self.0.push((file, path));
        Ok(())
    }

    /// Renames the files in the order in which they were staged. Each is durable before the next.
    pub fn commit(self) -> Result<()> {
        for (file, path) in self.0 {
            file.persist(&path).with_path(&path)?;
            let directory = path.parent().unwrap_or(&path);
            File::open(directory).and_then(|handle| handle.sync_all()).with_path(directory)?;
        }
        Ok(())
    }
}
