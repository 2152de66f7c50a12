//! Wraps `bridge.cpp`: zero-copy tensors, and backward functions and hooks written in Rust.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::mem::ManuallyDrop;

use bytemuck::Pod;
use tch::{Device, Tensor};
use torch_sys::C_tensor;

type ReleaseFn = unsafe extern "C" fn(*mut c_void);
type GradientHookFn = unsafe extern "C" fn(*mut c_void, *mut C_tensor);
type BackwardFn =
    unsafe extern "C" fn(*mut c_void, *mut C_tensor, *mut *mut C_tensor) -> *const c_char;

unsafe extern "C" {
    fn bpb_borrow(
        data: *mut c_void,
        rows: i64,
        width: i64,
        owner: *mut c_void,
        release: ReleaseFn,
    ) -> *mut C_tensor;
    fn bpb_set_backward(
        output: *const C_tensor,
        inputs: *const *const C_tensor,
        input_count: usize,
        state: *mut c_void,
        backward: BackwardFn,
        release: ReleaseFn,
    );
    fn bpb_on_gradient(
        parameter: *const C_tensor,
        state: *mut c_void,
        hook: GradientHookFn,
        release: ReleaseFn,
    );
    safe fn bpb_records_gradients() -> bool;
}

thread_local! {
/// The error of this thread's last backward function, kept until the bridge has copied it.
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// # Safety
/// `state` came from `Box::<T>::into_raw`, and is not used again.
unsafe extern "C" fn release_box<T>(state: *mut c_void) {
    // SAFETY: the caller guarantees that `state` is an unreleased `Box<T>`.
    drop(unsafe { Box::from_raw(state.cast::<T>()) });
}

/// Returns a zero-copy matrix with `width` columns over the slice that `get_values` selects from
/// `owner`. `owner` is dropped with the last tensor that shares the memory.
pub fn wrap_as_tensor<T: Send + 'static>(
    owner: T,
    get_values: impl FnOnce(&mut T) -> &mut [f32],
    width: usize,
) -> Tensor {
    let owner = Box::into_raw(Box::new(owner));
    // SAFETY: `owner` is a new box that nothing else accesses, and the values are borrowed from it
    // mutably, so libtorch may write them.
    unsafe { create_borrowing_tensor(owner, get_values(&mut *owner), width) }
}

/// Like [`wrap_as_tensor`], for values that `owner` shares with other readers.
///
/// # Safety
/// Neither the tensor nor any alias or view of it may be written to.
pub unsafe fn wrap_shared_as_tensor<T: Send + 'static>(
    owner: T,
    get_values: impl FnOnce(&T) -> &[f32],
    width: usize,
) -> Tensor {
    let owner = Box::into_raw(Box::new(owner));
    // SAFETY: `owner` is a new box, the values are borrowed from it, and the caller guarantees that
    // they are only read.
    unsafe {
        create_borrowing_tensor(owner, std::ptr::from_ref(get_values(&*owner)).cast_mut(), width)
    }
}

/// Returns a matrix with `width` columns over `values`, which takes ownership of `owner`.
///
/// # Safety
/// `owner` came from `Box::into_raw` and is not used again. Until it is dropped, `values` is valid
/// for reads, and for writes if the tensor is written to.
unsafe fn create_borrowing_tensor<T: Send + 'static>(
    owner: *mut T,
    values: *mut [f32],
    width: usize,
) -> Tensor {
    let row_count = (values.len() / width) as i64;
    // SAFETY: the box does not move until libtorch releases it, and the shape lies within `values`.
    // The returned pointer is a new tensor.
    unsafe {
        Tensor::from_ptr(bpb_borrow(
            values.cast(),
            row_count,
            width as i64,
            owner.cast(),
            release_box::<T>,
        ))
    }
}

