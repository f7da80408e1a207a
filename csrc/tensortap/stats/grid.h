#pragma once

// Where a histogram's edges lie.
//
// Note [The grid]
// Bins have one width, a power of two, and edges at its multiples, so the bin of a value follows
// from a multiplication that does not round. The first and the last bin reach out to the minimum
// and the maximum. The grid covers the bulk of a small sample, taken at fixed row-major positions,
// so that it depends on neither an outlier, the layout nor the device.

#include <cmath>
#include <cstdint>
#include <span>

#include "tensortap/stats/arithmetic.h"
#include "tensortap/stats/dtype.h"
#include "tensortap/stats/summary.h"

namespace tensortap::detail {

constexpr int grid_bins = static_cast<int>(max_histogram_bins);
constexpr int sample_size = 64;
constexpr int least_sample = 8;      ///< With fewer usable values the grid spans all elements.
constexpr int most_trimmed = 3;      ///< Sampled values dropped from each end.
constexpr double bulk_margin = 1.5;  ///< Added on each side, in widths of the trimmed sample.
constexpr int bulk_widths = grid_bins - 3;  ///< Leaves room for rounding and the two outer bins.
constexpr std::int64_t golden_unit = 0x80000000;
constexpr std::int64_t golden_step = 1327217885;  ///< The unit over the golden ratio.

/// Bin i is [(first + i) * width, (first + i + 1) * width).
struct Grid {
  double width = 1;
  double first = 0;
};

/// Limits the width from below, to what the dtype resolves and the kernels compute exactly.
struct Resolution {
  int digits;
  int least_exponent;
};

Resolution resolution_of(DType dtype);

/// The position of sample `i` among `count` elements. A regular stride could meet one channel only.
TENSORTAP_SHARED std::int64_t sample_position(int i, std::int64_t count) {
  const std::int64_t fraction = (i + 1) * golden_step % golden_unit;
  return count / golden_unit * fraction + count % golden_unit * fraction / golden_unit;
}

/// The binary exponent e with 2^(e - 1) <= |x| < 2^e; far below any other for zero.
TENSORTAP_SHARED int exponent_above(double x) { return x == 0 ? -4096 : ::ilogb(x) + 1; }

/// `min` and `max` are those of the finite elements, of which there must be one.
TENSORTAP_SHARED Grid choose_grid(const double* sample, double min, double max,
                                  Resolution resolution) {
  double lowest[most_trimmed + 1];
  double highest[most_trimmed + 1];
  for (int j = 0; j <= most_trimmed; ++j) {
    lowest[j] = HUGE_VAL;
    highest[j] = -HUGE_VAL;
  }
  int usable = 0;
  for (int i = 0; i < sample_size; ++i) {
    // Zeros are left out, or they would be the whole bulk after a ReLU.
    if (!(sample[i] != 0 && ::fabs(sample[i]) < HUGE_VAL)) continue;
    ++usable;
    for (int j = most_trimmed; j > 0; --j) {
      lowest[j] = lesser(lowest[j], greater(lowest[j - 1], sample[i]));
      highest[j] = greater(highest[j], lesser(highest[j - 1], sample[i]));
    }
    lowest[0] = lesser(lowest[0], sample[i]);
    highest[0] = greater(highest[0], sample[i]);
  }
  const int trimmed = lesser(greater(usable / 16, 1), int{most_trimmed});
  double low = min;
  double high = max;
  if (usable >= least_sample && highest[trimmed] > lowest[trimmed]) {
    const double margin = bulk_margin * (highest[trimmed] - lowest[trimmed]);
    low = greater(min, lowest[trimmed] - margin);
    high = lesser(max, highest[trimmed] + margin);
  }

  const int to_cover = exponent_above(high / bulk_widths - low / bulk_widths);
  const int to_resolve = exponent_above(greater(-low, high)) - resolution.digits;
  const double width =
      ::ldexp(1.0, greater(greater(to_cover, to_resolve), resolution.least_exponent));
  // Spare bins go to both sides, but none beyond the minimum, and none beyond the maximum unless
  // all elements fit.
  const double centred =
      ::floor((::floor(low / width) + ::floor(high / width) - (grid_bins - 2)) / 2);
  const double first = lesser(centred, ::floor(max / width) - (grid_bins - 1));
  return {width, greater(first, ::floor(min / width))};
}

/// The bin of a finite `x`, where `scale` is 1 / width.
template <typename T>
TENSORTAP_SHARED int bin_of(T x, T scale, T first) {
  T y = x * scale;
  if ((y == 0) != (x == 0)) y = x < 0 ? -1 : 0;  // The product underflowed.
  y = lesser(greater(y, first), first + (grid_bins - 1));
  // The difference may round up to a whole number.
  const auto bin = static_cast<int>(y - first);
  return bin - (first + static_cast<T>(bin) > y ? 1 : 0);
}

/// The histogram with `counts` in the bins of `grid`, less the empty bins at its ends.
Histogram histogram_of(const Grid& grid, std::span<const std::int64_t> counts, double min,
                       double max);

}  // namespace tensortap::detail
