#include "tensortap/stats/cpu/quantile.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "tensortap/stats/cpu/select.h"
#include "tensortap/stats/quantile.h"

namespace tensortap::detail::cpu {
namespace {

/// Elements of one bin and one sign, so that their bits are ordered as their magnitudes are.
/// Zeros stand apart: their count is known, and they are often half of the tensor.
template <typename T>
struct Stretch {
  Candidates<WordOf<T>> candidates;
  std::int64_t first_rank;
  bool negative;
};

template <typename T>
Stretch<T> locate(const Elements<T>& elements, const Summary& summary, const Binned& binned,
                  std::int64_t rank) {
  using Word = WordOf<T>;
  int bin = 0;
  std::int64_t below = 0;
  while (bin < grid_bins - 1 && below + binned.counts[bin] <= rank) below += binned.counts[bin++];
  const std::int64_t count = binned.counts[bin];

  // The bin holds [low, high), or [low, high] if it holds the maximum.
  const auto edge = [&](int i) { return (binned.grid.first + i) * binned.grid.width; };
  const bool closed = bin == grid_bins - 1 || edge(bin + 1) > summary.max;
  const double low = bin == 0 ? summary.min : std::max(edge(bin), summary.min);
  const double high = closed ? summary.max : edge(bin + 1);
  const auto bits = [](double x) { return std::bit_cast<Word>(static_cast<T>(x)); };
  const Word open = closed ? 0 : 1;
  const Word least_negative = magnitude_bits<T> + 2;

  if (low > 0) return {{bits(low), bits(high) - open, count}, below, false};
  if (high < 0) return {{bits(high) + open, bits(low), count}, below, true};
  if (high == 0 && !closed) return {{least_negative, bits(low), count}, below, true};

  std::int64_t negatives = 0;
  if (low < 0) {
    negatives =
        high == 0 ? count - summary.zeros : count_between(elements, least_negative, bits(low));
  }
  if (rank < below + negatives) return {{least_negative, bits(low), negatives}, below, true};
  const std::int64_t others = negatives + summary.zeros;
  if (rank < below + others || high == 0) return {{0, 0, summary.zeros}, below + negatives, false};
  return {{1, bits(high) - open, count - others}, below + others, false};
}

template <typename T>
Pair<double> values_at(const Elements<T>& elements, const Stretch<T>& stretch, std::int64_t first,
                       std::int64_t second) {
  first -= stretch.first_rank;
  second -= stretch.first_rank;
  if (!stretch.negative) {
    const auto words = select(elements, stretch.candidates, {first, second});
    return {std::bit_cast<T>(words.first), std::bit_cast<T>(words.second)};
  }
  const std::int64_t last = stretch.candidates.count - 1;
  const auto words = select(elements, stretch.candidates, {last - second, last - first});
  return {std::bit_cast<T>(words.second), std::bit_cast<T>(words.first)};
}

}  // namespace

template <typename T>
double quantile(const Elements<T>& elements, const Summary& summary, const Binned& binned,
                double percent) {
  if (percent == 0 || summary.min == summary.max) return summary.min;
  if (percent == 100) return summary.max;
  const auto [below, above, weight] = ranks_of(percent, summary.finite);
  const Stretch<T> lower = locate(elements, summary, binned, below);
  if (above < lower.first_rank + lower.candidates.count) {
    const Pair<double> values = values_at(elements, lower, below, above);
    return interpolate(values.first, values.second, weight);
  }
  const Stretch<T> upper = locate(elements, summary, binned, above);
  return interpolate(values_at(elements, lower, below, below).first,
                     values_at(elements, upper, above, above).first, weight);
}

template double quantile(const Elements<float>&, const Summary&, const Binned&, double);
template double quantile(const Elements<double>&, const Summary&, const Binned&, double);

}  // namespace tensortap::detail::cpu
