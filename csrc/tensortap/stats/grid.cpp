#include "tensortap/stats/grid.h"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <numeric>

namespace tensortap::detail {

Resolution resolution_of(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return {23, -126};
    case DType::float16:
      return {11, -24};
    case DType::float64:
    case DType::complex32:
    case DType::complex64:
    case DType::complex128:
      return {51, -1022};
    default:
      return is_integral(dtype) ? Resolution{51, 0} : Resolution{8, -126};
  }
}

Histogram histogram_of(const Grid& grid, std::span<const std::int64_t> counts, double min,
                       double max) {
  constexpr double largest = std::numeric_limits<double>::max();
  std::size_t begin = 0;
  std::size_t end = max_histogram_bins;
  while (begin < end && counts[begin] == 0) ++begin;
  while (begin < end && counts[end - 1] == 0) --end;
  if (begin == end) return {};

  Histogram out;
  out.counts.assign(counts.data() + begin, counts.data() + end);
  if (min == max) {
    const double half = std::max(0.5, std::abs(min) * 0x1p-20);
    out.edges = {std::max(min - half, -largest), std::min(max + half, largest)};
    out.counts = {std::accumulate(out.counts.begin(), out.counts.end(), std::int64_t{0})};
    return out;
  }
  out.edges.resize(end - begin + 1);
  for (std::size_t i = 0; i < out.edges.size(); ++i) {
    out.edges[i] = (grid.first + static_cast<int>(begin + i)) * grid.width;
  }
  out.edges.front() = std::max(std::min(out.edges.front(), min), -largest);
  out.edges.back() = std::min(std::max(out.edges.back(), max), largest);
  return out;
}

}  // namespace tensortap::detail
