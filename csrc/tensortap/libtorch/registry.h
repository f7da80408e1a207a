#pragma once

// The process-wide table of observed modules, by their addresses. All functions are thread-safe.

#include <atomic>
#include <functional>
#include <memory>
#include <unordered_set>
#include <vector>

#include "tensortap/libtorch/observe.h"

namespace tensortap::detail {

/// A module whose calls do not run inside a CallScope. See Note [Unscoped calls].
struct UnscopedModule {
  const void* module = nullptr;
  std::unordered_set<const void*> descendants;
  // The remaining members are set only for a Sequential.
  const void* first_child = nullptr;
  const void* last_child = nullptr;
  std::function<bool()> unchanged;  ///< False once it has been destroyed or has gained a child.
};

struct InstalledObserver {
  CallObserver observer;
  std::atomic<bool> removed = false;
};

/// The observers of one module. The table replaces this object and never changes it, so a running
/// call can read it without a lock.
struct ModuleObservers {
  std::function<bool()> alive;
  std::vector<std::shared_ptr<InstalledObserver>> installed;
};

/// Adds an observer to the module at this address. `alive` must return false once the module has
/// been destroyed, so that a new module at the same address does not inherit its observers.
HookHandle install(const void* module, std::function<bool()> alive, CallObserver observer);

/// Returns null if the module has no observers.
std::shared_ptr<const ModuleObservers> observers_of(const void* module);

}  // namespace tensortap::detail
