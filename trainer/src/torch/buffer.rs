//! Allocates matrices from memory that is reused across steps. Fresh memory costs one page fault
//! per page, which is more time than most kernels spend on that page.
//!
//! Allocation is first-fit, so the resident memory is that of the largest step, however much the
//! steps differ.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use bpb_core::memory::Arena;
use bpb_engine::Result;
use parking_lot::{Mutex, MutexGuard};
use tch::Tensor;

/// The minimum number of `f32` values for which a region reserves address space.
const REGION_VALUES: usize = 1 << 28;

/// The alignment of a buffer in `f32` values, which is one cache line.
const ALIGNMENT: usize = 16;

struct Region {
    arena: Arena<f32>,
    /// The index ranges of the live buffers, in ascending order.
    allocations: Vec<Range<usize>>,
    /// The highest end of an allocation since the last call of `Buffer::take_peak_bytes`.
    peak_len: usize,
    /// The highest end of an allocation since the region was created.
    touched_len: usize,
}

static REGIONS: Mutex<Vec<Region>> = Mutex::new(Vec::new());

fn lock_regions() -> MutexGuard<'static, Vec<Region>> {
    REGIONS.lock()
}

impl Region {
    fn allocate(&mut self, len: usize) -> Option<NonNull<f32>> {
        let size = len.max(1).next_multiple_of(ALIGNMENT);
        let starts = [0].into_iter().chain(self.allocations.iter().map(|range| range.end));
        let ends =
            self.allocations.iter().map(|range| range.start).chain([self.arena.item_count()]);
        let (index, (start, _)) =
            starts.zip(ends).enumerate().find(|(_, (start, end))| end - start >= size)?;
        self.allocations.insert(index, start..start + size);
        (self.peak_len, self.touched_len) =
            (self.peak_len.max(start + size), self.touched_len.max(start + size));
        NonNull::new(self.as_mut_ptr().wrapping_add(start))
    }

    fn as_mut_ptr(&self) -> *mut f32 {
        self.arena.as_raw().cast()
    }
}

/// An owned slice of `f32` values in a reused region.
pub struct Buffer {
    values: NonNull<f32>,
    len: usize,
}

// SAFETY: a buffer owns its values exclusively, as a `Vec` does.
unsafe impl Send for Buffer {}
// SAFETY: a shared reference gives only read access to the values.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Allocates `len` values, which hold whatever the memory's previous user wrote.
    pub fn new(len: usize) -> Result<Self> {
        let mut regions = lock_regions();
        if let Some(values) = regions.iter_mut().find_map(|region| region.allocate(len)) {
            return Ok(Self { values, len });
        }
        let arena = Arena::new(len.saturating_add(len / 4).max(REGION_VALUES))?;
        let region = regions.push_mut(Region {
            arena,
            allocations: Vec::new(),
            peak_len: 0,
            touched_len: 0,
        });
        Ok(Self { values: region.allocate(len).expect("the new region holds len values"), len })
    }

    /// Allocates `len` zeros.
    pub fn zeroed(len: usize) -> Result<Self> {
        let mut buffer = Self::new(len)?;
        buffer.fill(0.0);
        Ok(buffer)
    }

    /// Converts the buffer into a matrix with `width` columns, without copying.
    pub fn into_tensor(self, width: usize) -> Tensor {
        super::wrap_as_tensor(self, |buffer| &mut **buffer, width)
    }

    /// Returns the peak memory that buffers have spanned since the last call, and resets it.
    pub fn take_peak_bytes() -> u64 {
        lock_regions()
            .iter_mut()
            .map(|region| 4 * std::mem::take(&mut region.peak_len) as u64)
            .sum()
    }

    /// Unmaps the regions that hold no buffer and have touched more than `max_bytes`.
    pub fn release_idle_regions(max_bytes: u64) {
        lock_regions().retain(|region| {
            !region.allocations.is_empty() || 4 * region.touched_len as u64 <= max_bytes
        });
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: only this buffer has the range, and a region with an allocation stays mapped.
        unsafe { std::slice::from_raw_parts(self.values.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.values.as_ptr(), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        for region in lock_regions().iter_mut() {
            let start = region.as_mut_ptr();
            region
                .allocations
                .retain(|range| start.wrapping_add(range.start) != self.values.as_ptr());
        }
    }
}
