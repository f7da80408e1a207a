#pragma once

// Describes LibTorch's modules and optimizers to the recorder.

#include <functional>
#include <vector>

#include "tensortap/libtorch/observe.h"
#include "tensortap/torch/recording.h"

namespace torch::jit {
struct Module;
}

namespace torch::optim {
class Optimizer;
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

/// The recorder reads the source only during the optimizer's step, so the optimizer may be
/// destroyed before it.
std::shared_ptr<OptimizerSource> source_of(torch::optim::Optimizer& optimizer);

/// Calls `optimizer.step`. It is here so that only one file includes the slow <torch/optim.h>.
at::Tensor run_step(torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& closure);

}  // namespace tensortap::detail
