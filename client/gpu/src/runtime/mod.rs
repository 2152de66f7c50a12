//! Devices, streams, memory and kernels, on CUDA or on a CPU emulator with the same interface.

mod backend;
mod compiler;
mod counters;
mod cuda;
mod device;
mod emulator;
mod host_pinning;
mod kernel;
mod memory;
mod stream;

pub use compiler::compile_cubin;
pub use counters::Counters;
pub use device::{Compilation, Device};
pub use kernel::{Address, HostLaunch, Kernel, Program};
pub use memory::{Buffer, Layout, MemoryPool, PinnedBuffer, PooledBuffer};
pub use stream::{CapturedGraph, Event, MAX_SCAN_THREADS, Stream};
