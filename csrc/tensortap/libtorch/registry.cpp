#include "tensortap/libtorch/registry.h"

#include <mutex>
#include <shared_mutex>
#include <unordered_map>

namespace tensortap::detail {
namespace {

// Destroying an observer runs the user's code, which may add or remove hooks. So entries that leave
// the table are kept here until the lock has been released.
using Released = std::vector<std::shared_ptr<const ModuleObservers>>;

struct Registry {
  std::shared_mutex mutex;
  std::unordered_map<const void*, std::shared_ptr<const ModuleObservers>> table;
  std::size_t sweep_at = 0;
};

constinit std::atomic<bool> any_observers = false;

// It is never destroyed, because a static destructor may call a module or remove a hook.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

/// Drops the entries of destroyed modules, each time the table has doubled in size.
void sweep_dead(Registry& all, Released& released) {
  if (all.table.size() < all.sweep_at) return;
  std::erase_if(all.table, [&](const auto& item) {
    if (item.second->alive()) return false;
    released.push_back(item.second);
    return true;
  });
  all.sweep_at = 2 * all.table.size();
}

void uninstall(const void* module, const std::shared_ptr<InstalledObserver>& hook) {
  hook->removed = true;
  auto& all = registry();
  Released released;
  const std::lock_guard lock(all.mutex);
  const auto item = all.table.find(module);
  if (item == all.table.end()) return;
  auto rest = std::make_shared<ModuleObservers>(*item->second);
  std::erase(rest->installed, hook);
  released.push_back(std::exchange(item->second, rest));
  if (rest->installed.empty()) all.table.erase(item);
  any_observers = !all.table.empty();
}

}  // namespace

HookHandle install(const void* module, std::function<bool()> alive, CallObserver observer) {
  const auto hook = std::make_shared<InstalledObserver>();
  hook->observer = std::move(observer);
  auto observers = std::make_shared<ModuleObservers>(ModuleObservers{std::move(alive), {}});

  auto& all = registry();
  Released released;
  const std::lock_guard lock(all.mutex);
  sweep_dead(all, released);
  auto& entry = all.table[module];
  if (entry && entry->alive()) observers->installed = entry->installed;
  observers->installed.push_back(hook);
  released.push_back(std::exchange(entry, std::move(observers)));
  any_observers = true;

  return HookHandle([module, weak = std::weak_ptr(hook)] {
    if (const auto held = weak.lock()) uninstall(module, held);
  });
}

std::shared_ptr<const ModuleObservers> observers_of(const void* module) {
  if (!any_observers.load(std::memory_order_relaxed)) return nullptr;
  auto& all = registry();
  const std::shared_lock lock(all.mutex);
  const auto item = all.table.find(module);
  return item != all.table.end() && item->second->alive() ? item->second : nullptr;
}

}  // namespace tensortap::detail
