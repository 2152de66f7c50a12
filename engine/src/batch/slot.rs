//! The buffer that a batch is built in.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use bpb_core::memory::{Arena, SealedFile, compute_mapping_bytes};
use bpb_core::{Error, Result};

use crate::memory_pool::{MemoryCategory, MemoryPool, MemoryReservation};

/// A function that pins memory, so that a device can read it in place until the guard is dropped.
pub type PinFn = dyn Fn(&[u8]) -> Result<Box<dyn PinGuard>> + Send + Sync;

/// Keeps memory pinned. A device may still be copying that memory when its user releases it.
pub trait PinGuard: Send + Sync {
    /// Records that the user has finished enqueuing copies of the memory.
    fn mark_released(&mut self);

    /// Waits until the copies that were enqueued before the last release are complete.
    fn wait_until_idle(&mut self) -> Result<()>;
}

/// A reusable buffer that grows to the largest batch it has held.
pub struct Slot {
    /// The pinned length and its guard. It is declared first so that it is dropped before `arena`.
    pinned: Option<(usize, Box<dyn PinGuard>)>,
    arena: Arena<u8>,
    /// The memfd that `arena` maps, if the slot is shared with another process.
    file: Option<SealedFile>,
    /// The length of the prefix of a shared arena that this process has moved to huge pages. It is
    /// `None` in the process that only reads.
    huge_page_bytes: Option<usize>,
    reservation: Option<MemoryReservation>,
}

impl Slot {
    /// Creates an empty slot in this process's private memory.
    pub fn new_private() -> Result<Self> {
        Ok(Self {
            pinned: None,
            arena: Arena::new(0)?,
            file: None,
            huge_page_bytes: None,
            reservation: None,
        })
    }

    /// Creates an empty slot whose descriptor another process can map. It is a memfd, so the size
    /// of `/dev/shm` does not limit it and nothing outlives the two processes.
    pub fn new_shared() -> Result<Self> {
        let file =
            SealedFile::create("bpb-batch").map_err(Error::system("create shared memory"))?;
        Ok(Self { file: Some(file), huge_page_bytes: Some(0), ..Self::new_private()? })
    }

    /// Attaches to the `descriptor` of a slot that another process created with
    /// [`Self::new_shared`]. Fails unless it is a memfd that is sealed against shrinking.
    /// [`Self::reserve`] maps it, after it has checked the file's size.
    pub fn attach(descriptor: OwnedFd) -> Result<Self> {
        let file = SealedFile::from_descriptor(descriptor)
            .map_err(Error::system("attach to shared memory"))?;
        Ok(Self { file: Some(file), ..Self::new_private()? })
    }

    /// Returns the file descriptor of a shared slot, or `None` for a private one.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(SealedFile::as_fd)
    }

    /// Returns the slot's whole mapping, which may be longer than the batch in it.
    pub fn as_bytes(&self) -> &[u8] {
        &self.arena
    }

    /// Grows the slot's reservation in the memory pool to cover `bytes`, until the slot is dropped.
    pub(crate) fn reserve_budget(
        &mut self,
        memory_pool: &Arc<MemoryPool>,
        bytes: usize,
    ) -> Result<()> {
        let bytes = compute_mapping_bytes(bytes) as u64;
        match &mut self.reservation {
            Some(reservation) => reservation.grow_to(bytes),
            None => memory_pool
                .reserve(MemoryCategory::Batches, bytes)
                .map(|reservation| self.reservation = Some(reservation)),
        }
    }

    /// Pins at least the first `bytes` bytes with `pin_fn`, unless they are already pinned. Pinning
    /// takes far longer than building a batch, so some headroom is pinned too.
    pub fn pin_memory(&mut self, bytes: usize, pin_fn: &PinFn) -> Result<()> {
        if self.pinned.as_ref().map_or(0, |pinned| pinned.0) < bytes {
            self.pinned = None;
            let capacity_bytes = (bytes + bytes / 16).min(self.arena.len());
            self.pinned = Some((capacity_bytes, pin_fn(&self.arena[..capacity_bytes])?));
        }
        Ok(())
    }

    /// Calls [`PinGuard::mark_released`] if the slot is pinned.
    pub fn mark_released(&mut self) {
        if let Some((_, guard)) = &mut self.pinned {
            guard.mark_released();
        }
    }

    /// Calls [`PinGuard::wait_until_idle`] if the slot is pinned. Call it before writing to the
    /// slot.
    pub fn wait_until_idle(&mut self) -> Result<()> {
        self.pinned.as_mut().map_or(Ok(()), |(_, guard)| guard.wait_until_idle())
    }

    /// Returns the first `bytes` bytes. A private slot that has to grow discards its contents.
    pub fn reserve(&mut self, bytes: usize) -> Result<&mut [u8]> {
        if self.arena.len() < bytes {
            // Untouched pages use no memory, and the headroom avoids remapping for the next batch.
            let capacity_bytes = bytes.saturating_add(bytes / 4);
            self.pinned = None;
            self.arena = match &self.file {
                Some(file) => Arena::map_shared(file, capacity_bytes)?,
                None => Arena::new(capacity_bytes)?,
            };
        }
        if let Some(huge_page_bytes) =
            self.huge_page_bytes.as_mut().filter(|converted_bytes| **converted_bytes < bytes)
        {
            *huge_page_bytes = self.arena.force_huge_pages(*huge_page_bytes..bytes);
        }
        Ok(&mut self.arena[..bytes])
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, SealFlags};

    use super::*;

    fn create_memfd(seals: SealFlags) -> OwnedFd {
        let descriptor = rustix::fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::fcntl_add_seals(&descriptor, seals).unwrap();
        descriptor
    }

    #[test]
    fn attach_rejects_a_file_that_can_shrink() {
        for descriptor in [create_memfd(SealFlags::empty()), tempfile::tempfile().unwrap().into()] {
            let error = Slot::attach(descriptor).err().unwrap();
            assert!(error.to_string().contains("F_SEAL_SHRINK"), "{error}");
        }
    }

    #[test]
    fn reserve_rejects_a_short_file_that_cannot_grow() {
        let mut slot = Slot::attach(create_memfd(SealFlags::SHRINK | SealFlags::GROW)).unwrap();
        assert!(slot.reserve(4096).is_err());
    }

    #[test]
    fn attached_slot_reads_what_its_creator_wrote() {
        let mut slot = Slot::new_shared().unwrap();
        slot.reserve(3).unwrap().copy_from_slice(b"abc");
        let descriptor = slot.descriptor().unwrap().try_clone_to_owned().unwrap();
        assert_eq!(Slot::attach(descriptor).unwrap().reserve(3).unwrap(), b"abc");
    }
}
