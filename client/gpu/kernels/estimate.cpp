// For balanced planning: how many distinct nodes each seed adds to a batch, as the engine's
// `BatchCostEstimator` counts them. estimator.rs launches these kernels after sampling the batch.

struct Estimate {
  Subgraph subgraph;
  Table table;
  u64 hop_count, graph_node_count, bits_per_node;
  // For each relabeled node: the first seed that reaches it.
  const u32* seed_indices;
  // For each seed: the nodes that no earlier seed reaches. The response is in pinned memory.
  u32 *new_node_counts, *response;
};

KERNEL(bpb_clear_estimate, Estimate) {
  clear_table(arguments.table);
  FOR_EACH(seed, arguments.subgraph.counts->node_ends[1]) arguments.new_node_counts[seed] = 0;
}

KERNEL(bpb_find_first_seeds, Estimate) {
  const Subgraph& subgraph = arguments.subgraph;
  const Counts& counts = *subgraph.counts;
  u64 node_count = counts.node_ends[arguments.hop_count], first_edge = counts.edge_ends[arguments.hop_count - 1];
  u64 item_count = node_count + counts.edge_ends[arguments.hop_count] - first_edge;
  // The engine tells nodes apart by a bitmap of this size, in which ids wrap around.
  u64 bit_count = 64;
  while (bit_count < get_minimum(arguments.bits_per_node * item_count, arguments.graph_node_count)) bit_count *= 2;
  FOR_EACH(item, item_count) {
    u64 edge = first_edge + item - node_count;
    u32 node = item < node_count ? subgraph.nodes[item] : subgraph.neighbors[edge];
    u32 seed = arguments.seed_indices[item < node_count ? item : subgraph.targets[edge]];
    insert_minimum(arguments.table, node & (bit_count - 1), seed);
  }
}

KERNEL(bpb_count_nodes_by_seed, Estimate) {
  FOR_EACH(index, arguments.table.length) {
    u64 entry = arguments.table.entries[index];
    if (entry != EMPTY_ENTRY) atomicAdd(arguments.new_node_counts + (u32)entry, 1u);
  }
}

KERNEL(bpb_publish_estimate, Estimate) {
  FOR_EACH(seed, arguments.subgraph.counts->node_ends[1]) arguments.response[seed] = arguments.new_node_counts[seed];
}
