//! A built batch, with typed access to its subgraph and its columns.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use bpb_engine::Slot;
use bpb_wire::{
    BatchLayout, BatchShape, BatchSpec, BuildTimings, EdgeTypeId, NodeId, NodeTypeId, Role,
    SamplerInput, Schema, Supervision,
};
use bytemuck::{Pod, cast_slice};

use crate::buffer::Lease;
use crate::{MicroBatch, Result};

/// A sampled subgraph with the rows of its nodes.
///
/// Seeds come first, in input order, and the other nodes follow in discovery order. In a
/// heterogeneous graph, this holds within each node type. The memory is reused after the batch is
/// dropped.
///
/// ```
/// /// Returns each edge of a homogeneous batch as `[source, target]`, in dataset ids.
/// fn list_edges(batch: &bpb_client::Batch) -> Vec<[bpb_wire::NodeId; 2]> {
///     let mut edges = Vec::new();
///     for (&target, range) in batch.nodes().iter().zip(batch.offsets().windows(2)) {
///         for &source in &batch.sources()[range[0] as usize..range[1] as usize] {
///             edges.push([batch.nodes()[source as usize], target]);
///         }
///     }
///     edges
/// }
/// ```
pub struct Batch {
    shape: BatchShape,
    layout: BatchLayout,
    ends_step: bool,
    supervision: Option<Arc<Supervision>>,
    timings: BuildTimings,
    pub(crate) memory: BatchMemory,
    pub(crate) prepared: Option<PreparedData>,
}

/// The result of [`LoaderHooks::prepare`](crate::LoaderHooks::prepare) for one batch.
pub type PreparedData = Box<dyn Any + Send + Sync>;

/// Identifies one column of a [`Batch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchColumn {
    /// The node column with this index in the spec.
    Node(usize),
    /// The column of the edge type with this index that has this role.
    Edge(EdgeTypeId, Role),
}

/// The memory that holds a batch.
pub(crate) enum BatchMemory {
    /// A slot that returns to the loader when the batch is dropped.
    Leased(Lease),
    /// A slot that is freed when the batch is dropped.
    Owned(Slot),
}

impl Batch {
    pub(crate) fn new(
        schema: &Schema,
        spec: &BatchSpec,
        step: &SamplerInput,
        shape: BatchShape,
        timings: BuildTimings,
        ends_step: bool,
        memory: BatchMemory,
    ) -> Self {
        Self {
            layout: BatchLayout::new(spec, &shape, schema),
            supervision: step.supervision.clone(),
            shape,
            ends_step,
            timings,
            memory,
            prepared: None,
        }
    }

    fn as_bytes(&self) -> &[u8] {
        let slot = match &self.memory {
            BatchMemory::Leased(lease) => lease.slot(),
            BatchMemory::Owned(slot) => slot,
        };
        &slot.as_bytes()[..self.layout.total_bytes]
    }

    /// Copies the batch to a private slot, which releases its lease.
    pub(crate) fn copy_to_owned(&mut self) -> Result<()> {
        let mut slot = Slot::new_private()?;
        slot.reserve(self.layout.total_bytes)?.copy_from_slice(self.as_bytes());
        self.memory = BatchMemory::Owned(slot);
        Ok(())
    }

    /// Returns the node and edge counts per hop.
    pub fn shape(&self) -> &BatchShape {
        &self.shape
    }

    /// Returns whether this is the last micro-batch of its step. An unsplit batch always is.
    pub fn ends_step(&self) -> bool {
        self.ends_step
    }

    /// Returns the supervision if the step was planned from links or from seeds with times.
    pub fn supervision(&self) -> Option<&Arc<Supervision>> {
        self.supervision.as_ref()
    }

    /// Returns the batch's seed and row counts. With supervision, each example counts as one seed.
    pub fn to_micro_batch(&self) -> MicroBatch {
        let seed_count = self
            .supervision
            .as_ref()
            .map_or(self.shape.seed_count(), |supervision| supervision.input_indices.len());
        MicroBatch { seed_count, row_count: self.shape.node_count(), ends_step: self.ends_step }
    }

    /// Returns the time spent in each stage of building the batch.
    pub fn timings(&self) -> BuildTimings {
        self.timings
    }

    /// Returns the size of the batch's contents in bytes.
    pub fn memory_bytes(&self) -> u64 {
        self.layout.total_bytes as u64
    }

    fn get_section<T: Pod>(&self, range: &Range<usize>) -> &[T] {
        cast_slice(&self.as_bytes()[range.clone()])
    }

    /// Returns the seeds of the first node type that has any.
    pub fn seeds(&self) -> &[NodeId] {
        let mut seeds_by_type = NodeTypeId::range(self.layout.nodes.len()).map(|node_type| {
            &self.get_nodes(node_type)[..self.shape.count_expanded_nodes(node_type, 1)]
        });
        seeds_by_type.find(|seeds| !seeds.is_empty()).unwrap_or_default()
    }

    /// Returns the nodes of a homogeneous batch. See [`Self::get_nodes`].
    pub fn nodes(&self) -> &[NodeId] {
        self.get_nodes(NodeTypeId::FIRST)
    }

