#pragma once

// Chooses the edges of a histogram.
//
// Note [The histogram grid]
// All bins have the same width, which is a power of two, and the edges are multiples of it. So one
// exact multiplication finds the bin of a value. The first and last bins are then extended to the
// minimum and the maximum. The grid covers the bulk of a small sample, which is taken at fixed
// row-major positions. This keeps the edges independent of outliers, of the memory layout and of
// the device.

#include <cmath>
#include <cstdint>
#include <span>

#include "tensortap/stats/arithmetic.h"
#include "tensortap/stats/dtype.h"
#include "tensortap/stats/summary.h"

namespace tensortap::detail {

constexpr int grid_bins = static_cast<int>(max_histogram_bins);
constexpr int sample_size = 64;
/// With fewer usable sampled values, the grid spans from the minimum to the maximum.
constexpr int min_usable_samples = 8;
constexpr int max_trimmed = 3;  ///< The most sampled values to drop from each end.
/// The margin on each side of the trimmed sample, as a multiple of its width.
constexpr double bulk_margin = 1.5;
/// The bulk spans at most this many bins, which leaves room for rounding and the two outer bins.
constexpr int bulk_widths = grid_bins - 3;
constexpr std::int64_t golden_unit = 0x80000000;
constexpr std::int64_t golden_step = 1327217885;  ///< `golden_unit` divided by the golden ratio.

/// Bin i is [(first + i) * width, (first + i + 1) * width).
struct Grid {
  double width = 1;
  double first = 0;
};

/// A lower limit for the bin width, so that the dtype can resolve the bins and the kernels compute
/// them exactly.
struct Resolution {
  int digits;
  int min_exponent;
};

Resolution resolution_of(DType dtype);

/// Returns the position of sample `i` among `count` elements. The positions follow the golden
/// ratio, because a regular stride could hit the same channel every time.
TENSORTAP_SHARED std::int64_t sample_position(int i, std::int64_t count) {
  const std::int64_t fraction = (i + 1) * golden_step % golden_unit;
  return count / golden_unit * fraction + count % golden_unit * fraction / golden_unit;
}

/// Returns the exponent e with 2^(e - 1) <= |x| < 2^e. For zero it is lower than any other.
TENSORTAP_SHARED int exponent_above(double x) { return x == 0 ? -4096 : ::ilogb(x) + 1; }

/// Chooses the grid from `sample_size` sampled values. `min` and `max` are those of the finite
/// elements, and there must be at least one. See Note [The histogram grid].
TENSORTAP_SHARED Grid choose_grid(const double* sample, double min, double max,
                                  Resolution resolution) {
  double lowest[max_trimmed + 1];
  double highest[max_trimmed + 1];
  for (int j = 0; j <= max_trimmed; ++j) {
    lowest[j] = HUGE_VAL;
    highest[j] = -HUGE_VAL;
  }
  int usable = 0;
  for (int i = 0; i < sample_size; ++i) {
    // Zeros are left out, because after a ReLU they would make up the whole bulk.
    if (!(sample[i] != 0 && ::fabs(sample[i]) < HUGE_VAL)) continue;
    ++usable;
    for (int j = max_trimmed; j > 0; --j) {
      lowest[j] = lesser(lowest[j], greater(lowest[j - 1], sample[i]));
      highest[j] = greater(highest[j], lesser(highest[j - 1], sample[i]));
    }
    lowest[0] = lesser(lowest[0], sample[i]);
    highest[0] = greater(highest[0], sample[i]);
  }
  const int trimmed = lesser(greater(usable / 16, 1), int{max_trimmed});
  double low = min;
  double high = max;
  if (usable >= min_usable_samples && highest[trimmed] > lowest[trimmed]) {
    const double margin = bulk_margin * (highest[trimmed] - lowest[trimmed]);
    low = greater(min, lowest[trimmed] - margin);
    high = lesser(max, highest[trimmed] + margin);
  }

  const int to_cover = exponent_above(high / bulk_widths - low / bulk_widths);
  const int to_resolve = exponent_above(greater(-low, high)) - resolution.digits;
  const double width =
      ::ldexp(1.0, greater(greater(to_cover, to_resolve), resolution.min_exponent));
  // Spare bins are split between both sides. None lies below the minimum, and none lies above the
  // maximum unless all elements fit.
  const double centred =
      ::floor((::floor(low / width) + ::floor(high / width) - (grid_bins - 2)) / 2);
  const double first = lesser(centred, ::floor(max / width) - (grid_bins - 1));
  return {width, greater(first, ::floor(min / width))};
}

/// Returns the bin of a finite `x`. `scale` is 1 / width.
template <typename T>
TENSORTAP_SHARED int bin_of(T x, T scale, T first) {
  T y = x * scale;
  if ((y == 0) != (x == 0)) y = x < 0 ? -1 : 0;  // The product underflowed.
  y = lesser(greater(y, first), first + (grid_bins - 1));
  // The difference may round up to a whole number.
  const auto bin = static_cast<int>(y - first);
  return bin - (first + static_cast<T>(bin) > y ? 1 : 0);
}

/// Builds the histogram that has `counts` in the bins of `grid`, and drops empty bins at its ends.
Histogram histogram_of(const Grid& grid, std::span<const std::int64_t> counts, double min,
                       double max);

}  // namespace tensortap::detail
