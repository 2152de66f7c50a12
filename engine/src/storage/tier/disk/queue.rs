//! Asynchronous I/O queues. Each read in flight has its own slot of one buffer.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bpb_core::memory::Arena;
use crossbeam_channel::{Receiver, Sender, unbounded};
use io_uring::{IoUring, opcode, types};

use crate::config::IoBackend;

/// The maximum size of a read. One slot in four has this size: long reads saturate the device at a
/// low queue depth, and short reads need a high one.
pub const LARGE_SLOT_BYTES: usize = 256 << 10;
/// The size of the other slots.
pub const SMALL_SLOT_BYTES: usize = 32 << 10;
const SLOTS_PER_GROUP: usize = 4;
const IO_TIMEOUT: Duration = Duration::from_secs(20);
/// Without io_uring, each read in flight occupies a thread.
const MAX_PREAD_THREADS: usize = 16;

/// Returns whether `slot` has [`LARGE_SLOT_BYTES`].
pub fn is_large_slot(slot: usize) -> bool {
    slot.is_multiple_of(SLOTS_PER_GROUP)
}

/// Returns the offset of `slot` in the buffer, which is also the size of the slots before it.
pub fn compute_slot_offset(slot: usize) -> usize {
    slot * SMALL_SLOT_BYTES + slot.div_ceil(SLOTS_PER_GROUP) * (LARGE_SLOT_BYTES - SMALL_SLOT_BYTES)
}

/// The slot of a finished read, and the number of bytes that it returned.
pub type Completion = (usize, io::Result<usize>);

/// A queue of asynchronous reads into fixed buffer slots.
pub trait IoQueue: Send {
    /// Returns the number of slots, which is the maximum number of reads in flight.
    fn slot_count(&self) -> usize;

    /// Starts reading `file` at `offset` into `slot_range` of `slot`, which must be idle.
    fn submit_read(&mut self, slot: usize, file: &Arc<File>, offset: u64, slot_range: Range<usize>);

    /// Waits for at least one read, and appends all finished reads to `completions`. After an
    /// error, the queue must not be used again.
    fn wait_for_completions(&mut self, completions: &mut Vec<Completion>) -> io::Result<()>;

    /// Returns the contents of `slot`, which must be idle.
    fn get_slot_bytes(&self, slot: usize) -> &[u8];
}

/// The address and length that a pread thread may write to until it sends its completion.
struct ReadTarget(*mut u8, usize);

// SAFETY: the slot is marked in flight, so nothing else accesses it until the thread completes.
unsafe impl Send for ReadTarget {}

enum Driver {
    Uring(Box<IoUring>),
    Pread { jobs: Sender<(usize, Arc<File>, u64, ReadTarget)>, done: Receiver<Completion> },
}

/// An [`IoQueue`] on io_uring or on pread threads.
pub struct SystemQueue {
    driver: Driver,
    /// Backed by huge pages, so that a read's target is physically contiguous.
    buffer: ManuallyDrop<Arena<u8>>,
    /// For each slot with a read in flight, the file, which is kept open until the read completes.
    files_in_flight: Vec<Option<Arc<File>>>,
}

impl IoBackend {
    /// Returns `Uring` or `Pread`. Fails if `self` is `Uring` and io_uring is unavailable, as it
    /// often is in containers.
    pub fn resolve(self) -> io::Result<Self> {
        match self {
            Self::Auto => Ok(if create_ring(2).is_ok() { Self::Uring } else { Self::Pread }),
            Self::Uring => create_ring(2).map(|_| self),
            Self::Pread => Ok(self),
        }
    }

    /// Returns the name of a resolved backend, for reports.
    pub fn name(self) -> &'static str {
        if self == Self::Pread { "pread" } else { "io_uring" }
    }
}

