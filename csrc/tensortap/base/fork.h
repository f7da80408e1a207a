#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace tensortap::detail {

/// Tells whether the process has forked since this object was made. A forked child has none of its
/// parent's threads, and their locks may stay held for ever, so the child must not use or destroy
/// an object that owns any.
class ForkCheck {
 public:
  ForkCheck() {
    [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { ++forks_; });
  }

  bool in_child() const { return forks_.load(std::memory_order_relaxed) != forks_at_start_; }

 private:
  static inline std::atomic<std::uint64_t> forks_ = 0;
  std::uint64_t forks_at_start_ = forks_;
};

}  // namespace tensortap::detail
