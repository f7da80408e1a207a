#pragma once

#include <memory>

#include "tensortap/base/error.h"

namespace torch::nn {
class Module;
}

namespace tensortap::detail {

/// The module itself, given a module, a holder such as `torch::nn::Linear`, or a pointer.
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

/// A pointer that expires when the module is destroyed, also if no shared_ptr owns it.
std::weak_ptr<const torch::nn::Module> lifetime_of(const torch::nn::Module& module);

}  // namespace tensortap::detail
