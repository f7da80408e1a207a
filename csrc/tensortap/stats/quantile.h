#pragma once

// NumPy's default quantile, given a way to find the element of a rank.

#include <cmath>
#include <cstdint>

#include "tensortap/stats/shared.h"

namespace tensortap::detail {

/// The quantile lies `weight` of the way from the element of rank `below` to that of `above`.
struct Ranks {
  std::int64_t below;
  std::int64_t above;
  double weight;
};

TENSORTAP_SHARED Ranks ranks_of(double percent, std::int64_t count) {
  const double position = static_cast<double>(count - 1) * (percent / 100);
  const auto below = static_cast<std::int64_t>(position);
  const double weight = position - static_cast<double>(below);
  return {below, weight > 0 ? below + 1 : below, weight};
}

TENSORTAP_SHARED double interpolate(double below, double above, double weight) {
  const double gap = above - below;
  if (gap == HUGE_VAL) return below * (1 - weight) + above * weight;
  return weight < 0.5 ? below + gap * weight : above - gap * (1 - weight);
}

}  // namespace tensortap::detail
