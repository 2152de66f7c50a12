//! Coalescing requested byte ranges into few block-aligned reads, and verifying their checksums.

use std::io;
use std::iter::Peekable;
use std::ops::Range;

use bpb_core::{Error, PathContext, Result};
use bpb_format::{BLOCK_BYTES, FileReader};

use super::queue::{Completion, IoQueue, LARGE_SLOT_BYTES, SMALL_SLOT_BYTES, is_large_slot};
use crate::metrics::Metrics;

/// On an NVMe drive, one more request costs about as much as this many more bytes, so extents that
/// are closer share a read.
const MAX_GAP_BYTES: u64 = 24 << 10;

/// A byte range of one file to copy to the output. It fits in one slot.
#[derive(Clone, Copy)]
pub struct Extent {
    /// The index of the file within its table.
    pub file: usize,
    /// The offset of the first byte in the file.
    pub offset: u64,
    /// The number of bytes.
    pub length: usize,
    /// The offset of the first byte in the output.
    pub output_offset: usize,
}

impl Extent {
    /// The maximum `length` that fits in a slot at any alignment.
    pub const MAX_BYTES: usize = LARGE_SLOT_BYTES - BLOCK_BYTES;

    fn aligned_range(&self) -> Range<u64> {
        let block_bytes = BLOCK_BYTES as u64;
        self.offset / block_bytes * block_bytes
            ..(self.offset + self.length as u64).next_multiple_of(block_bytes)
    }
}

/// One block-aligned read, and the extents that it covers.
#[derive(Default)]
struct ReadRequest {
    extents: Vec<Extent>,
    span: Range<u64>,
    /// The number of bytes of `span` that have been read.
    received_bytes: usize,
}

/// Executes reads on one [`IoQueue`](super::queue::IoQueue).
pub struct DiskReader {
    queue: Box<dyn IoQueue>,
    requests: Vec<ReadRequest>,
    completions: Vec<Completion>,
    /// Whether the queue failed. Reads may then still be in flight, so the reader is unusable.
    pub is_broken: bool,
}

impl DiskReader {
    /// Creates a reader that owns `queue`.
    pub fn new(queue: Box<dyn IoQueue>) -> Self {
        Self {
            requests: (0..queue.slot_count()).map(|_| ReadRequest::default()).collect(),
            queue,
            completions: Vec::new(),
            is_broken: false,
        }
    }

    /// Copies `extents`, which must be sorted by file and offset, to `output`. Checksums are
    /// verified only for the blocks that contain requested bytes.
    pub fn read_extents(
        &mut self,
        files: &[FileReader],
        extents: impl Iterator<Item = Extent>,
        output: &mut [u8],
        metrics: &Metrics,
    ) -> Result<()> {
        let mut extents = extents.peekable();
        let mut idle_slots = Vec::from_iter((0..self.requests.len()).rev());
        let mut result = Ok(());
        let mut next_request = ReadRequest::default();
        loop {
            while result.is_ok() && (!next_request.extents.is_empty() || extents.peek().is_some()) {
                if next_request.extents.is_empty() {
                    next_request.coalesce_extents(&mut extents);
                }
                let is_small =
                    next_request.span.end - next_request.span.start <= SMALL_SLOT_BYTES as u64;
                let best_fit = idle_slots.iter().rposition(|&slot| is_large_slot(slot) != is_small);
                let Some(position) =
                    best_fit.or(idle_slots.len().checked_sub(1).filter(|_| is_small))
                else {
                    break;
                };
                let slot = idle_slots.swap_remove(position);
                std::mem::swap(&mut self.requests[slot], &mut next_request);
                next_request.extents.clear();
                self.submit_request(slot, files, metrics);
            }
            // After a failure, the reads in flight must still complete.
            let in_flight = self.requests.len() - idle_slots.len();
            if in_flight == 0 {
                return result;
            }
            let mut completions = std::mem::take(&mut self.completions);
            if let Err(cause) = self.queue.wait_for_completions(&mut completions) {
                self.is_broken = true;
                metrics.queue_depth.dec_by(in_flight as i64);
                let busy_slot = (0..self.requests.len())
                    .find(|slot| !idle_slots.contains(slot))
                    .expect("one is in flight");
                return result.and(
                    Err(cause).with_path(files[self.requests[busy_slot].extents[0].file].path()),
                );
            }
            metrics.queue_depth.dec_by(completions.len() as i64);
            for (slot, bytes) in completions.drain(..) {
                match self.handle_completion(slot, bytes, files, output, metrics) {
                    Ok(false) => self.submit_request(slot, files, metrics),
                    finished => {
                        idle_slots.push(slot);
                        result = result.and(finished.map(drop));
                    }
                }
            }
            self.completions = completions;
        }
    }

