#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "tensortap/stats/dtype.h"
#include "tensortap/stats/outliers.h"
#include "tensortap/stats/request.h"
#include "tensortap/stats/result.h"
#include "tensortap/stats/sketch.h"

namespace tensortap::detail {

/// A strided tensor in host memory. It owns neither the elements nor the sizes.
struct View {
  const void* data = nullptr;
  DType dtype = DType::float32;
  std::span<const std::int64_t> sizes;
  std::span<const std::int64_t> strides;  ///< They count elements. Empty means row-major.
  std::int64_t implicit_zeros = 0;  ///< The number of zeros that a sparse tensor does not store.
  Indices indices = {};
};

/// Runs task(0) to task(count - 1) on any threads, and returns when all have finished.
using ParallelFor = void (*)(std::int64_t count, const std::function<void(std::int64_t)>& task);

/// Computes the request on the CPU. The result does not depend on the number of threads. Throws an
/// argument error if the dtype is `unknown`.
Result reduce(const View& view, const Request& request, ParallelFor parallel = nullptr);

/// Like `reduce`, but computes only the Summary, which is faster for a small tensor.
Summary summarize(const View& view, ParallelFor parallel = nullptr);

/// Returns the dimension that holds the channels, for a tensor with at least one dimension.
constexpr std::size_t channel_dimension(std::size_t dimensions) {
  return dimensions == 4 || dimensions == 5 ? 1 : dimensions - 1;
}

/// A 0-d tensor has one channel.
constexpr std::int64_t channels_of(std::span<const std::int64_t> sizes) {
  return sizes.empty() ? 1 : sizes[channel_dimension(sizes.size())];
}

/// One pass of a device over a tensor's values, or over their absolute values. It always computes
/// their Summary, and can add a histogram, quantiles and the Outliers.
struct Pass {
  bool absolute = false;
  bool histogram = false;
  std::vector<double> percents;
  bool outliers = false;

  /// A histogram's sample and a position count the elements in row-major order.
  bool needs_order() const { return histogram || outliers; }
};

struct PassResult {
  Summary summary;
  Histogram histogram;
  std::vector<double> quantiles;
  Outliers outliers;
};

/// Returns the pass over the values, followed by one over the absolute values if the request needs
/// it. Custom reductions, `channel_rms` and `sketch` are not part of any pass.
std::vector<Pass> passes_for(const Request& request);

/// Stores what a pass found in `result`. `absolute` tells which of the two passes it was.
void fill_in(Result& result, const Request& request, bool absolute, PassResult found);

}  // namespace tensortap::detail
