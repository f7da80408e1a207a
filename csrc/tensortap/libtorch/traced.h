#pragma once

// The two ways to make a user-defined module's calls visible to hooks.

#include <utility>

#include "tensortap/libtorch/calls.h"
#include "tensortap/libtorch/module_of.h"

namespace tensortap {

/// Runs `body` as one call of `module` with the given inputs, and returns its result:
///
///     Tensor forward(Tensor x) { return tensortap::traced(*this, [&] { return fc(x); }, x); }
template <typename Body, typename... Inputs>
decltype(auto) traced(const torch::nn::Module& module, Body&& body, const Inputs&... inputs) {
  return detail::run_hooked(module, detail::Via::traced, std::forward<Body>(body), inputs...);
}

/// Calls `forward(inputs...)` of a module, a holder or a pointer, with the module's hooks.
template <typename M, typename... Inputs>
decltype(auto) call(M&& module, Inputs&&... inputs) {
  auto& callee = detail::module_of(module);
  const auto body = [&]() -> decltype(auto) {
    return callee.forward(std::forward<Inputs>(inputs)...);
  };
  return detail::run_hooked(callee, detail::Via::call, body, inputs...);
}

}  // namespace tensortap
