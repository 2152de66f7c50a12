//! Zero-copy export of host memory to NumPy, and through NumPy to torch.

use std::any::Any;
use std::sync::Arc;

use bpb_client::Result;
use bpb_engine::{PinFn, Slot};
use bytemuck::{Pod, cast_slice_mut};
use crossbeam_channel::{Receiver, Sender};
use numpy::PyArrayDyn;
use numpy::ndarray::ArrayViewMutD;
use pyo3::prelude::*;

use crate::fork::ProcessLocal;

/// Capacity of a [`BufferPool`]. It exceeds the number of batches that a loader has in flight.
const MAX_POOLED_BUFFERS: usize = 24;
/// Minimum size of a pinned array. CUDA copies a smaller one without blocking, even if pageable.
const MIN_PINNED_BYTES: usize = 64 << 10;

/// The element type of an [`Array`].
#[derive(Clone, Copy)]
pub enum ElementType {
    /// `numpy.int64`.
    I64,
    /// `numpy.float32`.
    F32,
    /// `numpy.float64`.
    F64,
    /// `numpy.bool_`.
    Bool,
}

/// A Rust type whose values are exported as the elements of an [`Array`].
pub trait Element: Pod {
    /// The NumPy type with the same size and alignment.
    const TYPE: ElementType;
}

impl Element for i64 {
    const TYPE: ElementType = ElementType::I64;
}

impl Element for f32 {
    const TYPE: ElementType = ElementType::F32;
}

impl Element for f64 {
    const TYPE: ElementType = ElementType::F64;
}

/// Bytes are exported only as boolean masks.
impl Element for u8 {
    const TYPE: ElementType = ElementType::Bool;
}

/// An exclusive borrow of the values of one array.
pub struct ArraySlice<'a> {
    bytes: &'a mut [u8],
    element_type: ElementType,
    shape: Vec<usize>,
}

impl<'a> ArraySlice<'a> {
    /// Borrows `values` as a row-major array of `shape`. Panics if there are too few.
    pub fn new<T: Element>(values: &'a mut [T], shape: Vec<usize>) -> Self {
        let value_count = shape.iter().fold(1, |count: usize, &length| count.strict_mul(length));
        assert!(
            value_count <= values.len(),
            "shape {shape:?} exceeds the buffer's {} values",
            values.len()
        );
        Self { bytes: cast_slice_mut(values), element_type: T::TYPE, shape }
    }
}

/// Keeps the memory of one or more arrays alive, as their `base`. It gives no access to its value.
#[pyclass(frozen)]
struct ArrayOwner {
    _value: ProcessLocal<Arc<dyn Any + Send + Sync>>,
}

/// An array with exclusive access to its memory. It can be created without the GIL.
pub struct Array {
    /// The exposed address of an [`ArraySlice`] that was borrowed from `owner`.
    address: usize,
    element_type: ElementType,
    shape: Vec<usize>,
    owner: ArrayOwner,
}

impl Array {
    /// Creates one array for each slice that `get_slices` borrows from `owner`. The borrows never
    /// end: `owner` is not moved or accessed again until the last of the arrays drops it.
    pub fn split_owner<O: Any + Send + Sync>(
        owner: O,
        get_slices: impl FnOnce(&mut O) -> Vec<ArraySlice<'_>>,
    ) -> Vec<Self> {
        let mut owner = Arc::new(owner);
        let slices = get_slices(Arc::get_mut(&mut owner).expect("the owner is not shared yet"));
        let regions = Vec::from_iter(slices.into_iter().map(|slice| {
            (slice.bytes.as_mut_ptr().expose_provenance(), slice.element_type, slice.shape)
        }));
        let arrays = regions.into_iter().map(|(address, element_type, shape)| Self {
            address,
            element_type,
            shape,
            owner: ArrayOwner { _value: ProcessLocal::new(owner.clone()) },
        });
        arrays.collect()
    }

    /// Creates an array of `shape` over the values that `get_values` borrows from `owner`.
    pub fn from_owner<O: Any + Send + Sync, T: Element>(
        owner: O,
        get_values: impl FnOnce(&mut O) -> &mut [T],
        shape: Vec<usize>,
    ) -> Self {
        Self::split_owner(owner, |owner| vec![ArraySlice::new(get_values(owner), shape)]).remove(0)
    }

    /// Creates a one-dimensional array that owns `values`.
    pub fn from_vec<T: Element + Send + Sync>(values: Vec<T>) -> Self {
        let shape = vec![values.len()];
        Self::from_owner(values, |values| values, shape)
    }

    /// Returns a writable `numpy.ndarray` that takes over this array's memory.
    pub fn into_numpy(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        match self.element_type {
            ElementType::I64 => self.into_typed_numpy::<i64>(py),
            ElementType::F32 => self.into_typed_numpy::<f32>(py),
            ElementType::F64 => self.into_typed_numpy::<f64>(py),
            ElementType::Bool => self.into_typed_numpy::<bool>(py),
        }
    }

