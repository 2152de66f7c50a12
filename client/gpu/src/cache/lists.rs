//! Adjacency lists in the two tiers. An edge's columns are stored next to its source id, so that
//! sampling the edge from pinned memory takes one bus request.

use bpb_client::{Graph, Result};
use bpb_sampling::AdjacencyLists as HostLists;
use bpb_wire::{EdgeAttributeSet, EdgeTypeId, HopSamplingParams, NodeId, Role, Schema};
use bytemuck::{Pod, Zeroable, cast_slice};
use rayon::prelude::*;

use super::tiers::{TierAssignment, TierIndex, TierMemory, Tiers};
use crate::runtime::{Address, Device, Stream};

/// The edges that one host thread fetches at a time while a tier is filled, on average.
const CHUNK_EDGES: usize = 1 << 18;

/// `DeviceLists` of `sample.cpp`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct DeviceLists {
    tiers: Tiers,
    device_offsets: Address,
    pinned_offsets: Address,
    device_entries: Address,
    pinned_entries: Address,
    entry_words: u64,
    /// The offsets of the lists that the store sampled for the current hop, or null.
    pub fetched_offsets: Address,
    /// The entries of those lists, or null.
    pub fetched_entries: Address,
}

/// An edge column's part of each entry, in 32-bit words.
#[derive(Clone, Copy)]
pub(crate) struct EdgeColumn {
    /// The column's role.
    pub role: Role,
    /// The column's offset in an entry.
    pub first_word: usize,
    /// The column's size in an entry.
    pub stored_words: usize,
    /// The column's size in a batch, where an id always has 64 bits.
    pub output_words: usize,
    /// The column's offset among the engine's 64-bit attribute words of an edge.
    engine_word: usize,
}

/// The layout of one edge's entry in a list: the source's id, then the requested columns.
pub(crate) struct EntryLayout {
    /// The requested edge columns.
    pub edge_data: EdgeAttributeSet,
    /// The position of each column in an entry.
    pub columns: Vec<EdgeColumn>,
    /// The size of an entry in 32-bit words.
    pub word_count: usize,
}

impl EntryLayout {
    pub(super) fn new(schema: &Schema, edge_data: EdgeAttributeSet) -> Self {
        let mut layout = Self { edge_data, columns: Vec::new(), word_count: 1 };
        for (role, engine_word) in edge_data.compute_layout(schema).0 {
            let (_, column) = schema.edge_types[EdgeTypeId::FIRST]
                .find_column(role)
                .expect("the layout lists only existing columns");
            assert!(column.row_bytes() % 4 == 0, "{} has a partial word", column.name);
            let stored_words = column.row_bytes() / 4;
            let output_words = if role == Role::Id { 2 } else { stored_words };
            let first_word = layout.word_count;
            layout.columns.push(EdgeColumn {
                role,
                first_word,
                stored_words,
                output_words,
                engine_word,
            });
            layout.word_count += stored_words;
        }
        layout
    }

    /// Returns the entries of the lists of `nodes`, and the edge count at the end of each list.
    fn fetch_lists(&self, graph: &Graph, nodes: &[NodeId]) -> Result<(Vec<u32>, Vec<usize>)> {
        let mut lists = HostLists::default();
        graph.sample_neighbors(
            nodes,
            &HopSamplingParams { edge_attribute_set: self.edge_data, ..HopSamplingParams::ALL },
            &mut lists,
        )?;
        let mut entries = vec![0; lists.neighbors.len() * self.word_count];
        for (edge, entry) in entries.chunks_exact_mut(self.word_count).enumerate() {
            entry[0] = lists.neighbors[edge].0 as u32;
            for column in &self.columns {
                let words =
                    &lists.edge_attributes[edge * lists.words_per_edge + column.engine_word..];
                entry[column.first_word..][..column.stored_words]
                    .copy_from_slice(&cast_slice(words)[..column.stored_words]);
            }
        }
        Ok((entries, lists.end_offsets))
    }
}

/// The lists chosen for each tier, and each tier's capacity in edges.
#[derive(Default)]
pub(super) struct ListPlacement {
    /// The nodes whose lists each tier holds.
    pub nodes: TierAssignment,
    /// The device tier's capacity.
    pub device_edge_count: usize,
    /// The pinned tier's capacity, or `None` if it holds every edge that the device tier does not.
    pub pinned_edge_count: Option<usize>,
}

struct ListTier {
    offsets: TierMemory,
    entries: TierMemory,
    edge_count: usize,
}

