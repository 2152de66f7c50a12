//! The memory of one batch and of the builder that makes it.

use bpb_sampling::MAX_RELABELING_BYTES_PER_EDGE;
use bpb_wire::{Extent, NodeId, NodeType, SamplingOptions, Schema};

use crate::config::{EdgeIds, Task, Workload};

/// A safety factor on batch memory: batch sizes vary, and the plan is an estimate.
const BATCH_HEADROOM: f64 = 1.1;

/// A batch and the subgraph that it is written from each have a copy of the topology.
const TOPOLOGY_COPIES: usize = 2;
/// A node's id and its CSR offset in each copy, and its list's end offset in the sampled hop.
const NODE_BYTES: usize =
    TOPOLOGY_COPIES * (size_of::<NodeId>() + size_of::<u32>()) + size_of::<usize>();
/// An edge's source index in each copy, its source's id in the sampled hop, and its relabeling.
const EDGE_BYTES: usize =
    TOPOLOGY_COPIES * size_of::<u32>() + size_of::<NodeId>() + MAX_RELABELING_BYTES_PER_EDGE;
/// An edge's id in each copy, and as it is gathered from its table.
const EDGE_ID_BYTES: usize = (TOPOLOGY_COPIES + 1) * size_of::<u64>();
/// The endpoints of a target edge and of its negative pair.
const SEEDS_PER_LINK: f64 = 4.0;

/// Returns the memory for a batch of `node_count` nodes and `edge_count` edges, and its builder.
pub(super) fn estimate_batch_bytes(
    schema: &Schema,
    workload: &Workload,
    node_count: f64,
    edge_count: f64,
) -> u64 {
    let all_node_columns = workload.columns.iter().filter(|(_, scope)| *scope == Extent::AllNodes);
    let get_row_bytes = |node_type: &NodeType| {
        all_node_columns
            .clone()
            .filter_map(|&(role, _)| Some(node_type.find_column(role)?.row_bytes()))
            .sum()
    };
    let row_bytes: usize = schema.node_types.iter().map(get_row_bytes).max().unwrap_or(0);
    let edge_bytes =
        EDGE_BYTES + if workload.edge_ids == EdgeIds::Expected { EDGE_ID_BYTES } else { 0 };
    (BATCH_HEADROOM
        * (node_count * (row_bytes + NODE_BYTES) as f64 + edge_count * edge_bytes as f64))
        as u64
}

/// Returns [`estimate_batch_bytes`] for the worst case, in which no node is sampled twice.
pub(super) fn estimate_max_batch_bytes(
    schema: &Schema,
    workload: &Workload,
    sampling_options: &SamplingOptions,
) -> u64 {
    let total_nodes = schema.node_count() as f64;
    let total_edges = schema.edge_count() as f64;
    let seed_count = workload.batch_size as f64
        * if workload.task_options.task == Task::Link { SEEDS_PER_LINK } else { 1.0 };
    let mut frontier_size = seed_count.min(total_nodes);
    let mut edge_count = 0.0;
    for (hop, &fanout) in workload.fanouts.iter().enumerate() {
        let sampled_count =
            frontier_size * sampling_options.compute_max_edges_per_node(schema, hop, fanout) as f64;
        frontier_size = sampled_count.min(total_nodes);
        edge_count += sampled_count;
    }
    estimate_batch_bytes(
        schema,
        workload,
        (seed_count + edge_count).min(total_nodes),
        edge_count.min(total_edges),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A change to these sizes changes the minimum budget and the slot count of every workload.
    #[test]
    fn derived_sizes_match_pinned_values() {
        assert_eq!([NODE_BYTES, EDGE_BYTES, EDGE_BYTES + EDGE_ID_BYTES], [32, 56, 80]);
    }
}
