#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tensortap::detail {

/// Numbers the tensors of a layer's calls from 0 in each step, in the order that they come.
class RunningIndex {
 public:
  /// Asking again for the same tensor gives the same number.
  std::size_t of(std::int64_t step, std::int64_t call, std::string_view key) {
    if (std::exchange(step_, step) != step) seen_.clear();
    for (std::size_t i = seen_.size(); i > 0 && seen_[i - 1].first >= call; --i) {
      if (seen_[i - 1].first == call && seen_[i - 1].second == key) return i - 1;
    }
    seen_.emplace_back(call, key);
    return seen_.size() - 1;
  }

 private:
  std::int64_t step_ = -1;
  std::vector<std::pair<std::int64_t, std::string>> seen_;
};

}  // namespace tensortap::detail
