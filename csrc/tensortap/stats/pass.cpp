#include "tensortap/stats/pass.h"

#include <limits>
#include <utility>

namespace tensortap::detail {

std::vector<Pass> passes_for(const Request& request) {
  std::vector<Pass> passes{{false, request.needs_histogram()},
                           {true, request.needs_abs_histogram()}};
  for (const Reduction& extra : request.extras()) {
    if (extra.op == Reduction::Op::quantile)
      passes[extra.absolute ? 1 : 0].percents.push_back(extra.percent);
  }
  if (!request.needs_abs_summary() && !passes[1].histogram && passes[1].percents.empty()) {
    passes.pop_back();
  }
  return passes;
}

void fill_in(Result& result, const Request& request, bool absolute, PassResult found) {
  if (!absolute) result.summary = found.summary;
  if (absolute && request.needs_abs_summary()) result.abs_summary = found.summary;
  (absolute ? result.abs_histogram : result.histogram) = std::move(found.histogram);
  result.extras.resize(request.extras().size(), std::numeric_limits<double>::quiet_NaN());
  if (found.summary.finite == 0) return;
  std::size_t next = 0;
  for (std::size_t i = 0; i < result.extras.size(); ++i) {
    const Reduction& extra = request.extras()[i];
    if (extra.op == Reduction::Op::quantile && extra.absolute == absolute) {
      result.extras[i] = found.quantiles.at(next++);
    }
  }
}

}  // namespace tensortap::detail
