//! Enqueuing the kernels of `sample.cpp`, which repeat the engine's uniform sampler on the device.
#![allow(unsafe_code)]

mod standalone;

use bpb_engine::Result;
use bpb_wire::{BatchSpec, Fanout, Schema};
use bytemuck::{Pod, Zeroable};

pub(crate) use standalone::StandaloneSampler;

use crate::cache::{DeviceLists, EdgeColumn};
use crate::runtime::{Address, Layout, MAX_SCAN_THREADS, Stream};
use crate::subgraph::Mailbox;
use crate::{Capacity, Subgraph};

crate::kernels! { crate::PROGRAM:
    BEGIN_BATCH = bpb_begin_batch(Begin);
    FIND_LISTS = bpb_find_lists(Hop);
    WRITE_OFFSETS = bpb_write_offsets(Hop);
    SAMPLE_EDGES = bpb_sample_edges(Hop);
    COUNT_NEW_NODES = bpb_count_new_nodes(Hop);
    APPEND_NODES = bpb_append_nodes(Hop);
    RELABEL_EDGES = bpb_relabel_edges(Relabel);
    COUNT_UNLABELED_NODES = bpb_count_unlabeled_nodes(Relabel);
}

/// `MAX_EDGE_COLUMNS` of `sample.cpp`.
const MAX_EDGE_COLUMNS: usize = 5;
const MAX_THREADS_PER_NODE: u64 = 32;
/// The table has this many entries for each id that can be inserted.
const TABLE_ENTRIES_PER_KEY: usize = 2;
/// Items that each thread takes in the kernels that only clear or count.
pub(crate) const ITEMS_PER_THREAD: usize = 4;

