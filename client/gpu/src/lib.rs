//! Builds batches on a GPU: sampling, relabeling, cache lookup and gathering all run on the device,
//! and produce exactly the engine's batches. The crate links neither libtorch nor CUDA, whose
//! driver it loads at run time, and an emulator runs the same kernels on the CPU.
//!
//! A [`WorkloadProfiler`] sizes the buffers, a [`GraphCache`] holds the rows and adjacency lists,
//! and a [`DeviceLoader`] turns a plan's steps into [`DeviceBatch`]es.

mod cache;
mod capacity;
mod counts;
mod estimator;
mod gather;
mod loader;
mod profiler;
pub mod runtime;
mod sampler;
mod subgraph;

pub use cache::{CacheOptions, GraphCache, RowColumn, Rows};
pub use capacity::Capacity;
pub use counts::Counts;
pub use estimator::CostEstimator;
pub use gather::Format;
pub use loader::{DeviceBatch, DeviceLoader, LoaderConfig, LoaderStats};
pub use profiler::WorkloadProfiler;
pub use subgraph::Subgraph;

/// The kernels of this crate.
pub static PROGRAM: runtime::Program = runtime::Program {
    sources: &[
        include_str!("../kernels/sampling.h"),
        include_str!("../kernels/sample.cpp"),
        include_str!("../kernels/estimate.cpp"),
        include_str!("../kernels/rows.cpp"),
    ],
};
