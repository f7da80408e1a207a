#include "tensortap/stats/result.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/stats/arithmetic.h"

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
  for (double& rms : result.channel_rms) rms /= divisor;
  for (double& sum : result.sketch) sum /= divisor;
  // This is exact for a power of two, which a GradScaler's factor usually is.
  const auto places = static_cast<int>(std::lround(std::log2(divisor)));
  const auto counts =
      std::exchange(result.exponents, std::vector<std::int64_t>(result.exponents.size()));
  for (int bin = 0; bin < std::ssize(counts); ++bin) {
    result.exponents[std::clamp(bin - places, 0, exponent_bins - 1)] += counts[bin];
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
  for (std::int64_t& count : result.exponents) count *= times;
}

void move_positions(Result& result, const Request& request, std::span<const std::int64_t> part,
                    std::span<const std::int64_t> whole, std::size_t dimension,
                    std::int64_t offset) {
  for (std::size_t i = 0; i < result.extras.size(); ++i) {
    if (!request.extras()[i].is_position()) continue;
    // Doubles hold any real position exactly, and cannot overflow on the sizes of a damaged run.
    double rest = std::exchange(result.extras[i], 0);
    double stride = 1;
    for (std::size_t axis = part.size(); axis-- > 0;) {
      const auto size = static_cast<double>(part[axis]);
      const double index = std::fmod(rest, size);
      result.extras[i] += stride * (index + static_cast<double>(axis == dimension ? offset : 0));
      rest = (rest - index) / size;
      stride *= static_cast<double>(whole[axis]);
    }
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
