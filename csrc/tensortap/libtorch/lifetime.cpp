// Note [Lifetime of an unowned module]
// A module on the stack tells nobody when it dies, but it inherits enable_shared_from_this. A
// shared_ptr that deletes nothing and is dropped at once leaves an expired weak_ptr in the module,
// which behaves as the empty one did. That weak_ptr alone holds the control block, so the block,
// and a token in its allocator, are destroyed with the module.

#include <torch/nn/module.h>

#include <mutex>
#include <unordered_map>

#include "tensortap/libtorch/module_of.h"

namespace tensortap::detail {
namespace {

using torch::nn::Module;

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

struct Unowned {
  std::mutex mutex;
  std::unordered_map<const Module*, std::weak_ptr<const Module>> lifetimes;
};

}  // namespace

std::weak_ptr<const Module> lifetime_of(const Module& module) {
  static auto* const unowned = new Unowned;
  const std::lock_guard lock(unowned->mutex);
  if (auto owned = module.weak_from_this(); !owned.expired()) return owned;

  std::erase_if(unowned->lifetimes, [](const auto& item) { return item.second.expired(); });
  const auto [item, is_new] = unowned->lifetimes.try_emplace(&module);
  if (is_new) {
    const auto token = std::make_shared<char>();
    const auto keep = [](const Module* /*module*/) {};
    const std::shared_ptr<const Module> planted(&module, keep, TokenAllocator<char>(token));
    item->second = std::shared_ptr<const Module>(token, &module);
  }
  return item->second;
}

}  // namespace tensortap::detail
