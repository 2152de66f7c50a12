//! Connects Rust memory, callbacks and kernels to libtorch.

mod bridge;
mod buffer;
mod device;
mod kernel;

pub use bridge::{
    copy_elements, get_elements, is_grad_enabled, needs_gradient, register_gradient_hook,
    set_backward, wrap_as_tensor, wrap_shared_as_tensor,
};
pub use buffer::Buffer;
pub use device::{
    AdamHyperparameters, AdamTensors, Download, Event, PeakMemoryTracker, Stream, copy_to_device,
    get_free_bytes, run_fused_adam, set_current_gpu, set_tf32, stage_on_host, stage_tensor,
    upload_indices, upload_slice,
};
pub use kernel::{PROGRAM, get_address, get_current_stream, get_runtime_device, launch_kernel};
