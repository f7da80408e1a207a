#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

namespace tensortap::detail {

/// The result of one pass over a tensor. The real-valued fields describe only the finite elements.
struct Summary {
  std::int64_t finite = 0;
  std::int64_t nans = 0;
  std::int64_t infs = 0;
  std::int64_t zeros = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  double sum = 0;
  double l1 = 0;
  // These two are square roots, because the sums of squares of large float64 values overflow.
  double l2 = 0;
  double spread = 0;  ///< The l2 norm of the deviations from the mean.
};

/// Returns the summary of both sets of elements together.
Summary merge(const Summary& a, const Summary& b);

/// Updates `summary` as if each element had been divided by the positive `divisor`.
void divide(Summary& summary, double divisor);

/// With this many bins, the 8-byte edges and counts of a histogram fit in 1 KB.
constexpr std::size_t max_histogram_bins = 62;

/// Counts of the finite elements, as `numpy.histogram(x, edges)` gives them: bin i is
/// [edges[i], edges[i + 1]), and the last bin is closed. Both are empty if nothing is finite.
struct Histogram {
  std::vector<double> edges;  ///< Strictly increasing.
  std::vector<std::int64_t> counts;
};

/// Combines the parts into one histogram. Its total is exact, but its bins are approximate.
Histogram merge(std::span<const Histogram> parts);

}  // namespace tensortap::detail
