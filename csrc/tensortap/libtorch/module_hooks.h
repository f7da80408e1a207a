#pragma once

// Hooks for torch::nn::Module, which LibTorch lacks. Each function takes the module itself, a
// holder such as `torch::nn::Linear`, or a pointer.
//
// A hook must not change the tensors that it gets, and what it throws reaches the caller. Forward
// hooks run on the thread that calls the module, in the order of their registration. The calls of
// built-in modules are seen automatically. A user-defined module needs `traced` or `call`.

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#include "tensortap/base/error.h"
#include "tensortap/libtorch/calls.h"
#include "tensortap/torch/keyed_tensor.h"

namespace tensortap {

/// Removes a hook on request. Destroying the handle does not remove the hook, which stays until
/// `remove` is called or its module is destroyed.
class HookHandle {
 public:
  HookHandle() = default;
  explicit HookHandle(std::function<void()> remover) : remover_(std::move(remover)) {}

  /// It is safe to call this twice, from inside a hook, or after the module has been destroyed.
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

/// Returns the module behind a holder or a pointer, or else the argument. Throws if it is empty.
template <typename M>
auto& module_of(M& module) {
  if constexpr (requires { module.operator->(); } || std::is_pointer_v<M>) {
    if (!module) {
      throw Error(Error::Kind::argument,
                  "the module holder or pointer is empty. Construct the module first.");
    }
    return *module;
  } else {
    return module;
  }
}

HookHandle add_forward_pre_hook(const torch::nn::Module& module, ForwardPreHook hook);
HookHandle add_forward_hook(const torch::nn::Module& module, ForwardHook hook);
HookHandle add_gradient_hook(const torch::nn::Module& module, GradientHook hook);

}  // namespace detail

/// Runs `hook` before each call of the module, so it sees an input before an in-place op does.
template <typename M>
HookHandle register_forward_pre_hook(const M& module, ForwardPreHook hook) {
  return detail::add_forward_pre_hook(detail::module_of(module), std::move(hook));
}

/// Runs `hook` after each call of the module, unless the call throws.
template <typename M>
HookHandle register_forward_hook(const M& module, ForwardHook hook) {
  return detail::add_forward_hook(detail::module_of(module), std::move(hook));
}

/// Runs `hook` during backward, once for each output of each call. The gradient has the key of its
/// output.
template <typename M>
HookHandle register_gradient_hook(const M& module, GradientHook hook) {
  return detail::add_gradient_hook(detail::module_of(module), std::move(hook));
}

/// Makes a user-defined module's calls visible to hooks. Runs `body` as one call of `module` with
/// the given inputs, and returns its result:
///
///     Tensor forward(Tensor x) { return tensortap::traced(*this, [&] { return fc(x); }, x); }
template <typename Body, typename... Inputs>
decltype(auto) traced(const torch::nn::Module& module, Body&& body, const Inputs&... inputs) {
  return detail::run_hooked(module, detail::SeenBy::traced, std::forward<Body>(body), inputs...);
}

/// Calls the module's `forward(inputs...)`, and runs its hooks around the call. Use this for a
/// module whose source you cannot change.
template <typename M, typename... Inputs>
decltype(auto) call(M&& module, Inputs&&... inputs) {
  auto& callee = detail::module_of(module);
  const auto body = [&]() -> decltype(auto) {
    return callee.forward(std::forward<Inputs>(inputs)...);
  };
  return detail::run_hooked(callee, detail::SeenBy::call, body, inputs...);
}

}  // namespace tensortap
