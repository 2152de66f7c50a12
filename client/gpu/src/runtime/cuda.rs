//! The CUDA backend. The driver is loaded at run time, and its primary context is shared with
//! torch.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use bpb_engine::{Error, Result};
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult, CUstreamCaptureMode};
use parking_lot::Mutex;

use super::backend::{Backend, Handle, MemoryKind};
use super::kernel::{BLOCK_SIZE, KernelEntry};
use super::{Address, Program, compile_cubin};

/// A loaded module, or why its program failed to compile.
type ModuleCell = Arc<OnceLock<Result<Handle, String>>>;

/// One GPU, with the kernels that have been loaded on it.
pub(super) struct Cuda {
    /// CUDA's index of the GPU.
    pub ordinal: usize,
    /// The retained primary context.
    pub context: Handle,
    /// The GPU's UUID.
    pub uuid: [u8; 16],
    compute_capability: u32,
    /// The loaded modules, keyed by the address of their program.
    modules: Mutex<HashMap<usize, ModuleCell>>,
    /// The resolved kernels, keyed by the address of their entry.
    functions: Mutex<HashMap<usize, Handle>>,
}

/// Converts `result` to an error whose message is "cannot" followed by `action`.
pub(super) fn check_result(action: &str, result: CUresult) -> Result<()> {
    result.result().map_err(|error| {
        let reason = error.error_string().map(|text| text.to_string_lossy().into_owned());
        let reason = format!("{} ({result:?})", reason.unwrap_or_default());
        Error::system(action)(std::io::Error::other(reason))
    })
}

pub(super) fn is_driver_present() -> bool {
    // SAFETY: loading the driver runs only its own initializers.
    unsafe { sys::is_culib_present() }
}

impl Cuda {
    /// Opens the GPU with index `ordinal`. Fails if the driver or the GPU is missing.
    pub fn open(ordinal: usize) -> Result<Self> {
        let action = format!("open GPU {ordinal}");
        if !is_driver_present() {
            return Err(Error::system(action)(std::io::Error::other("libcuda.so is missing")));
        }
        let mut device = 0;
        let mut context = null_mut();
        let mut version = [0; 2];
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        let attributes = [
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        ];
        // SAFETY: each call only writes its output. The context is retained until the process ends.
        unsafe {
            check_result(&action, sys::cuInit(0))?;
            check_result(&action, sys::cuDeviceGet(&mut device, ordinal as i32))?;
            check_result(&action, sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
            check_result(&action, sys::cuDeviceGetUuid_v2(&mut uuid, device))?;
            for (value, attribute) in version.iter_mut().zip(attributes) {
                check_result(&action, sys::cuDeviceGetAttribute(value, attribute, device))?;
            }
        }
        Ok(Self {
            ordinal,
            context: context as Handle,
            uuid: uuid.bytes.map(|byte| byte as u8),
            compute_capability: (10 * version[0] + version[1]) as u32,
            modules: Mutex::default(),
            functions: Mutex::default(),
        })
    }

    /// Runs `driver_call` in this GPU's context, then restores the thread's. The relaxed capture
    /// mode keeps the call from invalidating a graph that another thread is capturing.
    pub fn call_driver(&self, action: &str, driver_call: impl FnOnce() -> CUresult) -> Result<()> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained, and both changes to the thread are undone.
        let result = unsafe {
            check_result(action, sys::cuCtxPushCurrent_v2(self.context as _))?;
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            let result = driver_call();
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            sys::cuCtxPopCurrent_v2(&mut null_mut());
            result
        };
        check_result(action, result)
    }

    /// Like [`Self::call_driver`], for a driver function that outputs a handle.
    fn create_handle<T>(
        &self,
        action: &str,
        driver_call: impl FnOnce(&mut *mut T) -> CUresult,
    ) -> Result<Handle> {
        let mut handle = null_mut();
        self.call_driver(action, || driver_call(&mut handle))?;
        Ok(handle as Handle)
    }

