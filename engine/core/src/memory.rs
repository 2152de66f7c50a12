//! Large buffers on huge pages, software prefetching, and allocator tuning.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytemuck::Pod;
use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

use crate::{Error, Result};

const HUGE_PAGE_BYTES: usize = 2 << 20;
const CACHE_LINE_BYTES: usize = 64;

/// Returns the length of the mapping for an arena of `bytes`. Linux aligns a mapping to huge pages
/// when its length is a multiple of their size.
pub fn compute_mapping_bytes(bytes: usize) -> usize {
    let alignment = if bytes < HUGE_PAGE_BYTES { 1 } else { HUGE_PAGE_BYTES };
    bytes.checked_next_multiple_of(alignment).unwrap_or(bytes)
}

/// A zeroed array that requests huge pages: with small pages, each random read misses the TLB.
/// Memory becomes resident on first access, and is unmapped on drop.
pub struct Arena<T> {
    map: MmapRaw,
    len: usize,
    item: PhantomData<T>,
}

impl<T: Pod> Arena<T> {
    /// Maps an arena of `len` items. Fails with [`Error::Memory`] if the kernel refuses.
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let map = MmapMut::map_anon(compute_mapping_bytes(bytes))
            .map_err(|cause| Error::Memory { bytes, cause })?;
        // Only hints, which kernels without huge pages reject. A huge page at the end would be
        // resident beyond `bytes`, which is all that a budget counts.
        let huge_bytes = bytes - bytes % HUGE_PAGE_BYTES;
        let _ = map.advise_range(Advice::HugePage, 0, huge_bytes);
        let _ = map.advise_range(Advice::NoHugePage, huge_bytes, map.len() - huge_bytes);
        Ok(Self { map: map.into(), len, item: PhantomData })
    }

    /// Returns the number of items. Unlike `len`, it creates no reference to them.
    pub fn item_count(&self) -> usize {
        self.len
    }

    /// Returns the base address, for an owner that synchronizes shared access itself and therefore
    /// never creates a slice of the entire arena.
    pub fn as_raw(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// Returns the complete pages from byte offset `start` on to the kernel.
    ///
    /// # Safety
    /// No reference to those bytes may exist, since they become zeros.
    pub unsafe fn release_from(&self, start: usize) {
        let start = start.next_multiple_of(rustix::param::page_size()).min(self.map.len());
        // SAFETY: guaranteed by the caller. On failure, the memory only stays resident.
        let _ = unsafe {
            self.map.unchecked_advise_range(
                UncheckedAdvice::DontNeed,
                start,
                self.map.len() - start,
            )
        };
    }
}

impl<T> Arena<T> {
    /// Returns the entire mapping, which may be longer than the items.
    #[inline]
    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this long and writable, and is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr(), self.map.len()) }
    }
}

/// A memfd that is sealed against shrinking. Accessing a mapping beyond the end of its file raises
/// SIGBUS, so only such a file can be shared safely with another process.
pub struct SealedFile(File);

impl SealedFile {
    /// Creates an empty file that shows as `name` in `/proc`.
    pub fn create(name: &str) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let descriptor = rustix::fs::memfd_create(name, flags)?;
        rustix::fs::fcntl_add_seals(&descriptor, SealFlags::SHRINK | SealFlags::SEAL)?;
        Self::from_descriptor(descriptor)
    }

    /// Takes ownership of `descriptor`. Fails unless its file is sealed against shrinking.
    pub fn from_descriptor(descriptor: OwnedFd) -> io::Result<Self> {
        // A file that does not support seals returns an error.
        let seals = rustix::fs::fcntl_get_seals(&descriptor).unwrap_or(SealFlags::empty());
        if !seals.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the descriptor is not a memfd with F_SEAL_SHRINK"));
        }
        Ok(Self(descriptor.into()))
    }

    /// Extends the file if it is shorter than `min_bytes`. On success it stays at least that long.
    fn ensure_length(&self, min_bytes: u64) -> io::Result<()> {
        if self.0.metadata()?.len() < min_bytes {
            self.0.set_len(min_bytes)?;
        }
        Ok(())
    }
}

