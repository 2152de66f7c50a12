//! Wraps `device.cpp`: streams, events, transfers and memory statistics. The CPU executes
//! synchronously, so its streams and events are no-ops.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{NonNull, null_mut};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bytemuck::{Pod, cast_slice};
use tch::kind::Element;
use tch::{Device, Tensor};
use torch_sys::C_tensor;

/// The maximum wait for an event. It equals the ranks' timeout, as a GPU may wait for another rank.
const EVENT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// A wait yields instead of sleeping for this long, because a sleep would outlast a short wait.
const SPIN_DURATION: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct RawStream {
    gpu: i64,
    id: i64,
}

/// The result of a call into `device.cpp`: null on success, or else an error message.
#[must_use]
#[repr(transparent)]
struct CallStatus(*const c_char);

impl CallStatus {
    fn into_result(self) -> Result<()> {
        if !self.0.is_null() {
            // SAFETY: the message stays valid until this thread's next failed call.
            bail!("{}", unsafe { CStr::from_ptr(self.0) }.to_string_lossy());
        }
        Ok(())
    }
}

unsafe extern "C" {
    safe fn bpb_stream(
        gpu: i64,
        is_new: bool,
        stream: &mut RawStream,
        handle: &mut usize,
    ) -> CallStatus;
    safe fn bpb_use_gpu(gpu: i64) -> CallStatus;
    safe fn bpb_enter(stream: RawStream, guard: &mut *mut c_void) -> CallStatus;
    fn bpb_leave(guard: *mut c_void);
    fn bpb_keep(stream: RawStream, tensor: *const C_tensor) -> CallStatus;
    safe fn bpb_mark(stream: RawStream, event: &mut *mut c_void) -> CallStatus;
    fn bpb_follow(stream: RawStream, event: NonNull<c_void>) -> CallStatus;
    fn bpb_is_reached(event: NonNull<c_void>, is_complete: &mut bool) -> CallStatus;
    fn bpb_forget(event: NonNull<c_void>);
    fn bpb_stage(data: *const u8, bytes: i64, gpu: i64, tensor: &mut *mut C_tensor) -> CallStatus;
    fn bpb_adam(
        tensors: *const *const C_tensor,
        count: usize,
        step: f64,
        hyperparameters: &AdamHyperparameters,
    ) -> CallStatus;
    safe fn bpb_set_tf32(is_allowed: bool);
    safe fn bpb_count_cpu_memory();
    safe fn bpb_take_memory(
        gpu: i64,
        allocated_bytes: &mut u64,
        peak_bytes: &mut u64,
    ) -> CallStatus;
    safe fn bpb_free_memory(gpu: i64, free_bytes: &mut u64) -> CallStatus;
}

/// An ordered queue of device work. The streams of one device run concurrently.
#[derive(Clone, Copy)]
pub struct Stream {
    raw: Option<RawStream>,
    /// The `cudaStream_t`, or 0 on the CPU.
    pub handle: usize,
}

/// A CUDA event, which completes when the work enqueued before it on its stream has finished.
pub struct Event(Option<NonNull<c_void>>);

// SAFETY: any thread may query or destroy a CUDA event.
unsafe impl Send for Event {}

impl Stream {
    fn acquire(device: Device, is_new: bool) -> Result<Self> {
        let mut stream = Self { raw: None, handle: 0 };
        if let Device::Cuda(gpu) = device {
            bpb_stream(
                gpu as i64,
                is_new,
                stream.raw.insert(RawStream::default()),
                &mut stream.handle,
            )
            .into_result()?;
        }
        Ok(stream)
    }

    /// Returns a high-priority stream of `device`, whose work is scheduled before the model's.
    pub fn new(device: Device) -> Result<Self> {
        Self::acquire(device, true)
    }

    /// Returns the stream that this thread's operations on `device` are enqueued on.
    pub fn current(device: Device) -> Result<Self> {
        Self::acquire(device, false)
    }

