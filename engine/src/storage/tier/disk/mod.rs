//! The NVMe tier, which reads the dataset's own files with direct I/O.

mod queue;
mod reader;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bpb_core::{Error, Result};
use bpb_format::{BLOCK_BYTES, FileReader};
use crossbeam_channel::{Receiver, Sender, bounded};
use parking_lot::Mutex;

use queue::{SystemQueue, compute_slot_offset};
use reader::{DiskReader, Extent};

use crate::config::IoBackend;
use crate::metrics::Metrics;

/// The maximum number of threads that read concurrently. Each has its own I/O queue.
const READER_COUNT: usize = 3;
const READER_ACQUIRE_TIMEOUT: Duration = Duration::from_secs(25);

/// The files of one table, addressed as their concatenation.
struct TableFiles {
    files: Vec<FileReader>,
    /// The offset in the table at which each file ends.
    end_offsets: Vec<usize>,
}

/// The open files of all tables, and a pool of readers for them.
pub struct Disk {
    tables: Vec<TableFiles>,
    /// The I/O backend in use. It is never `Backend::Auto`.
    pub backend: IoBackend,
    /// Whether every file bypasses the kernel's page cache.
    pub is_direct: bool,
    queue_depth: usize,
    /// One permit per concurrent read. A permit's reader is created on first use.
    reader_pool: (Sender<Option<DiskReader>>, Receiver<Option<DiskReader>>),
    /// The number of active readers, and the time at which it last changed.
    activity: Mutex<(usize, Instant)>,
    metrics: Arc<Metrics>,
}

impl Disk {
    /// Returns the maximum reads in flight per reader: 128, unless `budget_bytes` is very small.
    fn compute_queue_depth(budget_bytes: u64) -> usize {
        (budget_bytes as usize / 64 / compute_slot_offset(4) * 4).clamp(2, 128)
    }

    /// Returns the memory for the I/O buffers, and that for the checksums of `data_bytes`.
    pub fn compute_memory_bytes(budget_bytes: u64, data_bytes: u64) -> (u64, u64) {
        (
            (READER_COUNT * compute_slot_offset(Self::compute_queue_depth(budget_bytes))) as u64,
            data_bytes / BLOCK_BYTES as u64 * 4,
        )
    }

    /// Opens the tier. `tables` yields the files of each table, opening them as it is consumed.
    pub fn open(
        tables: impl Iterator<Item = Result<Vec<FileReader>>>,
        backend: IoBackend,
        budget_bytes: u64,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        // Every array of every partition stays open, which often exceeds the default soft limit.
        let file_limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        let _ = rustix::process::setrlimit(
            rustix::process::Resource::Nofile,
            rustix::process::Rlimit { current: file_limit.maximum, ..file_limit },
        );
        let open_table = |files: Result<Vec<FileReader>>| {
            let files = files?;
            let end_offsets = files.iter().scan(0, |end, file| {
                *end += file.payload_bytes() as usize;
                Some(*end)
            });
            Ok(TableFiles { end_offsets: end_offsets.collect(), files })
        };
        let tables = tables.map(open_table).collect::<Result<Vec<_>>>()?;
        let reader_pool = bounded(READER_COUNT);
        for _ in 0..READER_COUNT {
            reader_pool.0.send(None).expect("the channel has capacity");
        }
        Ok(Self {
            is_direct: tables
                .iter()
                .flat_map(|table| &table.files)
                .all(FileReader::enable_direct_io),
            tables,
            backend: backend
                .resolve()
                .map_err(Error::system("use io_uring (--io pread avoids it)"))?,
            queue_depth: Self::compute_queue_depth(budget_bytes),
            reader_pool,
            activity: Mutex::new((0, Instant::now())),
            metrics,
        })
    }

    /// Copies each `(byte_range, output_offset)` of `ranges` from `table` to `output`. `ranges`
    /// must be sorted by start. Fails on an I/O error, a checksum mismatch or a timeout.
    pub fn read_ranges(
        &self,
        table: usize,
        ranges: impl Iterator<Item = (Range<usize>, usize)>,
        output: &mut [u8],
    ) -> Result<()> {
        let to_timeout_error =
            |_| Error::system("acquire a disk reader")(std::io::ErrorKind::TimedOut);
        let mut pooled_reader =
            self.reader_pool.1.recv_timeout(READER_ACQUIRE_TIMEOUT).map_err(to_timeout_error)?;
        let started = self.update_active_readers(1);
        let TableFiles { files, .. } = &self.tables[table];
        let result = self.get_or_create_reader(&mut pooled_reader).and_then(|reader| {
            reader.read_extents(
                files,
                self.tables[table].split_into_extents(ranges),
                output,
                &self.metrics,
            )
        });
        self.metrics
            .read_seconds
            .0
            .observe((self.update_active_readers(-1) - started).as_secs_f64());
        self.metrics.disk_errors.inc_by(result.is_err().into());
        self.reader_pool
            .0
            .send(pooled_reader.filter(|reader| !reader.is_broken))
            .expect("the receiver is here");
        result
    }

    fn get_or_create_reader<'a>(
        &self,
        pooled_reader: &'a mut Option<DiskReader>,
    ) -> Result<&'a mut DiskReader> {
        if pooled_reader.is_none() {
            *pooled_reader = Some(DiskReader::new(Box::new(
                SystemQueue::new(self.backend, self.queue_depth)
                    .map_err(Error::system("create a disk I/O queue"))?,
            )));
        }
        Ok(pooled_reader.as_mut().expect("the reader was just created"))
    }

    /// Adds `delta` to the active readers, updates the busy time metric, and returns the time.
    fn update_active_readers(&self, delta: isize) -> Instant {
        let (active_count, last_update) = &mut *self.activity.lock();
        let now = Instant::now();
        if *active_count > 0 {
            self.metrics.disk_busy_seconds.inc_by((now - *last_update).as_secs_f64());
        }
        (*active_count, *last_update) = (active_count.strict_add_signed(delta), now);
        now
    }
}

impl TableFiles {
    /// Splits `ranges` at file boundaries, and into extents of at most [`Extent::MAX_BYTES`].
    fn split_into_extents(
        &self,
        ranges: impl Iterator<Item = (Range<usize>, usize)>,
    ) -> impl Iterator<Item = Extent> {
        ranges.flat_map(move |(mut bytes, mut output_offset)| {
            std::iter::from_fn(move || {
                let file = (!bytes.is_empty())
                    .then(|| self.end_offsets.partition_point(|&end| end <= bytes.start))?;
                let length =
                    (bytes.end.min(self.end_offsets[file]) - bytes.start).min(Extent::MAX_BYTES);
                let offset = self.files[file].payload_bytes()
                    - (self.end_offsets[file] - bytes.start) as u64;
                let extent = Extent { file, offset, length, output_offset };
                (bytes.start, output_offset) = (bytes.start + length, output_offset + length);
                Some(extent)
            })
        })
    }
}
