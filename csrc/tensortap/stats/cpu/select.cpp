#include "tensortap/stats/cpu/select.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <memory>
#include <numeric>

#include "tensortap/stats/cpu/binning.h"

namespace tensortap::detail::cpu {
namespace {

/// More candidates than this are narrowed by further passes, not copied.
constexpr std::int64_t most_copied = 500'000;
/// So few are ranked by comparing all with all.
constexpr std::size_t few = 16;

template <typename Word>
constexpr Word all_bits = ~Word{0};

/// The shift that turns the distance of a candidate from `low` into a digit.
template <typename Word>
unsigned digit_shift(const Candidates<Word>& candidates) {
  return std::bit_width((candidates.high - candidates.low) / digit_values);
}

/// Narrows `candidates` to those with the digit of `rank`, and returns how many lie below them.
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

/// The largest of the words that have at most `rank` smaller ones.
template <typename Word>
Pair<Word> select_among_few(const Word* words, std::size_t size, Pair<std::int64_t> ranks) {
  Pair<Word> out{0, 0};
  for (std::size_t i = 0; i < size; ++i) {
    int smaller = 0;
    for (std::size_t j = 0; j < size; ++j) smaller += words[j] < words[i] ? 1 : 0;
    out.first = std::max(out.first, words[i] * (smaller <= ranks.first));
    out.second = std::max(out.second, words[i] * (smaller <= ranks.second));
  }
  return out;
}

/// The nearest words on either side of a boundary: the last up to `high`, and the first above it.
template <typename Word>
Pair<Word> around(const Word* words, std::size_t size, Word high) {
  Pair<Word> gaps{all_bits<Word>, all_bits<Word>};
  for (std::size_t i = 0; i < size; ++i) {
    gaps.first = std::min<Word>(gaps.first, high - words[i]);
    gaps.second = std::min<Word>(gaps.second, words[i] - high - 1);
  }
  return {high - gaps.first, high + 1 + gaps.second};
}

/// Selects from a copy of all candidates, which it overwrites.
template <typename T, typename Word>
Pair<Word> select_in_copy(Word* words, Candidates<Word> candidates, Pair<std::int64_t> ranks) {
  const Loops<T>& loops = loops_for<T>();
  auto size = static_cast<std::size_t>(candidates.count);
  while (size > few) {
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
    if (ranks.second >= candidates.count) return around(words, size, candidates.high);
    size = loops.keep(words, size, all_bits<Word>, candidates.low, candidates.high, words);
  }
  return select_among_few(words, size, ranks);
}

// Not inlined, so that its buffers stay out of the frames of the recursion.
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
      const Reading<T> in = elements.read(begin, size, block.data);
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
  return count_digits(elements, digit_values, [&](const Reading<T>& in, std::uint8_t* out) {
    Block<Word> kept;
    const std::size_t size =
        in.loops.keep(in.data, in.size, all_bits<Word>, candidates.low, candidates.high, kept.data);
    in.loops.digits(kept.data, size, candidates.low, digit_shift(candidates), out);
    return size;
  });
}

}  // namespace

template <typename T>
Pair<WordOf<T>> select(const Elements<T>& elements, Candidates<WordOf<T>> candidates,
                       Pair<std::int64_t> ranks) {
  if (candidates.low >= candidates.high || candidates.count <= 0)
    return {candidates.low, candidates.low};
  if (candidates.count <= most_copied) return copy_and_select(elements, candidates, ranks);

  const Counts counts = count_next_digit(elements, candidates);
  auto upper = candidates;
  const std::int64_t first = ranks.first - narrow(candidates, counts, ranks.first);
  const std::int64_t second = ranks.second - narrow(upper, counts, ranks.second);
  if (upper.low == candidates.low) return select(elements, candidates, {first, second});
  return {select(elements, candidates, {first, first}).first,
          select(elements, upper, {second, second}).first};
}

template <typename T>
std::int64_t count_between(const Elements<T>& elements, WordOf<T> low, WordOf<T> high) {
  const Counts counts = count_next_digit(elements, Candidates<WordOf<T>>{low, high, 0});
  return std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
}

template Pair<std::uint32_t> select(const Elements<float>&, Candidates<std::uint32_t>,
                                    Pair<std::int64_t>);
template Pair<std::uint64_t> select(const Elements<double>&, Candidates<std::uint64_t>,
                                    Pair<std::int64_t>);
template std::int64_t count_between(const Elements<float>&, std::uint32_t, std::uint32_t);
template std::int64_t count_between(const Elements<double>&, std::uint64_t, std::uint64_t);

}  // namespace tensortap::detail::cpu
