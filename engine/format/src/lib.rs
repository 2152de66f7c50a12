//! BPB's dataset format: manifests, array files, and reading, verifying and publishing datasets.
//!
//! `docs/format.md` specifies the format.

mod array;
mod atomic_write;
mod dataset;
mod file;
mod manifest;
mod source;
mod writer;

pub use array::{ArrayId, Table};
pub use atomic_write::{remove_temporary_files, write_atomically};
pub use dataset::Dataset;
pub use file::{BLOCK_BYTES, FileReader, FileRecord, FileWriter};
pub use manifest::Manifest;
pub use source::ArraySource;
pub use writer::{ArrayWriter, DatasetWriter};

/// The version of the on-disk format that this release reads and writes.
pub const FORMAT_VERSION: u32 = 1;
