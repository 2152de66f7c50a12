//! Nodes' columns in the two tiers, stored together as one row and in their stored dtypes.

use bpb_client::{Graph, Result};
use bpb_wire::{Column, ColumnId, NodeId, Role};
use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::tiers::{TierAssignment, TierIndex, TierMemory};
use crate::runtime::{Address, Buffer, Stream};

/// Bytes that one host thread fetches at a time while a tier is filled.
const CHUNK_BYTES: usize = 2 << 20;
/// Kernels load this many features in one instruction, so features are padded with zeros to a
/// multiple.
const VECTOR_LENGTH: usize = 4;
/// Rows of at least this size are padded to a multiple of 16 bytes.
const MIN_WIDE_ROW_BYTES: usize = 128;

/// `Rows` of `batch.h`: the cached rows, followed by those that were staged for one batch.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rows {
    /// The address of the cached rows.
    pub cached: Address,
    /// The address of the staged rows.
    pub staged: Address,
    /// The number of cached rows. Row indices from this value on refer to staged rows.
    pub cached_count: u64,
    /// The distance between consecutive rows in bytes.
    pub stride: u64,
}

impl Rows {
    /// Describes a contiguous array at `address`, whose rows are `stride` bytes apart.
    pub fn from_array(address: Address, stride: usize) -> Self {
        Self { cached: 0, staged: address, cached_count: 0, stride: stride as u64 }
    }
}

/// A column's part of each row. The features, if there are any, are at offset zero.
pub struct RowColumn {
    /// The column's id in the dataset.
    pub id: ColumnId,
    /// The column's schema.
    pub column: Column,
    /// The column's byte offset in a row.
    pub offset: usize,
    /// For a quantized column: the scales and the offsets, padded as the features are.
    scaling: Option<[Buffer; 2]>,
}

impl RowColumn {
    /// Returns the addresses of the `f32` scales and offsets, which are null unless it is
    /// quantized.
    pub fn get_scaling(&self) -> [Address; 2] {
        self.scaling.as_ref().map_or([0; 2], |arrays| arrays.each_ref().map(Buffer::address))
    }
}

/// The position of each column in a row.
pub(crate) struct RowLayout {
    /// The columns, in the order in which they were requested.
    pub columns: Vec<RowColumn>,
    /// The size of a row in bytes, including padding.
    pub stride: usize,
}

impl RowLayout {
    pub(super) fn new(stream: &Stream, graph: &Graph, ids: &[ColumnId]) -> Result<Self> {
        let mut columns = Vec::new();
        for &id in ids {
            let column = graph.get_column(id)?.clone();
            let upload_padded = |values: &[f32]| {
                let mut padded = values.to_vec();
                padded.resize(values.len().next_multiple_of(VECTOR_LENGTH), 0.0);
                Buffer::from_slice(stream, &padded)
            };
            let scaling = match &column.scaling {
                Some(scaling) => {
                    Some([upload_padded(&scaling.scale)?, upload_padded(&scaling.offset)?])
                }
                None => None,
            };
            columns.push(RowColumn { id, column, offset: 0, scaling });
        }
        let mut by_offset = Vec::from_iter(&mut columns);
        by_offset.sort_by_key(|entry| entry.column.role != Role::Features);
        let mut end = 0usize;
        let mut row_alignment = size_of::<u32>();
        for RowColumn { column, offset, .. } in by_offset {
            let length = if column.role == Role::Features { VECTOR_LENGTH } else { 1 };
            let alignment = length * column.dtype.size_bytes();
            *offset = end.next_multiple_of(alignment);
            end = *offset + column.row_bytes().next_multiple_of(alignment);
            row_alignment = row_alignment.max(alignment);
        }
        if end >= MIN_WIDE_ROW_BYTES {
            row_alignment = row_alignment.max(16);
        }
        Ok(Self { columns, stride: end.max(1).next_multiple_of(row_alignment) })
    }

    fn fetch_rows(&self, graph: &Graph, nodes: &[NodeId]) -> Result<Vec<u8>> {
        let mut rows = vec![0; nodes.len() * self.stride];
        for RowColumn { id, column, offset, .. } in &self.columns {
            let values = graph.read_rows::<u8>(*id, nodes)?;
            let values = values.chunks_exact(column.row_bytes());
            for (row, value) in rows.chunks_exact_mut(self.stride).zip(values) {
                row[*offset..][..value.len()].copy_from_slice(value);
            }
        }
        Ok(rows)
    }

    fn fill_tier(
        &self,
        stream: &Stream,
        graph: &Graph,
        nodes: &[NodeId],
        memory: &mut TierMemory,
    ) -> Result<()> {
        let chunk_length = CHUNK_BYTES.div_ceil(self.stride);
        let mut written_bytes = 0;
        for group in nodes.chunks(chunk_length * rayon::current_num_threads()) {
            let chunks = group.par_chunks(chunk_length).map(|nodes| self.fetch_rows(graph, nodes));
            for rows in chunks.collect::<Result<Vec<_>>>()? {
                memory.write(stream, written_bytes, &rows)?;
                written_bytes += rows.len();
            }
        }
        stream.synchronize()
    }
}

/// The cached rows.
pub(crate) struct RowCache {
    /// The layout of a row.
    pub layout: RowLayout,
    /// The location of each node's row.
    pub index: TierIndex,
    device_rows: TierMemory,
    pinned_rows: TierMemory,
}

impl RowCache {
    pub(super) fn new(
        stream: &Stream,
        graph: &Graph,
        layout: RowLayout,
        placement: &TierAssignment,
    ) -> Result<Self> {
        let device = stream.device();
        let mut device_rows =
            TierMemory::allocate_on_device(device, placement.device.len() * layout.stride)?;
        let mut pinned_rows =
            TierMemory::allocate_pinned(device, placement.pinned.len() * layout.stride)?;
        layout.fill_tier(stream, graph, &placement.device, &mut device_rows)?;
        layout.fill_tier(stream, graph, &placement.pinned, &mut pinned_rows)?;
        let index = TierIndex::new(stream, graph.schema().node_count(), placement)?;
        Ok(Self { layout, index, device_rows, pinned_rows })
    }

    /// Returns the cached rows, followed by those at `staged`.
    pub fn get_rows(&self, staged: Address) -> Rows {
        Rows {
            cached: self.device_rows.address(),
            staged,
            cached_count: self.index.tiers.device_end,
            stride: self.layout.stride as u64,
        }
    }

    /// Returns the address of the pinned tier, which is null if the tier is empty.
    pub fn pinned_address(&self) -> Address {
        self.pinned_rows.address()
    }

    /// Returns the device memory of the rows and their index.
    pub fn device_bytes(&self) -> usize {
        self.device_rows.size_bytes() + self.index.device_bytes()
    }

    /// Returns the pinned memory of the rows and their index.
    pub fn pinned_bytes(&self) -> usize {
        self.pinned_rows.size_bytes() + self.index.pinned_bytes()
    }
}
