// Uniform neighbor sampling and relabeling, equal to the engine's. sampler.rs launches these kernels.
// Every count is read from device memory, so one captured graph serves every batch.

// While a hop is relabeled, a new node's table value is this bit with the first edge that found it.
constexpr u32 CLAIMED = 1u << 31;
constexpr int MAX_EDGE_COLUMNS = 5;

// `DeviceLists` of cache/lists.rs. An entry is a source's id followed by the edge's columns.
struct DeviceLists {
  Tiers tiers;
  const u64 *device_offsets, *pinned_offsets;
  const u32 *device_entries, *pinned_entries;
  u64 entry_words;
  // For each node of the frontier that is in neither tier: the edges that the store sampled.
  const u64* fetched_offsets;
  const u32* fetched_entries;
};

struct EdgeColumn {
  // Null for a column that was not requested. Words past `stored_words` are zero.
  u32* output;
  u64 first_word, stored_words, output_words;
};

struct Begin {
  Subgraph subgraph;
  Table table;
  // In pinned memory: the initial counts, and the seeds, which are null for a host-sampled batch.
  const u64* request;
  const u32* seeds;
};

KERNEL(bpb_begin_batch, Begin) {
  const Subgraph& subgraph = arguments.subgraph;
  u64* words = (u64*)subgraph.counts;
  FOR_EACH(index, sizeof(Counts) / sizeof(u64)) {
    bool is_time = words + index == &subgraph.counts->start_nanoseconds;
    words[index] = is_time ? get_nanoseconds() : load_mapped(arguments.request + index);
  }
  if (!arguments.seeds) return;
  clear_table(arguments.table);
  // Only these blocks read the seed count, since each read crosses the bus.
  u64 thread_count = get_minimum(get_thread_count(), 4 * BLOCK_SIZE);
  if (get_thread_index() >= thread_count) return;
  u64 seed_count = ((const Counts*)arguments.request)->node_ends[1];
  for (u64 index = get_thread_index(); index < seed_count; index += thread_count)
    subgraph.nodes[index] = load_mapped(arguments.seeds + index);
  if (get_thread_index() == 0) subgraph.offsets[0] = 0;
}

struct Hop {
  Subgraph subgraph;
  Table table;
  DeviceLists lists;
  // The fanout is ~0 for all edges. The capacities count this hop and the earlier ones.
  u64 hop, fanout, threads_per_node, node_capacity, edge_capacity, is_relabeled;
  // For each node of the frontier: its first entry, and its degree.
  const u32** list_starts;
  u32* degrees;
  u64* segment_sums;
  // If not null, a hop that is not relabeled sets its neighbors' bits here.
  u32* bitmap;
  // If not null, for each node: the first seed that reaches it.
  u32* seed_indices;
  EdgeColumn columns[MAX_EDGE_COLUMNS];
};

DEVICE u64 get_frontier_length(const Hop& hop) {
  return hop.subgraph.counts->node_ends[hop.hop + 1] - hop.subgraph.counts->node_ends[hop.hop];
}

KERNEL(bpb_find_lists, Hop) {
  const DeviceLists& lists = arguments.lists;
  Counts& counts = *arguments.subgraph.counts;
  u64 first = counts.node_ends[arguments.hop], cached_count = 0;
  sum_segments(get_frontier_length(arguments), arguments.segment_sums, [&](u64 index) {
    u32 node = arguments.subgraph.nodes[first + index];
    if (arguments.hop == 0) {
      insert_minimum(arguments.table, node, index);
      if (arguments.seed_indices) arguments.seed_indices[index] = index;
    }
    u32 location = get_location(lists.tiers, node);
    const u64* offsets = lists.fetched_offsets + index;
    const u32* entries = lists.fetched_entries;
    if (location < lists.tiers.device_end) {
      offsets = lists.device_offsets + location;
      entries = lists.device_entries;
      ++cached_count;
    } else if (location < lists.tiers.pinned_end) {
      offsets = lists.pinned_offsets + (location - lists.tiers.device_end);
      entries = lists.pinned_entries;
    }
    u64 start = load_mapped(offsets), degree = load_mapped(offsets + 1) - start;
    arguments.list_starts[index] = entries + start * lists.entry_words;
    arguments.degrees[index] = degree;
    return get_minimum(degree, arguments.fanout);
  });
  cached_count = sum_in_warp(cached_count);
  if (get_lane() == 0 && cached_count) atomicAdd(&counts.cached_list_count, cached_count);
}

