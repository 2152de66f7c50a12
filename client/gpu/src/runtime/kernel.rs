//! Kernel sources, and the Rust declarations of their entry points.
#![allow(unsafe_code)]

use std::marker::PhantomData;

/// An address that kernels can use. Zero is null.
pub type Address = u64;

/// `BLOCK_SIZE` of `prelude.h`.
pub(super) const BLOCK_SIZE: usize = 256;

/// `HostLaunch` of `prelude.h`.
#[repr(C)]
pub struct HostLaunch {
    /// The number of blocks to run.
    pub(super) block_count: u64,
    /// The size of the kernel's arguments in Rust, which the kernel compares with its own.
    pub(super) argument_bytes: u64,
    /// The start and the end of each pinned allocation.
    pub(super) pinned_ranges: *const [Address; 2],
    /// The length of `pinned_ranges`.
    pub(super) pinned_range_count: u64,
    /// The bytes that the kernel has read from those ranges.
    pub(super) pinned_read_bytes: u64,
    /// The block that is running.
    pub(super) block_index: u64,
}

/// Kernel sources that NVRTC compiles together, after `prelude.h` and `batch.h`. The owning crate's
/// build script compiles the same files for the CPU.
pub struct Program {
    /// The text of each source file, in compilation order.
    pub sources: &'static [&'static str],
}

/// The type-erased part of a [`Kernel`].
pub(super) struct KernelEntry {
    /// The kernel's symbol name.
    pub name: &'static str,
    /// The program that defines the kernel.
    pub program: &'static Program,
    /// The CPU build of the kernel, which the emulator calls.
    pub host_function: HostFunction,
}

type HostFunction = unsafe extern "C" fn(*mut HostLaunch, *const u64) -> bool;

/// A kernel whose `Arguments` mirror its struct in the source. Declare one with [`crate::kernels`].
pub struct Kernel<Arguments> {
    pub(super) entry: KernelEntry,
    arguments: PhantomData<Arguments>,
}

impl<Arguments> Kernel<Arguments> {
    /// Creates the kernel `name` of `program`. Only [`crate::kernels`] calls it.
    #[doc(hidden)]
    pub const fn new(
        name: &'static str,
        program: &'static Program,
        host_function: HostFunction,
    ) -> Self {
        Self { entry: KernelEntry { name, program, host_function }, arguments: PhantomData }
    }
}

/// Declares a static [`Kernel`] for each `KERNEL` of a program: `STATIC = name(Arguments);`.
#[macro_export]
macro_rules! kernels {
    ($program:path: $($visibility:vis $static:ident = $name:ident($arguments:ty);)+) => {$(
        unsafe extern "C" {
            fn $name(launch: *mut $crate::runtime::HostLaunch, arguments: *const u64) -> bool;
        }
        $visibility static $static: $crate::runtime::Kernel<$arguments> =
            $crate::runtime::Kernel::new(stringify!($name), &$program, $name);
    )+};
}
