//! Implements the `bpb` command: ingestion, synthetic data, inspection, verification, cluster
//! setup, capacity planning and benchmarks.
//!
//! `input` defines a graph as ingestion takes it, [`read`] builds one from files, and [`ingest`]
//! partitions it and writes the dataset. [`cli`] converts flags to each command's plain options.

pub mod bench;
pub mod cli;
pub mod cluster;
pub mod generate;
pub mod ingest;
mod input;
pub mod inspect;
mod output_directory;
mod partition;
pub mod plan;
pub mod policies;
pub mod read;
mod spill;
pub mod verify;
