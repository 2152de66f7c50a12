// What the kernels of a captured training step share. train/captured/kernels.rs mirrors the structs.
// `T` is the type of the activations: float or Bfloat.

// What changes from step to step. The first kernel copies it from pinned memory.
struct StepInputs {
  // Entry l is the dropout key of layer l's input.
  u64 dropout_keys[MAX_HOPS];
  // In pinned memory: each seed's labels and loss weight, and where the totals go.
  const float *labels, *loss_weights;
  double* totals;
  // Adam's learning rate over the first bias correction, and the root of the second.
  double step_size, correction_root;
};

// ReLU if `has_relu`, then dropout as `Dropout::get_mask` defines it.
struct Mask {
  const u64* key;
  u64 has_relu, threshold, scale_bits;
};

DEVICE u32 get_row_key(const Mask& mask, const u32* node) { return mask.threshold ? derive(*mask.key, *node) : 0; }

// Returns `value`, scaled, if the element whose input is `input` is kept. ReLU propagates NaN.
DEVICE float apply_mask(const Mask& mask, u32 element_key, float input, float value) {
  bool is_kept = !(mask.has_relu && input <= 0) && (!mask.threshold || scramble(element_key) >= (u32)mask.threshold);
  return is_kept ? value * __uint_as_float(mask.scale_bits) : 0;
}

DEVICE void narrow(float value, float& output) { output = value; }
// Rounds to the nearest even.
DEVICE void narrow(float value, Bfloat& output) {
  u32 bits = __float_as_uint(value);
  output.bits = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <int N>
struct Floats {
  float at[N];
};

template <int N, class T>
DEVICE Floats<N> load_floats(const T* address) {
  Vector<T, N> stored = *(const Vector<T, N>*)address;
  Floats<N> values;
  for (int lane = 0; lane < N; ++lane) values.at[lane] = widen(stored.at[lane]);
  return values;
}

template <int N, class T>
DEVICE void store_floats(T* address, const Floats<N>& values) {
  Vector<T, N> stored;
  for (int lane = 0; lane < N; ++lane) narrow(values.at[lane], stored.at[lane]);
  *(Vector<T, N>*)address = stored;
}

template <int N>
DEVICE void add_scaled(Floats<N>& sum, const Floats<N>& values, float scale) {
  for (int lane = 0; lane < N; ++lane) sum.at[lane] += scale * values.at[lane];
}

// Defines `name`_f32 and `name`_bf16, which call `function<T>`.
#define KERNEL_PAIR(name, Arguments, function)                     \
  KERNEL(name##_f32, Arguments) { function<float>(arguments); }    \
  KERNEL(name##_bf16, Arguments) { function<Bfloat>(arguments); }