KERNEL(bpb_write_offsets, Hop) {
  Counts& counts = *arguments.subgraph.counts;
  u64 first_edge = counts.edge_ends[arguments.hop];
  u64 edge_end = first_edge + add_segment_sums(arguments.segment_sums, get_block_count());
  bool fits = edge_end <= arguments.edge_capacity;
  u32* ends = arguments.subgraph.offsets + counts.node_ends[arguments.hop] + 1;
  scan_segments(
      get_frontier_length(arguments), arguments.segment_sums,
      [&](u64 index) { return get_minimum(arguments.degrees[index], arguments.fanout); },
      [&](u64 index, u64 count, u64 earlier) { ends[index] = first_edge + (fits ? earlier + count : 0); });
  if (get_thread_index() != 0) return;
  counts.edge_ends[arguments.hop + 1] = fits ? edge_end : first_edge;
  counts.node_ends[arguments.hop + 2] = counts.node_ends[arguments.hop + 1];
  if (!fits) report_overflow(counts, EDGE_OVERFLOW, arguments.hop, edge_end);
}

// Choice number `rank` of Floyd's algorithm, without storing the earlier choices.
//
// Step r draws from 0..=first_spare + r, and takes first_spare + r if its draw is already chosen.
// A draw is already chosen if an earlier step drew it, or if it is the spare of a step that repeated.
DEVICE u32 choose_edge(u64 key, u32 first_spare, u32 rank) {
  auto draw = [&](u32 step) { return (u32)__umul64hi(derive(key, first_spare + step), first_spare + step + 1ull); };
  u32 choice = draw(rank);
  for (u32 step = rank, drawn = choice;; drawn = draw(step)) {
    for (u32 earlier = 0; earlier < step; ++earlier)
      if (draw(earlier) == drawn) return first_spare + rank;
    if (drawn < first_spare || drawn - first_spare >= step) return choice;
    step = drawn - first_spare;
  }
}

KERNEL(bpb_sample_edges, Hop) {
  const Subgraph& subgraph = arguments.subgraph;
  u64 first = subgraph.counts->node_ends[arguments.hop], hop_key = derive(subgraph.counts->key, arguments.hop);
  u32 threads_per_node = arguments.threads_per_node;
  FOR_EACH(item, get_frontier_length(arguments) * threads_per_node) {
    u32 index = divide(item, threads_per_node), target = first + index, degree = arguments.degrees[index];
    u32 first_edge = subgraph.offsets[target], count = subgraph.offsets[target + 1] - first_edge;
    for (u32 rank = item - (u64)index * threads_per_node; rank < count; rank += threads_per_node) {
      u32 choice = count == degree ? rank : choose_edge(derive(hop_key, subgraph.nodes[target]), degree - count, rank);
      const u32* entry = arguments.list_starts[index] + choice * arguments.lists.entry_words;
      u32 edge = first_edge + rank, neighbor = load_mapped(entry);
#pragma unroll
      for (int column_index = 0; column_index < MAX_EDGE_COLUMNS; ++column_index) {
        const EdgeColumn& column = arguments.columns[column_index];
        for (u32 word = 0; column.output && word < column.output_words; ++word)
          column.output[edge * column.output_words + word] =
              word < column.stored_words ? load_mapped(entry + column.first_word + word) : 0;
      }
      subgraph.neighbors[edge] = neighbor;
      if (subgraph.targets) subgraph.targets[edge] = target;
      // Until `bpb_relabel_edges`, `sources` holds the index of the neighbor's table entry.
      if (arguments.is_relabeled) subgraph.sources[edge] = insert_minimum(arguments.table, neighbor, CLAIMED | edge);
      if (arguments.bitmap) atomicOr(arguments.bitmap + neighbor / 32, 1u << neighbor % 32);
    }
  }
}

DEVICE u64 is_first_occurrence(const Hop& hop, u32 edge) {
  return (u32)hop.table.entries[hop.subgraph.sources[edge]] == (CLAIMED | edge);
}

