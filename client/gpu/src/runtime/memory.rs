//! Device memory, pinned host memory, and laying out arrays in one allocation.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use bpb_engine::Result;
use bytemuck::Pod;

use super::backend::{ALIGNMENT, Handle, MemoryKind};
use super::{Address, Counters, Device, Stream};

struct Allocation {
    device: Device,
    kind: MemoryKind,
    address: Address,
    bytes: usize,
}

impl Allocation {
    fn new(device: &Device, kind: MemoryKind, bytes: usize) -> Result<Self> {
        let mut address = 0;
        if bytes > 0 {
            address = device.backend.allocate(kind, bytes)?;
            Counters::update(|counters| counters.allocations += 1);
        }
        if kind == MemoryKind::Device {
            device.add_allocated_bytes(bytes as i64);
        }
        Ok(Self { device: device.clone(), kind, address, bytes })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.kind == MemoryKind::Device {
            self.device.add_allocated_bytes(-(self.bytes as i64));
        }
        if self.bytes > 0 {
            // SAFETY: whoever enqueued work on this memory keeps it until that work is complete.
            unsafe { self.device.backend.free(self.kind, self.address, self.bytes) };
        }
    }
}

/// Uninitialized device memory. An empty buffer has a null address.
pub struct Buffer(Allocation);

impl Buffer {
    /// Allocates `bytes` of memory on `device`.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        Allocation::new(device, MemoryKind::Device, bytes).map(Self)
    }

    /// Allocates a copy of `values`, and waits until `stream` has made it.
    pub fn from_slice<T: Pod>(stream: &Stream, values: &[T]) -> Result<Self> {
        let buffer = Self::new(stream.device(), size_of_val(values))?;
        // SAFETY: the buffer has the size of `values`, and the stream is drained below.
        unsafe { stream.upload(buffer.address(), values) }?;
        stream.synchronize()?;
        Ok(buffer)
    }

    /// Returns the address at which kernels access the buffer.
    pub fn address(&self) -> Address {
        self.0.address
    }

    /// Returns the size of the buffer.
    pub fn size_bytes(&self) -> usize {
        self.0.bytes
    }
}

/// Zero-initialized host memory that kernels access directly, at [`Self::address`].
///
/// The owner must not access values while enqueued work writes them, nor write those that it reads.
pub struct PinnedBuffer<T>(Allocation, PhantomData<T>);

impl<T: Pod> PinnedBuffer<T> {
    /// Allocates `length` zeroed values that the kernels of `device` can access.
    pub fn new(device: &Device, length: usize) -> Result<Self> {
        let allocation = Allocation::new(device, MemoryKind::Pinned, length * size_of::<T>())?;
        // CUDA returns new pages, which the operating system has zeroed, but does not guarantee it.
        if allocation.bytes > 0 {
            // SAFETY: the allocation is host memory of this size.
            unsafe { (allocation.address as *mut u8).write_bytes(0, allocation.bytes) };
        }
        Ok(Self(allocation, PhantomData))
    }

    /// Returns the address at which kernels access the buffer, which is null if it is empty.
    pub fn address(&self) -> Address {
        self.0.address
    }

    fn as_raw_slice(&self) -> *mut [T] {
        let start = if self.0.bytes == 0 { std::ptr::dangling_mut() } else { self.0.address as _ };
        std::ptr::slice_from_raw_parts_mut(start, self.0.bytes / size_of::<T>())
    }
}

impl<T: Pod> std::ops::Deref for PinnedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is initialized, aligned and owned by `self`.
        unsafe { &*self.as_raw_slice() }
    }
}

impl<T: Pod> std::ops::DerefMut for PinnedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { &mut *self.as_raw_slice() }
    }
}

/// Device memory that is allocated and freed in stream order, without a synchronization. It returns
/// to the driver when the pool and all its buffers have been dropped.
pub struct MemoryPool {
    device: Device,
    handle: Handle,
}

/// Uninitialized memory of a [`MemoryPool`]. It is reused after the work that its stream had been
/// given when it was dropped.
pub struct PooledBuffer {
    pool: Arc<MemoryPool>,
    stream: Handle,
    address: Address,
    bytes: usize,
}

impl MemoryPool {
    /// Creates an empty pool on `device`.
    pub fn new(device: &Device) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { handle: device.backend.create_pool()?, device: device.clone() }))
    }

    /// Allocates `bytes` in the order of `stream`.
    ///
    /// # Safety
    /// `stream` must outlive the buffer.
    pub unsafe fn allocate(
        self: &Arc<Self>,
        stream: &Stream,
        bytes: usize,
    ) -> Result<PooledBuffer> {
        let bytes = bytes.max(1);
        let stream = stream.handle();
        // SAFETY: the pool and the stream are alive.
        let address = unsafe { self.device.backend.allocate_pooled(self.handle, stream, bytes) }?;
        Ok(PooledBuffer { pool: self.clone(), stream, address, bytes })
    }
}

impl Drop for MemoryPool {
    fn drop(&mut self) {
        // SAFETY: every buffer holds the pool, so none is left.
        unsafe { self.device.backend.destroy_pool(self.handle) };
    }
}

impl PooledBuffer {
    /// Returns the address at which kernels access the buffer.
    pub fn address(&self) -> Address {
        self.address
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        // SAFETY: the stream outlives the buffer, as `allocate` requires.
        unsafe { self.pool.device.backend.free_pooled(self.stream, self.address, self.bytes) };
    }
}

/// Assigns addresses to consecutive arrays. Starting at address zero, it measures their total size.
pub struct Layout {
    start: Address,
    bytes: usize,
}

impl Layout {
    /// Creates a layout whose first array is at `start`.
    pub fn new(start: Address) -> Self {
        Self { start, bytes: 0 }
    }

    /// Returns the size of the arrays that `add_arrays` adds.
    pub fn measure_bytes<T>(add_arrays: impl FnOnce(&mut Self) -> T) -> usize {
        let mut layout = Self::new(0);
        add_arrays(&mut layout);
        layout.bytes
    }

    /// Adds an array of `length` values of `T`, and returns its address.
    pub fn add_array<T>(&mut self, length: usize) -> Address {
        let address = self.start + self.bytes as u64;
        self.bytes += (length * size_of::<T>()).next_multiple_of(ALIGNMENT);
        address
    }

    /// Like [`Self::add_array`] if `is_needed`. Otherwise it returns null.
    pub fn add_array_if<T>(&mut self, is_needed: bool, length: usize) -> Address {
        if is_needed { self.add_array::<T>(length) } else { 0 }
    }
}
