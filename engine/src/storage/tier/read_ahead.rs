//! Uncached pages that were read ahead from disk. A page is kept until the last batch that needs it
//! is built, so the next prefetch window reuses the memory that this one frees.

use std::time::Duration;

use bpb_core::Result;
use bpb_core::memory::Arena;
use crossbeam_channel::{Receiver, Sender, unbounded};
use fixedbitset::FixedBitSet;
use parking_lot::{RwLock, RwLockReadGuard};

use super::BackingStore;

/// One huge page. Blocks are smaller if the budget is small.
const MAX_BLOCK_BYTES: usize = 2 << 20;
/// Each batch of a window has one partly filled block, so the pool needs many blocks.
const MIN_BLOCK_COUNT: usize = 128;
/// Bytes per disk read call, at most an eighth of the pool. The I/O queue drains between chunks.
const CHUNK_BYTES: usize = 8 << 20;
/// A read of fewer pages does not justify a second thread.
const MIN_PARALLEL_READ_PAGES: usize = 2048;
/// The size of an [`Entry`].
const ENTRY_BYTES: usize = 12;
/// Read-ahead stops if no block is freed for this long: so slow a trainer does not need it.
const FREE_BLOCK_TIMEOUT: Duration = Duration::from_secs(3);

/// A block's memory. It is `None` until the block is first used.
type BlockMemory = Option<Arena<u8>>;

/// The fixed-size blocks of pages that all prefetch windows share.
pub struct BufferPool {
    free_blocks: (Sender<BlockMemory>, Receiver<BlockMemory>),
    pages_per_block: usize,
    pages_per_chunk: usize,
    /// The number of pages that fit in all blocks together.
    pub capacity_pages: usize,
}

/// A block that returns its memory to the pool when it is dropped.
struct Block {
    bytes: BlockMemory,
    free_list: Sender<BlockMemory>,
}

impl Drop for Block {
    fn drop(&mut self) {
        let _ = self.free_list.send(self.bytes.take());
    }
}

/// The location of a page in a [`ReadAheadBuffer`].
#[derive(Clone, Copy)]
struct Entry {
    page: u32,
    last_step: u32,
    /// The page's index within the blocks of `last_step`.
    position: u32,
}

/// The pages that were read ahead for one prefetch window.
pub struct ReadAheadBuffer {
    /// Sorted by page.
    entries: Vec<Entry>,
    /// For each step, the blocks of the pages that no later step uses.
    blocks_by_step: Vec<RwLock<Vec<Block>>>,
    pages_per_block: usize,
    page_bytes: usize,
}

/// A read guard on a [`ReadAheadBuffer`]. Pages must be looked up in ascending order.
pub struct ReadAheadCursor<'a> {
    buffer: &'a ReadAheadBuffer,
    remaining_entries: &'a [Entry],
    blocks_by_step: Vec<RwLockReadGuard<'a, Vec<Block>>>,
}

impl BufferPool {
    /// Creates a pool that uses at most `bytes`, including its entries and its read buffer.
    pub fn new(bytes: u64, page_bytes: usize) -> Self {
        let pages_per_block =
            ((bytes as usize / MIN_BLOCK_COUNT).min(MAX_BLOCK_BYTES) / page_bytes).max(1);
        let pages_per_chunk = ((bytes as usize / 8).min(CHUNK_BYTES) / page_bytes).max(1);
        let block_count = (bytes as usize / (page_bytes + 2 * ENTRY_BYTES))
            .saturating_sub(pages_per_chunk)
            / pages_per_block;
        let free_blocks = unbounded();
        for _ in 0..block_count {
            free_blocks.0.send(None).expect("the receiver is here");
        }
        Self {
            free_blocks,
            pages_per_block,
            pages_per_chunk,
            capacity_pages: block_count * pages_per_block,
        }
    }

