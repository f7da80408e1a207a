#include "tensortap/stats/result.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

constexpr double nan = std::numeric_limits<double>::quiet_NaN();

}  // namespace

void divide(Result& result, const Request& request, double divisor) {
  if (!(divisor > 0 && std::isfinite(divisor))) {  // The loss scale can fall to zero.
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
    if (request.extras()[i].kind->scaling == ReductionKind::Scaling::divided) {
      result.extras[i] /= divisor;
    }
  }
}

void repeat(Result& result, std::int64_t times) {
  const auto factor = static_cast<double>(times);
  for (Summary* summary : {&result.summary, result.abs_summary ? &*result.abs_summary : nullptr}) {
    if (summary == nullptr) continue;
    for (auto* count : {&summary->finite, &summary->nans, &summary->infs, &summary->zeros}) {
      *count *= times;
    }
    for (double* sum : {&summary->sum, &summary->l1}) *sum *= factor;
    for (double* root : {&summary->l2, &summary->spread}) *root *= std::sqrt(factor);
  }
  for (Histogram* histogram : {&result.histogram, &result.abs_histogram}) {
    for (std::int64_t& count : histogram->counts) count *= times;
  }
}

Number statistic(const Result& result, const Reduction& reduction) {
  const ReductionKind& kind = *reduction.kind;
  if (kind.op != Reduction::Op::statistic) {
    fail(Error::Kind::argument, "The reduction ", quote(reduction.name),
         " does not follow from a summary.");
  }
  if (kind.count != nullptr) return result.summary.*kind.count;
  if (needs_abs_summary(reduction) && !result.abs_summary) {
    fail(Error::Kind::not_found, "The reduction ", quote(reduction.name),
         " was not taken. Add it to the ReductionConfig.");
  }
  if (needs_abs_summary(reduction)) return evaluate(kind.formula, *result.abs_summary, false);
  return evaluate(kind.formula, result.summary, reduction.absolute);
}

}  // namespace tensortap::detail