/// `Table` of `sampling.h`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Table {
    entries: Address,
    /// The number of entries.
    pub length: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Begin {
    subgraph: Subgraph,
    table: Table,
    request: Address,
    seeds: Address,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EdgeOutput {
    output: Address,
    first_word: u64,
    stored_words: u64,
    output_words: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hop {
    subgraph: Subgraph,
    table: Table,
    lists: DeviceLists,
    hop: u64,
    fanout: u64,
    threads_per_node: u64,
    node_capacity: u64,
    edge_capacity: u64,
    is_relabeled: u64,
    list_starts: Address,
    degrees: Address,
    segment_sums: Address,
    bitmap: Address,
    seed_indices: Address,
    columns: [EdgeOutput; MAX_EDGE_COLUMNS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Relabel {
    subgraph: Subgraph,
    table: Table,
    relabeled_hop_count: u64,
    bitmap: Address,
    bitmap_words: u64,
}

/// How the last hop's neighbors, which are most of a batch's nodes, are processed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LastHop {
    /// They are relabeled like those of the other hops.
    Relabeled,
    /// Only the number of new nodes is found, for a consumer that reads rows by node id.
    Counted,
    /// They are left to the cost estimator, with each edge's target and each node's seed.
    Estimated,
}

impl LastHop {
    /// Returns how many of `hop_count` hops are relabeled.
    pub fn get_relabeled_hop_count(self, hop_count: usize) -> usize {
        hop_count - usize::from(self != Self::Relabeled)
    }

    /// Adds the arrays of a subgraph with `capacity` to `layout`.
    pub fn add_subgraph(self, layout: &mut Layout, capacity: &Capacity) -> Subgraph {
        let hop_count = capacity.hop_count();
        let target_hop_count = hop_count - usize::from(self == Self::Counted);
        Subgraph::new(layout, capacity, self.get_relabeled_hop_count(hop_count), target_hop_count)
    }
}

/// The scratch memory of one stream's sampling. It must be zero before the first batch.
pub(crate) struct Sampler {
    /// Each hop's fanout, at most the graph's highest degree.
    fanouts: Vec<u64>,
    last_hop: LastHop,
    capacity: Capacity,
    /// The hash table that relabels nodes.
    pub table: Table,
    list_starts: Address,
    degrees: Address,
    segment_sums: Address,
    bitmap: Address,
    bitmap_words: usize,
    /// The first seed that reaches each node. It is null unless the last hop is estimated.
    pub seed_indices: Address,
}

/// Enqueues the kernel that copies the request of `mailbox` into the counts of `subgraph`.
///
/// # Safety
/// Both outlive that work.
pub(crate) unsafe fn begin_import(
    stream: &Stream,
    subgraph: &Subgraph,
    mailbox: &Mailbox,
) -> Result<()> {
    let arguments =
        Begin { subgraph: *subgraph, request: mailbox.request_address(), ..Begin::zeroed() };
    // SAFETY: without seeds, the kernel accesses only the two `Counts`.
    unsafe { stream.launch(&BEGIN_BATCH, 1, &arguments) }
}

// The unsafe methods require a `subgraph` that `last_hop` laid out for this capacity, and memory
// that outlives the enqueued work. Kernels check each length against the capacity before writing.
impl Sampler {
    /// Adds the scratch arrays for `capacity` to `layout`.
    pub fn new(
        layout: &mut Layout,
        schema: &Schema,
        spec: &BatchSpec,
        last_hop: LastHop,
        capacity: &Capacity,
    ) -> Self {
        let hop_count = capacity.hop_count();
        let node_count = schema.node_count() as usize;
        let inserted_hop_count = hop_count - usize::from(last_hop == LastHop::Counted);
        let key_count = (capacity.nodes[0] + capacity.edges[inserted_hop_count]).min(node_count);
        let table_length = TABLE_ENTRIES_PER_KEY * key_count + 1;
        let target_count = capacity.nodes[hop_count - 1];
        let bitmap_words = node_count.div_ceil(32);
        let get_fanout = |(hop, &fanout): (usize, &Fanout)| {
            spec.sampling_options.compute_max_edges_per_node(schema, hop, fanout)
        };
        Self {
            fanouts: spec.fanouts.iter().enumerate().map(get_fanout).collect(),
            last_hop,
            capacity: capacity.clone(),
            table: Table {
                entries: layout.add_array::<u64>(table_length),
                length: table_length as u64,
            },
            list_starts: layout.add_array::<Address>(target_count),
            degrees: layout.add_array::<u32>(target_count),
            segment_sums: layout.add_array::<u64>(Stream::get_block_count(MAX_SCAN_THREADS)),
            bitmap: layout.add_array_if::<u32>(last_hop == LastHop::Counted, bitmap_words),
            bitmap_words,
            seed_indices: layout.add_array_if::<u32>(last_hop == LastHop::Estimated, target_count),
        }
    }

    /// Returns the number of hops.
    pub fn hop_count(&self) -> usize {
        self.fanouts.len()
    }

    /// Reads the step in `mailbox`, whose seeds must fit the capacity.
    pub unsafe fn enqueue_seeds(
        &self,
        stream: &Stream,
        subgraph: &Subgraph,
        mailbox: &Mailbox,
    ) -> Result<()> {
        let arguments = Begin {
            subgraph: *subgraph,
            table: self.table,
            request: mailbox.request_address(),
            seeds: mailbox.seeds_address(),
        };
        // SAFETY: the caller's contract.
        unsafe {
            stream.launch(&BEGIN_BATCH, self.table.length as usize / ITEMS_PER_THREAD, &arguments)
        }
    }

    /// `edge_outputs` has the array that receives each edge column of `lists`, or is empty.
    pub unsafe fn enqueue_hop(
        &self,
        stream: &Stream,
        subgraph: &Subgraph,
        lists: DeviceLists,
        edge_outputs: &[(EdgeColumn, Address)],
        hop: usize,
    ) -> Result<()> {
        let is_relabeled = hop < self.last_hop.get_relabeled_hop_count(self.hop_count());
        let mut arguments = Hop {
            subgraph: *subgraph,
            table: self.table,
            lists,
            hop: hop as u64,
            fanout: self.fanouts[hop],
            threads_per_node: self.fanouts[hop].clamp(1, MAX_THREADS_PER_NODE),
            node_capacity: self.capacity.nodes[hop + 1] as u64,
            edge_capacity: self.capacity.edges[hop + 1] as u64,
            is_relabeled: is_relabeled.into(),
            list_starts: self.list_starts,
            degrees: self.degrees,
            segment_sums: self.segment_sums,
            bitmap: if is_relabeled { 0 } else { self.bitmap },
            seed_indices: self.seed_indices,
            columns: Zeroable::zeroed(),
        };
        if !is_relabeled && self.last_hop == LastHop::Counted {
            arguments.subgraph.targets = 0;
        }
        for (argument, &(column, output)) in arguments.columns.iter_mut().zip(edge_outputs) {
            *argument = EdgeOutput {
                output,
                first_word: column.first_word as u64,
                stored_words: column.stored_words as u64,
                output_words: column.output_words as u64,
            };
        }
        let node_count = self.capacity.nodes[hop];
        let node_threads = node_count.min(MAX_SCAN_THREADS);
        let edge_threads = self.capacity.edges[hop + 1].min(MAX_SCAN_THREADS);
        // SAFETY: the caller's contract. The two kernels of each prefix sum have the same grid.
        unsafe {
            stream.launch(&FIND_LISTS, node_threads, &arguments)?;
            stream.launch(&WRITE_OFFSETS, node_threads, &arguments)?;
            stream.launch(
                &SAMPLE_EDGES,
                node_count * arguments.threads_per_node as usize,
                &arguments,
            )?;
            if is_relabeled {
                stream.launch(&COUNT_NEW_NODES, edge_threads, &arguments)?;
                stream.launch(&APPEND_NODES, edge_threads, &arguments)?;
            }
        }
        Ok(())
    }

    /// Completes the subgraph after its last hop.
    pub unsafe fn enqueue_relabeling(&self, stream: &Stream, subgraph: &Subgraph) -> Result<()> {
        let relabeled_hop_count = self.last_hop.get_relabeled_hop_count(self.hop_count());
        let arguments = Relabel {
            subgraph: *subgraph,
            table: self.table,
            relabeled_hop_count: relabeled_hop_count as u64,
            bitmap: self.bitmap,
            bitmap_words: self.bitmap_words as u64,
        };
        // SAFETY: the caller's contract.
        unsafe {
            stream.launch(&RELABEL_EDGES, self.capacity.edges[relabeled_hop_count], &arguments)?;
            if self.last_hop == LastHop::Counted {
                let thread_count = (self.bitmap_words / ITEMS_PER_THREAD).min(MAX_SCAN_THREADS);
                stream.launch(&COUNT_UNLABELED_NODES, thread_count, &arguments)?;
            }
        }
        Ok(())
    }
}
