// The sparse-dense product, which reads rows in their stored dtype. src/ops/libtorch/aggregate.rs
// checks the arguments. A thread computes `lane_count` columns of one row, so a warp's loads coalesce.

struct Spmm {
  i64 item_count, width, lane_count, dtype, table_stride;
  const void* table;
  const float *scale, *offset;
  // If `offsets` is null, the sparse matrix is the identity.
  const int *offsets, *sources;
  const float* weights;
  i64 initial_row_count, initial_stride;
  const float* initial;
  i64 output_stride;
  float* output;
};
static_assert(sizeof(Spmm) == 16 * sizeof(u64), "it must match Arguments");

template <class T, int N>
DEVICE Vector<T, N> load_table_lanes(const Spmm& op, i64 row, i64 column) {
  return *(const Vector<T, N>*)((const T*)op.table + row * op.table_stride + column);
}

template <class T, int N>
DEVICE void compute_spmm_lanes(const Spmm& op, i64 item) {
  // The rows that are loaded before any is used, and the edges in one partial sum.
  const int UNROLL = 4, PARTIAL_SUM_EDGES = 256;
  i64 row = item / (op.width / N), column = item * N - row * op.width;
  Vector<float, N> total = {};
  float scale[N], offset[N];
  for (int lane = 0; lane < N; ++lane) {
    scale[lane] = op.scale ? op.scale[column + lane] : 1;
    offset[lane] = op.scale ? op.offset[column + lane] : 0;
  }
  auto decode = [&](const Vector<T, N>& lanes, int lane) {
    return sizeof(T) == 1 ? widen(lanes.at[lane]) * scale[lane] + offset[lane] : widen(lanes.at[lane]);
  };
  if (op.offsets) {
    for (i64 edge = op.offsets[row], end = op.offsets[row + 1]; edge < end;) {
      Vector<float, N> partial = {};
      for (i64 last = edge + PARTIAL_SUM_EDGES; edge < end && edge < last; edge += UNROLL) {
        Vector<T, N> rows[UNROLL] = {};
        float weights[UNROLL] = {};
        for (int k = 0; k < UNROLL; ++k) {
          if (edge + k >= end) continue;
          rows[k] = load_table_lanes<T, N>(op, op.sources[edge + k], column);
          weights[k] = op.weights[edge + k];
        }
        for (int k = 0; k < UNROLL; ++k)
          for (int lane = 0; lane < N; ++lane) partial.at[lane] += weights[k] * decode(rows[k], lane);
      }
      for (int lane = 0; lane < N; ++lane) total.at[lane] += partial.at[lane];
    }
  } else {
    Vector<T, N> root = load_table_lanes<T, N>(op, row, column);
    for (int lane = 0; lane < N; ++lane) total.at[lane] = decode(root, lane);
  }
  if (row < op.initial_row_count) {
    auto initial = *(const Vector<float, N>*)(op.initial + row * op.initial_stride + column);
    for (int lane = 0; lane < N; ++lane) total.at[lane] += initial.at[lane];
  }
  *(Vector<float, N>*)(op.output + row * op.output_stride + column) = total;
}

template <class T>
DEVICE void dispatch_lanes(const Spmm& op, i64 item) {
  op.lane_count == 4 ? compute_spmm_lanes<T, 4>(op, item) : compute_spmm_lanes<T, 1>(op, item);
}

DEVICE void dispatch_dtype(const Spmm& op, i64 item) {
  switch (op.dtype) {
    case 0: return dispatch_lanes<float>(op, item);
    case 1: return dispatch_lanes<Half>(op, item);
    case 2: return dispatch_lanes<Bfloat>(op, item);
    default: return dispatch_lanes<signed char>(op, item);
  }
}

KERNEL(bpb_spmm, Spmm) { FOR_EACH(item, arguments.item_count) dispatch_dtype(arguments, item); }
