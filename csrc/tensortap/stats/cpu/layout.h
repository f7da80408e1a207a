#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tensortap/stats/reduce.h"

namespace tensortap::detail::cpu {

/// In elements.
struct Axis {
  std::int64_t size;
  std::int64_t stride;
};

/// The axes of a view, last first.
std::vector<Axis> axes_of(const View& view);

/// The same elements in memory order: by rising stride, with neighbours joined. Never empty.
std::vector<Axis> in_memory_order(std::vector<Axis> axes);

/// The offset of element `index`, where the first axis runs fastest.
std::int64_t offset_of(const std::vector<Axis>& axes, std::int64_t index);

/// Where the elements of a view lie. A row-major view needs no allocation.
class Layout {
 public:
  explicit Layout(const View& view);

  std::int64_t count() const { return count_; }
  /// Whether the elements fill one range of memory, in whatever order.
  bool dense() const { return axes_.empty(); }
  /// In memory order; only for a view that is not dense.
  const std::vector<Axis>& axes() const { return axes_; }

  std::int64_t row_major_offset(std::int64_t index) const {
    return logical_.empty() ? index : offset_of(logical_, index);
  }

 private:
  std::int64_t count_ = 1;
  std::vector<Axis> logical_;
  std::vector<Axis> axes_;
};

}  // namespace tensortap::detail::cpu
