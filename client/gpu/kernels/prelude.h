// Lets one source compile both for a GPU, with NVRTC, and for the CPU emulator.
//
// On the CPU a block and a warp have one thread each. A kernel therefore loops over its items with
// FOR_EACH or FOR_EACH_WARP, and its threads cooperate only through the functions of this file.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned u32;
typedef unsigned char u8;

#ifdef __CUDACC__

#define DEVICE __device__ __forceinline__
constexpr int BLOCK_SIZE = 256, WARP_SIZE = 32;

// Begins a kernel's definition. Its body reads one struct of 64-bit fields, named `arguments`.
#define KERNEL(name, Arguments)                                                         \
  DEVICE void run_##name(const Arguments& arguments);                                   \
  extern "C" __global__ void name(Arguments arguments) {                                \
    run_##name(arguments);                                                              \
  }                                                                                     \
  DEVICE void run_##name(const Arguments& arguments)

DEVICE u32 get_block_index() { return blockIdx.x; }
DEVICE u32 get_block_count() { return gridDim.x; }
DEVICE u32 get_index_in_block() { return threadIdx.x; }

DEVICE u64 get_nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Reads a value that may lie in pinned host memory.
template <class T>
DEVICE T load_mapped(const T* address) {
  return *address;
}

// These two return the same bits in every lane.
template <class T>
DEVICE T sum_in_warp(T value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}
DEVICE float max_in_warp(float value) {
  for (int distance = 16; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// Returns the sum of `value` over the block's earlier threads, and sets `total` to that over all.
DEVICE u64 scan_in_block(u64 value, u64& total) {
  __shared__ u64 warp_sums[BLOCK_SIZE / WARP_SIZE];
  int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE;
  u64 sum = value;
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    u64 earlier = __shfl_up_sync(~0u, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  __syncthreads();
  if (lane == WARP_SIZE - 1) warp_sums[warp] = sum;
  __syncthreads();
  total = 0;
  for (int other = 0; other < BLOCK_SIZE / WARP_SIZE; ++other) {
    if (other == warp) sum += total;
    total += warp_sums[other];
  }
  return sum - value;
}

#else

#include <math.h>
#include <string.h>
#include <time.h>

#define DEVICE static inline
constexpr int BLOCK_SIZE = 1, WARP_SIZE = 1;

// `HostLaunch` of runtime/kernel.rs.
struct HostLaunch {
  u64 block_count, argument_bytes;
  // The start and end address of each pinned allocation, and the bytes read from them.
  const u64* pinned_ranges;
  u64 pinned_range_count, pinned_read_bytes;
  u64 block_index;
};
static __thread HostLaunch* host_launch;

// Blocks run from the last to the first, so a result that depends on their order is wrong.
// The result is false if Rust's struct of arguments has another size.
#define KERNEL(name, Arguments)                                                \
  DEVICE void run_##name(const Arguments& arguments);                          \
  extern "C" bool name(HostLaunch* launch, const Arguments* arguments) {       \
    if (launch->argument_bytes != sizeof(Arguments)) return false;             \
    host_launch = launch;                                                      \
    for (launch->block_index = launch->block_count; launch->block_index--;)    \
      run_##name(*arguments);                                                  \
    return true;                                                               \
  }                                                                            \
  DEVICE void run_##name(const Arguments& arguments)

DEVICE u32 get_block_index() { return host_launch->block_index; }
DEVICE u32 get_block_count() { return host_launch->block_count; }
DEVICE u32 get_index_in_block() { return 0; }

DEVICE u64 get_nanoseconds() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

template <class T>
DEVICE T load_mapped(const T* address) {
  const u64* range = host_launch->pinned_ranges;
  for (u64 index = 0; index < host_launch->pinned_range_count; ++index, range += 2)
    if (range[0] <= (u64)address && (u64)address < range[1]) host_launch->pinned_read_bytes += sizeof(T);
  return *address;
}

template <class T>
DEVICE T sum_in_warp(T value) {
  return value;
}
DEVICE float max_in_warp(float value) { return value; }
DEVICE u64 scan_in_block(u64 value, u64& total) {
  total = value;
  return 0;
}

// CUDA's intrinsics, under CUDA's names.
#define ATOMIC(name, result)        \
  template <class T>                \
  DEVICE T name(T* address, T value) { \
    T old = *address;               \
    *address = result;              \
    return old;                     \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicMin, value < old ? value : old)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicAnd, old & value)
DEVICE u64 atomicCAS(u64* address, u64 expected, u64 value) {
  u64 old = *address;
  if (old == expected) *address = value;
  return old;
}
DEVICE u64 __umul64hi(u64 left, u64 right) { return (unsigned __int128)left * right >> 64; }
DEVICE int __popc(u32 bits) { return __builtin_popcount(bits); }
DEVICE float __fmul_rn(float left, float right) { return left * right; }
DEVICE float __uint_as_float(u32 bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}
DEVICE u32 __float_as_uint(float value) {
  u32 bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

#endif

DEVICE u64 get_thread_index() { return (u64)get_block_index() * BLOCK_SIZE + get_index_in_block(); }
DEVICE u64 get_thread_count() { return (u64)get_block_count() * BLOCK_SIZE; }
DEVICE u32 get_lane() { return get_index_in_block() % WARP_SIZE; }

// Gives each `index` below `count` to one thread, or to all lanes of one warp.
#define FOR_EACH(index, count) \
  for (u64 index = get_thread_index(), index##_end = (count); index < index##_end; index += get_thread_count())
#define FOR_EACH_WARP(index, count)                                                           \
  for (u64 index = get_thread_index() / WARP_SIZE, index##_end = (count); index < index##_end; \
       index += get_thread_count() / WARP_SIZE)

DEVICE u64 get_minimum(u64 left, u64 right) { return left < right ? left : right; }

// A GPU divides 64-bit integers in software, several times slower than 32-bit ones.
DEVICE u64 divide(u64 dividend, u32 divisor) {
  return dividend >> 32 ? dividend / divisor : (u32)dividend / divisor;
}

// A prefix sum over `count` items takes two kernels with the same grid. Each block has one range of
// the items: `sum_segments` stores the ranges' sums, and `scan_segments` adds them up.
DEVICE u64 get_segment_start(u64 count, u32 block) {
  u64 length = divide(count + get_thread_count() - 1, get_thread_count()) * BLOCK_SIZE;
  return get_minimum(block * length, count);
}

template <class GetValue>
DEVICE void sum_segments(u64 count, u64* segment_sums, GetValue get_value) {
  u64 sum = 0, total, end = get_segment_start(count, get_block_index() + 1);
  for (u64 item = get_segment_start(count, get_block_index()) + get_index_in_block(); item < end; item += BLOCK_SIZE)
    sum += get_value(item);
  scan_in_block(sum, total);
  if (get_index_in_block() == 0) segment_sums[get_block_index()] = total;
}

// Returns the sum of the first `segment_count` segments.
DEVICE u64 add_segment_sums(const u64* segment_sums, u32 segment_count) {
  u64 sum = 0, total;
  for (u32 segment = get_index_in_block(); segment < segment_count; segment += BLOCK_SIZE) sum += segment_sums[segment];
  scan_in_block(sum, total);
  return total;
}

// Calls `visit(item, value, sum of the earlier items' values)` for each item.
template <class GetValue, class Visit>
DEVICE void scan_segments(u64 count, const u64* segment_sums, GetValue get_value, Visit visit) {
  u64 base = add_segment_sums(segment_sums, get_block_index());
  u64 end = get_segment_start(count, get_block_index() + 1);
  for (u64 first = get_segment_start(count, get_block_index()); first < end; first += BLOCK_SIZE) {
    u64 item = first + get_index_in_block(), total;
    u64 value = item < end ? get_value(item) : 0, earlier = scan_in_block(value, total);
    if (item < end) visit(item, value, base + earlier);
    base += total;
  }
}

// The engine's `random::fold_in`.
DEVICE u64 derive(u64 key, u64 index) {
  u64 bits = key + (index + 1) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return bits ^ bits >> 31;
}

// The engine's `random::fmix32`.
DEVICE u32 scramble(u32 bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
  return bits ^ bits >> 16;
}

// `N` values that one instruction loads or stores.
template <class T, int N>
struct alignas(N * sizeof(T)) Vector {
  T at[N];
};

struct Half {
  unsigned short bits;
};
struct Bfloat {
  unsigned short bits;
};

DEVICE float widen(float value) { return value; }
DEVICE float widen(signed char value) { return value; }
DEVICE float widen(Bfloat value) { return __uint_as_float((u32)value.bits << 16); }
// The product moves the exponent's bias from 15 to 127. Stored features are finite.
DEVICE float widen(Half value) {
  u32 bits = value.bits;
  return __uint_as_float((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112f;
}

// Dequantizes as the host does: the product is rounded before the offset is added.
DEVICE float dequantize(float value, float scale, float offset) { return __fmul_rn(value, scale) + offset; }
