// Extends tch with tensors that own Rust memory, and with backward functions and hooks in Rust.
// bridge.rs documents the contracts. The functions are noexcept, so nothing unwinds into Rust.

#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

namespace {

using ReleaseFn = void (*)(void* state);
// Returns null on success, or else an error message.
using BackwardFn = const char* (*)(void* state, at::Tensor* output_gradient,
                                   at::Tensor** input_gradients);
using GradientHookFn = void (*)(void* state, at::Tensor* gradient);
using torch::autograd::variable_list;

struct RustBackward : torch::autograd::Node {
  RustBackward(void* state, BackwardFn backward, ReleaseFn release)
      : state(state, release), backward(backward) {}

  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(state, "this backward pass has already run");
    variable_list results(num_outputs());
    if (!gradients[0].defined()) return results;
    std::vector<at::Tensor*> raw_gradients(results.size(), nullptr);
    auto error =
        backward(state.get(), new at::Tensor(gradients[0].contiguous()), raw_gradients.data());
    TORCH_CHECK(!error, error);
    for (size_t index = 0; index < raw_gradients.size(); ++index) {
      std::unique_ptr<at::Tensor> gradient(raw_gradients[index]);
      if (gradient) results[index] = std::move(*gradient);
    }
    return results;
  }

  void release_variables() override { state.reset(); }

  std::unique_ptr<void, ReleaseFn> state;
  BackwardFn backward;
};

}  // namespace

extern "C" at::Tensor* bpb_borrow(void* data, int64_t row_count, int64_t width, void* owner,
                                  ReleaseFn release) noexcept {
  return new at::Tensor(
      at::from_blob(data, {row_count, width}, [=](void*) { release(owner); }, at::kFloat));
}

extern "C" void bpb_set_backward(const at::Tensor* output, const at::Tensor* const* inputs,
                                 size_t input_count, void* state, BackwardFn backward,
                                 ReleaseFn release) noexcept {
  variable_list variables;
  for (size_t index = 0; index < input_count; ++index) variables.push_back(*inputs[index]);
  std::shared_ptr<RustBackward> node(new RustBackward(state, backward, release),
                                     torch::autograd::deleteNode);
  node->set_next_edges(torch::autograd::collect_next_edges(variables));
  torch::autograd::set_history(*output, node);
}

extern "C" void bpb_on_gradient(const at::Tensor* parameter, void* state, GradientHookFn hook,
                                ReleaseFn release) noexcept {
  std::shared_ptr<void> owner(state, release);
  parameter->register_hook(
      [=](const at::Tensor& gradient) { hook(owner.get(), new at::Tensor(gradient)); });
}

extern "C" bool bpb_records_gradients() noexcept { return c10::GradMode::is_enabled(); }
