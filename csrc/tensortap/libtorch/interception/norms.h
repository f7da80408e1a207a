#pragma once

// Note [Norms]
// The forward of BatchNorm and InstanceNorm is inline, so it cannot be intercepted. But it starts
// with the exported `_check_input_dim`, which tells us the module, and ends with an exported ATen
// operator, around which the hooks run.

#include <ATen/core/Tensor.h>

namespace torch::nn {
class Module;
}

namespace tensortap::detail {

/// Says that this thread's next norm operator, if it has these tensors, is a call of `module`.
void expect_norm(const torch::nn::Module& module, const at::Tensor& input, const at::Tensor& weight,
                 const at::Tensor& running_mean, bool unbatched);

}  // namespace tensortap::detail
