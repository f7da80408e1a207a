#pragma once

#include <cstdint>
#include <limits>

namespace tensortap::detail {

/// What one pass over a tensor learns. The real-valued fields describe the finite elements.
struct Summary {
  std::int64_t finite = 0;
  std::int64_t nans = 0;
  std::int64_t infs = 0;
  std::int64_t zeros = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  double sum = 0;
  double l1 = 0;
  // Roots are kept, because the squares of large float64 values overflow.
  double l2 = 0;
  double spread = 0;  ///< The l2 norm of the deviations from the mean.
};

/// The summary of both sets of elements together.
Summary merge(const Summary& a, const Summary& b);

/// Makes it the summary of the elements over a positive `divisor`.
void divide(Summary& summary, double divisor);

}  // namespace tensortap::detail