    /// Calls `work` with this stream and its device as the thread's current ones.
    pub fn run_in_scope<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut guard = null_mut();
        self.raw.map_or(Ok(()), |raw| bpb_enter(raw, &mut guard).into_result())?;
        let result = work();
        // SAFETY: `guard` is null, or was created above on this thread.
        unsafe { bpb_leave(guard) };
        result
    }

    /// Prevents the allocator from reusing the memory of `tensor`, which another stream allocated,
    /// while this stream may still access it.
    pub fn record_stream(self, tensor: &Tensor) -> Result<()> {
        // SAFETY: the tensor is alive.
        self.raw.map_or(Ok(()), |raw| unsafe { bpb_keep(raw, tensor.as_ptr()) }.into_result())
    }

    /// Records an event after the work enqueued so far.
    pub fn record_event(self) -> Result<Event> {
        let mut event = null_mut();
        self.raw.map_or(Ok(()), |raw| bpb_mark(raw, &mut event).into_result())?;
        Ok(Event(NonNull::new(event)))
    }

    /// Makes the stream's later work wait for `event`, without blocking the host.
    pub fn wait_event(self, event: &Event) -> Result<()> {
        // SAFETY: the event is alive.
        self.raw
            .zip(event.0)
            .map_or(Ok(()), |(raw, event)| unsafe { bpb_follow(raw, event) }.into_result())
    }
}

impl Event {
    /// Returns whether the event has completed, without blocking.
    pub fn is_complete(&self) -> Result<bool> {
        let mut is_complete = true;
        self.0.map_or(Ok(()), |event| {
            // SAFETY: the event is alive.
            unsafe { bpb_is_reached(event, &mut is_complete) }.into_result()
        })?;
        Ok(is_complete)
    }

    /// Blocks until the event completes. Fails after `EVENT_TIMEOUT`.
    pub fn synchronize(&self) -> Result<()> {
        let started = Instant::now();
        while !self.is_complete()? {
            ensure!(
                started.elapsed() < EVENT_TIMEOUT,
                "the GPU has not finished its work in {} minutes",
                EVENT_TIMEOUT.as_secs() / 60
            );
            if started.elapsed() < SPIN_DURATION {
                std::thread::yield_now()
            } else {
                std::thread::sleep(SPIN_DURATION / 20)
            }
        }
        Ok(())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some(event) = self.0 {
            // SAFETY: the event is not used again.
            unsafe { bpb_forget(event) };
        }
    }
}

/// Copies `values` into a host tensor, which is pinned if `device` is a GPU. Any thread may call
/// this. `values` must not be in pinned memory already.
pub fn stage_on_host<T: Element + Pod>(values: &[T], device: Device) -> Result<Tensor> {
    let bytes = cast_slice::<_, u8>(values);
    let Device::Cuda(gpu) = (if bytes.is_empty() { Device::Cpu } else { device }) else {
        let tensor = Tensor::f_empty([values.len() as i64], (T::KIND, Device::Cpu))?;
        if !values.is_empty() {
            // SAFETY: the tensor is new, on the CPU, and as long as the values.
            unsafe {
                tensor
                    .data_ptr()
                    .cast::<T>()
                    .copy_from_nonoverlapping(values.as_ptr(), values.len())
            };
        }
        return Ok(tensor);
    };
    let mut tensor = null_mut();
    // SAFETY: the bytes are only read, and the returned pointer is a new tensor.
    unsafe {
        bpb_stage(bytes.as_ptr(), bytes.len() as i64, gpu as i64, &mut tensor).into_result()?;
        Ok(Tensor::from_ptr(tensor).f_view_dtype(T::KIND)?)
    }
}

/// Calls [`stage_on_host`] on the `f32` values of the contiguous CPU `tensor`.
pub fn stage_tensor(tensor: &Tensor, device: Device) -> Result<Tensor> {
    // SAFETY: staging writes only to the tensor that it allocates.
    stage_on_host::<f32>(unsafe { super::get_elements(tensor) }, device)
}

/// Starts copying the host tensor `staged` to `device`, without blocking the host.
pub fn copy_to_device(staged: &Tensor, device: Device) -> Result<Tensor> {
    Ok(staged.f_to_device_(device, staged.kind(), true, false)?)
}

/// Stages `values` and starts copying them to `device`, without blocking the host.
pub fn upload_slice<T: Element + Pod>(values: &[T], device: Device) -> Result<Tensor> {
    copy_to_device(&stage_on_host(values, device)?, device)
}

/// Uploads `values` to `device` as a tensor of `i32`.
pub fn upload_indices(values: &[u32], device: Device) -> Result<Tensor> {
    upload_slice(cast_slice::<_, i32>(values), device)
}

/// The tensors of an Adam step. Each list has one contiguous tensor for each parameter.
pub struct AdamTensors<'a> {
    /// The parameters, which the step updates.
    pub parameters: Vec<&'a Tensor>,
    /// Their gradients.
    pub gradients: Vec<&'a Tensor>,
    /// The running means of the gradients, which the step updates.
    pub first_moments: Vec<&'a Tensor>,
    /// The running means of the squared gradients, which the step updates.
    pub second_moments: Vec<&'a Tensor>,
}

