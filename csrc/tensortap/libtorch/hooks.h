#pragma once

// Hooks for torch::nn::Module. A module may be given as itself, a holder or a pointer.
// Hooks only observe. They run on the calling thread, in the order they were registered.

#include <functional>
#include <memory>
#include <utility>

#include "tensortap/libtorch/module_of.h"
#include "tensortap/torch/keyed_tensor.h"

namespace tensortap {

/// A hook stays until `remove` is called or its module dies, whatever happens to the handle.
class HookHandle {
 public:
  HookHandle() = default;
  explicit HookHandle(std::function<void()> remover) : remover_(std::move(remover)) {}

  /// May be called twice, from inside a hook, and after the module's death.
  void remove() {
    if (remover_) std::exchange(remover_, nullptr)();
  }

 private:
  std::function<void()> remover_;
};

using ForwardPreHook = std::function<void(const KeyedTensors& inputs)>;
using ForwardHook = std::function<void(const KeyedTensors& inputs, const KeyedTensors& outputs)>;
using GradientHook = std::function<void(const KeyedTensor& gradient)>;

namespace detail {
HookHandle add_forward_pre_hook(const torch::nn::Module& module, ForwardPreHook hook);
HookHandle add_forward_hook(const torch::nn::Module& module, ForwardHook hook);
HookHandle add_gradient_hook(const torch::nn::Module& module, GradientHook hook);
}  // namespace detail

/// Runs before each call, so before an in-place module changes its input.
template <typename M>
HookHandle register_forward_pre_hook(const M& module, ForwardPreHook hook) {
  return detail::add_forward_pre_hook(detail::module_of(module), std::move(hook));
}

/// Runs after each call that returns.
template <typename M>
HookHandle register_forward_hook(const M& module, ForwardHook hook) {
  return detail::add_forward_hook(detail::module_of(module), std::move(hook));
}

/// Runs during backward, with the gradient of each output of each call, under that output's key.
template <typename M>
HookHandle register_gradient_hook(const M& module, GradientHook hook) {
  return detail::add_gradient_hook(detail::module_of(module), std::move(hook));
}

}  // namespace tensortap
