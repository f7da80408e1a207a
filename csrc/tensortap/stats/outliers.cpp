#include "tensortap/stats/outliers.h"

#include <cmath>

namespace tensortap::detail {

HigherMoments higher_moments_of(const Summary& summary, const Powers<double>& sums) {
  if (summary.spread == 0) return {};
  const auto mean_of = [&](int power) {
    return sums.of[power - 1] / static_cast<double>(summary.finite);
  };
  const double mean = mean_of(1);
  const double second = mean_of(2) - mean * mean;
  const double third = mean_of(3) - mean * (3 * mean_of(2) - 2 * mean * mean);
  const double fourth =
      mean_of(4) - mean * (4 * mean_of(3) - mean * (6 * mean_of(2) - 3 * mean * mean));
  return {third / (second * std::sqrt(second)), fourth / (second * second)};
}

HigherMoments merge(const Summary& a, HigherMoments of_a, const Summary& b, HigherMoments of_b) {
  if (a.finite == 0 || b.finite == 0) return a.finite == 0 ? of_b : of_a;
  const Summary both = merge(a, b);
  if (both.min == both.max) return {};
  const auto count_of = [](const Summary& one) { return static_cast<double>(one.finite); };
  const auto deviation_of = [&](const Summary& one) {
    return one.spread / std::sqrt(count_of(one));
  };
  const double gap = (a.sum / count_of(a) - b.sum / count_of(b)) / deviation_of(both);
  HigherMoments out{0, 0};
  // `offset` is how far the part's mean lies from the common one, in common deviations.
  const auto add = [&](const Summary& part, HigherMoments own, double offset) {
    if (part.spread == 0) own = {0, 0};
    const double share = count_of(part) / count_of(both);
    const double second = std::pow(deviation_of(part) / deviation_of(both), 2);
    const double third = own.skewness * second * std::sqrt(second);
    out.skewness += share * (third + offset * (3 * second + offset * offset));
    out.kurtosis += share * (own.kurtosis * second * second +
                             offset * (4 * third + offset * (6 * second + offset * offset)));
  };
  add(a, of_a, gap * count_of(b) / count_of(both));
  add(b, of_b, -gap * count_of(a) / count_of(both));
  return out;
}

}  // namespace tensortap::detail
