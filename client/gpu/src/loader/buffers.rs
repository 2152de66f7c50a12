//! A loader's device arrays, and the work that fills one slot of them.
#![allow(unsafe_code)]

use bpb_client::{Batch, Result};
use bpb_wire::EdgeTypeId;
use bytemuck::{Pod, Zeroable};

use super::LoaderConfig;
use super::host_batch::HostBatch;
use crate::cache::{EdgeColumn, Tiers};
use crate::gather::Gather;
use crate::runtime::{Address, Layout, MAX_SCAN_THREADS, Stream};
use crate::sampler::{Sampler, begin_import};
use crate::subgraph::Mailbox;
use crate::{Capacity, GraphCache, Rows, Subgraph};

crate::kernels! { crate::PROGRAM:
    IMPORT_SUBGRAPH = bpb_import_subgraph(Import);
    COUNT_CACHE_MISSES = bpb_count_cache_misses(Lookup);
    ASSIGN_STAGED_ROWS = bpb_assign_staged_rows(Lookup);
    FIND_EDGE_ROWS = bpb_find_edge_rows(Lookup);
    STAGE_PINNED_ROWS = bpb_stage_pinned_rows(Lookup);
}

/// This many threads saturate the bus. More would only take multiprocessors from the model.
const MAX_STAGING_THREADS: usize = 1 << 15;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Import {
    subgraph: Subgraph,
    hop_count: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Lookup {
    subgraph: Subgraph,
    tiers: Tiers,
    rows: Rows,
    pinned_rows: Address,
    hop_count: u64,
    staged_capacity: u64,
    segment_sums: Address,
    staged_locations: Address,
    node_rows: Address,
    edge_rows: Address,
}

/// The arrays of one batch.
pub(super) struct SlotArrays {
    /// The sampled subgraph.
    pub subgraph: Subgraph,
    /// Each edge column, with the address of its array.
    pub edge_columns: Vec<(EdgeColumn, Address)>,
    /// The cached rows, followed by the slot's staged rows.
    pub rows: Rows,
    /// Each node's index in `rows`. If every row is on the device, it is the subgraph's `nodes`.
    pub node_rows: Address,
    /// The same for each edge's source. If every row is on the device, it is `subgraph.neighbors`.
    pub edge_rows: Address,
}

/// The slots, and the scratch arrays that they share because one stream fills them in turn.
/// All must be zero at first: the sampler requires it, and so does the padding of staged rows.
pub(super) struct BatchArrays {
    /// The lengths that the arrays were laid out for.
    pub capacity: Capacity,
    /// The arrays of each slot.
    pub slots: Vec<SlotArrays>,
    sampler: Option<Sampler>,
    segment_sums: Address,
    staged_locations: Address,
    /// Receives host arrays whose layout differs from the device's.
    upload_buffer: Address,
    upload_buffer_bytes: usize,
}

// The unsafe methods require that the arrays' memory, `cache`, `mailbox` and any host batch outlive
// the enqueued work, and that no consumer still reads the slot when that work runs.
impl BatchArrays {
    /// Adds the arrays for `capacity` to `layout`.
    pub fn new(layout: &mut Layout, config: &LoaderConfig, capacity: &Capacity) -> Self {
        let LoaderConfig { graph, cache, spec, .. } = config;
        let node_count = capacity.nodes[capacity.hop_count()];
        let edge_count = capacity.edges[capacity.hop_count()];
        let stride = cache.rows.layout.stride;
        let is_staging = config.stages_rows();
        let mut add_slot = |_| {
            let subgraph = config.get_last_hop().add_subgraph(layout, capacity);
            let add_column = |&column: &EdgeColumn| {
                (column, layout.add_array::<u32>(edge_count * column.output_words))
            };
            let edge_columns = cache.lists.layout.columns.iter().map(add_column).collect();
            let rows = cache
                .rows
                .get_rows(layout.add_array_if::<u8>(is_staging, capacity.staged_rows * stride));
            let mut slot = SlotArrays {
                subgraph,
                edge_columns,
                rows,
                node_rows: subgraph.nodes,
                edge_rows: subgraph.neighbors,
            };
            if is_staging {
                slot.node_rows = layout.add_array::<u32>(node_count);
                slot.edge_rows = layout.add_array_if::<u32>(config.reads_rows_by_edge, edge_count);
            }
            slot
        };
        let slots = (0..config.get_slot_count()).map(&mut add_slot).collect();
        let upload_buffer_bytes = size_of::<u64>() * node_count + stride;
        Self {
            capacity: capacity.clone(),
            slots,
            sampler: config.samples_in_slots().then(|| {
                Sampler::new(layout, graph.schema(), spec, config.get_last_hop(), capacity)
            }),
            segment_sums: layout
                .add_array_if::<u64>(is_staging, Stream::get_block_count(MAX_SCAN_THREADS)),
            staged_locations: layout.add_array_if::<u32>(is_staging, capacity.staged_rows),
            upload_buffer: layout.add_array_if::<u8>(config.imports_batches(), upload_buffer_bytes),
            upload_buffer_bytes,
        }
    }

    /// Samples the step in `mailbox`, whose seeds must fit. Only the capacity decides this work,
    /// so it can be captured.
    pub unsafe fn enqueue_sampling(
        &self,
        stream: &Stream,
        cache: &GraphCache,
        slot_index: usize,
        mailbox: &Mailbox,
    ) -> Result<()> {
        let sampler = self.sampler.as_ref().expect("the device samples in slots");
        let SlotArrays { subgraph, edge_columns, .. } = &self.slots[slot_index];
        // SAFETY: the caller's contract.
        unsafe {
            sampler.enqueue_seeds(stream, subgraph, mailbox)?;
            for hop in 0..sampler.hop_count() {
                sampler.enqueue_hop(
                    stream,
                    subgraph,
                    cache.lists.get_lists(),
                    edge_columns,
                    hop,
                )?;
            }
            sampler.enqueue_relabeling(stream, subgraph)?;
            self.enqueue_row_lookup(stream, cache, slot_index)?;
            mailbox.publish_counts(stream, subgraph)
        }
    }

    /// Copies `host_batch`, which must fit, and whose shape `mailbox` must hold.
    pub unsafe fn enqueue_import(
        &self,
        stream: &Stream,
        cache: &GraphCache,
        slot_index: usize,
        mailbox: &Mailbox,
        host_batch: &HostBatch,
    ) -> Result<()> {
        let SlotArrays { subgraph, edge_columns, rows, .. } = &self.slots[slot_index];
        let batch = &host_batch.subgraph;
        let arguments = Import { subgraph: *subgraph, hop_count: batch.shape().hop_count() as u64 };
        // SAFETY: the caller's contract.
        unsafe {
            begin_import(stream, subgraph, mailbox)?;
            stream.upload(self.upload_buffer, batch.nodes())?;
            Gather::copy_bytes(Rows::from_array(self.upload_buffer, 8), 0, 4, subgraph.nodes, 4)
                .enqueue(stream, batch.nodes().len())?;
            stream.upload(subgraph.offsets, batch.offsets())?;
            stream.upload(subgraph.sources, batch.sources())?;
            for (column, output) in edge_columns {
                let values = batch
                    .get_edge_column::<u8>(EdgeTypeId::FIRST, column.role)
                    .expect("the spec requests the column");
                stream.upload(*output, values)?;
            }
            stream.launch(&IMPORT_SUBGRAPH, batch.sources().len(), &arguments)?;
            let mut destination = rows.staged;
            for store_rows in &host_batch.store_rows {
                self.upload_store_rows(stream, cache, store_rows, destination)?;
                destination += store_rows.nodes().len() as u64 * rows.stride;
            }
            self.enqueue_row_lookup(stream, cache, slot_index)?;
            mailbox.publish_counts(stream, subgraph)
        }
    }

    /// Interleaves the columns of `store_rows` into rows at `destination`.
    unsafe fn upload_store_rows(
        &self,
        stream: &Stream,
        cache: &GraphCache,
        store_rows: &Batch,
        destination: Address,
    ) -> Result<()> {
        let stride = cache.rows.layout.stride;
        for (index, entry) in cache.columns().iter().enumerate() {
            let values = store_rows.column::<u8>(index);
            let bytes = entry.column.row_bytes();
            if bytes == stride {
                // SAFETY: the caller's contract.
                unsafe { stream.upload(destination, values) }?;
                continue;
            }
            let mut output = destination + entry.offset as u64;
            for chunk in values.chunks(self.upload_buffer_bytes / bytes * bytes) {
                let input = Rows::from_array(self.upload_buffer, bytes);
                // SAFETY: the chunk fits the upload buffer, and its rows fit the staged ones.
                unsafe {
                    stream.upload(self.upload_buffer, chunk)?;
                    Gather::copy_bytes(input, 0, bytes, output, stride)
                        .enqueue(stream, chunk.len() / bytes)?;
                }
                output += (chunk.len() / bytes * stride) as u64;
            }
        }
        Ok(())
    }

    /// Finds each node's row, and stages those that are pinned.
    unsafe fn enqueue_row_lookup(
        &self,
        stream: &Stream,
        cache: &GraphCache,
        slot_index: usize,
    ) -> Result<()> {
        if cache.rows.index.is_all_on_device() {
            return Ok(());
        }
        let slot = &self.slots[slot_index];
        let hop_count = self.capacity.hop_count();
        let arguments = Lookup {
            subgraph: slot.subgraph,
            tiers: cache.rows.index.tiers,
            rows: slot.rows,
            pinned_rows: cache.rows.pinned_address(),
            hop_count: hop_count as u64,
            staged_capacity: self.capacity.staged_rows as u64,
            segment_sums: self.segment_sums,
            staged_locations: self.staged_locations,
            node_rows: slot.node_rows,
            edge_rows: slot.edge_rows,
        };
        let node_threads = self.capacity.nodes[hop_count].min(MAX_SCAN_THREADS);
        // SAFETY: the caller's contract. The two kernels of the prefix sum have the same grid.
        unsafe {
            stream.launch(&COUNT_CACHE_MISSES, node_threads, &arguments)?;
            stream.launch(&ASSIGN_STAGED_ROWS, node_threads, &arguments)?;
            if slot.edge_rows != 0 {
                stream.launch(&FIND_EDGE_ROWS, self.capacity.edges[hop_count], &arguments)?;
            }
            if arguments.pinned_rows != 0 {
                let thread_count = (32 * self.capacity.staged_rows).min(MAX_STAGING_THREADS);
                stream.launch(&STAGE_PINNED_ROWS, thread_count, &arguments)?;
            }
        }
        Ok(())
    }
}
