#pragma once

#include <functional>
#include <memory>

#include "tensortap/torch/sources.h"

namespace torch::optim {
class Optimizer;
}

namespace tensortap::detail {

/// The recorder reads it only within `on_optimizer`, so the optimizer may die before it.
std::shared_ptr<OptimizerSource> source_of(torch::optim::Optimizer& optimizer);

at::Tensor run_step(torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& closure);

}  // namespace tensortap::detail
