#pragma once

// Note [TorchScript]
// A method runs from a cached copy of its graph, with all callees inlined. We put a call of ours at
// both ends of each `forward`, rebuild the caches, and take our calls out again. So every handle
// of the module is observed, also if it has already run, and `save` still writes the plain graphs.

#include "tensortap/libtorch/registry.h"

namespace torch::jit {
struct Module;
}

namespace tensortap::detail {

bool has_forward(const torch::jit::Module& module);

/// Makes the calls of `root` and its submodules observable. Throws if it is frozen. No thread may
/// be running it.
void instrument(const torch::jit::Module& root);

/// Hooks one module of an instrumented tree.
HookHandle observe(const torch::jit::Module& module, Observer observer);

}  // namespace tensortap::detail
