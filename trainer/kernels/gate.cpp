// Bias, ReLU and dropout in one pass, and their backward pass. src/ops/libtorch/activation.rs
// checks the arguments. A thread processes `lane_count` values, and records which were kept in the
// bits of one byte.

struct BiasReluDropout {
  i64 item_count, width, lane_count, has_relu;
  u64 key, threshold, scale_bits;
  const float* bias;
  // For each row: its node id, and the number that is added to its column indices.
  const i64* node_ids;
  const int* column_offsets;
  const float* input;
  float* output;
  unsigned char* masks;
};
static_assert(sizeof(BiasReluDropout) == 13 * sizeof(u64), "it must match ForwardArguments");

struct BiasReluDropoutBackward {
  i64 item_count, lane_count;
  u64 scale_bits;
  const unsigned char* masks;
  const float* output_gradient;
  float* input_gradient;
};
static_assert(sizeof(BiasReluDropoutBackward) == 6 * sizeof(u64), "it must match BackwardArguments");

template <int N>
DEVICE void apply_mask(const BiasReluDropout& op, i64 item) {
  i64 row = item / (op.width / N), column = item * N - row * op.width;
  auto values = ((const Vector<float, N>*)op.input)[item];
  unsigned key = column, mask = 0;
  if (op.node_ids) key += derive(op.key, op.node_ids[row]) + (op.column_offsets ? op.column_offsets[row] : 0);
  for (int lane = 0; lane < N; ++lane) {
    float value = values.at[lane] + (op.bias ? op.bias[column + lane] : 0);
    // This comparison propagates NaN.
    bool is_kept = !(op.has_relu && value <= 0) && scramble(key + lane) >= op.threshold;
    values.at[lane] = is_kept ? value * __uint_as_float(op.scale_bits) : 0;
    mask |= is_kept << lane;
  }
  ((Vector<float, N>*)op.output)[item] = values;
  if (op.masks) op.masks[item] = mask;
}

template <int N>
DEVICE void apply_mask_backward(const BiasReluDropoutBackward& op, i64 item) {
  auto values = ((const Vector<float, N>*)op.output_gradient)[item];
  unsigned mask = op.masks[item];
  for (int lane = 0; lane < N; ++lane)
    values.at[lane] = mask >> lane & 1 ? values.at[lane] * __uint_as_float(op.scale_bits) : 0;
  ((Vector<float, N>*)op.input_gradient)[item] = values;
}

KERNEL(bpb_bias_relu_dropout, BiasReluDropout) {
  FOR_EACH(item, arguments.item_count)
    arguments.lane_count == 4 ? apply_mask<4>(arguments, item) : apply_mask<1>(arguments, item);
}

KERNEL(bpb_bias_relu_dropout_backward, BiasReluDropoutBackward) {
  FOR_EACH(item, arguments.item_count)
    arguments.lane_count == 4 ? apply_mask_backward<4>(arguments, item) : apply_mask_backward<1>(arguments, item);
}
