#include "tensortap/stats/result.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

constexpr double nan = std::numeric_limits<double>::quiet_NaN();

const Summary& own_summary(const Result& result, const Reduction& reduction) {
  if (!reduction.absolute) return result.summary;
  if (!result.abs_summary) {
    fail(Error::Kind::not_found, "The reduction ", quote(reduction.name),
         " was not taken. Add it to the ReductionConfig.");
  }
  return *result.abs_summary;
}

double deviation(const Summary& summary) {
  if (summary.finite < 2) return nan;
  return summary.spread / std::sqrt(static_cast<double>(summary.finite - 1));
}

}  // namespace

void divide(Result& result, const Request& request, double divisor) {
  if (!(divisor > 0 && std::isfinite(divisor))) {  // A scaler's factor can fall to zero.
    const Summary all{.nans = result.summary.finite + result.summary.nans + result.summary.infs};
    result = {all, result.abs_summary ? std::optional(all) : std::nullopt};
    result.extras.assign(request.extras().size(), nan);
    return;
  }
  divide(result.summary, divisor);
  if (result.abs_summary) divide(*result.abs_summary, divisor);
  for (Histogram* histogram : {&result.histogram, &result.abs_histogram}) {
    for (double& edge : histogram->edges) edge /= divisor;
  }
  for (std::size_t i = 0; i < result.extras.size(); ++i) {
    if (request.extras()[i].op == Reduction::Op::quantile) result.extras[i] /= divisor;
  }
}

Number statistic(const Result& result, const Reduction& reduction) {
  using Op = Reduction::Op;
  const Summary& all = result.summary;
  const auto if_any = [&](double value) { return all.finite == 0 ? nan : value; };
  const double sum = reduction.absolute ? all.l1 : all.sum;
  switch (reduction.op) {
    case Op::isnan:
      return all.nans;
    case Op::isinf:
      return all.infs;
    case Op::zeros:
      return all.zeros;
    case Op::min:
      return if_any(own_summary(result, reduction).min);
    case Op::max:
      return if_any(reduction.absolute ? std::max(std::abs(all.min), std::abs(all.max)) : all.max);
    case Op::sum:
      return if_any(sum);
    case Op::mean:
      return all.finite == 0 ? nan : sum / static_cast<double>(all.finite);
    case Op::l1:
      return if_any(all.l1);
    case Op::l2:
      return if_any(all.l2);
    case Op::std:
      return deviation(own_summary(result, reduction));
    case Op::variance:
      return std::pow(deviation(own_summary(result, reduction)), 2);
    default:
      fail(Error::Kind::argument, "The reduction ", quote(reduction.name),
           " does not follow from a summary.");
  }
}

}  // namespace tensortap::detail
