#include "tensortap/stats/summary.h"

#include <algorithm>
#include <cmath>

#include "tensortap/stats/moments.h"

namespace tensortap::detail {

Summary merge(const Summary& a, const Summary& b) {
  Summary out{a.finite + b.finite,    a.nans + b.nans,
              a.infs + b.infs,        a.zeros + b.zeros,
              std::min(a.min, b.min), std::max(a.max, b.max),
              a.sum + b.sum,          a.l1 + b.l1,
              std::hypot(a.l2, b.l2), std::hypot(a.spread, b.spread)};
  if (a.finite != 0 && b.finite != 0) {
    const auto na = static_cast<double>(a.finite);
    const auto nb = static_cast<double>(b.finite);
    out.spread = std::hypot(out.spread, (b.sum / nb - a.sum / na) * std::sqrt(na * nb / (na + nb)));
  }
  return out;
}

void divide(Summary& summary, double divisor) {
  for (double* field :
       {&summary.min, &summary.max, &summary.sum, &summary.l1, &summary.l2, &summary.spread}) {
    *field /= divisor;
  }
}

Summary summary_of(const Moments& moments) {
  Summary out{moments.finite, moments.nans, moments.infs, moments.zeros, moments.min, moments.max};
  if (moments.finite == 0) return out;
  const auto n = static_cast<double>(moments.finite);
  // Rounding in the merges must not give a constant tensor a spread.
  const double m2 = moments.min == moments.max ? 0 : moments.m2;
  const double unit = moments.exponent == 0 ? 1 : std::ldexp(1.0, moments.exponent);
  out.sum = unit * moments.sum;
  out.l1 = unit * moments.l1;
  out.l2 = unit * std::sqrt(m2 + moments.sum * moments.sum / n);
  out.spread = unit * std::sqrt(m2);
  return out;
}

}  // namespace tensortap::detail
