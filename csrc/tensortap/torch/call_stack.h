#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

#include "tensortap/recorder/catalog.h"

namespace tensortap::detail {

struct Call {
  Layer* layer = nullptr;
  std::int64_t global_step = -1;
  std::int64_t index = 0;    ///< Among the layer's calls in that step.
  std::int32_t traced = -1;  ///< Its place in the watch's trace.
};

/// The module calls in progress, on all threads. A call that threw may be left on it, until one of
/// its callers ends or begins again.
class CallStack {
 public:
  void push(const Call& call) { entries_.push_back({call, std::this_thread::get_id()}); }

  /// This thread's innermost call of `layer`, or with null, of any layer.
  const Call* find(const Layer* layer = nullptr) const {
    const auto thread = std::this_thread::get_id();
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
      if (entry->thread == thread && (layer == nullptr || entry->call.layer == layer)) {
        return &entry->call;
      }
    }
    return nullptr;
  }

  /// Ends this thread's innermost call of `layer`, and all within it.
  std::optional<Call> pop(const Layer& layer) {
    if (find(&layer) == nullptr) return std::nullopt;
    const auto thread = std::this_thread::get_id();
    for (auto entry = entries_.end();;) {
      if ((--entry)->thread != thread) continue;
      const Call call = entry->call;
      entry = entries_.erase(entry);
      if (call.layer == &layer) return call;
    }
  }

  /// Only roots are followed from one step into the next.
  void keep_only_roots() {
    std::erase_if(entries_, [](const Entry& entry) { return !entry.call.layer->is_root; });
  }

 private:
  struct Entry {
    Call call;
    std::thread::id thread;
  };
  std::vector<Entry> entries_;
};

}  // namespace tensortap::detail
