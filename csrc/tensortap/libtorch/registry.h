#pragma once

// Which modules are hooked. A module is known by its address, for as long as it lives.

#include <atomic>
#include <functional>
#include <memory>
#include <unordered_set>
#include <vector>

#include "tensortap/libtorch/flatten.h"
#include "tensortap/libtorch/hooks.h"

namespace tensortap::detail {

/// A module whose calls no C++ scope brackets. See Note [Loose calls].
struct Span {
  const void* module = nullptr;
  std::unordered_set<const void*> descendants;
  // Only a Sequential has these.
  const void* first = nullptr;
  const void* last = nullptr;
  std::function<bool()> unchanged;
};

/// The general form of a hook; any member may be empty. Once `enter` has returned, exactly one of
/// `leave` and `abandon` follows on the same thread, unless the observer is removed.
struct Observer {
  std::function<void(const LazyTensors& inputs)> enter;
  /// `inputs` is empty unless `keeps_inputs`.
  std::function<void(const KeyedTensors& inputs, const LazyTensors& outputs)> leave;
  /// The call threw, or its end was not seen. Must not throw.
  std::function<void()> abandon;
  bool keeps_inputs = false;
  /// Of this module, or of the Sequential whose first child it is.
  std::shared_ptr<const Span> span;
};

struct Installed {
  Observer observer;
  std::atomic<bool> removed = false;
};

/// The hooks of one module. Never changed, only replaced, so a call needs no lock.
struct Hooks {
  std::function<bool()> alive;
  std::vector<std::shared_ptr<Installed>> installed;
};

HookHandle install(const void* module, std::function<bool()> alive, Observer observer);

/// Null if the module has none.
std::shared_ptr<const Hooks> hooks_of(const void* module);

/// One handle that removes them all.
HookHandle join(std::vector<HookHandle> handles);

}  // namespace tensortap::detail
