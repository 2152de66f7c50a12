// Each seed's loss as model/target.rs defines it, with the gradient of the weighted sum.

// `LossKind` of train/captured/kernels.rs.
enum LossKind { CROSS_ENTROPY, BINARY_CROSS_ENTROPY, SQUARED_ERROR };

struct Loss {
  const Counts* counts;
  const StepInputs* inputs;
  u64 kind, row_capacity, width, stride;
  const float* logits;
  void* gradients;
  float* losses;
  // The sum of the losses and the number of seeds, over the step's parts.
  double* totals;
  u64 accumulates;
};

// Returns the row's loss in every lane. `store` receives each column's gradient. A label of NaN is unknown.
template <class Store>
DEVICE float compute_row_loss(const Loss& loss, u64 row, Store store) {
  const float* logits = loss.logits + row * loss.stride;
  float sum = 0;
  if (loss.kind == CROSS_ENTROPY) {
    float label = load_mapped(loss.inputs->labels + row), largest = logits[0];
    for (u32 column = get_lane(); column < loss.width; column += WARP_SIZE) largest = fmaxf(largest, logits[column]);
    largest = max_in_warp(largest);
    for (u32 column = get_lane(); column < loss.width; column += WARP_SIZE) sum += expf(logits[column] - largest);
    sum = sum_in_warp(sum);
    for (u32 column = get_lane(); column < loss.width; column += WARP_SIZE)
      store(column, label != label ? 0 : expf(logits[column] - largest) / sum - (column == label));
    return label != label ? 0 : logf(sum) + (largest - logits[(u32)label]);
  }
  for (u32 column = get_lane(); column < loss.width; column += WARP_SIZE) {
    float label = load_mapped(loss.inputs->labels + row * loss.width + column), logit = logits[column], gradient = 0;
    if (label == label && loss.kind == SQUARED_ERROR) {
      sum += (logit - label) * (logit - label);
      gradient = 2 * (logit - label);
    } else if (label == label) {
      sum += fmaxf(logit, 0) - logit * label + log1pf(expf(-fabsf(logit)));
      gradient = 1 / (1 + expf(-logit)) - label;
    }
    store(column, gradient / loss.width);
  }
  return sum_in_warp(sum) / loss.width;
}

template <class T>
DEVICE void compute_losses(const Loss& loss) {
  FOR_EACH_WARP(row, loss.row_capacity) {
    T* gradients = (T*)loss.gradients + row * loss.stride;
    bool is_real = row < loss.counts->node_ends[1];
    for (u32 column = (is_real ? loss.width : 0) + get_lane(); column < loss.stride; column += WARP_SIZE)
      narrow(0, gradients[column]);
    if (!is_real) continue;
    float weight = load_mapped(loss.inputs->loss_weights + row);
    float value = compute_row_loss(loss, row, [&](u32 column, float gradient) { narrow(weight * gradient, gradients[column]); });
    if (get_lane() == 0) loss.losses[row] = value;
  }
}

KERNEL_PAIR(bpb_compute_losses, Loss, compute_losses)

KERNEL(bpb_sum_losses, Loss) {
  FOR_EACH_WARP(only, 1) {
    u64 seed_count = arguments.counts->node_ends[1];
    double sum = 0;
#pragma unroll 8
    for (u64 row = get_lane(); row < seed_count; row += WARP_SIZE) sum += arguments.losses[row];
    sum = sum_in_warp(sum);
    if (get_lane() != 0) continue;
    double* totals = arguments.totals;
    arguments.inputs->totals[0] = totals[0] = sum + (arguments.accumulates ? totals[0] : 0);
    arguments.inputs->totals[1] = totals[1] = seed_count + (arguments.accumulates ? totals[1] : 0);
  }
}
