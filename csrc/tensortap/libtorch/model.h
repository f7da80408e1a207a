#pragma once

// Describes a torch::nn::Module or a TorchScript module, with its submodules, to the recorder.

#include <functional>
#include <vector>

#include "tensortap/libtorch/observe.h"
#include "tensortap/torch/recorder.h"

namespace torch::jit {
struct Module;
}

namespace tensortap::detail {

struct Model {
  struct Part {
    const void* address = nullptr;
    std::function<bool()> alive;
    /// Puts hooks on the module. It may be called only while the root exists.
    std::function<HookHandle(CallObserver)> observe;
  };

  ModelSpec spec;           ///< The caller fills in its name and the layers' identities.
  std::vector<Part> parts;  ///< One for each of `spec.layers`.
};

/// Throws if the model's calls cannot be observed.
Model prepare(const torch::nn::Module& root);
Model prepare(const torch::jit::Module& root);

}  // namespace tensortap::detail
