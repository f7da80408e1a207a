#pragma once

// What one more pass over a tensor says about its outliers: kurtosis, abs_argmax and exponents.

#include <cstdint>
#include <limits>
#include <vector>

#include "tensortap/stats/arithmetic.h"

namespace tensortap::detail {

/// Both are NaN if all finite elements are equal. The skewness is kept only because merging the
/// kurtosis of two shards needs it.
struct HigherMoments {
  double skewness = std::numeric_limits<double>::quiet_NaN();
  double kurtosis = std::numeric_limits<double>::quiet_NaN();
};

/// `sums` may be those of the finite elements after any shift and any scale.
HigherMoments higher_moments_of(const Summary& summary, const Powers<double>& sums);

/// Returns the moments of both sets of elements together.
HigherMoments merge(const Summary& a, HigherMoments of_a, const Summary& b, HigherMoments of_b);

/// It has a meaning only if some element is finite.
struct Outliers {
  HigherMoments moments;
  std::int64_t abs_argmax = 0;
  std::vector<std::int64_t> exponents;  ///< See Result.
};

}  // namespace tensortap::detail
