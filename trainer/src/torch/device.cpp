// Extends tch with streams, events, pinned memory, allocator statistics and fused Adam.
// It uses only libtorch's generic interfaces, so it needs no CUDA headers. device.rs documents the
// contracts.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>

namespace {

// Calls `work`. Returns null on success, or else the message of the exception that it threw.
template <class Work>
const char* catch_errors(Work work) noexcept {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

c10::Device get_cuda_device(int64_t index) {
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

struct Stream {
  int64_t gpu, id;
  operator c10::Stream() const { return c10::Stream(c10::Stream::UNSAFE, get_cuda_device(gpu), id); }
};

// A CPU allocator that keeps the statistics that the GPU allocator keeps.
struct CountingAllocator : c10::Allocator {
  static inline std::atomic<int64_t> allocated_bytes, peak_bytes;

  c10::DataPtr allocate(size_t bytes) override {
    auto* block = static_cast<char*>(c10::alloc_cpu(bytes + c10::gAlignment));
    *reinterpret_cast<size_t*>(block) = bytes;
    int64_t current_bytes = allocated_bytes += bytes;
    int64_t observed_peak = peak_bytes;
    while (observed_peak < current_bytes &&
           !peak_bytes.compare_exchange_weak(observed_peak, current_bytes)) {}
    return {block + c10::gAlignment, block + c10::gAlignment, release, c10::Device(c10::kCPU)};
  }

  static void release(void* data) {
    auto* block = static_cast<char*>(data) - c10::gAlignment;
    allocated_bytes -= *reinterpret_cast<size_t*>(block);
    c10::free_cpu(block);
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }
};

}  // namespace

extern "C" {

const char* bpb_stream(int64_t index, bool is_new, Stream* stream, void** handle) noexcept {
  return catch_errors([&] {
    c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
    auto device = get_cuda_device(index);
    auto selected = is_new ? cuda.getStreamFromGlobalPool(device, true) : cuda.getStream(device);
    *stream = {index, selected.id()};
    *handle = selected.native_handle();
  });
}

const char* bpb_use_gpu(int64_t index) noexcept {
  return catch_errors([&] { at::accelerator::setDeviceIndex(index); });
}

const char* bpb_enter(Stream stream, c10::StreamGuard** guard) noexcept {
  return catch_errors([&] { *guard = new c10::StreamGuard(stream); });
}

void bpb_leave(c10::StreamGuard* guard) noexcept { delete guard; }

const char* bpb_keep(Stream stream, const at::Tensor* tensor) noexcept {
  return catch_errors([&] { tensor->record_stream(stream); });
}

const char* bpb_mark(Stream stream, c10::Event** event) noexcept {
  return catch_errors([&] {
    auto recorded = std::make_unique<c10::Event>(c10::kCUDA);
    recorded->record(stream);
    *event = recorded.release();
  });
}

const char* bpb_follow(Stream stream, const c10::Event* event) noexcept {
  return catch_errors([&] { event->block(stream); });
}

const char* bpb_is_reached(const c10::Event* event, bool* is_complete) noexcept {
  return catch_errors([&] { *is_complete = event->query(); });
}

void bpb_forget(c10::Event* event) noexcept { delete event; }

// pin_memory copies, unless the bytes are pinned already.
const char* bpb_stage(void* data, int64_t bytes, int64_t index, at::Tensor** tensor) noexcept {
  return catch_errors([&] {
    c10::DeviceGuard guard(get_cuda_device(index));
    *tensor = new at::Tensor(at::from_blob(data, {bytes}, at::kByte).pin_memory());
  });
}

// `AdamHyperparameters` of device.rs.
struct AdamHyperparameters {
  double learning_rate, beta1, beta2, weight_decay, epsilon;
};

// `tensors` has `count` each of parameters, gradients, first moments and second moments.
const char* bpb_adam(const at::Tensor* const* tensors, size_t count, double step,
                     const AdamHyperparameters* adam) noexcept {
  return catch_errors([&] {
    std::vector<at::Tensor> lists[4];
    for (size_t index = 0; index < 4 * count; ++index) lists[index / count].push_back(*tensors[index]);
    std::vector steps(count, at::full({}, step, lists[0][0].options()));
    at::_fused_adam_(lists[0], lists[1], lists[2], lists[3], {}, steps, adam->learning_rate,
                     adam->beta1, adam->beta2, adam->weight_decay, adam->epsilon,
                     /*amsgrad=*/false, /*maximize=*/false);
  });
}

void bpb_set_tf32(bool is_allowed) noexcept { at::globalContext().setAllowTF32CuBLAS(is_allowed); }

void bpb_count_cpu_memory() noexcept { c10::SetCPUAllocator(new CountingAllocator, 1); }

// Reads the allocator's statistics and resets the peak. A negative `index` selects the CPU.
const char* bpb_take_memory(int64_t index, int64_t* allocated_bytes, int64_t* peak_bytes) noexcept {
  return catch_errors([&] {
    if (index < 0) {
      *allocated_bytes = CountingAllocator::allocated_bytes;
      *peak_bytes = CountingAllocator::peak_bytes.exchange(*allocated_bytes);
      return;
    }
    auto stats = at::accelerator::getDeviceStats(index).allocated_bytes[0];
    at::accelerator::resetPeakStats(index);
    *allocated_bytes = stats.current;
    *peak_bytes = stats.peak;
  });
}

const char* bpb_free_memory(int64_t index, int64_t* free_bytes) noexcept {
  return catch_errors([&] { *free_bytes = at::accelerator::getMemoryInfo(index).first; });
}
}
