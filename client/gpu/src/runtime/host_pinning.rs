//! Pinning the host memory that batches are built in, so that a GPU copies them directly.
#![allow(unsafe_code)]

use std::sync::Arc;

use bpb_engine::{PinFn, PinGuard, Result};
use cudarc::driver::sys;

use super::cuda::Cuda;
use super::{Device, Event};

/// The first driver version with `cuCtxRecordEvent`.
const MIN_FENCE_DRIVER_VERSION: i32 = 12050;

/// Memory that the driver refused to pin. Copies from it are slower, and have read it when they
/// return.
struct Pageable;

impl PinGuard for Pageable {
    fn mark_released(&mut self) {}

    fn wait_until_idle(&mut self) -> Result<()> {
        Ok(())
    }
}

struct Registration {
    cuda: Arc<Cuda>,
    address: usize,
    /// All the work of the context at the last release, and whether recording it failed.
    fence: Option<(Event, bool)>,
}

impl PinGuard for Registration {
    fn mark_released(&mut self) {
        if let Some((event, has_failed)) = &mut self.fence {
            // SAFETY: the context and the event are alive.
            let recorded = self.cuda.call_driver("record a CUDA event", || unsafe {
                sys::cuCtxRecordEvent(self.cuda.context as _, event.handle as _)
            });
            *has_failed = recorded.is_err();
        }
    }

    fn wait_until_idle(&mut self) -> Result<()> {
        if let Some((event, true)) = &self.fence {
            // SAFETY: the context and the event are alive.
            self.cuda.call_driver("record a CUDA event", || unsafe {
                sys::cuCtxRecordEvent(self.cuda.context as _, event.handle as _)
            })?;
        }
        self.fence.as_ref().map_or(Ok(()), |(event, _)| event.wait())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = self.wait_until_idle();
        // SAFETY: this memory was registered, and a slot drops its guard before unmapping it.
        let _ = self
            .cuda
            .call_driver("unpin memory", || unsafe { sys::cuMemHostUnregister(self.address as _) });
    }
}

impl Device {
    /// Returns a function that pins slots for a caller that holds each batch until its copy is
    /// complete. The emulator needs none.
    pub fn create_pinner(&self) -> Option<Arc<PinFn>> {
        self.create_pinner_with(false)
    }

    /// As [`Self::create_pinner`], for a caller that may drop a batch while any stream is still
    /// copying it. A slot is then reused only after all the work enqueued before its release.
    /// Returns `None` if the driver cannot tell when that is.
    pub fn create_fenced_pinner(&self) -> Option<Arc<PinFn>> {
        self.cuda.as_ref()?;
        let mut version = 0;
        // SAFETY: the driver is loaded, and only writes `version`.
        unsafe { sys::cuDriverGetVersion(&mut version) };
        self.create_pinner_with(true).filter(|_| version >= MIN_FENCE_DRIVER_VERSION)
    }

    fn create_pinner_with(&self, is_fenced: bool) -> Option<Arc<PinFn>> {
        let cuda = self.cuda.clone()?;
        let device = self.clone();
        Some(Arc::new(move |bytes: &[u8]| {
            let fence = is_fenced.then(|| Event::new(&device)).transpose()?;
            let start = bytes.as_ptr().cast_mut().cast();
            // SAFETY: `bytes` starts a mapping that outlives the guard.
            let registered = cuda.call_driver("pin a batch's memory", || unsafe {
                sys::cuMemHostRegister_v2(start, bytes.len(), sys::CU_MEMHOSTREGISTER_PORTABLE)
            });
            if registered.is_err() {
                return Ok(Box::new(Pageable) as _);
            }
            // SAFETY: this only undoes the driver's advice, which hides pinned pages from a child.
            unsafe { libc::madvise(start, bytes.len(), libc::MADV_DOFORK) };
            let fence = fence.map(|event| (event, false));
            Ok(Box::new(Registration { cuda: cuda.clone(), address: start.addr(), fence }) as _)
        }))
    }
}
