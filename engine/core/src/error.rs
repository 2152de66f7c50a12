//! The error type of the engine's crates.

use std::io;
use std::path::{Path, PathBuf};

use bpb_wire::StoreId;

use crate::TransportError;

/// A result whose error defaults to the engine's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An engine error. Each message is self-contained: it names the file, store or value concerned.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An I/O operation on a file or directory failed.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file or directory.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },

    /// A dataset file failed a checksum or a consistency check.
    #[error(
        "{} is damaged: {reason}\n  help: restore it from a good copy, or ingest the graph again",
        path.display()
    )]
    Damaged {
        /// The corrupt file.
        path: PathBuf,
        /// The check that failed.
        reason: String,
    },

    /// A file or directory is not of the expected kind, or cannot be used for its purpose.
    #[error("{}: {reason}", path.display())]
    InvalidPath {
        /// The file or directory.
        path: PathBuf,
        /// Why it cannot be used.
        reason: String,
    },

    /// An argument or a request is invalid. The string is the complete message.
    #[error("{0}")]
    BadRequest(String),

    /// The operating system could not allocate memory.
    #[error("cannot allocate {bytes} bytes of memory: {cause}")]
    Memory {
        /// The size of the allocation.
        bytes: usize,
        /// The operating system's error.
        cause: io::Error,
    },

    /// A reservation would exceed the memory budget.
    #[error(
        "at least {}MiB of memory is needed, and the budget is {}MiB\n  help: raise --dram, or lower the batch size, the fanouts or --threads",
        needed.div_ceil(1 << 20),
        budget >> 20
    )]
    OverBudget {
        /// The smallest budget that would have sufficed, in bytes.
        needed: u64,
        /// The budget, in bytes.
        budget: u64,
        /// The part of `needed` that batches and connections had reserved at that moment.
        transient_bytes: u64,
    },

    /// The subgraph of a single seed exceeds the memory limit of a step.
    #[error(
        "node {seed} alone needs {}KiB in a step, and the limit is {}KiB\n  help: raise --batch-memory, or lower the fanouts",
        needed.div_ceil(1 << 10),
        limit >> 10
    )]
    SeedTooLarge {
        /// The id of the seed, formatted for the user.
        seed: String,
        /// The estimated memory of the step, in bytes.
        needed: u64,
        /// The limit, in bytes.
        limit: u64,
    },

    /// A batch exceeds the limit on device memory.
    #[error("a batch needs {needed} bytes of device memory, and the limit is {limit}")]
    OverDeviceLimit {
        /// The device memory that the batch needs, in bytes.
        needed: u64,
        /// The limit, in bytes.
        limit: u64,
    },

    /// Communication with a store failed.
    #[error("{store} at {address}: {cause}")]
    Store {
        /// The store.
        store: StoreId,
        /// Its `HOST:PORT`.
        address: String,
        /// The failure on the connection.
        cause: TransportError,
    },

    /// Communication with another rank failed.
    #[error("rank {rank} at {address}: {cause}")]
    Rank {
        /// The other rank.
        rank: usize,
        /// Its `HOST:PORT`.
        address: String,
        /// The failure on the connection.
        cause: TransportError,
    },

    /// A system call that concerns no particular file failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// A verb phrase that describes the operation.
        action: String,
        /// The operating system's error.
        cause: io::Error,
    },
}

impl Error {
    /// Creates an [`Error::Damaged`].
    pub fn damaged(path: &Path, reason: impl Into<String>) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.into() }
    }

    /// Creates an [`Error::InvalidPath`].
    pub fn invalid_path(path: &Path, reason: impl Into<String>) -> Self {
        Self::InvalidPath { path: path.to_owned(), reason: reason.into() }
    }

    /// Returns a `map_err` adapter that creates an [`Error::System`]. `action` follows "cannot".
    pub fn system<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        |cause| Self::System { action: action.into(), cause: cause.into() }
    }
}

/// Adds a path to the I/O error of a result.
pub trait PathContext<T> {
    /// Converts the error to an [`Error::File`] that names `path`.
    fn with_path(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> PathContext<T> for Result<T, E> {
    fn with_path(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::File { path: path.to_owned(), cause: cause.into() })
    }
}

/// Fails with [`Error::BadRequest`] and the text of `get_message` unless `condition` is true.
#[inline]
pub fn require(condition: bool, get_message: impl FnOnce() -> String) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::BadRequest(get_message())) }
}
