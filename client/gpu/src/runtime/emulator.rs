//! The CPU backend. It runs each operation at once on the calling thread, so streams and events
//! have no state. A captured graph keeps its operations' arguments, as CUDA's does.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc, dealloc};
use std::cell::RefCell;
use std::sync::Arc;

use bpb_engine::memory_pool::read_available_memory;
use bpb_engine::{Error, Result};
use parking_lot::Mutex;

use super::backend::{ALIGNMENT, Backend, Handle, HostOperation, MemoryKind};
use super::kernel::{HostLaunch, KernelEntry};
use super::{Address, Counters, Program};

/// Fills new memory. It is NaN as a float and out of range as an index, which exposes uninitialized
/// reads.
const POISON: u8 = 0xFF;

#[derive(Default)]
pub(super) struct Emulator {
    pinned_ranges: Arc<Mutex<Vec<[Address; 2]>>>,
}

thread_local! {
    /// The operations of the graph that this thread is capturing.
    static CAPTURED: RefCell<Option<Vec<HostOperation>>> = const { RefCell::new(None) };
}

/// Runs `operation`, or adds it to the graph that this thread is capturing.
pub(super) fn submit(operation: impl Fn() + Send + Sync + 'static) -> Result<()> {
    CAPTURED.with_borrow_mut(|captured| match captured {
        Some(operations) => operations.push(Arc::new(operation)),
        None => operation(),
    });
    Ok(())
}

fn get_layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, ALIGNMENT).expect("no buffer exceeds isize::MAX")
}

impl Backend for Emulator {
    fn get_free_bytes(&self) -> Result<u64> {
        Ok(read_available_memory())
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Address> {
        assert!(bytes > 0);
        // SAFETY: the size is not zero.
        let start = unsafe { alloc(get_layout(bytes)) };
        if start.is_null() {
            return Err(Error::Memory { bytes, cause: std::io::ErrorKind::OutOfMemory.into() });
        }
        // SAFETY: the allocation has `bytes` bytes.
        unsafe { start.write_bytes(POISON, bytes) };
        let address = start.expose_provenance() as Address;
        if kind == MemoryKind::Pinned {
            let mut ranges = self.pinned_ranges.lock();
            ranges.push([address, address + bytes as u64]);
        }
        Ok(address)
    }

    unsafe fn free(&self, _: MemoryKind, address: Address, bytes: usize) {
        let mut ranges = self.pinned_ranges.lock();
        ranges.retain(|&[start, _]| start != address);
        // SAFETY: `allocate` returned `address` for this size.
        unsafe { dealloc(address as *mut u8, get_layout(bytes)) };
    }

    fn create_pool(&self) -> Result<Handle> {
        Ok(0)
    }

    unsafe fn destroy_pool(&self, _: Handle) {}

    unsafe fn allocate_pooled(&self, _: Handle, _: Handle, bytes: usize) -> Result<Address> {
        self.allocate(MemoryKind::Device, bytes)
    }

    unsafe fn free_pooled(&self, _: Handle, address: Address, bytes: usize) {
        // SAFETY: the caller's contract.
        unsafe { self.free(MemoryKind::Device, address, bytes) }
    }

    fn create_stream(&self, _: bool) -> Result<Handle> {
        Ok(0)
    }

    unsafe fn destroy_stream(&self, _: Handle) {}

    fn create_event(&self) -> Result<Handle> {
        Ok(0)
    }

    unsafe fn destroy_event(&self, _: Handle) {}

    unsafe fn record_event(&self, _: Handle, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn wait_for_event(&self, _: Handle, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn is_event_complete(&self, _: Handle) -> Result<bool> {
        Ok(true)
    }

    fn load_program(&self, _: &'static Program) -> Result<()> {
        Ok(())
    }

    unsafe fn launch(
        &self,
        _: Handle,
        kernel: &'static KernelEntry,
        block_count: u32,
        arguments: &[u64],
    ) -> Result<()> {
        let arguments = arguments.to_vec();
        let pinned_ranges = self.pinned_ranges.clone();
        submit(move || {
            let ranges = pinned_ranges.lock().clone();
            let mut launch = HostLaunch {
                block_count: block_count.into(),
                argument_bytes: size_of_val(&arguments[..]) as u64,
                pinned_ranges: ranges.as_ptr(),
                pinned_range_count: ranges.len() as u64,
                pinned_read_bytes: 0,
                block_index: 0,
            };
            // SAFETY: the caller's contract.
            let has_run = unsafe { (kernel.host_function)(&mut launch, arguments.as_ptr()) };
            assert!(has_run, "the arguments of {} differ between Rust and C++", kernel.name);
            Counters::update(|counters| counters.bus_bytes += launch.pinned_read_bytes);
        })
    }

    unsafe fn copy(&self, _: Handle, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        submit(move || unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes) })
    }

    unsafe fn zero(&self, _: Handle, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        submit(move || unsafe { (address as *mut u8).write_bytes(0, bytes) })
    }

    unsafe fn begin_capture(&self, _: Handle) -> Result<()> {
        CAPTURED.set(Some(Vec::new()));
        Ok(())
    }

    unsafe fn end_capture(&self, _: Handle) -> Result<Handle> {
        let operations = CAPTURED.take().expect("a capture has begun");
        Ok(Box::into_raw(Box::new(operations)).expose_provenance())
    }

    unsafe fn launch_graph(&self, _: Handle, graph: Handle) -> Result<()> {
        // SAFETY: `end_capture` boxed these operations.
        for operation in unsafe { &*(graph as *const Vec<HostOperation>) } {
            operation();
        }
        Ok(())
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        // SAFETY: `end_capture` boxed these operations, and the handle is not used again.
        drop(unsafe { Box::from_raw(graph as *mut Vec<HostOperation>) });
    }
}
