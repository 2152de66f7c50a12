// dropout(relu(norm(product))) + residual and its backward pass, for a model with a norm or
// residuals. Any other model activates a product as the next layer loads it.

struct Activation {
  Subgraph subgraph;
  // The layer's targets are within `hop_count - 1` hops, and the matrices hold these of them.
  u64 hop_count, first_row, row_capacity, width, stride;
  // Null without a norm.
  const float *norm_weight, *norm_bias;
  double epsilon;
  Mask mask;
  // Null without a residual.
  const void* residual;
  u64 residual_stride;
  // In the backward pass `outputs` holds their gradient, and `products` receives its own.
  void *products, *outputs;
  // For each row: the mean, and the reciprocal of the standard deviation.
  float* statistics;
  // For the norm's weight and then its bias: each chunk's gradient, and their sum.
  u64 chunk_count;
  float *partial_gradients, *norm_gradients;
  u64 accumulates;
};

DEVICE u64 get_row_count(const Activation& layer) {
  u64 target_count = layer.subgraph.counts->node_ends[layer.hop_count];
  return get_minimum(target_count - get_minimum(target_count, layer.first_row), layer.row_capacity);
}

// One row's values, as both passes compute them.
template <class T>
struct ActivationRow {
  const Activation& layer;
  T *products, *outputs;
  u32 key;
  float mean, scale;
};

template <class T>
DEVICE ActivationRow<T> open_row(const Activation& layer, u64 row, float mean, float scale) {
  u32 key = get_row_key(layer.mask, layer.subgraph.nodes + layer.first_row + row);
  return {layer, (T*)layer.products + row * layer.stride, (T*)layer.outputs + row * layer.stride, key, mean, scale};
}

template <class T>
DEVICE float standardize(const ActivationRow<T>& row, u32 column) {
  return (widen(row.products[column]) - row.mean) * row.scale;
}

template <class T>
DEVICE float normalize(const ActivationRow<T>& row, u32 column) {
  float value = standardize(row, column);
  return row.layer.norm_weight ? value * row.layer.norm_weight[column] + row.layer.norm_bias[column] : value;
}

// The gradient of the norm's output.
template <class T>
DEVICE float get_masked_gradient(const ActivationRow<T>& row, u32 column) {
  return apply_mask(row.layer.mask, row.key + column, normalize(row, column), widen(row.outputs[column]));
}

template <class GetValue>
DEVICE float average_columns(u32 width, GetValue get_value) {
  float sum = 0;
  for (u32 column = get_lane(); column < width; column += WARP_SIZE) sum += get_value(column);
  return sum_in_warp(sum) / width;
}

template <class T>
DEVICE void activate(const Activation& layer) {
  FOR_EACH_WARP(index, get_row_count(layer)) {
    ActivationRow<T> row = open_row<T>(layer, index, 0, 1);
    if (layer.norm_weight) {
      row.mean = average_columns(layer.width, [&](u32 column) { return widen(row.products[column]); });
      float variance = average_columns(layer.width, [&](u32 column) {
        float deviation = standardize(row, column);
        return deviation * deviation;
      });
      row.scale = 1 / sqrtf(variance + (float)layer.epsilon);
    }
    if (get_lane() == 0) layer.statistics[2 * index] = row.mean, layer.statistics[2 * index + 1] = row.scale;
    for (u32 column = get_lane(); column < layer.stride; column += WARP_SIZE) {
      float value = 0;
      if (column < layer.width) {
        value = normalize(row, column);
        value = apply_mask(layer.mask, row.key + column, value, value);
        if (layer.residual) value += widen(((const T*)layer.residual)[index * layer.residual_stride + column]);
      }
      narrow(value, row.outputs[column]);
    }
  }
}

template <class T>
DEVICE void sum_norm_chunks(const Activation& layer) {
  u64 row_count = get_row_count(layer);
  FOR_EACH(item, layer.chunk_count * layer.width) {
    u64 chunk = divide(item, layer.width), column = item - chunk * layer.width;
    float weight_sum = 0, bias_sum = 0;
#pragma unroll 4
    for (u64 index = chunk; index < row_count; index += layer.chunk_count) {
      ActivationRow<T> row = open_row<T>(layer, index, layer.statistics[2 * index], layer.statistics[2 * index + 1]);
      float gradient = get_masked_gradient(row, column);
      weight_sum += gradient * standardize(row, column);
      bias_sum += gradient;
    }
    layer.partial_gradients[column * layer.chunk_count + chunk] = weight_sum;
    layer.partial_gradients[(layer.width + column) * layer.chunk_count + chunk] = bias_sum;
  }
}

KERNEL(bpb_sum_norm_gradients, Activation) {
  FOR_EACH_WARP(index, 2 * arguments.width) {
    const float* partials = arguments.partial_gradients + index * arguments.chunk_count;
    float sum = 0;
    for (u64 chunk = get_lane(); chunk < arguments.chunk_count; chunk += WARP_SIZE) sum += partials[chunk];
    sum = sum_in_warp(sum);
    if (get_lane() == 0) arguments.norm_gradients[index] = sum + (arguments.accumulates ? arguments.norm_gradients[index] : 0);
  }
}

// Padding rows and columns of the products are zero, which is also their gradient.
template <class T>
DEVICE void activate_backward(const Activation& layer) {
  FOR_EACH_WARP(index, get_row_count(layer)) {
    ActivationRow<T> row = open_row<T>(layer, index, layer.statistics[2 * index], layer.statistics[2 * index + 1]);
    auto get_gradient = [&](u32 column) {
      return get_masked_gradient(row, column) * (layer.norm_weight ? layer.norm_weight[column] : 1);
    };
    float mean = 0, projection = 0;
    if (layer.norm_weight) {
      for (u32 column = get_lane(); column < layer.width; column += WARP_SIZE) {
        float gradient = get_gradient(column);
        mean += gradient;
        projection += gradient * standardize(row, column);
      }
      mean = sum_in_warp(mean) / layer.width;
      projection = sum_in_warp(projection) / layer.width;
    }
    for (u32 column = get_lane(); column < layer.width; column += WARP_SIZE)
      narrow(row.scale * (get_gradient(column) - mean - standardize(row, column) * projection), row.products[column]);
  }
}

KERNEL_PAIR(bpb_activate, Activation, activate)
KERNEL_PAIR(bpb_sum_norm_chunks, Activation, sum_norm_chunks)
KERNEL_PAIR(bpb_activate_backward, Activation, activate_backward)
