//! The operations that CUDA and the emulator both implement, on raw handles.
#![allow(unsafe_code)]

use std::sync::Arc;

use bpb_engine::Result;

use super::kernel::KernelEntry;
use super::{Address, Program};

/// The alignment of every allocation and every array of a [`Layout`]. cuBLAS selects kernels by it.
pub(super) const ALIGNMENT: usize = 256;

/// A stream, event, graph or pool, as its backend identifies it.
pub(super) type Handle = usize;

/// Work that the emulator runs on the calling thread, at once or whenever a graph replays.
pub(super) type HostOperation = Arc<dyn Fn() + Send + Sync>;

/// The location of an allocation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MemoryKind {
    /// The device's own memory.
    Device,
    /// Host memory that kernels access at the same address.
    Pinned,
}

/// The primitive operations of a device.
///
/// The unsafe methods require addresses and handles that stay valid until their work is complete.
/// Methods that release a resource ignore errors, since they also run while the process exits.
pub(super) trait Backend: Send + Sync {
    fn get_free_bytes(&self) -> Result<u64>;
    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Address>;
    unsafe fn free(&self, kind: MemoryKind, address: Address, bytes: usize);

    fn create_pool(&self) -> Result<Handle>;
    unsafe fn destroy_pool(&self, pool: Handle);
    unsafe fn allocate_pooled(&self, pool: Handle, stream: Handle, bytes: usize)
    -> Result<Address>;
    unsafe fn free_pooled(&self, stream: Handle, address: Address, bytes: usize);

    fn create_stream(&self, is_high_priority: bool) -> Result<Handle>;
    unsafe fn destroy_stream(&self, stream: Handle);

    fn create_event(&self) -> Result<Handle>;
    unsafe fn destroy_event(&self, event: Handle);
    unsafe fn record_event(&self, stream: Handle, event: Handle) -> Result<()>;
    unsafe fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()>;
    unsafe fn is_event_complete(&self, event: Handle) -> Result<bool>;

    fn load_program(&self, program: &'static Program) -> Result<()>;
    unsafe fn launch(
        &self,
        stream: Handle,
        kernel: &'static KernelEntry,
        block_count: u32,
        arguments: &[u64],
    ) -> Result<()>;
    unsafe fn copy(&self, stream: Handle, to: Address, from: Address, bytes: usize) -> Result<()>;
    unsafe fn zero(&self, stream: Handle, address: Address, bytes: usize) -> Result<()>;

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()>;
    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle>;
    unsafe fn launch_graph(&self, stream: Handle, graph: Handle) -> Result<()>;
    unsafe fn destroy_graph(&self, graph: Handle);
}
