//! Exports device arrays to torch as DLPack capsules, with the layouts of `dlpack.h`.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};

use bpb_gpu::runtime::PooledBuffer;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::fork::ProcessLocal;

/// The name of an unconsumed capsule. A consumer renames it when it takes ownership of the tensor.
const CAPSULE_NAME: &CStr = c"dltensor";
/// `kDLCPU` of `DLDeviceType`.
const CPU_DEVICE: i32 = 1;
/// `kDLCUDA` of `DLDeviceType`.
const CUDA_DEVICE: i32 = 2;

/// An element type, with the layout of `DLDataType`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DataType {
    /// `torch.int64`.
    pub const I64: Self = Self { code: 0, bits: 64, lanes: 1 };
    /// `torch.float32`.
    pub const F32: Self = Self { code: 2, bits: 32, lanes: 1 };
    /// `torch.float64`.
    pub const F64: Self = Self { code: 2, bits: 64, lanes: 1 };
    /// `torch.bool`.
    pub const BOOL: Self = Self { code: 6, bits: 8, lanes: 1 };

    /// Returns the size of one element in bytes.
    pub fn size_bytes(self) -> usize {
        usize::from(self.bits / 8)
    }
}

/// The fields of `DLManagedTensor`, followed by the allocations that they point to.
#[repr(C)]
struct ManagedTensor {
    data: u64,
    device_type: i32,
    device_id: i32,
    dimension_count: i32,
    data_type: DataType,
    shape: *const i64,
    /// Null for a contiguous tensor.
    strides: *const i64,
    byte_offset: u64,
    manager_context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut ManagedTensor),
    owner: ProcessLocal<(PooledBuffer, Vec<i64>)>,
}

/// A contiguous array in device memory.
pub struct DeviceArray {
    /// The memory that holds the elements.
    pub buffer: PooledBuffer,
    /// The element type.
    pub data_type: DataType,
    /// The length of each dimension.
    pub shape: Vec<usize>,
    /// The CUDA device index, or `None` for the emulator, which uses host memory.
    pub cuda_ordinal: Option<usize>,
}

/// # Safety
/// `tensor` came from `into_capsule`, and is not used again.
unsafe extern "C" fn delete_tensor(tensor: *mut ManagedTensor) {
    // SAFETY: the caller's contract.
    drop(unsafe { Box::from_raw(tensor) });
}

/// # Safety
/// `capsule` came from `into_capsule`.
unsafe extern "C" fn delete_unused_capsule(capsule: *mut ffi::PyObject) {
    // SAFETY: while the capsule has its original name, no consumer owns the tensor.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, CAPSULE_NAME.as_ptr()) == 1 {
            delete_tensor(ffi::PyCapsule_GetPointer(capsule, CAPSULE_NAME.as_ptr()).cast());
        }
    }
}

impl DeviceArray {
    /// Returns a capsule for `torch.from_dlpack`.
    pub fn into_capsule(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let shape = Vec::from_iter(self.shape.iter().map(|&length| length as i64));
        let tensor = Box::into_raw(Box::new(ManagedTensor {
            data: self.buffer.address(),
            device_type: if self.cuda_ordinal.is_some() { CUDA_DEVICE } else { CPU_DEVICE },
            device_id: self.cuda_ordinal.unwrap_or(0) as i32,
            dimension_count: shape.len() as i32,
            data_type: self.data_type,
            shape: shape.as_ptr(),
            strides: std::ptr::null(),
            byte_offset: 0,
            manager_context: std::ptr::null_mut(),
            deleter: delete_tensor,
            owner: ProcessLocal::new((self.buffer, shape)),
        }));
        // SAFETY: the capsule owns `tensor`, unless creating it fails.
        unsafe {
            let capsule = ffi::PyCapsule_New(
                tensor.cast(),
                CAPSULE_NAME.as_ptr(),
                Some(delete_unused_capsule),
            );
            Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete_tensor(tensor))
        }
    }
}
