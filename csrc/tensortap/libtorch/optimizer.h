#pragma once

#include <functional>
#include <memory>

#include "tensortap/torch/program.h"

namespace torch::optim {
class Optimizer;
}

namespace tensortap::detail {

/// The recorder reads the source only during the optimizer's step, so the optimizer may be
/// destroyed before it.
std::shared_ptr<OptimizerSource> source_of(torch::optim::Optimizer& optimizer);

/// Calls `optimizer.step`. It is here so that only one file includes the slow <torch/optim.h>.
at::Tensor run_step(torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& closure);

}  // namespace tensortap::detail
