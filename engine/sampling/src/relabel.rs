//! Relabels global node ids as indices into a batch.

use std::ops::Range;

use bpb_core::memory::{Arena, prefetch};
use bpb_core::{Error, Result};
use bpb_wire::NodeId;

/// The number of lookups by which software prefetching runs ahead, to hide cache misses.
const PREFETCH_DISTANCE: usize = 24;

/// The hash table has this many slots per node before it is rounded up to a power of two.
const SLOTS_PER_NODE: usize = 2;

/// The most memory that relabeling takes for one sampled edge: an entry of the node array, and the
/// slots of the hash table, which rounding may double.
pub const MAX_RELABELING_BYTES_PER_EDGE: usize =
    size_of::<NodeId>() + 2 * SLOTS_PER_NODE * size_of::<u64>();

/// Maps node ids to batch-local indices, with a hash table that is sized to the batch, or with an
/// array over all nodes if that is no larger.
pub(crate) struct NodeRelabeler {
    /// Each hash table entry is zero, or `id + 1` in the high bits and the index in the low bits.
    table: Arena<u64>,
}

impl NodeRelabeler {
    /// Creates a relabeler with an empty table.
    pub fn new() -> Result<Self> {
        Ok(Self { table: Arena::new(0)? })
    }

    /// Returns the size of the table.
    pub fn memory_bytes(&self) -> u64 {
        size_of_val(&self.table[..]) as u64
    }

    /// Appends each of `neighbors` that is new to `nodes`, and each one's index in `nodes` to
    /// `local_indices`. A node that occurs twice, such as a repeated seed, maps to its first index.
    /// Nodes before `first_shared` are treated as absent. Every id must be less than `id_bound`.
    pub fn relabel_nodes(
        &mut self,
        nodes: &mut Vec<NodeId>,
        first_shared: usize,
        neighbors: &[NodeId],
        id_bound: u64,
        local_indices: &mut Vec<u32>,
    ) -> Result<()> {
        let node_count = nodes.len();
        let index_bits = id_bound.leading_zeros().min(32);
        let max_node_count = node_count + neighbors.len().min(id_bound as usize + 1);
        if max_node_count as u64 >= 1 << index_bits {
            return Err(Error::BadRequest(format!(
                "a batch of this graph holds at most {} nodes\n  help: lower the batch size or the fanouts",
                1u64 << index_bits
            )));
        }
        // The load factor is at most 1/2. Each hop reaches several times as many nodes as the
        // previous one, so rebuilding the table is cheap.
        let slot_count = (SLOTS_PER_NODE * max_node_count).next_power_of_two().max(64);
        if self.table.len() < slot_count {
            self.table = Arena::new(slot_count)?;
        }
        if id_bound as usize <= 2 * slot_count {
            let entries = &mut bytemuck::cast_slice_mut(&mut self.table)[..id_bound as usize];
            entries.fill(0);
            relabel_with_map(
                DenseIndexMap(entries),
                nodes,
                first_shared..max_node_count,
                neighbors,
                local_indices,
            );
        } else {
            self.table[..slot_count].fill(0);
            relabel_with_map(
                HashIndexMap { entries: &mut self.table[..slot_count], index_bits },
                nodes,
                first_shared..max_node_count,
                neighbors,
                local_indices,
            );
        }
        Ok(())
    }
}

trait IndexMap {
    fn prefetch(&self, node: NodeId);

    fn find_or_insert(&mut self, node: NodeId, local_index: u64) -> u64;
}

/// `index_range` starts at the first node that may be matched, and ends at the maximum node count.
#[inline]
fn relabel_with_map(
    mut table: impl IndexMap,
    nodes: &mut Vec<NodeId>,
    index_range: Range<usize>,
    neighbors: &[NodeId],
    local_indices: &mut Vec<u32>,
) {
    let mut node_count = nodes.len();
    for (local_index, &node) in nodes.iter().enumerate().skip(index_range.start) {
        nodes.get(local_index + PREFETCH_DISTANCE).inspect(|&&upcoming| table.prefetch(upcoming));
        table.find_or_insert(node, local_index as u64);
    }

    // Each id is written past the known nodes and counted only if it is new, which avoids a branch.
    nodes.resize(index_range.end, NodeId(0));
    let node_buffer = &mut nodes[..];
    let output_offset = local_indices.len();
    local_indices.resize(output_offset + neighbors.len(), 0);
    for (index, (&node, output)) in
        neighbors.iter().zip(&mut local_indices[output_offset..]).enumerate()
    {
        neighbors.get(index + PREFETCH_DISTANCE).inspect(|&&upcoming| table.prefetch(upcoming));
        let local_index = table.find_or_insert(node, node_count as u64);
        node_buffer[node_count] = node;
        node_count += usize::from(local_index == node_count as u64);
        *output = local_index as u32;
    }
    nodes.truncate(node_count);
}

/// An array with an entry for every node: zero, or its index plus one.
struct DenseIndexMap<'a>(&'a mut [u32]);

impl IndexMap for DenseIndexMap<'_> {
    #[inline]
    fn prefetch(&self, node: NodeId) {
        prefetch(self.0, node.0 as usize);
    }

    #[inline]
    fn find_or_insert(&mut self, node: NodeId, local_index: u64) -> u64 {
        let entry = &mut self.0[node.0 as usize];
        *entry = std::hint::select_unpredictable(*entry == 0, local_index as u32 + 1, *entry);
        u64::from(*entry - 1)
    }
}

/// An open-addressing hash table with linear probing.
struct HashIndexMap<'a> {
    entries: &'a mut [u64],
    index_bits: u32,
}

impl HashIndexMap<'_> {
    #[inline]
    fn get_initial_slot(&self, node: NodeId) -> usize {
        (node.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - self.entries.len().trailing_zeros()))
            as usize
    }
}

impl IndexMap for HashIndexMap<'_> {
    #[inline]
    fn prefetch(&self, node: NodeId) {
        prefetch(self.entries, self.get_initial_slot(node));
    }

    #[inline]
    fn find_or_insert(&mut self, node: NodeId, local_index: u64) -> u64 {
        let tag = node.0 + 1;
        let mut slot = self.get_initial_slot(node);
        loop {
            let entry = self.entries[slot];
            let entry = std::hint::select_unpredictable(
                entry == 0,
                tag << self.index_bits | local_index,
                entry,
            );
            if entry >> self.index_bits == tag {
                self.entries[slot] = entry;
                return entry & ((1 << self.index_bits) - 1);
            }
            slot = (slot + 1) & (self.entries.len() - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_that_differ_above_32_bits_get_distinct_indices() {
        let mut relabeler = NodeRelabeler::new().unwrap();
        let low = NodeId(5);
        let high = NodeId(5 + (1 << 32));
        let highest = NodeId((1 << 36) - 1);
        let mut nodes = vec![low, low];
        let mut local_indices = Vec::new();
        relabeler
            .relabel_nodes(&mut nodes, 0, &[high, low, highest, high], 1 << 36, &mut local_indices)
            .unwrap();
        assert_eq!(local_indices, [2, 0, 3, 2]);
        assert_eq!(nodes, [low, low, high, highest]);
    }
}