    /// Returns the CSR offsets of a homogeneous batch. See [`Self::get_offsets`].
    pub fn offsets(&self) -> &[u32] {
        self.get_offsets(EdgeTypeId::FIRST)
    }

    /// Returns the edge sources of a homogeneous batch. See [`Self::get_sources`].
    pub fn sources(&self) -> &[u32] {
        self.get_sources(EdgeTypeId::FIRST)
    }

    /// Returns the dataset ids of the nodes of `node_type`, seeds first.
    pub fn get_nodes(&self, node_type: NodeTypeId) -> &[NodeId] {
        self.get_section(&self.layout.nodes[node_type].ids)
    }

    /// Returns, for each node of `node_type`, the index in the step of the seed whose subgraph
    /// contains it. Only a batch whose seeds have times stores these indices.
    pub fn get_seed_indices(&self, node_type: NodeTypeId) -> &[u32] {
        self.get_section(&self.layout.nodes[node_type].seed_indices)
    }

    /// Returns the CSR offsets of `edge_type`: the node at index `i` of the destination type has
    /// the edges `offsets[i]..offsets[i + 1]`. Nodes discovered by the last hop have no entry.
    pub fn get_offsets(&self, edge_type: EdgeTypeId) -> &[u32] {
        self.get_section(&self.layout.edges[edge_type].offsets)
    }

    /// Returns, for each edge of `edge_type`, the index of its source among the nodes of that type.
    pub fn get_sources(&self, edge_type: EdgeTypeId) -> &[u32] {
        self.get_section(&self.layout.edges[edge_type].sources)
    }

    /// Returns one row per edge of the column with `role`, or `None` unless the spec requests
    /// `role` and `edge_type` has it. Edge ids are `u64`.
    pub fn get_edge_column<T: Pod>(&self, edge_type: EdgeTypeId, role: Role) -> Option<&[T]> {
        self.find_column_range(BatchColumn::Edge(edge_type, role))
            .map(|range| self.get_section(range))
    }

    fn find_column_range(&self, column: BatchColumn) -> Option<&Range<usize>> {
        match column {
            BatchColumn::Node(index) => self.layout.columns.get(index),
            BatchColumn::Edge(edge_type, role) => {
                let mut columns = self.layout.edges[edge_type].columns.iter();
                columns.find(|(column_role, _)| *column_role == role).map(|(_, range)| range)
            }
        }
    }

    /// Returns the bytes of each of `columns` for writing. Panics if the batch lacks one of them,
    /// or if a non-empty one is repeated.
    pub fn get_columns_mut(&mut self, columns: &[BatchColumn]) -> Vec<&mut [u8]> {
        let find_range =
            |&column| self.find_column_range(column).expect("the spec requests the column");
        let mut ranges = Vec::from_iter(columns.iter().map(find_range).cloned().enumerate());
        ranges.sort_unstable_by_key(|(_, range)| (range.start, range.end));
        let slot = match &mut self.memory {
            BatchMemory::Leased(lease) => lease.slot_mut(),
            BatchMemory::Owned(slot) => slot,
        };
        let mut remaining_bytes =
            slot.reserve(self.layout.total_bytes).expect("the slot holds the batch");
        let mut offset = 0;
        let mut sections = Vec::from_iter(columns.iter().map(|_| Default::default()));
        for (index, range) in ranges {
            let gap_bytes = range.start.checked_sub(offset).expect("the columns are distinct");
            (sections[index], remaining_bytes) =
                remaining_bytes[gap_bytes..].split_at_mut(range.len());
            offset = range.end;
        }
        sections
    }

    /// Removes the batch's [`PreparedData`], and returns it if it has type `T`.
    pub fn take_prepared<T: Any>(&mut self) -> Option<T> {
        self.prepared.take()?.downcast().ok().map(|value| *value)
    }

    /// Returns the rows of the spec's column at `index`. `T` is its dtype, or `u8` for raw bytes.
    pub fn column<T: Pod>(&self, index: usize) -> &[T] {
        self.get_section(&self.layout.columns[index])
    }

    /// Feeds the batch's shape, subgraph, columns and supervision pairs to `hasher`.
    pub fn hash_into(&self, hasher: &mut blake3::Hasher) {
        hasher
            .update(cast_slice(&self.shape.nodes_per_hop))
            .update(cast_slice(&self.shape.edges_per_hop));
        let BatchLayout { nodes, edges, columns, .. } = &self.layout;
        let nodes = nodes.iter().flat_map(|nodes| [&nodes.ids, &nodes.seed_indices]);
        let edges = edges.iter().flat_map(|edges| {
            [&edges.offsets, &edges.sources]
                .into_iter()
                .chain(edges.columns.iter().map(|(_, range)| range))
        });
        for range in nodes.chain(edges).chain(columns) {
            hasher.update(self.get_section(range));
        }
        if let Some(supervision) = &self.supervision {
            hasher.update(cast_slice(&supervision.pairs));
        }
    }
}