fn create_ring(entries: usize) -> io::Result<IoUring> {
    let ring = IoUring::new(entries as u32)?;
    // Waiting with a timeout needs Linux 5.11.
    if ring.params().is_feature_ext_arg() {
        Ok(ring)
    } else {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl SystemQueue {
    /// Creates a queue with `slot_count` slots. `backend` must be resolved.
    pub fn new(backend: IoBackend, slot_count: usize) -> io::Result<Self> {
        let driver = if backend == IoBackend::Pread {
            let (jobs, job_receiver) = unbounded::<(usize, Arc<File>, u64, ReadTarget)>();
            let (completion_sender, done) = unbounded();
            for _ in 0..slot_count.min(MAX_PREAD_THREADS) {
                let job_receiver = job_receiver.clone();
                let completion_sender = completion_sender.clone();
                std::thread::Builder::new().name("bpb-pread".into()).stack_size(64 << 10).spawn(
                    move || {
                        for (slot, file, offset, target) in job_receiver {
                            // SAFETY: the target is in an in-flight slot, which the buffer
                            // outlives.
                            let bytes =
                                unsafe { std::slice::from_raw_parts_mut(target.0, target.1) };
                            let _ = completion_sender.send((slot, file.read_at(bytes, offset)));
                        }
                    },
                )?;
            }
            Driver::Pread { jobs, done }
        } else {
            Driver::Uring(Box::new(create_ring(slot_count)?))
        };
        let buffer = Arena::new(compute_slot_offset(slot_count)).map_err(io::Error::other)?;
        Ok(Self {
            driver,
            buffer: ManuallyDrop::new(buffer),
            files_in_flight: vec![None; slot_count],
        })
    }
}

impl IoQueue for SystemQueue {
    fn slot_count(&self) -> usize {
        self.files_in_flight.len()
    }

    fn submit_read(
        &mut self,
        slot: usize,
        file: &Arc<File>,
        offset: u64,
        slot_range: Range<usize>,
    ) {
        assert!(
            self.files_in_flight[slot].replace(file.clone()).is_none()
                && slot_range.start <= slot_range.end
                && compute_slot_offset(slot) + slot_range.end <= compute_slot_offset(slot + 1)
        );
        let start = self.buffer.as_raw().wrapping_add(compute_slot_offset(slot) + slot_range.start);
        match &mut self.driver {
            Driver::Uring(ring) => {
                let read =
                    opcode::Read::new(types::Fd(file.as_raw_fd()), start, slot_range.len() as u32)
                        .offset(offset);
                // SAFETY: the file and the buffer stay alive while the read is in flight.
                unsafe { ring.submission().push(&read.build().user_data(slot as u64)) }
                    .expect("the ring has an entry for every slot");
            }
            Driver::Pread { jobs, .. } => jobs
                .send((slot, file.clone(), offset, ReadTarget(start, slot_range.len())))
                .expect("the threads outlive the queue"),
        }
    }

    fn wait_for_completions(&mut self, completions: &mut Vec<Completion>) -> io::Result<()> {
        let initial_count = completions.len();
        let create_timeout_error = || {
            io::Error::new(
                io::ErrorKind::TimedOut,
                format!("no disk read completed within {} seconds", IO_TIMEOUT.as_secs()),
            )
        };
        match &mut self.driver {
            Driver::Uring(ring) => {
                // Waiting for several saves system calls, while the rest keep the device busy.
                let min_completions = self.files_in_flight.iter().flatten().count().div_ceil(8);
                let timeout = types::Timespec::from(IO_TIMEOUT);
                while completions.len() == initial_count {
                    let result = ring.submitter().submit_with_args(
                        min_completions,
                        &types::SubmitArgs::new().timespec(&timeout),
                    );
                    completions.extend(ring.completion().map(|entry| {
                        let bytes = usize::try_from(entry.result())
                            .map_err(|_| io::Error::from_raw_os_error(-entry.result()));
                        (entry.user_data() as usize, bytes)
                    }));
                    match result {
                        Err(error)
                            if completions.len() == initial_count
                                && error.kind() != io::ErrorKind::Interrupted =>
                        {
                            return Err(if error.raw_os_error() == Some(libc::ETIME) {
                                create_timeout_error()
                            } else {
                                error
                            });
                        }
                        _ => {}
                    }
                }
            }
            Driver::Pread { done: completion_receiver, .. } => {
                completions.push(
                    completion_receiver
                        .recv_timeout(IO_TIMEOUT)
                        .map_err(|_| create_timeout_error())?,
                );
                completions.extend(completion_receiver.try_iter());
            }
        }
        for &(slot, _) in completions[initial_count..].iter() {
            self.files_in_flight[slot] = None;
        }
        Ok(())
    }

    fn get_slot_bytes(&self, slot: usize) -> &[u8] {
        assert!(self.files_in_flight[slot].is_none());
        // SAFETY: the slot is within the buffer, and no read is writing to it. Other slots may be
        // written concurrently, so no slice of the entire buffer is created.
        unsafe {
            std::slice::from_raw_parts(
                self.buffer.as_raw().add(compute_slot_offset(slot)),
                compute_slot_offset(slot + 1) - compute_slot_offset(slot),
            )
        }
    }
}

impl Drop for SystemQueue {
    fn drop(&mut self) {
        // A read that never completed may still write to the buffer, so then it is leaked.
        if self.files_in_flight.iter().all(Option::is_none) {
            // SAFETY: nothing uses the buffer after this.
            unsafe { ManuallyDrop::drop(&mut self.buffer) }
        }
    }
}
