#pragma once

// A job's output: Moments, then Bins if the pass has a histogram, then each quantile's Neighbours.

#include <cstddef>
#include <cstdint>

#include "tensortap/stats/grid.h"
#include "tensortap/stats/moments.h"

namespace tensortap::detail::cuda {

struct Bins {
  Grid grid;
  std::int64_t counts[grid_bins];
};

/// The two elements that a quantile lies between. The host interpolates, to round as NumPy does.
struct Neighbours {
  double values[2];
};

constexpr std::size_t bins_offset = sizeof(Moments);

TENSORTAP_SHARED std::size_t quantile_offset(bool histogram, std::size_t index) {
  return bins_offset + (histogram ? sizeof(Bins) : 0) + index * sizeof(Neighbours);
}

}  // namespace tensortap::detail::cuda
