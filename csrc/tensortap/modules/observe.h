#pragma once

#include "tensortap/modules/hooks.h"
#include "tensortap/modules/registry.h"

namespace tensortap::detail {

/// Hooks a module. Throws if interception was asked for and did not take. Pass `infer` as false
/// for a Sequential whose first child is also called from elsewhere. See Note [Loose calls].
HookHandle observe(const torch::nn::Module& module, Observer observer, bool infer = true);

/// Whether this program was linked with interception.
bool intercepts();

}  // namespace tensortap::detail
