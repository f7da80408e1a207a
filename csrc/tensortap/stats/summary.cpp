#include "tensortap/stats/summary.h"

#include <algorithm>
#include <cmath>

#include "tensortap/stats/arithmetic.h"

namespace tensortap::detail {
namespace {

/// Estimates how many elements lie below `x`, assuming that they are spread evenly within each bin.
double count_below(const Histogram& part, double x) {
  double total = 0;
  for (std::size_t i = 0; i < part.counts.size() && part.edges[i] < x; ++i) {
    const double low = part.edges[i];
    const double high = part.edges[i + 1];
    // The values are halved, because the width of a bin may overflow.
    const double share = x >= high ? 1 : (x / 2 - low / 2) / (high / 2 - low / 2);
    total += static_cast<double>(part.counts[i]) * (share < 1 ? share : 1);
  }
  return total;
}

/// Picks evenly among the parts' own edges, so that the merged bins are narrow where theirs were.
std::vector<double> merged_edges(std::span<const Histogram> parts) {
  std::vector<double> all;
  for (const Histogram& part : parts) all.insert(all.end(), part.edges.begin(), part.edges.end());
  std::sort(all.begin(), all.end());
  all.erase(std::unique(all.begin(), all.end()), all.end());
  if (all.size() <= max_histogram_bins + 1) return all;

  // The outermost edges may belong to outliers, so the edges next to them are kept too.
  const std::size_t last = all.size() - 2;
  const std::size_t step = (last - 1 + max_histogram_bins - 3) / (max_histogram_bins - 2);
  std::vector<double> edges{all.front()};
  for (std::size_t i = 1; i < last; i += step) edges.push_back(all[i]);
  edges.push_back(all[last]);
  edges.push_back(all.back());
  return edges;
}

}  // namespace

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
  // Rounding errors in the merges must not give a constant tensor a nonzero spread.
  const double m2 = moments.min == moments.max ? 0 : moments.m2;
  const double unit = moments.exponent == 0 ? 1 : std::ldexp(1.0, moments.exponent);
  out.sum = unit * moments.sum;
  out.l1 = unit * moments.l1;
  out.l2 = unit * std::sqrt(m2 + moments.sum * moments.sum / n);
  out.spread = unit * std::sqrt(m2);
  return out;
}

Histogram merge(std::span<const Histogram> parts) {
  Histogram out{merged_edges(parts), {}};
  std::int64_t total = 0;
  for (const Histogram& part : parts) {
    for (const std::int64_t count : part.counts) total += count;
  }
  std::int64_t placed = 0;
  for (std::size_t i = 1; i < out.edges.size(); ++i) {
    double below = 0;
    for (const Histogram& part : parts) below += count_below(part, out.edges[i]);
    const std::int64_t upto = i + 1 == out.edges.size()
                                  ? total
                                  : std::clamp<std::int64_t>(std::llround(below), placed, total);
    out.counts.push_back(upto - placed);
    placed = upto;
  }
  return out;
}

}  // namespace tensortap::detail
