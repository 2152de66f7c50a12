//! Shared test support: runners for the built binaries, their parsed reports, small input graphs,
//! and clusters on the loopback interface.

mod cluster;
mod contents;
mod corrupt_dataset;
mod directory;
mod fault_proxy;
mod graph;
mod hetero_fixture;
mod process;
mod ranks;
pub mod reports;

use std::path::{Path, PathBuf};

pub use cluster::{TestCluster, find_free_addresses};
pub use contents::{DatasetContents, NodeContents, list_edges, read_contents};
pub use corrupt_dataset::CorruptDatasetBuilder;
pub use directory::{TestDirectory, list_files};
pub use fault_proxy::FaultProxy;
pub use graph::{Fixture, ReferenceGraph, write_npy, write_npy_bytes};
pub use hetero_fixture::{HeteroFixture, InputEdge};
pub use process::{Process, ProcessOutput, find_binary, run_binary, run_bpb, run_trainer};
pub use ranks::{start_ranks, start_ranks_with_environment, wait_for_all};

/// Returns the path of the public graph `name` in `BPB_TEST_DATA`, or else in `../shared/data`.
///
/// Panics if the graph is missing. A test that calls this function has the attribute
/// `#[cfg_attr(not(has_test_data), ignore = "needs BPB_TEST_DATA")]`.
#[track_caller]
pub fn get_test_data_path(name: &str) -> PathBuf {
    let path = Path::new(env!("BPB_TEST_DATA_DIRECTORY")).join(name);
    assert!(path.exists(), "the public graph {} is missing", path.display());
    path
}

/// Defines a test of another crate that calls [`get_test_data_path`]. The test is ignored if there
/// is no directory of public graphs, which only this crate's build script detects.
#[cfg(has_test_data)]
#[macro_export]
macro_rules! define_data_test {
    ($test:item) => {
        #[test]
        $test
    };
}

/// Defines an ignored test, because there is no directory of public graphs.
#[cfg(not(has_test_data))]
#[macro_export]
macro_rules! define_data_test {
    ($test:item) => {
        #[test]
        #[ignore = "needs BPB_TEST_DATA"]
        $test
    };
}

/// Returns the range in the variable `BPB_SEEDS`, such as `100..300`, or else `0..default_count`.
pub fn get_seed_range(default_count: u64) -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("BPB_SEEDS") else { return 0..default_count };
    let (first, end) = range.split_once("..").expect("BPB_SEEDS must have the form FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Returns whether `make test-gpu` runs the tests, which then fail without a GPU.
pub fn is_gpu_required() -> bool {
    std::env::var_os("BPB_TEST_GPU").is_some()
}
