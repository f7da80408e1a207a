#pragma once

// Observes the calls of a torch::nn::Module or a torch::jit::Module. Both the recorder and the
// hooks in module_hooks.h are built on this.

#include <functional>
#include <memory>
#include <vector>

#include "tensortap/libtorch/module_hooks.h"

namespace torch::jit {
struct Module;
}

namespace tensortap::detail {

struct UnscopedModule;

/// The callbacks for one module's calls; any of them may be empty. Once `enter` has returned,
/// exactly one of `leave` and `abandon` follows on the same thread, unless the observer is removed.
struct CallObserver {
  std::function<void(const LazyTensors& inputs)> enter;
  /// `inputs` is empty unless `keeps_inputs` is set.
  std::function<void(const KeyedTensors& inputs, const LazyTensors& outputs)> leave;
  /// Runs if the call threw, or if its end was not seen. It must not throw.
  std::function<void()> abandon;
  bool keeps_inputs = false;
  /// Set by `observe`: on a TorchScript module, and on the first child of a Sequential.
  std::shared_ptr<const UnscopedModule> unscoped;
};

/// Throws an error that says how to link the program, unless interception works or the program was
/// linked to do without it. See Note [Interception].
void check_interception();

/// Adds an observer to the module, after `check_interception`. A Sequential's calls are inferred
/// from those of its children, so pass `infer_calls` as false if its first child is also called
/// from elsewhere. See Note [Unscoped calls].
HookHandle observe(const torch::nn::Module& module, CallObserver observer, bool infer_calls = true);

/// Returns a pointer that expires when the module is destroyed, even if no shared_ptr owns it.
std::weak_ptr<const torch::nn::Module> lifetime_of(const torch::nn::Module& module);

/// Makes the calls of a TorchScript module and its submodules observable. Throws if the module is
/// frozen. No thread may be running it. See Note [TorchScript].
void instrument(const torch::jit::Module& root);

/// Adds an observer to a TorchScript module. Call `instrument` on it or on its root first.
HookHandle observe(const torch::jit::Module& module, CallObserver observer);

/// Whether the module has a `forward`, under any of the names that TorchScript gives one.
bool has_forward(const torch::jit::Module& module);

/// Returns one handle that removes all these hooks.
HookHandle join(std::vector<HookHandle> handles);

}  // namespace tensortap::detail
