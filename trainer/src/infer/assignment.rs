//! Divides layer-wise inference among ranks: each computes the nodes of some partitions.

use anyhow::Result;
use bpb_client::Graph;
use bpb_engine::PartitionMap;
use bpb_wire::{NodeId, NodeTypeId};

use crate::distributed::{HaloPlan, ProcessGroup, Transfer};
use crate::ops::layout::get_row_bytes;

/// The most that a rank sends in one round of a halo exchange, to all peers together.
const ROUND_BYTES: u64 = 4 << 20;

/// The rank that computes each node.
pub(super) struct RankAssignment<'a> {
    graph: &'a Graph,
    group: &'a ProcessGroup,
    /// For each node type: the partition of each id relative to the type's first.
    partition_maps: Vec<PartitionMap>,
    /// The logical rank of each partition.
    ranks: Vec<usize>,
}

/// What a rank needs of one node type, after the ranks have told each other.
pub(super) struct HaloRequests {
    /// The nodes that this rank must compute, for itself or for a peer. They may repeat.
    pub computed_nodes: Vec<NodeId>,
    pub plan: HaloPlan<Vec<NodeId>, Vec<NodeId>>,
}

impl<'a> RankAssignment<'a> {
    /// Assigns runs of partitions with equal work, in the order of their stores, as seeds are.
    pub fn new(graph: &'a Graph, group: &'a ProcessGroup) -> Self {
        let schema = graph.schema();
        let (owners, _) = graph.get_partition_owners();
        let get_work = |partition| {
            let edge_count: u64 =
                schema.edge_types.iter().map(|edges| edges.partition_edge_count(partition)).sum();
            (edge_count + schema.partition_node_count(partition)) as f64
        };
        let mut partitions = Vec::from_iter(0..schema.partition_count);
        partitions.sort_by_key(|&partition| owners[partition]);
        let work_per_rank =
            partitions.iter().copied().map(get_work).sum::<f64>() / group.rank.count as f64;
        let mut assigned_work = 0.0;
        let mut ranks = vec![0; schema.partition_count];
        for partition in partitions {
            let midpoint = assigned_work + get_work(partition) / 2.0;
            ranks[partition] = ((midpoint / work_per_rank) as usize).min(group.rank.count - 1);
            assigned_work += get_work(partition);
        }
        let partition_maps = schema
            .node_types
            .iter()
            .map(|nodes| PartitionMap::new(&nodes.partition_offsets))
            .collect();
        Self { graph, group, partition_maps, ranks }
    }

    /// Returns the function that gives the logical rank of a node of `node_type`.
    pub fn get_rank_lookup(&self, node_type: NodeTypeId) -> impl Fn(NodeId) -> usize {
        let first_id = self.graph.schema().node_id_range(node_type).start;
        move |node| {
            self.ranks[self.partition_maps[node_type].get_partition(NodeId(node.0 - first_id))]
        }
    }

    /// Returns all nodes of `node_type` that this rank computes.
    pub fn list_local_nodes(&self, node_type: NodeTypeId) -> Vec<NodeId> {
        let local_rank = self.group.get_logical_rank().index;
        let partitions =
            (0..self.ranks.len()).filter(|&partition| self.ranks[partition] == local_rank);
        partitions
            .flat_map(|partition| self.graph.schema().partition_node_id_range(node_type, partition))
            .map(NodeId)
            .collect()
    }

    /// Requests the rows of `nodes`, which are of `node_type` and have at most `max_width` values,
    /// from the ranks that compute them. Every rank must call it at the same point.
    pub fn request_rows(
        &self,
        node_type: NodeTypeId,
        nodes: &[NodeId],
        max_width: usize,
    ) -> Result<HaloRequests> {
        let rank_count = self.group.rank.count;
        let get_rank = self.get_rank_lookup(node_type);
        let mut nodes_by_rank = vec![Vec::new(); rank_count];
        for &node in nodes {
            nodes_by_rank[get_rank(node)].push(node);
        }
        let mut computed_nodes =
            std::mem::take(&mut nodes_by_rank[self.group.get_logical_rank().index]);
        let rows_per_message = ROUND_BYTES.div_ceil(get_row_bytes(max_width * rank_count)) as usize;
        let mut requests = Vec::new();
        for (peer, nodes) in nodes_by_rank.into_iter().enumerate() {
            for (round, nodes) in nodes.chunks(rows_per_message).enumerate() {
                requests.push(Transfer {
                    peer,
                    round,
                    wave: 0,
                    row_count: nodes.len(),
                    rows: nodes.to_vec(),
                });
            }
        }
        requests.sort_by_key(|request| request.round);
        let plan = HaloPlan::negotiate(self.group, requests)?;
        computed_nodes.extend(plan.sends.iter().flatten().flat_map(|transfer| &transfer.rows));
        Ok(HaloRequests { computed_nodes, plan })
    }
}
