// A batch in device memory, as the kernels that make it and those that read it see it.

// `bpb_wire::limits::MAX_HOPS`.
constexpr int MAX_HOPS = 16;

// `Counts` of subgraph.rs.
struct Counts {
  u64 key;
  // Hop h expands the nodes node_ends[h]..node_ends[h + 1], and finds the edges
  // edge_ends[h]..edge_ends[h + 1].
  u64 node_ends[MAX_HOPS + 2], edge_ends[MAX_HOPS + 1];
  // The first array that was too small, as an `Overflow`, with its hop and the length that it needs.
  u64 overflow, overflow_hop, required_length;
  // The nodes that only the last hop found, if that hop is not relabeled.
  u64 unlabeled_node_count;
  u64 staged_row_count, cached_list_count;
  u64 start_nanoseconds, sampled_nanoseconds, end_nanoseconds;
};

enum Overflow { NO_OVERFLOW, NODE_OVERFLOW, EDGE_OVERFLOW, STAGED_ROW_OVERFLOW };

// `Subgraph` of subgraph.rs.
struct Subgraph {
  Counts* counts;
  // For each node: its id. For each expanded node: where its edges start.
  u32 *nodes, *offsets;
  // For each edge: its source's id, its source's index in `nodes`, and its target's.
  u32 *neighbors, *sources, *targets;
};

// `Rows` of cache/rows.rs: the cached rows, followed by those that were staged for one batch.
struct Rows {
  const u8 *cached, *staged;
  u64 cached_count, stride;
};

DEVICE const u8* get_row(const Rows& rows, u32 index) {
  bool is_cached = index < rows.cached_count;
  return (is_cached ? rows.cached : rows.staged) + (is_cached ? index : index - rows.cached_count) * rows.stride;
}
