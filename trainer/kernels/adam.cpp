// Adam over every parameter in one kernel, which also refreshes the packed weights.

// A parameter in PyG's shape, and where its rows lie among the packed weights and their gradients.
struct Parameter {
  float *values, *means, *mean_squares;
  u64 length, width, packed_offset, packed_stride;
};

struct Adam {
  const Parameter* parameters;
  u64 total_length;
  const StepInputs* inputs;
  // Null if the weights are only packed.
  const float* gradients;
  void* packed_weights;
  double first_beta, second_beta, weight_decay, epsilon;
};

template <class T>
DEVICE void apply_adam(const Adam& adam) {
  FOR_EACH(item, adam.total_length) {
    const Parameter* parameter = adam.parameters;
    u64 index = item;
    for (; index >= parameter->length; ++parameter) index -= parameter->length;
    u64 row = divide(index, parameter->width);
    u64 packed_index = parameter->packed_offset + row * parameter->packed_stride + index - row * parameter->width;
    float value = parameter->values[index];
    if (adam.gradients) {
      float gradient = adam.gradients[packed_index] + (float)adam.weight_decay * value;
      float mean = (float)adam.first_beta * parameter->means[index] + (float)(1 - adam.first_beta) * gradient;
      float mean_square =
          (float)adam.second_beta * parameter->mean_squares[index] + (float)(1 - adam.second_beta) * gradient * gradient;
      float denominator = sqrtf(mean_square) / (float)adam.inputs->correction_root + (float)adam.epsilon;
      value -= (float)adam.inputs->step_size * mean / denominator;
      parameter->values[index] = value;
      parameter->means[index] = mean;
      parameter->mean_squares[index] = mean_square;
    }
    narrow(value, ((T*)adam.packed_weights)[packed_index]);
  }
}

KERNEL_PAIR(bpb_apply_adam, Adam, apply_adam)
