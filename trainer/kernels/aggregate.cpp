// A layer's joined rows: the weighted sum of each target's neighbors, its root row, and a column of
// ones that carries the bias through the matrix product.
//
// The first layer reads stored features in place. Later layers apply ReLU and dropout as they load.

struct Aggregate {
  Subgraph subgraph;
  Rows rows;
  // The index in `rows` of each edge's source and of each target. The second is null for the identity.
  const u32 *edge_rows, *node_rows;
  const float *edge_weights, *self_weights;
  // `StoredType` of the features, and their scaling if they are quantized.
  u64 stored_type;
  const float *scales, *offsets;
  Mask mask;
  // The layer's targets are within `hop_count - 1` hops, and `joined` holds these of them.
  u64 hop_count, first_target, target_capacity;
  // `rows` holds these sources. If they are not the first, their sums are added to `joined`.
  u64 first_source, source_capacity;
  // In elements. `root_offset` is zero if the root row is not needed.
  u64 width, joined_stride, root_offset, ones_offset, ones_end;
  void* joined;
};

template <class Stored, class T, int N>
DEVICE void aggregate(const Aggregate& layer) {
  // Rows that are loaded before any is used, and that are summed before they join the total.
  constexpr int GROUP_LENGTH = 5, PARTIAL_LENGTH = 64 * GROUP_LENGTH;
  const Subgraph& subgraph = layer.subgraph;
  u32 target_count = subgraph.counts->node_ends[layer.hop_count], vector_count = layer.width / N;
  u32 first_source = layer.first_source, source_capacity = layer.source_capacity;
  FOR_EACH(item, layer.target_capacity * vector_count) {
    u32 row = divide(item, vector_count), column = (item - (u64)row * vector_count) * N;
    u32 target = layer.first_target + row;
    auto load = [&](u32 index) { return *(const Vector<Stored, N>*)((const Stored*)get_row(layer.rows, index) + column); };
    auto convert = [&](const Vector<Stored, N>& stored, const u32* node) {
      Floats<N> values;
      for (int lane = 0; lane < N; ++lane) {
        values.at[lane] = widen(stored.at[lane]);
        if (sizeof(Stored) == 1 && layer.scales)
          values.at[lane] = dequantize(values.at[lane], layer.scales[column + lane], layer.offsets[column + lane]);
      }
      if (!layer.mask.has_relu && !layer.mask.threshold) return values;
      u32 key = get_row_key(layer.mask, node) + column;
      for (int lane = 0; lane < N; ++lane) values.at[lane] = apply_mask(layer.mask, key + lane, values.at[lane], values.at[lane]);
      return values;
    };
    Floats<N> sum = {}, root = {};
    bool is_real = target < target_count, has_root = false, has_source = false;
    if (is_real) {
      u32 edge = subgraph.offsets[target], end = subgraph.offsets[target + 1];
      u32 root_index = (layer.node_rows ? layer.node_rows[target] : target) - first_source;
      has_root = root_index < source_capacity;
      Vector<Stored, N> root_stored = {};
      if (has_root) root_stored = load(root_index);
      while (edge < end) {
        Floats<N> partial = {};
        for (u32 partial_end = edge + PARTIAL_LENGTH; edge < end && edge < partial_end; edge += GROUP_LENGTH) {
          u32 indices[GROUP_LENGTH];
          Vector<Stored, N> stored[GROUP_LENGTH] = {};
#pragma unroll
          for (int k = 0; k < GROUP_LENGTH; ++k) indices[k] = edge + k < end ? layer.edge_rows[edge + k] - first_source : ~0u;
#pragma unroll
          for (int k = 0; k < GROUP_LENGTH; ++k)
            if (indices[k] < source_capacity) stored[k] = load(indices[k]);
#pragma unroll
          for (int k = 0; k < GROUP_LENGTH; ++k) {
            if (indices[k] >= source_capacity) continue;
            add_scaled(partial, convert(stored[k], subgraph.neighbors + edge + k), layer.edge_weights[edge + k]);
            has_source = true;
          }
        }
        add_scaled(sum, partial, 1);
      }
      if (has_root) root = convert(root_stored, subgraph.nodes + target);
      if (layer.self_weights) add_scaled(sum, root, layer.self_weights[target]);
    }
    T* joined = (T*)layer.joined + row * layer.joined_stride;
    if (first_source > 0) {
      if (!has_source && !has_root) continue;
      add_scaled(sum, load_floats<N>(joined + column), 1);
    }
    store_floats(joined + column, sum);
    if (layer.root_offset && (has_root || first_source == 0)) store_floats(joined + layer.root_offset + column, root);
    for (u32 offset = layer.ones_offset + column; offset < layer.ones_end; offset += layer.width)
      store_floats(joined + offset, Floats<N>{{is_real && offset == layer.ones_offset ? 1.0f : 0.0f}});
  }
}

// `StoredType` of captured/kernels.rs.
enum StoredType { STORED_F32, STORED_F16, STORED_BF16, STORED_I8 };

template <class T>
DEVICE void aggregate_features(const Aggregate& layer) {
  switch (layer.stored_type) {
    case STORED_F32: return aggregate<float, T, 4>(layer);
    case STORED_F16: return aggregate<Half, T, 4>(layer);
    case STORED_BF16: return aggregate<Bfloat, T, 4>(layer);
    case STORED_I8: return aggregate<signed char, T, 4>(layer);
  }
}

template <class T>
DEVICE void aggregate_hidden(const Aggregate& layer) {
  aggregate<T, T, 16 / sizeof(T)>(layer);
}

KERNEL_PAIR(bpb_aggregate_features, Aggregate, aggregate_features)
KERNEL_PAIR(bpb_aggregate_hidden, Aggregate, aggregate_hidden)