impl ListTier {
    /// Stores the lists of `nodes`. A degree is known only approximately beforehand, so the nodes
    /// whose lists exceed `edge_capacity` are moved from `nodes` to the returned vector.
    fn fill(
        stream: &Stream,
        graph: &Graph,
        layout: &EntryLayout,
        nodes: &mut Vec<NodeId>,
        edge_capacity: usize,
        allocate: fn(&Device, usize) -> Result<TierMemory>,
    ) -> Result<(Self, Vec<NodeId>)> {
        let mut entries = allocate(stream.device(), 4 * layout.word_count * edge_capacity)?;
        let candidates = std::mem::take(nodes);
        let chunk_length = (CHUNK_EDGES * candidates.len() / edge_capacity.max(1)).max(1);
        let mut offsets = vec![0u64];
        let mut rejected = Vec::new();
        let mut edge_count = 0;
        for group in candidates.chunks(chunk_length * rayon::current_num_threads()) {
            let fetch = |chunk| Ok((chunk, layout.fetch_lists(graph, chunk)?));
            let fetched = group.par_chunks(chunk_length).map(fetch).collect::<Result<Vec<_>>>()?;
            for (chunk, (words, end_offsets)) in fetched {
                let fitting_count =
                    end_offsets.partition_point(|end| edge_count + end <= edge_capacity);
                let (end_offsets, _) = end_offsets.split_at(fitting_count);
                let added_edge_count = end_offsets.last().copied().unwrap_or(0);
                let words = &words[..added_edge_count * layout.word_count];
                entries.write(stream, edge_count * layout.word_count, words)?;
                offsets.extend(end_offsets.iter().map(|end| (edge_count + end) as u64));
                edge_count += added_edge_count;
                nodes.extend_from_slice(&chunk[..fitting_count]);
                rejected.extend_from_slice(&chunk[fitting_count..]);
            }
        }
        let offsets = if nodes.is_empty() { &[] } else { &offsets[..] };
        let mut offset_memory = allocate(stream.device(), size_of_val(offsets))?;
        offset_memory.write(stream, 0, offsets)?;
        stream.synchronize()?;
        Ok((Self { offsets: offset_memory, entries, edge_count }, rejected))
    }

    fn size_bytes(&self) -> usize {
        self.offsets.size_bytes() + self.entries.size_bytes()
    }
}

/// The cached adjacency lists.
pub(crate) struct ListCache {
    /// The layout of an edge's entry.
    pub layout: EntryLayout,
    /// The location of each node's list.
    pub index: TierIndex,
    device_tier: ListTier,
    pinned_tier: ListTier,
}

impl ListCache {
    pub(super) fn new(
        stream: &Stream,
        graph: &Graph,
        layout: EntryLayout,
        placement: ListPlacement,
    ) -> Result<Self> {
        let ListPlacement { mut nodes, device_edge_count, pinned_edge_count } = placement;
        let fill = |nodes: &mut _, edge_capacity, allocate| {
            ListTier::fill(stream, graph, &layout, nodes, edge_capacity, allocate)
        };
        let (device_tier, rejected) =
            fill(&mut nodes.device, device_edge_count, TierMemory::allocate_on_device)?;
        nodes.pinned.extend(rejected);
        let remaining_edge_count = graph.schema().edge_count() as usize - device_tier.edge_count;
        let pinned_edge_count = pinned_edge_count.unwrap_or(remaining_edge_count);
        let (pinned_tier, _) =
            fill(&mut nodes.pinned, pinned_edge_count, TierMemory::allocate_pinned)?;
        let index = TierIndex::new(stream, graph.schema().node_count(), &nodes)?;
        Ok(Self { layout, index, device_tier, pinned_tier })
    }

    /// Returns the kernel argument that describes both tiers.
    pub fn get_lists(&self) -> DeviceLists {
        DeviceLists {
            tiers: self.index.tiers,
            device_offsets: self.device_tier.offsets.address(),
            pinned_offsets: self.pinned_tier.offsets.address(),
            device_entries: self.device_tier.entries.address(),
            pinned_entries: self.pinned_tier.entries.address(),
            entry_words: self.layout.word_count as u64,
            fetched_offsets: 0,
            fetched_entries: 0,
        }
    }

    /// Returns the device memory of the lists and their index.
    pub fn device_bytes(&self) -> usize {
        self.device_tier.size_bytes() + self.index.device_bytes()
    }

    /// Returns the pinned memory of the lists and their index.
    pub fn pinned_bytes(&self) -> usize {
        self.pinned_tier.size_bytes() + self.index.pinned_bytes()
    }
}
