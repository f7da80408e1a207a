#include "tensortap/base/fork.h"

#include <pthread.h>

#include <atomic>

namespace tensortap::detail {
namespace {

std::atomic<std::uint64_t> forks = 0;

}  // namespace

ForkCheck::ForkCheck() : generation_(forks) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
}

bool ForkCheck::in_child() const { return forks.load(std::memory_order_relaxed) != generation_; }

}  // namespace tensortap::detail
