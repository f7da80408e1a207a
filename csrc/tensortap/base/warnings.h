#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace tensortap::detail {

/// A thread-safe queue of warnings for the user. A warning can arise on any thread and under a
/// lock, where the user's warning handler must not run. So it stays here until a frontend takes it.
class Warnings {
 public:
  /// Adds the message unless one with the same `topic` was ever added.
  void once(std::string topic, std::string message) {
    const std::scoped_lock lock(mutex_);
    if (!topics_.insert(std::move(topic)).second) return;
    messages_.push_back(std::move(message));
    waiting_ = true;
  }

  /// Whether `take` would return anything. This takes no lock.
  bool waiting() const { return waiting_.load(std::memory_order_relaxed); }

  /// Removes and returns the queued messages, oldest first.
  std::vector<std::string> take() {
    if (!waiting()) return {};
    const std::scoped_lock lock(mutex_);
    waiting_ = false;
    return std::exchange(messages_, {});
  }

 private:
  std::mutex mutex_;
  std::set<std::string> topics_;
  std::vector<std::string> messages_;
  std::atomic<bool> waiting_ = false;
};

}  // namespace tensortap::detail
