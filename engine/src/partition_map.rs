//! Mapping node ids to partitions.

use bpb_wire::{NodeId, NodeTypeId, Schema};

/// Maps ids to partitions in constant time, using a few KiB for a graph of any size.
pub struct PartitionMap {
    starts: Vec<u64>,
    /// The partition of the first id in each bucket of `1 << shift` ids.
    hints: Vec<u16>,
    shift: u32,
}

impl PartitionMap {
    /// Creates a map in which partition `p` contains the ids `starts[p]..starts[p + 1]`.
    pub fn new(starts: &[u64]) -> Self {
        let node_count = starts[starts.len() - 1];
        let shift = node_count.bit_width().saturating_sub(13);
        let hints = (0..node_count.div_ceil(1 << shift))
            .map(|bucket| (starts.partition_point(|&start| start <= bucket << shift) - 1) as u16)
            .collect();
        Self { starts: starts.to_vec(), hints, shift }
    }

    /// Returns the partition of `node`, which must be in the graph.
    #[inline]
    pub fn get_partition(&self, node: NodeId) -> usize {
        let mut partition = usize::from(self.hints[(node.0 >> self.shift) as usize]);
        while self.starts[partition + 1] <= node.0 {
            partition += 1;
        }
        partition
    }
}

/// Maps ids to node types and partitions. Each partition has one id range of each node type.
pub struct NodeMap {
    ranges: PartitionMap,
    /// The node type and the partition of each id range.
    range_keys: Vec<(NodeTypeId, u16)>,
}

impl NodeMap {
    /// Creates the map of all nodes in `schema`.
    pub fn new(schema: &Schema) -> Self {
        let range_keys = Vec::from_iter(schema.node_type_ids().flat_map(|node_type| {
            (0..schema.partition_count as u16).map(move |partition| (node_type, partition))
        }));
        let starts = range_keys.iter().map(|&(node_type, partition)| {
            schema.partition_node_id_range(node_type, partition.into()).start
        });
        Self {
            ranges: PartitionMap::new(&Vec::from_iter(starts.chain([schema.node_count()]))),
            range_keys,
        }
    }

    /// Returns the index of the id range of `node`: `node_type * partition_count + partition`.
    #[inline]
    pub fn get_range_index(&self, node: NodeId) -> usize {
        self.ranges.get_partition(node)
    }

    /// Returns the node type of `node`, which must be in the graph.
    #[inline]
    pub fn get_node_type(&self, node: NodeId) -> NodeTypeId {
        self.range_keys[self.get_range_index(node)].0
    }

    /// Returns the partition of `node`, which must be in the graph.
    #[inline]
    pub fn get_partition(&self, node: NodeId) -> usize {
        self.range_keys[self.get_range_index(node)].1.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_map_correctly_with_empty_tiny_and_huge_partitions() {
        let starts = [0, 0, 3, 4, 4, 1 << 33, (1 << 33) + 1];
        let map = PartitionMap::new(&starts);
        for (node, partition) in [(0, 1), (2, 1), (3, 2), (4, 4), ((1 << 33) - 1, 4), (1 << 33, 5)]
        {
            assert_eq!(map.get_partition(NodeId(node)), partition);
        }
    }
}