/// Returns the values of a contiguous CPU `tensor`, without copying. [`copy_elements`] is safe.
///
/// # Safety
/// While the slice is in use, nothing may write to or resize the tensor's storage. The borrow does
/// not ensure that: every `shallow_clone` and view of `tensor` has in-place operations.
pub unsafe fn get_elements<T: Pod>(tensor: &Tensor) -> &[T] {
    assert!(tensor.device() == Device::Cpu && tensor.is_contiguous());
    if tensor.numel() == 0 {
        return &[];
    }
    let byte_count = tensor.numel() * tensor.kind().elt_size_in_bytes();
    // SAFETY: a contiguous CPU tensor has `byte_count` bytes, which live as long as it does. The
    // caller guarantees that they do not change.
    bytemuck::cast_slice(unsafe {
        std::slice::from_raw_parts(tensor.data_ptr().cast::<u8>(), byte_count)
    })
}

/// Returns a copy of the values of a contiguous CPU `tensor`.
pub fn copy_elements<T: Pod>(tensor: &Tensor) -> Vec<T> {
    // SAFETY: no tensor operation runs before the copy ends the borrow.
    unsafe { get_elements(tensor) }.to_vec()
}

/// Returns whether autograd records operations on this thread.
pub fn is_grad_enabled() -> bool {
    bpb_records_gradients()
}

/// Returns whether an operation on `input` must propagate a gradient to it in the current mode.
pub fn needs_gradient(input: &Tensor) -> bool {
    bpb_records_gradients() && input.requires_grad()
}

/// Makes every backward pass call `hook` with the gradient of `parameter` once it is complete.
pub fn register_gradient_hook<F: Fn(Tensor) + Send + Sync + 'static>(parameter: &Tensor, hook: F) {
    unsafe extern "C" fn call<F: Fn(Tensor)>(state: *mut c_void, gradient: *mut C_tensor) {
        // SAFETY: `state` is the box created below, and the bridge gives up `gradient`.
        unsafe { (*state.cast::<F>())(Tensor::from_ptr(gradient)) }
    }

    assert!(parameter.requires_grad());
    // SAFETY: the tensor is alive, and `call` and `release` match the type in the box.
    unsafe {
        bpb_on_gradient(
            parameter.as_ptr(),
            Box::into_raw(Box::new(hook)).cast(),
            call::<F>,
            release_box::<F>,
        )
    }
}

/// Records in autograd that `output` was computed from `inputs`, and that `backward` maps its
/// gradient to theirs. To read `output`, `backward` must capture a detached alias, because
/// capturing the tensor itself would create a reference cycle.
pub fn set_backward<const N: usize, F>(output: &Tensor, inputs: [&Tensor; N], backward: F)
where
    F: Fn(&Tensor) -> anyhow::Result<[Option<Tensor>; N]> + Send + 'static,
{
    unsafe extern "C" fn call<
        const N: usize,
        F: Fn(&Tensor) -> anyhow::Result<[Option<Tensor>; N]>,
    >(
        state: *mut c_void,
        gradient: *mut C_tensor,
        input_gradients: *mut *mut C_tensor,
    ) -> *const c_char {
        // SAFETY: `state` is the box created below, and the bridge transfers ownership of
        // `gradient`. `input_gradients` has `N` slots, whose tensors the bridge then owns.
        unsafe {
            match (*state.cast::<F>())(&Tensor::from_ptr(gradient)) {
                Ok(gradients) => {
                    for (index, gradient) in gradients.into_iter().enumerate() {
                        if let Some(gradient) = gradient {
                            *input_gradients.add(index) = ManuallyDrop::new(gradient).as_mut_ptr();
                        }
                    }
                    std::ptr::null()
                }
                Err(error) => LAST_ERROR.with_borrow_mut(|message| {
                    *message = CString::new(format!("{error:#}")).unwrap_or_default();
                    message.as_ptr()
                }),
            }
        }
    }

    let inputs = inputs.map(Tensor::as_ptr);
    let state = Box::into_raw(Box::new(backward)).cast();
    // SAFETY: the tensors are alive, and `call` and `release` match the type in the box.
    unsafe {
        bpb_set_backward(output.as_ptr(), inputs.as_ptr(), N, state, call::<N, F>, release_box::<F>)
    }
}
