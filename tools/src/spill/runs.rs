//! Groups records by node with an external distribution sort.
//!
//! Nodes are divided into buckets whose records fit in a chunk. Each chunk of input is sorted by
//! bucket and written as a run, and a bucket is read as its segment of every run. Records keep
//! their input order within a bucket, so the result does not depend on the chunk size.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use bpb_engine::PartitionMap;
use bpb_wire::NodeId;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use parking_lot::Mutex;

use super::ScratchFile;

/// A division of the nodes into consecutive ranges.
pub struct Buckets {
    starts: Vec<u64>,
    map: PartitionMap,
}

impl Buckets {
    /// The number of bits that hold a node's offset within its bucket.
    pub const NODE_OFFSET_BITS: u32 = 20;

    /// Starts a bucket at each of `bounds`, which begin with 0, and wherever a bucket would exceed
    /// `max_records`. `count_records` returns a node's record count, and a node that exceeds the
    /// limit gets its own bucket. Fails if the bucket indices do not fit in `u16`.
    pub fn new(
        bounds: &[u64],
        max_records: usize,
        count_records: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let mut starts = Vec::new();
        for range in bounds.windows(2) {
            let mut start = range[0];
            let mut record_count = 0;
            starts.push(start);
            for node in range[0]..range[1] {
                // Each node counts as one extra record, which bounds the nodes per bucket.
                let cost = count_records(node as usize) + 1;
                if node > start
                    && (record_count + cost > max_records
                        || node - start == 1 << Self::NODE_OFFSET_BITS)
                {
                    starts.push(node);
                    (start, record_count) = (node, 0);
                }
                record_count += cost;
            }
        }
        starts.extend(bounds.last());
        ensure!(
            starts.len() <= usize::from(u16::MAX),
            "the graph is too large for the memory budget\n  help: raise --memory"
        );
        Ok(Self { map: PartitionMap::new(&starts), starts })
    }

    /// Returns the number of buckets.
    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    /// Returns the nodes of `bucket`.
    pub fn get_node_range(&self, bucket: usize) -> Range<usize> {
        self.starts[bucket] as usize..self.starts[bucket + 1] as usize
    }

    /// Returns the buckets that hold `nodes`, which must start and end at bucket boundaries.
    pub fn get_bucket_range(&self, nodes: Range<u64>) -> Range<usize> {
        let find_first_bucket = |node| self.starts.partition_point(|&start| start < node);
        find_first_bucket(nodes.start)..find_first_bucket(nodes.end)
    }

    /// Returns the index of the bucket that holds `node`.
    #[inline]
    pub fn get_bucket_index(&self, node: u32) -> usize {
        self.map.get_partition(NodeId(node.into()))
    }
}

struct Run {
    offset: u64,
    /// The index of each bucket's first record, followed by the run's record count.
    starts: Vec<u32>,
}

/// A scratch file of fixed-size records, in runs sorted by bucket. Any thread may write a run.
pub struct Runs {
    file: ScratchFile,
    bucket_count: usize,
    record_bytes: usize,
    end_offset: AtomicU64,
    runs: Mutex<BTreeMap<usize, Run>>,
}

impl Runs {
    /// Creates an empty file in `scratch_directory` for records of `record_bytes`.
    pub fn new(scratch_directory: &Path, buckets: &Buckets, record_bytes: usize) -> Result<Self> {
        let file = ScratchFile::new(scratch_directory)?;
        Ok(Self {
            file,
            bucket_count: buckets.len(),
            record_bytes,
            end_offset: AtomicU64::new(0),
            runs: Mutex::default(),
        })
    }

    /// Sorts `records` by bucket and writes them as a run. `input_position` is unique and orders
    /// the runs, and `bucket_indices[i]` is the bucket of record `i`.
    pub fn write_run<T: Pod>(
        &self,
        input_position: usize,
        records: &[T],
        bucket_indices: &[u16],
    ) -> Result<()> {
        let width = self.record_bytes / size_of::<T>();
        let mut cursors = vec![0u32; self.bucket_count + 1];
        for &bucket_index in bucket_indices.iter() {
            cursors[usize::from(bucket_index) + 1] += 1;
        }
        for bucket in 1..cursors.len() {
            cursors[bucket] += cursors[bucket - 1];
        }
        let starts = cursors.clone();
        let mut sorted: Vec<T> = bytemuck::zeroed_vec(records.len());
        let mut take_index = |bucket_index: u16| {
            cursors[usize::from(bucket_index)] += 1;
            cursors[usize::from(bucket_index)] as usize - 1
        };
        if width == 1 {
            for (&record, &bucket_index) in records.iter().zip(bucket_indices) {
                sorted[take_index(bucket_index)] = record;
            }
        } else {
            for (record, &bucket_index) in records.chunks_exact(width).zip(bucket_indices) {
                sorted[take_index(bucket_index) * width..][..width].copy_from_slice(record);
            }
        }
        let offset = self.end_offset.fetch_add(size_of_val(records) as u64, Ordering::Relaxed);
        self.file.write_at(offset, cast_slice(&sorted))?;
        self.runs.lock().insert(input_position, Run { offset, starts });
        Ok(())
    }

    /// Reads the records of `bucket`, in input order.
    pub fn read_bucket<T: Pod>(&self, bucket: usize) -> Result<Vec<T>> {
        let to_bytes = |records: u32| records as usize * self.record_bytes;
        let extents: Vec<_> = self
            .runs
            .lock()
            .values()
            .map(|Run { offset, starts }| {
                (
                    offset + to_bytes(starts[bucket]) as u64,
                    to_bytes(starts[bucket + 1] - starts[bucket]),
                )
            })
            .collect();
        for &(offset, length) in &extents {
            if let Some(length) = std::num::NonZero::new(length as u64) {
                // The hint queues all reads at the disk at once. Its failure is harmless.
                let _ = rustix::fs::fadvise(
                    &self.file.file,
                    offset,
                    Some(length),
                    rustix::fs::Advice::WillNeed,
                );
            }
        }
        let mut records: Vec<T> = bytemuck::zeroed_vec(
            extents.iter().map(|extent| extent.1).sum::<usize>() / size_of::<T>(),
        );
        let mut remaining: &mut [u8] = cast_slice_mut(&mut records);
        for (offset, length) in extents {
            self.file.read_at(
                offset,
                remaining.split_off_mut(..length).expect("the buffer holds every extent"),
            )?;
        }
        Ok(records)
    }
}
