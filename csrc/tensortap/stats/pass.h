#pragma once

// A Request, as the work that a device does for it.

#include <cstddef>
#include <vector>

#include "tensortap/stats/request.h"
#include "tensortap/stats/result.h"

namespace tensortap::detail {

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
