#include "tensortap/libtorch/registry.h"

#include <mutex>
#include <shared_mutex>
#include <unordered_map>

namespace tensortap::detail {
namespace {

// A hook's destructor is the user's code and may come back here, so what leaves the table is
// destroyed only after the lock is released.
using Released = std::vector<std::shared_ptr<const Hooks>>;

struct Registry {
  std::shared_mutex mutex;
  std::unordered_map<const void*, std::shared_ptr<const Hooks>> table;
  std::size_t sweep_at = 0;
};

constinit std::atomic<bool> any_hooks = false;

// Never destroyed: modules may be called, and hooks removed, from static destructors.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

void sweep_dead(Registry& all, Released& released) {
  if (all.table.size() < all.sweep_at) return;
  std::erase_if(all.table, [&](const auto& item) {
    if (item.second->alive()) return false;
    released.push_back(item.second);
    return true;
  });
  all.sweep_at = 2 * all.table.size();
}

void uninstall(const void* module, const std::shared_ptr<Installed>& hook) {
  hook->removed = true;
  auto& all = registry();
  Released released;
  const std::lock_guard lock(all.mutex);
  const auto item = all.table.find(module);
  if (item == all.table.end()) return;
  auto rest = std::make_shared<Hooks>(*item->second);
  std::erase(rest->installed, hook);
  released.push_back(std::exchange(item->second, rest));
  if (rest->installed.empty()) all.table.erase(item);
  any_hooks = !all.table.empty();
}

}  // namespace

HookHandle install(const void* module, std::function<bool()> alive, Observer observer) {
  const auto hook = std::make_shared<Installed>();
  hook->observer = std::move(observer);
  auto hooks = std::make_shared<Hooks>(Hooks{std::move(alive), {}});

  auto& all = registry();
  Released released;
  const std::lock_guard lock(all.mutex);
  sweep_dead(all, released);
  auto& slot = all.table[module];
  if (slot && slot->alive()) hooks->installed = slot->installed;
  hooks->installed.push_back(hook);
  released.push_back(std::exchange(slot, std::move(hooks)));
  any_hooks = true;

  return HookHandle([module, weak = std::weak_ptr(hook)] {
    if (const auto held = weak.lock()) uninstall(module, held);
  });
}

std::shared_ptr<const Hooks> hooks_of(const void* module) {
  if (!any_hooks.load(std::memory_order_relaxed)) return nullptr;
  auto& all = registry();
  const std::shared_lock lock(all.mutex);
  const auto item = all.table.find(module);
  return item != all.table.end() && item->second->alive() ? item->second : nullptr;
}

HookHandle join(std::vector<HookHandle> handles) {
  return HookHandle([handles = std::move(handles)]() mutable {
    for (auto& handle : handles) handle.remove();
  });
}

}  // namespace tensortap::detail
