//! A handle to a GPU or to the CPU emulator.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;

use bpb_engine::{Error, Result};
use parking_lot::Mutex;

use super::Program;
use super::backend::Backend;
use super::compiler::is_nvrtc_present;
use super::cuda::{Cuda, is_driver_present};
use super::emulator::Emulator;

/// Each GPU is opened once, so that its kernels are compiled once.
static OPEN_GPUS: Mutex<Vec<Device>> = Mutex::new(Vec::new());

/// A handle to a device. Clones share its memory statistics.
#[derive(Clone)]
pub struct Device {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) cuda: Option<Arc<Cuda>>,
    allocated_bytes: Arc<AtomicU64>,
}

impl Device {
    /// Returns whether the CUDA driver and NVRTC can both be loaded.
    pub fn is_cuda_available() -> bool {
        is_driver_present() && is_nvrtc_present()
    }

    /// Opens the GPU with CUDA's index `ordinal`.
    pub fn open_cuda(ordinal: usize) -> Result<Self> {
        let mut gpus = OPEN_GPUS.lock();
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.cuda_ordinal() == Some(ordinal)) {
            return Ok(gpu.clone());
        }
        let cuda = Arc::new(Cuda::open(ordinal)?);
        let gpu = Self { backend: cuda.clone(), cuda: Some(cuda), allocated_bytes: Arc::default() };
        Ok(gpus.push_mut(gpu).clone())
    }

    /// Creates a device that runs the same kernels on the calling thread.
    pub fn create_emulator() -> Self {
        Self { backend: Arc::new(Emulator::default()), cuda: None, allocated_bytes: Arc::default() }
    }

    /// Returns CUDA's index of the GPU, or `None` for the emulator.
    pub fn cuda_ordinal(&self) -> Option<usize> {
        self.cuda.as_ref().map(|cuda| cuda.ordinal)
    }

    /// Returns the GPU's UUID, which is the same in every process.
    pub fn cuda_uuid(&self) -> Option<[u8; 16]> {
        self.cuda.as_ref().map(|cuda| cuda.uuid)
    }

    /// Returns the device memory that no process has allocated.
    pub fn get_free_bytes(&self) -> Result<u64> {
        self.backend.get_free_bytes()
    }

    /// Returns the size of this device's live [`Buffer`](super::Buffer)s.
    pub fn allocated_bytes(&self) -> u64 {
        self.allocated_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn add_allocated_bytes(&self, bytes: i64) {
        self.allocated_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// Starts compiling `program` on another thread. A failure is reported by its first launch.
    pub fn compile_in_background(&self, program: &'static Program) -> Result<Compilation> {
        let backend = self.backend.clone();
        let thread = std::thread::Builder::new().name("bpb-kernels".into());
        let spawned = thread.spawn(move || drop(backend.load_program(program)));
        Ok(Compilation(Some(spawned.map_err(Error::system("start a thread"))?)))
    }
}

/// Waits for its thread when it is dropped, since NVRTC must not be running when the process exits.
#[must_use]
pub struct Compilation(Option<JoinHandle<()>>);

impl Drop for Compilation {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}
