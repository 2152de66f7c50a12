//! Reads and writes tables and arrays: delimited text, Parquet, npy, npz and sparse matrices.
//!
//! [`open_table`] detects a file's format and returns a [`table::Table`], whose rows are decoded in
//! parallel and delivered in order. [`files`] expands globs and partitioned directories into parts,
//! [`keys`] detects id columns, and [`write`](mod@write) writes CSV, Parquet and npy files.
//!
//! Errors name the file and the row or line, and suggest the `bpb` flag that resolves them.

pub mod cell;
pub mod files;
pub mod keys;
pub mod names;
pub mod npy;
pub mod npz;
mod number;
mod open;
pub mod parallel;
mod parquet;
pub mod progress;
pub mod sparse;
pub mod table;
mod text;
pub mod time;
pub mod write;

pub use number::DecimalSeparator;
pub use open::open_table;
pub use text::{TextOptions, open_transposed, parse_separator};
