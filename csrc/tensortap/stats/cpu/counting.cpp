// Histograms and exact quantiles. Both turn each element into a digit, and count the digits.

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>

#include "tensortap/stats/cpu/passes.h"

namespace tensortap::detail::cpu {
namespace {

/// Calls write(block, out) for each block, and counts the digits that it writes. `write` returns
/// how many it wrote, and each must be below `values`.
template <typename T, typename Write>
Counts count_digits(const Elements<T>& elements, std::size_t values, const Write& write) {
  Counts total{};
  std::mutex mutex;
  elements.for_each_chunk([&](std::int64_t chunk) {
    Block<T> block;
    alignas(64) std::array<std::uint8_t, tally_size> digits;
    std::size_t held = 0;
    Counts counts{};
    elements.for_each_block(chunk, [&](std::int64_t begin, std::size_t size) {
      if (held + size > tally_size) {
        kernels().tally(digits.data(), held, values, counts.data());
        held = 0;
      }
      held += write(elements.read(begin, size, block.data), digits.data() + held);
    });
    kernels().tally(digits.data(), held, values, counts.data());
    const std::scoped_lock lock(mutex);
    for (std::size_t i = 0; i < digit_values; ++i) total[i] += counts[i];
  });
  return total;
}

/// The `count` elements whose bits lie in [low, high].
template <typename Word>
struct Candidates {
  Word low;
  Word high;
  std::int64_t count;
};

template <typename V>
struct Pair {
  V first;
  V second;
};

/// While there are more candidates than this, further passes narrow them down without a copy.
constexpr std::int64_t max_copied = 500'000;
/// This many candidates, or fewer, are ranked by comparing every pair.
constexpr std::size_t max_compared = 16;

template <typename Word>
constexpr Word all_bits = ~Word{0};

/// Returns the shift that turns a candidate's distance from `low` into a digit.
template <typename Word>
unsigned digit_shift(const Candidates<Word>& candidates) {
  return std::bit_width((candidates.high - candidates.low) / digit_values);
}

/// Keeps only the candidates that have the same digit as the one of `rank`. Returns how many
/// smaller candidates it dropped.
template <typename Word>
std::int64_t narrow(Candidates<Word>& candidates, const Counts& counts, std::int64_t rank) {
  const unsigned shift = digit_shift(candidates);
  const Word last = (candidates.high - candidates.low) >> shift;
  std::int64_t below = 0;
  Word digit = 0;
  while (digit < last && below + counts[digit] <= rank) below += counts[digit++];
  candidates.low += digit << shift;
  if (digit < last) candidates.high = candidates.low + ((Word{1} << shift) - 1);
  candidates.count = counts[digit];
  return below;
}

/// For each rank, returns the largest word that has at most that many smaller words.
template <typename Word>
Pair<Word> select_by_comparing(const Word* words, std::size_t size, Pair<std::int64_t> ranks) {
  Pair<Word> out{0, 0};
  for (std::size_t i = 0; i < size; ++i) {
    int smaller = 0;
    for (std::size_t j = 0; j < size; ++j) smaller += words[j] < words[i] ? 1 : 0;
    out.first = std::max(out.first, words[i] * (smaller <= ranks.first));
    out.second = std::max(out.second, words[i] * (smaller <= ranks.second));
  }
  return out;
}

/// Returns the largest word that is at most `high`, and the smallest word above it.
template <typename Word>
Pair<Word> words_around(const Word* words, std::size_t size, Word high) {
  Pair<Word> gaps{all_bits<Word>, all_bits<Word>};
  for (std::size_t i = 0; i < size; ++i) {
    gaps.first = std::min<Word>(gaps.first, high - words[i]);
    gaps.second = std::min<Word>(gaps.second, words[i] - high - 1);
  }
  return {high - gaps.first, high + 1 + gaps.second};
}

/// Like `select`, but on a copy of all candidates, which it overwrites.
template <typename T, typename Word>
Pair<Word> select_in_copy(Word* words, Candidates<Word> candidates, Pair<std::int64_t> ranks) {
  const Loops<T>& loops = loops_for<T>();
  auto size = static_cast<std::size_t>(candidates.count);
  while (size > max_compared) {
    if (candidates.low == candidates.high) return {candidates.low, candidates.low};
    const unsigned shift = digit_shift(candidates);
    const std::size_t values = ((candidates.high - candidates.low) >> shift) + 1;
    Counts counts{};
    alignas(64) std::array<std::uint8_t, tally_size> digits;
    for (std::size_t begin = 0; begin < size; begin += tally_size) {
      const std::size_t now = std::min(tally_size, size - begin);
      loops.digits(words + begin, now, candidates.low, shift, digits.data());
      kernels().tally(digits.data(), now, values, counts.data());
    }
    const std::int64_t below = narrow(candidates, counts, ranks.first);
    ranks = {ranks.first - below, ranks.second - below};
    if (ranks.second >= candidates.count) return words_around(words, size, candidates.high);
    size = loops.keep(words, size, all_bits<Word>, candidates.low, candidates.high, words);
  }
  return select_by_comparing(words, size, ranks);
}

// It is not inlined, so that its buffers do not enlarge each stack frame of the recursive `select`.
template <typename T, typename Word>
[[gnu::noinline]] Pair<Word> copy_and_select(const Elements<T>& elements,
                                             Candidates<Word> candidates,
                                             Pair<std::int64_t> ranks) {
  const auto room = static_cast<std::size_t>(candidates.count);
  Block<Word> small;
  std::unique_ptr<Word[]> large;
  if (room > block_size) large.reset(new Word[room + keep_slack]);
  Word* words = large ? large.get() : small.data;

  std::atomic<std::size_t> found = 0;
  elements.for_each_chunk([&](std::int64_t chunk) {
    Block<T> block;
    elements.for_each_block(chunk, [&](std::int64_t begin, std::size_t size) {
      const LoadedBlock<T> in = elements.read(begin, size, block.data);
      const std::size_t kept =
          in.loops.keep(in.data, size, all_bits<Word>, candidates.low, candidates.high, block.data);
      // Another thread of the program may have changed the tensor since it was counted.
      const std::size_t at = std::min(room, found.fetch_add(kept, std::memory_order_relaxed));
      std::memcpy(words + at, block.data, std::min(kept, room - at) * sizeof(Word));
    });
  });
  candidates.count = static_cast<std::int64_t>(std::min(room, found.load()));
  return select_in_copy<T>(words, candidates, ranks);
}

template <typename T, typename Word>
Counts count_next_digit(const Elements<T>& elements, const Candidates<Word>& candidates) {
  return count_digits(elements, digit_values, [&](const LoadedBlock<T>& in, std::uint8_t* out) {
    Block<Word> kept;
    const std::size_t size =
        in.loops.keep(in.data, in.size, all_bits<Word>, candidates.low, candidates.high, kept.data);
    in.loops.digits(kept.data, size, candidates.low, digit_shift(candidates), out);
    return size;
  });
}

/// Returns the bits of the candidates at two ranks, which must be equal or adjacent. The candidates
/// are ranked by their bits as unsigned integers.
template <typename T>
Pair<WordOf<T>> select(const Elements<T>& elements, Candidates<WordOf<T>> candidates,
                       Pair<std::int64_t> ranks) {
  if (candidates.low >= candidates.high || candidates.count <= 0)
    return {candidates.low, candidates.low};
  if (candidates.count <= max_copied) return copy_and_select(elements, candidates, ranks);

  const Counts counts = count_next_digit(elements, candidates);
  auto upper = candidates;
  const std::int64_t first = ranks.first - narrow(candidates, counts, ranks.first);
  const std::int64_t second = ranks.second - narrow(upper, counts, ranks.second);
  if (upper.low == candidates.low) return select(elements, candidates, {first, second});
  return {select(elements, candidates, {first, first}).first,
          select(elements, upper, {second, second}).first};
}

/// Counts the elements whose bits lie in [low, high].
template <typename T>
std::int64_t count_between(const Elements<T>& elements, WordOf<T> low, WordOf<T> high) {
  const Counts counts = count_next_digit(elements, Candidates<WordOf<T>>{low, high, 0});
  return std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
}

/// The elements that share a bin and a sign, so that their bits sort as their magnitudes do. Zeros
/// form a range of their own, because their count is known and is often half of the tensor.
template <typename T>
struct RankRange {
  Candidates<WordOf<T>> candidates;
  std::int64_t first_rank;
  bool negative;
};

/// Returns the range that holds the element of `rank`.
template <typename T>
RankRange<T> locate(const Elements<T>& elements, const Summary& summary, const Binned& binned,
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
  const Word negative_nearest_zero = magnitude_bits<T> + 2;

  if (low > 0) return {{bits(low), bits(high) - open, count}, below, false};
  if (high < 0) return {{bits(high) + open, bits(low), count}, below, true};
  if (high == 0 && !closed) return {{negative_nearest_zero, bits(low), count}, below, true};

  std::int64_t negatives = 0;
  if (low < 0) {
    negatives = high == 0 ? count - summary.zeros
                          : count_between(elements, negative_nearest_zero, bits(low));
  }
  if (rank < below + negatives) return {{negative_nearest_zero, bits(low), negatives}, below, true};
  const std::int64_t others = negatives + summary.zeros;
  if (rank < below + others || high == 0) return {{0, 0, summary.zeros}, below + negatives, false};
  return {{1, bits(high) - open, count - others}, below + others, false};
}

template <typename T>
Pair<double> values_at(const Elements<T>& elements, const RankRange<T>& range, std::int64_t first,
                       std::int64_t second) {
  first -= range.first_rank;
  second -= range.first_rank;
  if (!range.negative) {
    const auto words = select(elements, range.candidates, {first, second});
    return {std::bit_cast<T>(words.first), std::bit_cast<T>(words.second)};
  }
  const std::int64_t last = range.candidates.count - 1;
  const auto words = select(elements, range.candidates, {last - second, last - first});
  return {std::bit_cast<T>(words.second), std::bit_cast<T>(words.first)};
}

}  // namespace

template <typename T>
Binned bin(const Elements<T>& elements, const Summary& summary) {
  std::array<double, sample_size> sample;
  elements.sample(sample.data());
  const Grid grid =
      choose_grid(sample.data(), summary.min, summary.max, resolution_of(elements.view.dtype));
  const auto scale = static_cast<T>(1 / grid.width);
  const auto first = static_cast<T>(grid.first);
  const int last_bin = bin_of(static_cast<T>(summary.max), scale, first);
  Binned out{grid};
  if (summary.min == summary.max) {
    out.counts[last_bin] = summary.finite;
    return out;
  }

  const bool only_finite = summary.nans + summary.infs == 0;
  out.counts =
      count_digits(elements, last_bin + 1, [&](const LoadedBlock<T>& in, std::uint8_t* digits) {
        if (only_finite) {
          in.loops.bins(in.data, in.size, scale, first, digits);
          return in.size;
        }
        Block<T> finite;
        const std::size_t size = in.loops.keep(in.data, in.size, magnitude_bits<T>, 0,
                                               infinity_bits<T> - 1, finite.data);
        loops_for<T>().bins(finite.data, size, scale, first, digits);
        return size;
      });
  out.counts[bin_of(T{0}, scale, first)] += elements.view.implicit_zeros;
  return out;
}

template Binned bin(const Elements<float>&, const Summary&);
template Binned bin(const Elements<double>&, const Summary&);

template <typename T>
double quantile(const Elements<T>& elements, const Summary& summary, const Binned& binned,
                double percent) {
  if (percent == 0 || summary.min == summary.max) return summary.min;
  if (percent == 100) return summary.max;
  const auto [below, above, weight] = quantile_position(percent, summary.finite);
  const RankRange<T> lower = locate(elements, summary, binned, below);
  if (above < lower.first_rank + lower.candidates.count) {
    const Pair<double> values = values_at(elements, lower, below, above);
    return interpolate(values.first, values.second, weight);
  }
  const RankRange<T> upper = locate(elements, summary, binned, above);
  return interpolate(values_at(elements, lower, below, below).first,
                     values_at(elements, upper, above, above).first, weight);
}

template double quantile(const Elements<float>&, const Summary&, const Binned&, double);
template double quantile(const Elements<double>&, const Summary&, const Binned&, double);

}  // namespace tensortap::detail::cpu