    /// Submits a read for the bytes that the request in `slot` has not yet received.
    fn submit_request(&mut self, slot: usize, files: &[FileReader], metrics: &Metrics) {
        let ReadRequest { extents, span, received_bytes } = &self.requests[slot];
        metrics.disk_requests.inc();
        metrics.queue_depth.inc();
        self.queue.submit_read(
            slot,
            files[extents[0].file].file(),
            span.start + *received_bytes as u64,
            *received_bytes..(span.end - span.start) as usize,
        );
    }

    /// Processes the completion of `slot`. Returns `false` if its request must be resubmitted.
    fn handle_completion(
        &mut self,
        slot: usize,
        bytes: io::Result<usize>,
        files: &[FileReader],
        output: &mut [u8],
        metrics: &Metrics,
    ) -> Result<bool> {
        let request = &mut self.requests[slot];
        let file = &files[request.extents[0].file];
        let bytes = match bytes {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
                ) =>
            {
                return Ok(false);
            }
            bytes => bytes.with_path(file.path())?,
        };
        metrics.disk_bytes.inc_by(bytes as u64);
        let required_bytes =
            (request.span.end.min(file.payload_bytes()) - request.span.start) as usize;
        if request.received_bytes + bytes < required_bytes {
            // A direct read resumes only at a block boundary, and returns less than a block only at
            // the end of the file.
            if bytes < BLOCK_BYTES {
                let end = request.span.start + (request.received_bytes + bytes) as u64;
                return Err(Error::damaged(
                    file.path(),
                    format!("it is truncated: end of file at byte {end}"),
                ));
            }
            request.received_bytes += bytes / BLOCK_BYTES * BLOCK_BYTES;
            return Ok(false);
        }
        let buffer = &self.queue.get_slot_bytes(slot)[..required_bytes];
        let mut verified_end = request.span.start;
        let to_buffer_offset =
            |offset: u64| required_bytes.min((offset - request.span.start) as usize);
        for extent in &request.extents {
            let Range { start, end } = extent.aligned_range();
            if end > verified_end {
                file.verify_blocks(
                    start.max(verified_end),
                    &buffer[to_buffer_offset(start.max(verified_end))..to_buffer_offset(end)],
                )?;
                verified_end = end;
            }
            output[extent.output_offset..][..extent.length]
                .copy_from_slice(&buffer[to_buffer_offset(extent.offset)..][..extent.length]);
        }
        Ok(true)
    }
}

impl ReadRequest {
    /// Takes the next of `extents`, and those that are close enough to share its read.
    fn coalesce_extents(&mut self, extents: &mut Peekable<impl Iterator<Item = Extent>>) {
        let first = extents.next().expect("one is left");
        (self.span, self.received_bytes) = (first.aligned_range(), 0);
        self.extents.push(first);
        while let Some(next) = extents.next_if(|next| {
            let aligned_range = next.aligned_range();
            next.file == first.file
                && (self.span.start..=self.span.end + MAX_GAP_BYTES).contains(&aligned_range.start)
                && aligned_range.end - self.span.start <= LARGE_SLOT_BYTES as u64
        }) {
            self.span.end = self.span.end.max(next.aligned_range().end);
            self.extents.push(next);
        }
    }
}
