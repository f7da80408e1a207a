#include "tensortap/stats/cpu/layout.h"

#include <algorithm>
#include <cstdlib>

namespace tensortap::detail::cpu {

std::vector<Axis> axes_of(const View& view) {
  std::vector<Axis> axes;
  axes.reserve(view.sizes.size());
  std::int64_t row_major = 1;
  for (std::size_t i = view.sizes.size(); i-- > 0;) {
    axes.push_back({view.sizes[i], view.strides.empty() ? row_major : view.strides[i]});
    row_major *= view.sizes[i];
  }
  return axes;
}

std::vector<Axis> in_memory_order(std::vector<Axis> axes) {
  std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
  if (axes.empty()) return {{1, 1}};
  // As unsigned, an expanded axis comes last, and so leaves the runs in memory whole.
  const auto order = [](const Axis& axis) {
    return static_cast<std::uint64_t>(std::abs(axis.stride) - 1);
  };
  std::sort(axes.begin(), axes.end(), [&](Axis a, Axis b) { return order(a) < order(b); });
  std::size_t last = 0;
  for (std::size_t i = 1; i < axes.size(); ++i) {
    if (axes[i].stride == axes[last].stride * axes[last].size) {
      axes[last].size *= axes[i].size;
    } else {
      axes[++last] = axes[i];
    }
  }
  axes.resize(last + 1);
  return axes;
}

std::int64_t offset_of(const std::vector<Axis>& axes, std::int64_t index) {
  std::int64_t offset = 0;
  for (std::size_t i = 0; i < axes.size() && index != 0; ++i) {
    offset += index % axes[i].size * axes[i].stride;
    index /= axes[i].size;
  }
  return offset;
}

Layout::Layout(const View& view) {
  bool row_major = true;
  for (std::size_t i = view.sizes.size(); i-- > 0;) {
    row_major &= view.strides.empty() || view.sizes[i] == 1 || view.strides[i] == count_;
    count_ *= view.sizes[i];
  }
  if (row_major || count_ == 0) return;
  logical_ = axes_of(view);
  axes_ = in_memory_order(logical_);
  if (axes_.size() == 1 && axes_[0].stride == 1) axes_.clear();
}

}  // namespace tensortap::detail::cpu