impl AsFd for SealedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Arena<u8> {
    /// Maps the first `bytes` of `file`. Fails if it is shorter and cannot be extended.
    ///
    /// Another process can write to the arena at any time. A store must therefore never use a value
    /// that it reads from the arena as an index or a length, cache it, or send it to anyone else.
    pub fn map_shared(file: &SealedFile, bytes: usize) -> Result<Self> {
        // Mapping over a private arena gives an address aligned to huge pages, and rejects sizes
        // that exceed the machine's memory, which a shared mapping alone does not.
        let arena = Self::new(bytes)?;
        let start = arena.map.as_mut_ptr().cast();
        let length = arena.map.len();
        let map_file = || -> io::Result<_> {
            file.ensure_length(length as u64)?;
            let protection = ProtFlags::READ | ProtFlags::WRITE;
            let flags = MapFlags::SHARED | MapFlags::FIXED;
            // SAFETY: this replaces exactly the arena's own pages, which nothing refers to, with a
            // file that is long enough and cannot shrink. The protocol makes the two processes
            // alternate access. A trainer that writes out of turn changes only plain bytes, on
            // which no address or branch in the store depends, so it corrupts only its own batch.
            Ok(unsafe { rustix::mm::mmap(start, length, protection, flags, file, 0) }?)
        };
        map_file().map_err(|cause| Error::Memory { bytes, cause })?;
        Ok(arena)
    }

    /// Collapses `range`, which must start at a huge page boundary, into huge pages, overwriting
    /// some of its bytes. Returns the end of those pages. Most systems give shared memory no huge
    /// pages by default, and building a batch is then a third slower.
    pub fn force_huge_pages(&mut self, range: Range<usize>) -> usize {
        /// `MADV_COLLAPSE`, of Linux 6.1.
        const COLLAPSE: libc::c_int = 25;
        let end = range.end.next_multiple_of(HUGE_PAGE_BYTES);
        let Some(pages) = self.bytes_mut().get_mut(range.start..end) else { return range.start };
        for page in pages.as_chunks_mut::<HUGE_PAGE_BYTES>().0 {
            // The kernel collapses only a range in which at least one page is resident.
            page[0] = 0;
            // SAFETY: the range belongs to this arena, and collapsing preserves its contents. It is
            // only a hint, so its result is ignored.
            unsafe { libc::madvise(page.as_mut_ptr().cast(), page.len(), COLLAPSE) };
        }
        end
    }
}

impl<T: Pod> Deref for Arena<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping starts at a page and holds this many items, and any bytes are a `T`.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for Arena<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        let bytes = self.len * size_of::<T>();
        bytemuck::cast_slice_mut(&mut self.bytes_mut()[..bytes])
    }
}

/// Makes the allocator return large blocks to the kernel when they are freed. glibc otherwise
/// retains them in per-thread arenas, which takes a busy store a tenth over its budget.
pub fn configure_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set the allocator's thresholds, which it reads under its own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1280 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
        libc::mallopt(
            libc::M_ARENA_MAX,
            std::thread::available_parallelism().map_or(1, |cores| cores.get() as i32),
        );
    }
}

/// Returns the freed blocks that the allocator has retained to the kernel.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only releases free pages, under the allocator's own lock.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Prefetches `items[index]` into the CPU cache. An `index` out of range is harmless.
#[inline(always)]
pub fn prefetch<T>(items: &[T], index: usize) {
    let address = items.as_ptr().wrapping_add(index);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes no register or memory.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Prefetches `rows[start..][..width]`, up to 1 KiB. The hardware prefetcher covers the rest.
#[inline(always)]
pub fn prefetch_row<T>(rows: &[T], start: usize, width: usize) {
    let prefetch_length = width.min(1024 / size_of::<T>());
    for offset in (0..prefetch_length).step_by(CACHE_LINE_BYTES / size_of::<T>()) {
        prefetch(rows, start.wrapping_add(offset));
    }
    prefetch(rows, start.wrapping_add(prefetch_length).wrapping_sub(1));
}
