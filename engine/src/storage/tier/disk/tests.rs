//! Tests of the reader on real files, through a queue that injects faults.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use bpb_format::FileWriter;
use bpb_sampling::random::{fold_in, uniform_index};

use super::queue::{Completion, IoQueue};
use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    Short,
    Interrupted,
    Failed,
    FlippedBit,
    Empty,
}

/// Injects `fault` into one read in five, and reports completions in reverse order.
struct FaultInjectingQueue {
    inner: SystemQueue,
    fault: Fault,
    read_count: u64,
    injected_count: Arc<AtomicUsize>,
    corrupted_slots: Vec<Option<Vec<u8>>>,
}

impl IoQueue for FaultInjectingQueue {
    fn slot_count(&self) -> usize {
        self.inner.slot_count()
    }

    fn submit_read(
        &mut self,
        slot: usize,
        file: &Arc<File>,
        offset: u64,
        slot_range: Range<usize>,
    ) {
        self.corrupted_slots[slot] = None;
        self.inner.submit_read(slot, file, offset, slot_range);
    }

    fn wait_for_completions(&mut self, completions: &mut Vec<Completion>) -> io::Result<()> {
        self.inner.wait_for_completions(completions)?;
        completions.reverse();
        for (slot, result) in completions {
            self.read_count += 1;
            let bytes = *result.as_ref().unwrap();
            match self.fault {
                _ if uniform_index(7, self.read_count, 5) > 0 => continue,
                Fault::Short if bytes > 2 * BLOCK_BYTES => *result = Ok(BLOCK_BYTES + 512),
                Fault::Interrupted => *result = Err(io::ErrorKind::Interrupted.into()),
                Fault::Failed => *result = Err(io::Error::from_raw_os_error(libc::EIO)),
                Fault::Empty => *result = Ok(0),
                Fault::FlippedBit => {
                    self.corrupted_slots[*slot].insert(self.inner.get_slot_bytes(*slot).into())
                        [0] ^= 4
                }
                _ => continue,
            }
            self.injected_count.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }

    fn get_slot_bytes(&self, slot: usize) -> &[u8] {
        self.corrupted_slots[slot].as_deref().unwrap_or(self.inner.get_slot_bytes(slot))
    }
}

#[test]
fn injected_read_faults_yield_correct_bytes_or_error_naming_the_file() {
    let directory = tempfile::TempDir::new().unwrap();
    let end_offsets = vec![1_000_003, 1_000_003, 1_000_100, 3_000_000];
    let data = Vec::from_iter((0..3_000_000).map(|offset| fold_in(0, offset) as u8));
    let write_file = |(index, &end): (usize, &usize)| {
        let path = directory.path().join(format!("part{index}"));
        let mut writer = FileWriter::create(&path).unwrap();
        writer
            .write(&data[index.checked_sub(1).map_or(0, |previous| end_offsets[previous])..end])
            .unwrap();
        let file = FileReader::open(&path, &writer.finish().unwrap()).unwrap();
        file.enable_direct_io();
        file
    };
    let table = TableFiles {
        files: end_offsets.iter().enumerate().map(write_file).collect(),
        end_offsets: end_offsets.clone(),
    };
    // Scattered rows, a duplicate, a range across three files, one that is longer than a slot, and
    // the last byte.
    let mut ranges = Vec::from_iter(
        (0..150)
            .map(|index| uniform_index(1, index, 7400) as usize * 400)
            .map(|start| start..start + 400),
    );
    ranges.extend([
        ranges[0].clone(),
        999_900..1_000_300,
        2_000_000..2_300_000,
        2_999_999..3_000_000,
    ]);
    let expected = Vec::from_iter(ranges.iter().flat_map(|range| &data[range.clone()]).copied());
    let mut requests = Vec::from_iter(ranges.iter().scan(0, |output_offset, range| {
        Some((range.clone(), std::mem::replace(output_offset, *output_offset + range.len())))
    }));
    requests.sort_by_key(|(range, _)| range.start);

    for backend in [IoBackend::Auto.resolve().unwrap(), IoBackend::Pread] {
        let failures = [
            (Fault::Failed, "Input/output error"),
            (Fault::FlippedBit, "checksum mismatch"),
            (Fault::Empty, "truncated"),
        ];
        for (fault, expected_message) in
            [(Fault::None, ""), (Fault::Short, ""), (Fault::Interrupted, "")]
                .into_iter()
                .chain(failures)
        {
            let injected_count = Arc::<AtomicUsize>::default();
            let metrics = Metrics::default();
            let queue = FaultInjectingQueue {
                inner: SystemQueue::new(backend, 8).unwrap(),
                fault,
                read_count: 0,
                injected_count: injected_count.clone(),
                corrupted_slots: vec![None; 8],
            };
            let mut reader = DiskReader::new(Box::new(queue));
            // The second iteration checks that the reader is still usable after a failure.
            for _ in 0..2 {
                let mut output = vec![0; expected.len()];
                match reader.read_extents(
                    &table.files,
                    table.split_into_extents(requests.iter().cloned()),
                    &mut output,
                    &metrics,
                ) {
                    Ok(()) => {
                        assert!(expected_message.is_empty() && output == expected, "{fault:?}")
                    }
                    Err(error) => assert!(
                        !expected_message.is_empty()
                            && error.to_string().contains(expected_message)
                            && error.to_string().contains("part"),
                        "{fault:?}: {error}"
                    ),
                }
            }
            assert_eq!(
                (injected_count.load(Ordering::Relaxed) > 0, metrics.queue_depth.get()),
                (fault != Fault::None, 0),
                "{fault:?}"
            );
            assert!(
                fault != Fault::None || metrics.disk_requests.get() < 2 * 110,
                "nearby rows must be coalesced into one read"
            );
        }
    }
}
