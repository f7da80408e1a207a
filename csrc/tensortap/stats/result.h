#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "tensortap/stats/request.h"
#include "tensortap/stats/summary.h"

namespace tensortap::detail {

/// The answer to a Request.
struct Result {
  Summary summary;
  std::optional<Summary> abs_summary;
  Histogram histogram;
  Histogram abs_histogram;
  std::vector<double> extras;
};

/// Makes it the answer for the elements over `divisor`. `request` must not hold prod.
void divide(Result& result, const Request& request, double divisor);

/// Counts stay integers.
using Number = std::variant<double, std::int64_t>;

/// The value of a reduction that is neither an extra nor a histogram; NaN where no element is
/// finite. `result` must answer a request that holds `reduction`.
Number statistic(const Result& result, const Reduction& reduction);

}  // namespace tensortap::detail