KERNEL(bpb_count_new_nodes, Hop) {
  const u64* ends = arguments.subgraph.counts->edge_ends + arguments.hop;
  u64 first = ends[0];
  sum_segments(ends[1] - first, arguments.segment_sums,
               [&](u64 index) { return is_first_occurrence(arguments, first + index); });
}

KERNEL(bpb_append_nodes, Hop) {
  const Subgraph& subgraph = arguments.subgraph;
  Counts& counts = *subgraph.counts;
  u64 first_edge = counts.edge_ends[arguments.hop], first_node = counts.node_ends[arguments.hop + 1];
  u64 node_end = first_node + add_segment_sums(arguments.segment_sums, get_block_count());
  if (node_end > arguments.node_capacity) {
    if (get_thread_index() == 0) report_overflow(counts, NODE_OVERFLOW, arguments.hop + 1, node_end);
    return;
  }
  scan_segments(
      counts.edge_ends[arguments.hop + 1] - first_edge, arguments.segment_sums,
      [&](u64 index) { return is_first_occurrence(arguments, first_edge + index); },
      [&](u64 index, u64 is_new, u64 earlier) {
        if (!is_new) return;
        u64 edge = first_edge + index, node_index = first_node + earlier, node = subgraph.neighbors[edge];
        subgraph.nodes[node_index] = node;
        arguments.table.entries[subgraph.sources[edge]] = node << 32 | node_index;
        if (arguments.seed_indices) arguments.seed_indices[node_index] = arguments.seed_indices[subgraph.targets[edge]];
      });
  if (get_thread_index() == 0) counts.node_ends[arguments.hop + 2] = node_end;
}

struct Relabel {
  Subgraph subgraph;
  Table table;
  u64 relabeled_hop_count;
  // Null if every hop is relabeled.
  u32* bitmap;
  u64 bitmap_words;
};

KERNEL(bpb_relabel_edges, Relabel) {
  const Subgraph& subgraph = arguments.subgraph;
  Counts& counts = *subgraph.counts;
  FOR_EACH(edge, counts.edge_ends[arguments.relabeled_hop_count]) {
    subgraph.sources[edge] = (u32)arguments.table.entries[subgraph.sources[edge]];
  }
  FOR_EACH(index, arguments.bitmap ? counts.node_ends[arguments.relabeled_hop_count + 1] : 0) {
    u32 node = subgraph.nodes[index];
    atomicAnd(arguments.bitmap + node / 32, ~(1u << node % 32));
  }
  if (get_thread_index() == 0) counts.sampled_nanoseconds = get_nanoseconds();
}

// Counts the bits that are left, and clears them for the next batch.
KERNEL(bpb_count_unlabeled_nodes, Relabel) {
  u64 count = 0, total;
  FOR_EACH(word, arguments.bitmap_words) {
    u32 bits = arguments.bitmap[word];
    count += __popc(bits);
    if (bits) arguments.bitmap[word] = 0;
  }
  scan_in_block(count, total);
  if (get_index_in_block() == 0 && total) atomicAdd(&arguments.subgraph.counts->unlabeled_node_count, total);
}

struct Import {
  Subgraph subgraph;
  u64 hop_count;
};

// Completes a host-sampled subgraph, whose nodes, offsets and sources have been copied.
KERNEL(bpb_import_subgraph, Import) {
  const Subgraph& subgraph = arguments.subgraph;
  Counts& counts = *subgraph.counts;
  FOR_EACH(edge, counts.edge_ends[arguments.hop_count]) subgraph.neighbors[edge] = subgraph.nodes[subgraph.sources[edge]];
  FOR_EACH(target, counts.node_ends[arguments.hop_count]) {
    for (u32 edge = subgraph.offsets[target], end = subgraph.offsets[target + 1]; edge < end; ++edge)
      subgraph.targets[edge] = target;
  }
  if (get_thread_index() == 0) counts.sampled_nanoseconds = counts.start_nanoseconds;
}

struct Publish {
  const Counts* counts;
  // In pinned memory.
  u64* response;
};

KERNEL(bpb_publish_counts, Publish) {
  const u64* words = (const u64*)arguments.counts;
  FOR_EACH(index, sizeof(Counts) / sizeof(u64)) {
    arguments.response[index] = words + index == &arguments.counts->end_nanoseconds ? get_nanoseconds() : words[index];
  }
}
