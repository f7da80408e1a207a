#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace tensortap::detail {

/// With this many bins, 8-byte edges and counts fit in 1 KB.
constexpr std::size_t max_histogram_bins = 62;

/// Counts of the finite elements, as `numpy.histogram(x, edges)` gives them: bin i is
/// [edges[i], edges[i + 1]), and the last bin is closed. Both are empty if nothing is finite.
struct Histogram {
  std::vector<double> edges;  ///< Strictly rising.
  std::vector<std::int64_t> counts;
};

/// One histogram for all parts. The total is exact, the bins approximate.
Histogram merge(std::span<const Histogram> parts);

}  // namespace tensortap::detail
