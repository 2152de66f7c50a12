//! The extension module `bpb_gnn._native`. It links neither libtorch nor NumPy, so one wheel
//! supports every version of both.

mod array;
mod attributes;
mod call;
mod device;
mod dlpack;
mod fork;
mod graph;
mod ids;
mod input_ids;
mod keywords;
mod loader;
mod seed_arguments;
mod times;

use std::ffi::OsString;

// This empty crate is a dependency only for the features that it enables.
use bpb_features as _;
use pyo3::prelude::*;

/// Runs `bpb`, and returns its exit status.
#[pyfunction]
fn bpb(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| bpb_tools::cli::main(&arguments))
}

/// Runs `bpb-store`, and returns its exit status.
#[pyfunction]
fn bpb_store(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| bpb_engine::server::main(&arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::device::is_cuda_available;
    #[pymodule_export]
    use super::fork::before_fork;
    #[pymodule_export]
    use super::graph::Graph;
    #[pymodule_export]
    use super::loader::{Epoch, Loader, read_environment_rank};
    #[pymodule_export]
    use super::{bpb, bpb_store};
}