/// The hyperparameters of an Adam step. `device.cpp` mirrors this struct.
#[repr(C)]
pub struct AdamHyperparameters {
    /// The learning rate.
    pub learning_rate: f64,
    /// The decay rate of the first moments.
    pub beta1: f64,
    /// The decay rate of the second moments.
    pub beta2: f64,
    /// The L2 penalty, which is added to the gradients.
    pub weight_decay: f64,
    /// The constant that is added to the denominator.
    pub epsilon: f64,
}

/// Runs optimizer step `step` of Adam in one kernel.
pub fn run_fused_adam(
    tensors: AdamTensors<'_>,
    step: usize,
    hyperparameters: AdamHyperparameters,
) -> Result<()> {
    let lists =
        [tensors.parameters, tensors.gradients, tensors.first_moments, tensors.second_moments];
    let count = lists[0].len();
    let tensors = Vec::from_iter(lists.iter().flatten().map(|tensor| tensor.as_ptr()));
    let matches_parameters = |list: &Vec<&Tensor>| {
        list.len() == count
            && list.iter().zip(&lists[0]).all(|(tensor, parameter)| {
                tensor.is_contiguous() && tensor.numel() == parameter.numel()
            })
    };
    assert!(count > 0 && lists.iter().all(matches_parameters));
    // SAFETY: there are four lists of `count` live tensors, of matching sizes.
    unsafe { bpb_adam(tensors.as_ptr(), count, step as f64, &hyperparameters) }.into_result()
}

/// An asynchronous copy of a tensor to the host.
pub struct Download(Tensor, Event);

impl Download {
    /// Starts copying `tensor` on the current stream.
    pub fn start(tensor: &Tensor) -> Result<Self> {
        let host_tensor = tensor.f_to_device_(Device::Cpu, tensor.kind(), true, false)?;
        Ok(Self(host_tensor, Stream::current(tensor.device())?.record_event()?))
    }

    /// Blocks until the copy completes, and returns its values.
    pub fn wait_for_values<T: Pod>(&self) -> Result<Vec<T>> {
        self.1.synchronize().map(|()| super::copy_elements(&self.0))
    }
}

/// Tracks the peak tensor memory of a device in each step.
pub struct PeakMemoryTracker {
    gpu: i64,
    /// The memory that stays allocated between steps.
    resident_bytes: u64,
    /// The highest memory usage observed so far, including the resident memory.
    pub peak_bytes: u64,
}

impl PeakMemoryTracker {
    /// Creates a tracker for `device`. On the CPU it counts only tensors that are allocated later,
    /// so it must be created before other threads allocate any.
    pub fn new(device: Device) -> Self {
        let gpu = if let Device::Cuda(gpu) = device { gpu as i64 } else { -1 };
        if gpu < 0 {
            bpb_count_cpu_memory();
        }
        Self { gpu, resident_bytes: 0, peak_bytes: 0 }
    }

    fn take_stats(&mut self) -> Result<[u64; 2]> {
        let mut allocated_bytes = 0;
        let mut peak_bytes = 0;
        bpb_take_memory(self.gpu, &mut allocated_bytes, &mut peak_bytes).into_result()?;
        self.peak_bytes = self.peak_bytes.max(peak_bytes);
        Ok([allocated_bytes, peak_bytes])
    }

    /// Treats the currently allocated memory as resident, which excludes it from each step's peak.
    pub fn reset_baseline(&mut self) -> Result<()> {
        self.take_stats().map(|[allocated_bytes, _]| self.resident_bytes = allocated_bytes)
    }

    /// Returns the peak memory above the resident memory since the last call, and resets the peak.
    pub fn take_step_bytes(&mut self) -> Result<u64> {
        self.take_stats().map(|[_, peak_bytes]| peak_bytes.saturating_sub(self.resident_bytes))
    }
}

/// Makes `gpu` this thread's current device. Events would otherwise create a context on GPU 0.
pub fn set_current_gpu(gpu: usize) -> Result<Device> {
    bpb_use_gpu(gpu as i64).into_result().map(|()| Device::Cuda(gpu))
}

/// Sets whether libtorch's `f32` matrix products on a GPU may round their inputs to TF32.
pub fn set_tf32(is_allowed: bool) {
    bpb_set_tf32(is_allowed);
}

/// Returns the free memory of `gpu` in bytes.
pub fn get_free_bytes(gpu: usize) -> Result<u64> {
    let mut free_bytes = 0;
    bpb_free_memory(gpu as i64, &mut free_bytes).into_result().map(|()| free_bytes)
}
