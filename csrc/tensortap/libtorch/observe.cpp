#include "tensortap/libtorch/observe.h"

#include <torch/nn/modules/container/sequential.h>

#include <algorithm>
#include <mutex>
#include <typeinfo>
#include <unordered_map>

#include "tensortap/base/text.h"
#include "tensortap/libtorch/interception/status.h"
#include "tensortap/libtorch/registry.h"

#ifdef __ELF__
#pragma weak tensortap_interception
#endif

namespace tensortap::detail {
namespace {

using torch::nn::Module;
using torch::nn::SequentialImpl;

Interception interception_status() {
#ifdef __ELF__
  if (tensortap_interception == nullptr) {
    fail(Error::Kind::argument,
         "tensortap's interception of built-in modules is not in this program. Link the CMake "
         "target tensortap::tensortap, or add `-Wl,-u,tensortap_interception "
         "-ltensortap_interception` to the link line, before tensortap's other libraries.");
  }
  static const Interception state = tensortap_interception();
  return state;
#else
  return Interception::off;
#endif
}

HookHandle install_on(const Module& module, CallObserver observer) {
  auto alive = [lifetime = lifetime_of(module)] { return !lifetime.expired(); };
  return install(&module, std::move(alive), std::move(observer));
}

/// Returns null unless the module is a Sequential whose first and last child each occur once in it.
/// A class derived from Sequential does not qualify, because its forward may do more.
std::shared_ptr<const UnscopedModule> as_unscoped(const Module& module) {
  if (typeid(module) != typeid(SequentialImpl)) return nullptr;
  const auto& sequential = static_cast<const SequentialImpl&>(module);
  if (sequential.is_empty()) return nullptr;
  const auto descendants = module.modules(/*include_self=*/false);
  const auto first = sequential.ptr(0);
  const auto last = sequential.ptr(sequential.size() - 1);
  if (std::ranges::count(descendants, first) != 1 || std::ranges::count(descendants, last) != 1) {
    return nullptr;
  }
  auto unscoped = std::make_shared<UnscopedModule>(
      UnscopedModule{.module = &module, .first_child = first.get(), .last_child = last.get()});
  for (const auto& descendant : descendants) unscoped->descendants.insert(descendant.get());
  unscoped->unchanged = [lifetime = lifetime_of(module), size = sequential.size()] {
    const auto held = lifetime.lock();
    return held && static_cast<const SequentialImpl&>(*held).size() == size;
  };
  return unscoped;
}

/// An allocator that keeps `token` alive. See Note [Lifetime of an unowned module].
template <typename T>
struct TokenAllocator {
  using value_type = T;

  explicit TokenAllocator(std::shared_ptr<void> held) : token(std::move(held)) {}
  template <typename U>
  explicit TokenAllocator(const TokenAllocator<U>& other) : token(other.token) {}

  T* allocate(std::size_t count) { return std::allocator<T>().allocate(count); }
  void deallocate(T* block, std::size_t count) { std::allocator<T>().deallocate(block, count); }
  bool operator==(const TokenAllocator& /*other*/) const { return true; }

  std::shared_ptr<void> token;
};

struct UnownedModules {
  std::mutex mutex;
  std::unordered_map<const Module*, std::weak_ptr<const Module>> lifetimes;
};

}  // namespace

void check_interception() {
  if (interception_status() == Interception::shadowed) {
    fail(Error::Kind::argument,
         "tensortap cannot intercept built-in modules, because the dynamic linker finds LibTorch's "
         "definitions first. Link tensortap::tensortap into the executable itself, or put the "
         "shared library that holds it before LibTorch on the executable's link line. Do not hide "
         "its symbols with --exclude-libs or a version script. To do without interception, link "
         "tensortap::no_interception instead.");
  }
}

HookHandle observe(const Module& module, CallObserver observer, bool infer_calls) {
  check_interception();
  const auto unscoped = infer_calls ? as_unscoped(module) : nullptr;
  std::vector<HookHandle> handles = {install_on(module, std::move(observer))};
  if (unscoped) {
    // Observe every child, so that an exception from any of them ends the Sequential's call.
    for (const auto& child : module.children()) {
      handles.push_back(install_on(
          *child, {.unscoped = child.get() == unscoped->first_child ? unscoped : nullptr}));
    }
  }
  return join(std::move(handles));
}

// Note [Lifetime of an unowned module]
// A module on the stack has no owner that could tell us when it is destroyed. But it inherits from
// enable_shared_from_this. So we make a shared_ptr to it that deletes nothing, and drop that at
// once. This leaves an expired weak_ptr in the module, which behaves as the empty one did. Only
// that weak_ptr holds the control block, and the block's allocator holds a token of ours. The token
// is therefore destroyed together with the module.
std::weak_ptr<const Module> lifetime_of(const Module& module) {
  static auto* const unowned = new UnownedModules;
  const std::lock_guard lock(unowned->mutex);
  if (auto owned = module.weak_from_this(); !owned.expired()) return owned;

  std::erase_if(unowned->lifetimes, [](const auto& item) { return item.second.expired(); });
  const auto [item, is_new] = unowned->lifetimes.try_emplace(&module);
  if (is_new) {
    const auto token = std::make_shared<char>();
    const auto no_delete = [](const Module* /*module*/) {};
    const std::shared_ptr<const Module> temporary(&module, no_delete, TokenAllocator<char>(token));
    item->second = std::shared_ptr<const Module>(token, &module);
  }
  return item->second;
}

HookHandle join(std::vector<HookHandle> handles) {
  return HookHandle([handles = std::move(handles)]() mutable {
    for (auto& handle : handles) handle.remove();
  });
}

}  // namespace tensortap::detail