    fn get_module(&self, program: &'static Program) -> Result<Handle> {
        let mut modules = self.modules.lock();
        let cell = modules.entry(std::ptr::from_ref(program).addr()).or_default().clone();
        drop(modules);
        let load = || {
            let (cubin, _) = compile_cubin(program, self.compute_capability)?;
            // SAFETY: the image is a complete cubin.
            self.create_handle("load the GPU kernels", |module| unsafe {
                sys::cuModuleLoadData(module, cubin.as_ptr().cast())
            })
        };
        let module = cell.get_or_init(|| load().map_err(|error| error.to_string()));
        module.clone().map_err(|reason| Error::system("use the GPU")(std::io::Error::other(reason)))
    }

    fn get_function(&self, kernel: &'static KernelEntry) -> Result<Handle> {
        let key = std::ptr::from_ref(kernel).addr();
        let lock = || self.functions.lock();
        if let Some(&function) = lock().get(&key) {
            return Ok(function);
        }
        let module = self.get_module(kernel.program)?;
        let name = CString::new(kernel.name).expect("a kernel name contains no NUL");
        // SAFETY: modules stay loaded.
        let function = self.create_handle("find a GPU kernel", |function| unsafe {
            sys::cuModuleGetFunction(function, module as _, name.as_ptr())
        })?;
        lock().insert(key, function);
        Ok(function)
    }
}

