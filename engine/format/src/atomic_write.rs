//! Replacing a file so that a crash never leaves part of it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bpb_core::{PathContext, Result};

/// The prefix of the names of files that are being written.
pub(crate) const TEMPORARY_PREFIX: &str = ".bpb-temporary";

/// Flushes the file or directory at `path` to disk.
pub(crate) fn sync_path(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).with_path(path)
}

/// Replaces the file at `path` with `contents`. A crash leaves either the old or the new contents.
pub fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    let path = &std::path::absolute(path).with_path(path)?;
    let directory = path.parent().unwrap_or(path);
    let mut file = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(directory)
        .with_path(directory)?;
    file.write_all(contents).and_then(|()| file.as_file().sync_all()).with_path(path)?;
    file.persist(path).with_path(path)?;
    sync_path(directory)
}

/// Removes the files that an interrupted [`write_atomically`] left in `directory`. No other process
/// may be writing there.
pub fn remove_temporary_files(directory: &Path) -> Result<()> {
    for entry in fs::read_dir(directory).with_path(directory)? {
        let entry = entry.with_path(directory)?;
        if entry.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX)
            && entry.path().is_file()
        {
            fs::remove_file(entry.path()).with_path(&entry.path())?;
        }
    }
    Ok(())
}
