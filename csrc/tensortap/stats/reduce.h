#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "tensortap/stats/dtype.h"
#include "tensortap/stats/request.h"
#include "tensortap/stats/result.h"

namespace tensortap::detail {

/// Elements in host memory.
struct View {
  const void* data = nullptr;
  DType dtype = DType::float32;
  std::span<const std::int64_t> sizes;
  std::span<const std::int64_t> strides;  ///< In elements; empty for row-major.
  std::int64_t implicit_zeros = 0;        ///< The elements that a sparse tensor leaves out.
};

/// Runs task(0) to task(count - 1), on any threads, and returns when all have ended.
using ParallelFor = void (*)(std::int64_t count, const std::function<void(std::int64_t)>& task);

/// Reduces on the CPU. The result does not depend on the number of threads.
Result reduce(const View& view, const Request& request, ParallelFor parallel = nullptr);

/// The same for the summary alone, which saves time on a small tensor.
Summary summarize(const View& view, ParallelFor parallel = nullptr);

/// The dimension whose entries `dead_units` counts, in a tensor of at least one dimension.
constexpr std::size_t channel_dimension(std::size_t dimensions) {
  return dimensions == 4 || dimensions == 5 ? 1 : dimensions - 1;
}

/// What to learn of the values, or of their absolute values, beside their Summary.
struct Pass {
  bool absolute = false;
  bool histogram = false;
  std::vector<double> percents;
};

struct PassResult {
  Summary summary;
  Histogram histogram;
  std::vector<double> quantiles;
};

/// The plain pass, then the absolute one if it is needed. They leave out prod and dead_units.
std::vector<Pass> passes_for(const Request& request);

/// Puts what a pass over the `absolute` or plain values found in its places in `result`.
void fill_in(Result& result, const Request& request, bool absolute, PassResult found);

}  // namespace tensortap::detail
