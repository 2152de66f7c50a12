//! The id ranges that are timed, moved and pipelined. They are the dataset's partitions, merged on
//! a small graph, and split further for many ranks.

use std::ops::Range;

use bpb_client::Graph;
use bpb_engine::PartitionMap;
use bpb_wire::{EdgeTypeId, NodeId, NodeTypeId, Schema};

/// This many are enough to balance the ranks, and to start an exchange early.
const PARTITIONS_PER_RANK: usize = 8;
/// The minimum for one rank. A single rank gains only memory from more.
pub const MIN_PARTITIONS: usize = 4;
const DEFAULT_PARTITIONS: usize = 64;
/// With fewer nodes, launching a partition's operations costs more than running them.
const MIN_PARTITION_NODES: u64 = 1024;

/// A division of the node ids into ranges.
pub struct Partitioning {
    /// The first id of each partition, and then the node count.
    starts: Vec<u64>,
    map: PartitionMap,
    /// The dataset's partitions that each is taken from, and the fraction of them that it has.
    stored_partitions: Vec<Range<usize>>,
    fraction: f64,
}

impl Partitioning {
    /// Divides the nodes of a homogeneous graph for `rank_count` ranks.
    pub fn new(schema: &Schema, rank_count: usize) -> Self {
        let nodes = &schema.node_types[NodeTypeId::FIRST];
        let stored_count = schema.partition_count;
        let min_count =
            if rank_count > 1 { PARTITIONS_PER_RANK * rank_count } else { MIN_PARTITIONS };
        let count = ((nodes.node_count() / MIN_PARTITION_NODES) as usize)
            .min(stored_count.max(DEFAULT_PARTITIONS))
            .max(min_count);
        let group_count = count.min(stored_count);
        let split_count = count.div_ceil(stored_count) as u64;
        let mut starts = Vec::new();
        let mut stored_partitions = Vec::new();
        for group in 0..group_count {
            let stored =
                group * stored_count / group_count..(group + 1) * stored_count / group_count;
            let ids = nodes.partition_offsets[stored.start]..nodes.partition_offsets[stored.end];
            starts.extend(
                (0..split_count)
                    .map(|index| ids.start + (ids.end - ids.start) * index / split_count),
            );
            stored_partitions.resize(starts.len(), stored);
        }
        starts.push(nodes.node_count());
        Self {
            map: PartitionMap::new(&starts),
            starts,
            stored_partitions,
            fraction: (split_count as f64).recip(),
        }
    }

    /// Returns the number of partitions.
    pub fn len(&self) -> usize {
        self.stored_partitions.len()
    }

    /// Returns the node ids of `partition`.
    pub fn get_ids(&self, partition: usize) -> Range<u32> {
        self.starts[partition] as u32..self.starts[partition + 1] as u32
    }

    /// Returns the partition of `node`.
    #[inline]
    pub fn find_partition(&self, node: u32) -> usize {
        self.map.get_partition(NodeId(node.into()))
    }

    /// Returns the approximate number of edges from partition `source` to partition `target`.
    pub fn estimate_edge_count(&self, schema: &Schema, source: usize, target: usize) -> f64 {
        let rows = &schema.edge_types[EdgeTypeId::FIRST].partition_edge_counts
            [self.stored_partitions[target].clone()];
        let edge_count: u64 =
            rows.iter().flat_map(|row| &row[self.stored_partitions[source].clone()]).sum();
        edge_count as f64 * self.fraction * self.fraction
    }

    /// Returns the initial logical rank of each partition: equally many each, store by store.
    pub fn assign_initial_ranks(&self, graph: &Graph, rank_count: usize) -> Vec<usize> {
        let (stores, _) = graph.get_partition_owners();
        let mut order = Vec::from_iter(0..self.len());
        order.sort_by_key(|&partition| stores[self.stored_partitions[partition].start]);
        let mut ranks = vec![0; self.len()];
        for (index, partition) in order.into_iter().enumerate() {
            ranks[partition] = index * rank_count / self.len();
        }
        ranks
    }
}

/// An assignment of partitions to logical ranks.
#[derive(Clone, Copy)]
pub struct Mapping<'a> {
    pub partitioning: &'a Partitioning,
    /// The rank of each partition.
    pub ranks: &'a [usize],
    /// The rank of this process.
    pub local_rank: usize,
}

impl Mapping<'_> {
    /// Returns the sorted partitions of `rank`.
    pub fn list_partitions(&self, rank: usize) -> Vec<usize> {
        (0..self.ranks.len()).filter(|&partition| self.ranks[partition] == rank).collect()
    }

    /// Returns the rank that has `node`.
    #[inline]
    pub fn find_rank(&self, node: u32) -> usize {
        self.ranks[self.partitioning.find_partition(node)]
    }
}