// Each unsafe block below is one driver call. Its outputs are local variables, and the contract of
// `Backend` makes the caller responsible for its handles and addresses.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Backend for Cuda {
    fn get_free_bytes(&self) -> Result<u64> {
        let mut free_bytes = 0;
        self.call_driver("query the GPU's memory", || unsafe {
            sys::cuMemGetInfo_v2(&mut free_bytes, &mut 0)
        })?;
        Ok(free_bytes as u64)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Address> {
        if kind == MemoryKind::Pinned {
            let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP | sys::CU_MEMHOSTALLOC_PORTABLE;
            let action = format!("allocate {bytes} bytes of pinned memory");
            let address = self.create_handle::<c_void>(&action, |address| unsafe {
                sys::cuMemHostAlloc(address, bytes, flags)
            });
            return Ok(address? as Address);
        }
        let mut address = 0;
        self.call_driver(&format!("allocate {bytes} bytes on GPU {}", self.ordinal), || unsafe {
            sys::cuMemAlloc_v2(&mut address, bytes)
        })?;
        Ok(address)
    }

    unsafe fn free(&self, kind: MemoryKind, address: Address, _: usize) {
        let _ = self.call_driver("free memory", || match kind {
            MemoryKind::Device => unsafe { sys::cuMemFree_v2(address) },
            MemoryKind::Pinned => unsafe { sys::cuMemFreeHost(address as _) },
        });
    }

    fn create_pool(&self) -> Result<Handle> {
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: self.ordinal as i32,
            },
            win32SecurityAttributes: null_mut(),
            maxSize: 0,
            usage: 0,
            reserved: [0; _],
        };
        let action = "create a GPU memory pool";
        let pool =
            self.create_handle(action, |pool| unsafe { sys::cuMemPoolCreate(pool, &properties) })?;
        // Otherwise every synchronization returns the pool's free memory to the driver.
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut threshold = u64::MAX;
        self.call_driver(action, || unsafe {
            sys::cuMemPoolSetAttribute(pool as _, attribute, (&raw mut threshold).cast())
        })?;
        Ok(pool)
    }

    unsafe fn destroy_pool(&self, pool: Handle) {
        let _ = self.call_driver("destroy a pool", || unsafe { sys::cuMemPoolDestroy(pool as _) });
    }

    unsafe fn allocate_pooled(
        &self,
        pool: Handle,
        stream: Handle,
        bytes: usize,
    ) -> Result<Address> {
        let mut address = 0;
        self.call_driver("allocate a batch's array on the GPU", || unsafe {
            sys::cuMemAllocFromPoolAsync(&mut address, bytes, pool as _, stream as _)
        })?;
        Ok(address)
    }

    unsafe fn free_pooled(&self, stream: Handle, address: Address, _: usize) {
        let _ = self
            .call_driver("free memory", || unsafe { sys::cuMemFreeAsync(address, stream as _) });
    }

    fn create_stream(&self, is_high_priority: bool) -> Result<Handle> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        self.create_handle("create a CUDA stream", |stream| unsafe {
            sys::cuStreamCreateWithPriority(stream, flags, -i32::from(is_high_priority))
        })
    }

    unsafe fn destroy_stream(&self, stream: Handle) {
        let _ = self
            .call_driver("destroy a stream", || unsafe { sys::cuStreamDestroy_v2(stream as _) });
    }

    fn create_event(&self) -> Result<Handle> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        self.create_handle("create a CUDA event", |event| unsafe {
            sys::cuEventCreate(event, flags)
        })
    }

    unsafe fn destroy_event(&self, event: Handle) {
        let _ =
            self.call_driver("destroy an event", || unsafe { sys::cuEventDestroy_v2(event as _) });
    }

    unsafe fn record_event(&self, stream: Handle, event: Handle) -> Result<()> {
        self.call_driver("record a CUDA event", || unsafe {
            sys::cuEventRecord(event as _, stream as _)
        })
    }

    unsafe fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()> {
        self.call_driver("order two CUDA streams", || unsafe {
            sys::cuStreamWaitEvent(stream as _, event as _, 0)
        })
    }

    unsafe fn is_event_complete(&self, event: Handle) -> Result<bool> {
        let mut is_complete = true;
        self.call_driver("complete the GPU's work", || {
            match unsafe { sys::cuEventQuery(event as _) } {
                CUresult::CUDA_ERROR_NOT_READY => {
                    is_complete = false;
                    CUresult::CUDA_SUCCESS
                }
                result => result,
            }
        })?;
        Ok(is_complete)
    }

    fn load_program(&self, program: &'static Program) -> Result<()> {
        self.get_module(program).map(drop)
    }

    unsafe fn launch(
        &self,
        stream: Handle,
        kernel: &'static KernelEntry,
        block_count: u32,
        arguments: &[u64],
    ) -> Result<()> {
        let function = self.get_function(kernel)?;
        let mut parameters = [arguments.as_ptr().cast_mut().cast()];
        self.call_driver("launch a GPU kernel", || unsafe {
            sys::cuLaunchKernel(
                function as _,
                block_count,
                1,
                1,
                BLOCK_SIZE as u32,
                1,
                1,
                0,
                stream as _,
                parameters.as_mut_ptr(),
                null_mut(),
            )
        })
    }

    unsafe fn copy(&self, stream: Handle, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.call_driver("copy between the host and the GPU", || unsafe {
            sys::cuMemcpyAsync(to, from, bytes, stream as _)
        })
    }

    unsafe fn zero(&self, stream: Handle, address: Address, bytes: usize) -> Result<()> {
        self.call_driver("clear GPU memory", || unsafe {
            sys::cuMemsetD8Async(address, 0, bytes, stream as _)
        })
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        self.call_driver("capture a CUDA graph", || unsafe {
            sys::cuStreamBeginCapture_v2(stream as _, mode)
        })
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let graph = self.create_handle("capture a CUDA graph", |graph| unsafe {
            sys::cuStreamEndCapture(stream as _, graph)
        })?;
        self.create_handle("instantiate a CUDA graph", |executable| unsafe {
            let result = sys::cuGraphInstantiateWithFlags(executable, graph as _, 0);
            sys::cuGraphDestroy(graph as _);
            result
        })
    }

    unsafe fn launch_graph(&self, stream: Handle, graph: Handle) -> Result<()> {
        self.call_driver("launch a CUDA graph", || unsafe {
            sys::cuGraphLaunch(graph as _, stream as _)
        })
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        let _ =
            self.call_driver("destroy a graph", || unsafe { sys::cuGraphExecDestroy(graph as _) });
    }
}
