//! Launches custom kernels on libtorch's current stream.
#![allow(unsafe_code)]

use std::sync::LazyLock;

use anyhow::Result;
use bpb_gpu::runtime::{self, Address, Program};
use bytemuck::Pod;
use tch::{Device, Tensor};

use super::Stream;

/// The kernels that autograd's operations use.
pub static PROGRAM: Program = Program {
    sources: &[include_str!("../../kernels/gate.cpp"), include_str!("../../kernels/sum.cpp")],
};

/// Returns the address of the first element of `tensor`, or null without one.
pub fn get_address<'a>(tensor: impl Into<Option<&'a Tensor>>) -> Address {
    tensor.into().map_or(0, |tensor| tensor.data_ptr() as Address)
}

/// Returns the GPU that `device` names, or the emulator for the CPU.
pub fn get_runtime_device(device: Device) -> Result<runtime::Device> {
    static EMULATOR: LazyLock<runtime::Device> = LazyLock::new(runtime::Device::create_emulator);
    match device {
        Device::Cuda(ordinal) => Ok(runtime::Device::open_cuda(ordinal)?),
        _ => Ok(EMULATOR.clone()),
    }
}

/// Returns the stream that this thread's libtorch operations on `device` go to.
pub fn get_current_stream(device: Device) -> Result<runtime::Stream> {
    let handle = Stream::current(device)?.handle;
    // SAFETY: libtorch never destroys its streams.
    Ok(unsafe { runtime::Stream::from_external(&get_runtime_device(device)?, handle) })
}

/// Launches `kernel`, whose first argument is its number of items.
///
/// # Safety
/// `arguments` are the fields that its source expects, and it stays within the tensors among them,
/// which are on `device`.
pub unsafe fn launch_kernel<Words: Pod + AsRef<[u64]>>(
    kernel: &'static runtime::Kernel<Words>,
    device: Device,
    arguments: Words,
) -> Result<()> {
    // On the CPU, one thread processes the items in order.
    let thread_count = if device.is_cuda() { arguments.as_ref()[0] as usize } else { 1 };
    // SAFETY: the caller's contract.
    Ok(unsafe { get_current_stream(device)?.launch(kernel, thread_count, &arguments) }?)
}
