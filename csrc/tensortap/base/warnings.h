#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace tensortap::detail {

/// Messages for the user. They wait here, because they arise on any thread and under locks, where
/// no code of the user's may run.
class Warnings {
 public:
  /// Adds the message unless one was added under `topic` before.
  void once(std::string topic, std::string message) {
    const std::scoped_lock lock(mutex_);
    if (!topics_.insert(std::move(topic)).second) return;
    messages_.push_back(std::move(message));
    waiting_ = true;
  }

  bool waiting() const { return waiting_.load(std::memory_order_relaxed); }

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
