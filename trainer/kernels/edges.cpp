// A batch's edge weights, and its edges by source, which the backward pass sums along.

struct Weigh {
  Subgraph subgraph;
  Rows rows;
  const u32 *node_rows, *edge_rows;
  u64 hop_count, degree_offset;
  // The second is null for GraphSAGE. For GCN it receives the weight of each target's self-loop.
  float *edge_weights, *self_weights;
  const u64* pinned_inputs;
  u64* inputs;
};

// The weights of model/sage.rs and model/gcn.rs.
KERNEL(bpb_weigh_edges, Weigh) {
  FOR_EACH(word, sizeof(StepInputs) / sizeof(u64)) arguments.inputs[word] = load_mapped(arguments.pinned_inputs + word);
  const Subgraph& subgraph = arguments.subgraph;
  FOR_EACH(target, subgraph.counts->node_ends[arguments.hop_count]) {
    u32 first = subgraph.offsets[target], end = subgraph.offsets[target + 1];
    if (!arguments.self_weights) {
      for (u32 edge = first; edge < end; ++edge) arguments.edge_weights[edge] = 1.0f / (end - first);
      continue;
    }
    auto get_degree = [&](u32 row) { return *(const float*)(get_row(arguments.rows, row) + arguments.degree_offset); };
    u32 node = subgraph.nodes[target], other_count = 0;
    for (u32 edge = first; edge < end; ++edge) other_count += subgraph.neighbors[edge] != node;
    float degree = get_degree(arguments.node_rows[target]), norm = 1 / sqrtf(degree + 1);
    arguments.self_weights[target] = norm * norm;
    for (u32 edge = first; edge < end; ++edge) {
      float source_norm = 1 / sqrtf(get_degree(arguments.edge_rows[edge]) + 1);
      arguments.edge_weights[edge] = subgraph.neighbors[edge] == node ? 0 : norm * degree / other_count * source_norm;
    }
  }
}

struct alignas(8) ReversedEdge {
  u32 target;
  float weight;
};

// A counting sort of the edges of the first `hop_count` hops by their source.
struct Transpose {
  Subgraph subgraph;
  u64 hop_count;
  const float* edge_weights;
  // `degrees` is zero at first. An edge's arrival index is its order among its source's.
  u32 *degrees, *arrival_indices, *unordered_edges, *source_offsets;
  u64* segment_sums;
  ReversedEdge* reversed_edges;
};

DEVICE u64 get_edge_count(const Transpose& transpose) { return transpose.subgraph.counts->edge_ends[transpose.hop_count]; }
DEVICE u64 get_source_count(const Transpose& transpose) { return transpose.subgraph.counts->node_ends[transpose.hop_count + 1]; }

KERNEL(bpb_count_source_edges, Transpose) {
  FOR_EACH(edge, get_edge_count(arguments)) {
    arguments.arrival_indices[edge] = atomicAdd(arguments.degrees + arguments.subgraph.sources[edge], 1u);
  }
}

KERNEL(bpb_sum_source_degrees, Transpose) {
  sum_segments(get_source_count(arguments), arguments.segment_sums, [&](u64 source) { return arguments.degrees[source]; });
}

KERNEL(bpb_write_source_offsets, Transpose) {
  scan_segments(
      get_source_count(arguments), arguments.segment_sums, [&](u64 source) { return arguments.degrees[source]; },
      [&](u64 source, u64 degree, u64 earlier) { arguments.source_offsets[source + 1] = earlier + degree; });
  if (get_thread_index() == 0) arguments.source_offsets[0] = 0;
}

KERNEL(bpb_group_edges_by_source, Transpose) {
  FOR_EACH(edge, get_edge_count(arguments)) {
    u32 first = arguments.source_offsets[arguments.subgraph.sources[edge]];
    arguments.unordered_edges[first + arguments.arrival_indices[edge]] = edge;
  }
}

// Arrival order varies from run to run, and sums must not. So each edge finds its rank in its group.
KERNEL(bpb_order_reversed_edges, Transpose) {
  FOR_EACH(edge, get_edge_count(arguments)) {
    const u32* offsets = arguments.source_offsets + arguments.subgraph.sources[edge];
    u32 position = offsets[0];
    for (u32 other = offsets[0], end = offsets[1]; other < end; ++other) position += arguments.unordered_edges[other] < edge;
    arguments.reversed_edges[position] = {arguments.subgraph.targets[edge], arguments.edge_weights[edge]};
  }
}

struct Scatter {
  Subgraph subgraph;
  const u32* source_offsets;
  const ReversedEdge* reversed_edges;
  const float* self_weights;
  // The layer's targets are within `hop_count - 1` hops. `values` holds these of its sources.
  u64 hop_count, first_source, source_capacity, width;
  // The gradient of the layer's joined rows. `root_offset` is zero unless the product reads the root row.
  const void* joined;
  u64 joined_stride, root_offset;
  // If the layer has a residual: the gradient of its output.
  const void* residual;
  Mask mask;
  // The layer's input, which its gradient replaces.
  void* values;
};

// The backward pass of `aggregate`. Each sum is one thread's, in edge order, so its bits repeat.
template <class T>
DEVICE void scatter_gradients(const Scatter& scatter) {
  constexpr int N = 16 / sizeof(T);
  const u64* node_ends = scatter.subgraph.counts->node_ends + scatter.hop_count;
  u32 target_count = node_ends[0], source_count = node_ends[1], vector_count = scatter.width / N;
  FOR_EACH(item, scatter.source_capacity * vector_count) {
    u32 row = divide(item, vector_count), column = (item - (u64)row * vector_count) * N;
    u32 source = scatter.first_source + row;
    T* values = (T*)scatter.values + item * N;
    Floats<N> sum = {};
    if (source < source_count) {
      Floats<N> inputs = scatter.mask.has_relu ? load_floats<N>(values) : sum;
      u32 key = get_row_key(scatter.mask, scatter.subgraph.nodes + source) + column;
      const T* joined = (const T*)scatter.joined + column;
      for (u32 edge = scatter.source_offsets[source], end = scatter.source_offsets[source + 1]; edge < end; ++edge) {
        ReversedEdge reversed = scatter.reversed_edges[edge];
        if (reversed.target >= target_count) break;
        add_scaled(sum, load_floats<N>(joined + reversed.target * scatter.joined_stride), reversed.weight);
      }
      if (source < target_count) {
        float root_weight = scatter.self_weights ? scatter.self_weights[source] : 1;
        add_scaled(sum, load_floats<N>(joined + source * scatter.joined_stride + scatter.root_offset), root_weight);
        if (scatter.residual) add_scaled(sum, load_floats<N>((const T*)scatter.residual + source * scatter.width + column), 1);
      }
      for (int lane = 0; lane < N; ++lane) sum.at[lane] = apply_mask(scatter.mask, key + lane, inputs.at[lane], sum.at[lane]);
    }
    store_floats(values, sum);
  }
}

KERNEL_PAIR(bpb_scatter_gradients, Scatter, scatter_gradients)