    /// Reads each distinct page of `pages_by_step` once, in disk order. Pages beyond `max_pages`,
    /// or for which no block becomes free in time, stay on disk. Also returns the number of
    /// distinct pages requested.
    pub(super) fn read_ahead(
        &self,
        backing_store: &BackingStore,
        pages_by_step: &[Vec<u32>],
        max_pages: usize,
    ) -> Result<(ReadAheadBuffer, usize)> {
        let mut seen = FixedBitSet::with_capacity(backing_store.layout.page_count);
        let mut entries = Vec::new();
        for (last_step, pages) in pages_by_step.iter().enumerate().rev() {
            entries.extend(
                pages.iter().filter(|&&page| !seen.put(page as usize)).map(|&page| Entry {
                    page,
                    last_step: last_step as u32,
                    position: 0,
                }),
            );
        }
        entries.sort_unstable_by_key(|entry| entry.page);
        let requested_count = entries.len();
        entries.truncate(max_pages.saturating_sub(pages_by_step.len() * self.pages_per_block));
        entries.shrink_to_fit();

        let page_bytes = backing_store.layout.page_bytes;
        let pages_per_chunk = self.pages_per_chunk;
        let mut blocks_by_step =
            Vec::from_iter(pages_by_step.iter().map(|_| (0usize, Vec::<Block>::new())));
        let mut buffer = Arena::new(pages_per_chunk.min(entries.len()) * page_bytes)?;
        let mut stored_count = 0;
        'reading: for chunk in entries.chunks_mut(pages_per_chunk) {
            let pages = Vec::from_iter(chunk.iter().map(|entry| entry.page));
            read_pages_in_parallel(backing_store, &pages, &mut buffer)?;
            for (entry, bytes) in chunk.iter_mut().zip(buffer.chunks_exact(page_bytes)) {
                let (page_count, blocks) = &mut blocks_by_step[entry.last_step as usize];
                if page_count.is_multiple_of(self.pages_per_block) {
                    let Ok(bytes) = self.free_blocks.1.recv_timeout(FREE_BLOCK_TIMEOUT) else {
                        break 'reading;
                    };
                    blocks.push(Block { bytes, free_list: self.free_blocks.0.clone() });
                }
                let block = match &mut blocks[*page_count / self.pages_per_block].bytes {
                    Some(block) => block,
                    unallocated => {
                        unallocated.insert(Arena::new(self.pages_per_block * page_bytes)?)
                    }
                };
                block[*page_count % self.pages_per_block * page_bytes..][..page_bytes]
                    .copy_from_slice(bytes);
                (entry.position, *page_count, stored_count) =
                    (*page_count as u32, *page_count + 1, stored_count + 1);
            }
        }
        entries.truncate(stored_count);
        let blocks_by_step =
            blocks_by_step.into_iter().map(|(_, blocks)| RwLock::new(blocks)).collect();
        Ok((
            ReadAheadBuffer {
                entries,
                blocks_by_step,
                pages_per_block: self.pages_per_block,
                page_bytes,
            },
            requested_count,
        ))
    }

    /// Returns the number of pages that fit in the free blocks.
    pub fn count_free_pages(&self) -> usize {
        self.free_blocks.1.len() * self.pages_per_block
    }

    /// Returns the capacity, in pages, that each step of a window may leave unused.
    pub fn max_unused_pages_per_step(&self) -> usize {
        self.pages_per_block
    }
}

/// Splits a large read between two threads: one thread cannot both saturate a fast drive with short
/// reads and verify their checksums.
fn read_pages_in_parallel(
    backing_store: &BackingStore,
    pages: &[u32],
    output: &mut [u8],
) -> Result<()> {
    let read_pages = |pages: &[u32], output: &mut [u8]| {
        let tables = backing_store.read_pages(pages, output)?.into_iter().enumerate();
        for (table, (seconds, page_count)) in tables {
            backing_store.record_misses(table, seconds, page_count)
        }
        Ok(())
    };
    if pages.len() < MIN_PARALLEL_READ_PAGES {
        return read_pages(pages, output);
    }
    let (first, second) = pages.split_at(pages.len() / 2);
    let (first_output, second_output) =
        output.split_at_mut(first.len() * backing_store.layout.page_bytes);
    std::thread::scope(|scope| {
        let second_thread = scope.spawn(|| read_pages(second, second_output));
        read_pages(first, first_output).and(second_thread.join().expect("reading does not panic"))
    })
}

impl ReadAheadBuffer {
    /// Locks the buffer for reading, and returns a cursor at its first page.
    pub fn view(&self) -> ReadAheadCursor<'_> {
        let blocks_by_step = self.blocks_by_step.iter().map(|blocks| blocks.read()).collect();
        ReadAheadCursor { buffer: self, remaining_entries: &self.entries, blocks_by_step }
    }

    /// Returns the capacity, in pages, of the blocks that have not been released.
    pub fn count_allocated_pages(&self) -> usize {
        self.view().blocks_by_step.iter().map(|blocks| blocks.len() * self.pages_per_block).sum()
    }

    /// Frees the pages whose last use is `step`. Later lookups of them return `None`.
    pub fn release_step(&self, step: usize) {
        self.blocks_by_step[step].write().clear();
    }
}

impl ReadAheadCursor<'_> {
    /// Returns the bytes of `page`, if buffered. `page` must not be below that of an earlier call.
    #[inline]
    pub fn get(&mut self, page: u32) -> Option<&[u8]> {
        self.remaining_entries = &self.remaining_entries
            [self.remaining_entries.iter().take_while(|entry| entry.page < page).count()..];
        let Entry { last_step, position, .. } =
            *self.remaining_entries.first().filter(|entry| entry.page == page)?;
        let ReadAheadBuffer { pages_per_block, page_bytes, .. } = *self.buffer;
        let block = self.blocks_by_step[last_step as usize]
            .get(position as usize / pages_per_block)?
            .bytes
            .as_ref()?;
        Some(&block[position as usize % pages_per_block * page_bytes..][..page_bytes])
    }
}
