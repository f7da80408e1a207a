#pragma once

#include "tensortap/libtorch/hooks.h"
#include "tensortap/libtorch/registry.h"

namespace tensortap::detail {

/// Throws, with the remedy, unless interception took or the program was linked to do without.
void check_interception();

/// Hooks a module, after that check. Pass `infer` as false for a Sequential whose first child is
/// also called from elsewhere. See Note [Loose calls].
HookHandle observe(const torch::nn::Module& module, Observer observer, bool infer = true);

}  // namespace tensortap::detail
