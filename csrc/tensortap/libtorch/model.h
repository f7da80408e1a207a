#pragma once

// A tree of modules, of either kind, as the recorder needs to know it.

#include <functional>
#include <vector>

#include "tensortap/libtorch/observe.h"
#include "tensortap/torch/sources.h"

namespace torch::jit {
struct Module;
}

namespace tensortap::detail {

struct Model {
  struct Part {
    const void* address = nullptr;
    std::function<bool()> alive;
    /// Valid only while the root is.
    std::function<HookHandle(Observer)> observe;
  };

  ModelSpec spec;           ///< Without its name, and the layers' identities.
  std::vector<Part> parts;  ///< One for each of `spec.layers`.
};

/// Throws if the model's calls cannot be observed.
Model prepare(const torch::nn::Module& root);
Model prepare(const torch::jit::Module& root);

}  // namespace tensortap::detail