    /// Implements [`Self::into_numpy`]. `T` is the type that `element_type` names.
    #[allow(unsafe_code)]
    fn into_typed_numpy<T: numpy::Element>(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let owner = Bound::new(py, self.owner)?.into_any();
        let pointer = std::ptr::with_exposed_provenance_mut::<T>(self.address);
        // SAFETY: `pointer` comes from an exclusive borrow of at least `shape` elements with the
        // layout of `T`. That memory stays valid, and unused by Rust, as long as `owner` exists.
        let array = unsafe {
            let view = ArrayViewMutD::from_shape_ptr(&self.shape[..], pointer);
            PyArrayDyn::borrow_from_array(&view, owner)
        };
        Ok(array.into_any())
    }
}

/// A free list of buffers for one array of a loader's batches. Reuse avoids page faults, which cost
/// more than filling the pages.
pub struct BufferPool {
    return_sender: Sender<Buffer>,
    free_buffers: Receiver<Buffer>,
}

enum Buffer {
    Pageable(Vec<u64>),
    Pinned(Slot),
}

impl Buffer {
    /// Returns the first `size_bytes` bytes, which the buffer must already have.
    fn get_bytes_mut(&mut self, size_bytes: usize) -> &mut [u8] {
        match self {
            Self::Pageable(words) => &mut cast_slice_mut(words)[..size_bytes],
            Self::Pinned(slot) => slot.reserve(size_bytes).expect("the slot need not grow"),
        }
    }
}

/// A buffer that returns to its pool when it is dropped.
struct PooledHostBuffer {
    buffer: Buffer,
    return_sender: Sender<Buffer>,
}

impl Drop for PooledHostBuffer {
    fn drop(&mut self) {
        let mut buffer = std::mem::replace(&mut self.buffer, Buffer::Pageable(Vec::new()));
        if let Buffer::Pinned(slot) = &mut buffer {
            slot.mark_released();
        }
        let _ = self.return_sender.try_send(buffer);
    }
}

impl Default for BufferPool {
    fn default() -> Self {
        let (return_sender, free_buffers) = crossbeam_channel::bounded(MAX_POOLED_BUFFERS);
        Self { return_sender, free_buffers }
    }
}

impl Drop for BufferPool {
    /// Frees the pooled buffers. An array that outlives its loader keeps the channel alive, and
    /// would otherwise retain them.
    fn drop(&mut self) {
        while self.free_buffers.try_recv().is_ok() {}
    }
}

impl BufferPool {
    /// Creates an array of `shape` in a pooled buffer. `fill` must write every value. With `pin`,
    /// an array of at least `MIN_PINNED_BYTES` is placed in pinned memory.
    pub fn create_array<T: Element>(
        &self,
        pin: Option<&PinFn>,
        shape: Vec<usize>,
        fill: impl FnOnce(&mut [T]),
    ) -> Result<Array> {
        let size_bytes = shape.iter().product::<usize>() * size_of::<T>();
        let free_buffer = self.free_buffers.try_recv().ok();
        let buffer = if let Some(pin) = pin.filter(|_| size_bytes >= MIN_PINNED_BYTES) {
            let mut slot = if let Some(Buffer::Pinned(slot)) = free_buffer {
                slot
            } else {
                Slot::new_private()?
            };
            slot.wait_until_idle()?;
            fill(cast_slice_mut(slot.reserve(size_bytes)?));
            slot.pin_memory(size_bytes, pin)?;
            Buffer::Pinned(slot)
        } else {
            let word_count = size_bytes.div_ceil(size_of::<u64>());
            let mut words = match free_buffer {
                Some(Buffer::Pageable(words)) if words.len() >= word_count => words,
                _ => vec![0; word_count + word_count / 8],
            };
            fill(&mut cast_slice_mut(&mut words)[..size_bytes / size_of::<T>()]);
            Buffer::Pageable(words)
        };
        let owner = PooledHostBuffer { buffer, return_sender: self.return_sender.clone() };
        Ok(Array::from_owner(
            owner,
            |owner| cast_slice_mut::<_, T>(owner.buffer.get_bytes_mut(size_bytes)),
            shape,
        ))
    }

    /// Creates an array of `shape` by applying `convert` to each of `values`.
    pub fn create_mapped_array<S: Copy, T: Element>(
        &self,
        pin: Option<&PinFn>,
        values: &[S],
        shape: Vec<usize>,
        convert: impl Fn(S) -> T,
    ) -> Result<Array> {
        self.create_array(pin, shape, |output| {
            for (output, &value) in output.iter_mut().zip(values) {
                *output = convert(value);
            }
        })
    }
}
