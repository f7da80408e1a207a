#pragma once

// The inner loops, for any vector width. See Note [One copy for each instruction set].

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tensortap/stats/cpu/kernels.h"
#include "tensortap/stats/cpu/vectors.h"
#include "tensortap/stats/grid.h"

namespace tensortap::detail::cpu {

// Each reader loads a pair of vectors from one dtype. The order of the lanes does not matter.

template <typename Isa, typename T>
struct ReadReal {
  using Real = T;
  using Stored = T;
  using V = Vector<T, Isa::bytes>;
  static void pair(const char* data, V& a, V& b) {
    a = load<V>(data, 0);
    b = load<V>(data, 1);
  }
};

template <typename Isa, DType dtype>
struct ReadHalf {
  using Real = float;
  using Stored = std::uint16_t;
  using V = typename Isa::Floats;
  static void pair(const char* data, V& a, V& b) {
    if constexpr (dtype == DType::float16) {
      a = Isa::widen_float16(data);
      b = Isa::widen_float16(data + Isa::bytes / 2);
    } else {
      const auto words = load<typename Isa::Words>(data);
      a = __builtin_bit_cast(V, words << 16);
      b = __builtin_bit_cast(V, words & 0xffff0000);
    }
  }
};

template <typename Isa>
struct WithoutZeros : Isa {
  template <typename Counts, typename V>
  static Counts count_zero(Counts counts, V /*x*/) {
    return counts;
  }
};

template <typename Isa, typename Read, typename T>
[[gnu::always_inline]] inline Sums<T, int> shifted_sums(const void* data, std::size_t count,
                                                        T shift) {
  using V = typename Read::V;
  using Counts = Vector<std::make_signed_t<WordOf<T>>, Isa::bytes>;
  constexpr std::size_t pair_size = 2 * Isa::bytes / sizeof(T);
  constexpr std::size_t pair_bytes = pair_size * sizeof(typename Read::Stored);
  // A lane adds at most this many values in a row, which bounds its rounding error.
  constexpr std::size_t strip = 128;
  constexpr auto infinity = static_cast<T>(HUGE_VAL);

  // Zeros among 16-bit floats are counted before widening, when a vector holds twice as many.
  constexpr bool halves = sizeof(typename Read::Stored) == 2;
  using Halves = Vector<std::int16_t, Isa::bytes>;
  using Ops = std::conditional_t<halves, WithoutZeros<Isa>, Isa>;

  const auto* at = static_cast<const char*>(data);
  const V shifts = V{} + shift;
  Halves half_zeros{};
  Sums<V, Counts> all{V{} + infinity, V{} - infinity, V{}, V{}, V{}, Counts{}};
  for (std::size_t pairs = count / pair_size; pairs > 0;) {
    const std::size_t now = lesser(pairs, strip);
    pairs -= now;
    Sums<V, Counts> even{all.min, all.max, V{}, V{}, V{}, Counts{}};
    Sums<V, Counts> odd = even;
    for (const char* end = at + now * pair_bytes; at != end; at += pair_bytes) {
      V a;
      V b;
      Read::pair(at, a, b);
      accumulate<Ops>(even, a, shifts);
      accumulate<Ops>(odd, b, shifts);
      if constexpr (halves) half_zeros = Isa::count_zero(half_zeros, load<Halves>(at) & 0x7fff);
    }
    all.min = Isa::min(even.min, odd.min);
    all.max = Isa::max(even.max, odd.max);
    all.l1 += even.l1 + odd.l1;
    all.shifted += even.shifted + odd.shifted;
    all.squares += even.squares + odd.squares;
    all.zeros += even.zeros + odd.zeros;
  }

  const auto add = [](auto a, auto b) { return a + b; };
  Sums<T, int> out{fold<T>(all.min, [](auto a, auto b) { return a < b ? a : b; }),
                   fold<T>(all.max, [](auto a, auto b) { return a > b ? a : b; }),
                   fold<T>(all.l1, add),
                   fold<T>(all.shifted, add),
                   fold<T>(all.squares, add),
                   static_cast<int>(fold<std::make_signed_t<WordOf<T>>>(all.zeros, add))};
  if constexpr (halves) {
    out.zeros = fold<std::int16_t>(half_zeros, add);
  } else {
    for (std::size_t i = 0; i < count % pair_size; ++i) {
      accumulate<ScalarOps>(out, load<T>(at, i), shift);
    }
  }
  return out;
}

template <typename Isa, typename Read, typename T = typename Read::Real>
Sums<T, int> sums(const void* data, std::size_t count, T shift) {
  // Most tensors need no shift, and the loop is limited by the number of additions.
  return shift == 0 ? shifted_sums<Isa, Read>(data, count, T{0})
                    : shifted_sums<Isa, Read>(data, count, shift);
}

template <typename Isa>
void widen_bfloat16(const void* data, std::size_t count, float* out) {
  for (std::size_t i = 0; i < count; ++i) {
    out[i] = __builtin_bit_cast(float, std::uint32_t{load<std::uint16_t>(data, i)} << 16U);
  }
}

template <typename Isa>
void widen_float16(const void* data, std::size_t count, float* out) {
  constexpr std::size_t lanes = Isa::bytes / sizeof(float);
  const auto* halves = static_cast<const char*>(data);
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) store(out + i, 0, Isa::widen_float16(halves + 2 * i));
  if (i == count) return;
  char padded[2 * lanes] = {};
  std::memcpy(padded, halves + 2 * i, 2 * (count - i));
  const auto last = Isa::widen_float16(padded);
  std::memcpy(out + i, &last, sizeof(float) * (count - i));
}

/// Counts into four tables, so that a run of equal digits does not stall on one counter.
template <typename Isa>
void tally_by_tables(const std::uint8_t* digits, std::size_t count, std::int64_t* counts) {
  std::uint32_t tables[4][digit_values] = {};
  std::size_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (std::size_t j = 0; j < 4; ++j) ++tables[j][digits[i + j] % digit_values];
  }
  for (; i < count; ++i) ++tables[0][digits[i] % digit_values];
  for (std::size_t value = 0; value < digit_values; ++value) {
    counts[value] += tables[0][value] + tables[1][value] + tables[2][value] + tables[3][value];
  }
}

/// Turns eight vectors of bytes into eight planes: plane i holds bit i of every byte.
template <typename V>
[[gnu::always_inline]] inline void transpose_bits(V (&rows)[8]) {
#pragma GCC unroll 3
  for (unsigned step = 4; step > 0; step /= 2) {
    const std::uint64_t low = ~std::uint64_t{0} / ((1U << step) + 1);  // 0x0f.., 0x33.., 0x55..
#pragma GCC unroll 8
    for (unsigned i = 0; i < 8; ++i) {
      if ((i & step) != 0) continue;
      const V a = rows[i];
      const V b = rows[i + step];
      rows[i] = (a & low) | (b << step & ~low);
      rows[i + step] = (a >> step & low) | (b & ~low);
    }
  }
}

/// Splits the digits into bit planes. An `and` of the planes then marks the digits that equal one
/// value, and a population count counts a whole vector of them at once.
template <typename Isa>
void tally_by_planes(const std::uint8_t* digits, std::size_t vectors, std::size_t values,
                     std::int64_t* counts) {
  using V = Vector<std::uint64_t, Isa::bytes>;
  // The padding keeps the planes in different cache sets.
  V planes[6][tally_size / (8 * Isa::bytes) + 1];
  for (std::size_t i = 0; i < vectors; ++i) {
    V rows[8];
#pragma GCC unroll 8
    for (std::size_t j = 0; j < 8; ++j) rows[j] = load<V>(digits, 8 * i + j);
    transpose_bits(rows);
#pragma GCC unroll 6
    for (int bit = 0; bit < 6; ++bit) planes[bit][i] = rows[bit];
  }
  for (std::size_t base = 0; base < values; base += 8) {
    const auto unless = [&](unsigned bit) { return (base >> bit & 1U) != 0 ? V{} : ~V{}; };
    const V flip[3] = {unless(3), unless(4), unless(5)};
    V totals[8] = {};
    for (std::size_t i = 0; i < vectors; ++i) {
      const V group =
          (planes[3][i] ^ flip[0]) & (planes[4][i] ^ flip[1]) & (planes[5][i] ^ flip[2]);
      const V bit0 = planes[0][i];
      const V bit1 = planes[1][i];
      const V bit2 = planes[2][i];
      // Total j counts the digits in which all bits of j are set, which needs no negations. The
      // subtractions below turn these totals into exact counts.
      const V members[8] = {
          group,        group & bit0,        group & bit1,        group & bit1 & bit0,
          group & bit2, group & bit2 & bit0, group & bit2 & bit1, group & bit2 & bit1 & bit0};
#pragma GCC unroll 8
      for (int j = 0; j < 8; ++j) totals[j] += Isa::count_bits(members[j]);
    }
#pragma GCC unroll 3
    for (unsigned bit = 1; bit < 8; bit *= 2) {
#pragma GCC unroll 8
      for (unsigned j = 0; j < 8; ++j) {
        if ((j & bit) == 0) totals[j] -= totals[j | bit];
      }
    }
    // Four totals are packed into one word, so that fewer sums across lanes are needed.
    static_assert(tally_size <= 0xffff);
#pragma GCC unroll 2
    for (std::size_t j = 0; j < 8; j += 4) {
      const V packed = totals[j] | totals[j + 1] << 16 | totals[j + 2] << 32 | totals[j + 3] << 48;
      const auto word = fold<std::uint64_t>(packed, [](auto a, auto b) { return a + b; });
      for (std::size_t k = 0; k < 4; ++k) counts[base + j + k] += word >> (16 * k) & 0xffffU;
    }
  }
}

template <typename Isa>
void tally(const std::uint8_t* digits, std::size_t count, [[maybe_unused]] std::size_t values,
           std::int64_t* counts) {
  std::size_t done = 0;
  if constexpr (Isa::has_masks) {
    const std::size_t vectors = count / (8 * Isa::bytes);
    if (vectors > 0) tally_by_planes<Isa>(digits, vectors, values, counts);
    done = vectors * 8 * Isa::bytes;
  }
  if (done < count) tally_by_tables<Isa>(digits + done, count - done, counts);
}

/// Reads `vectors` vectors from element `first` on.
template <typename Isa, typename Read, std::size_t vectors>
[[gnu::always_inline]] inline void read_group(const void* data, std::size_t first,
                                              typename Read::V (&group)[vectors]) {
  constexpr std::size_t stored = sizeof(typename Read::Stored);
  constexpr std::size_t vector_bytes = Isa::bytes / sizeof(typename Read::Real) * stored;
  const char* at = static_cast<const char*>(data) + first * stored;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < vectors; i += 2)
    Read::pair(at + i * vector_bytes, group[i], group[i + 1]);
}

template <typename Isa, typename Read, typename T = typename Read::Real>
void bins(const void* __restrict data, std::size_t count, T scale, T first,
          std::uint8_t* __restrict out) {
  std::size_t i = 0;
  if constexpr (sizeof(T) == 4) {
    for (; i + Isa::bytes <= count; i += Isa::bytes) {
      typename Read::V group[4];
      read_group<Isa, Read>(data, i, group);
      const auto bin = [&](int j) { return Isa::bins(group[j], scale, first); };
      store(out + i, 0, Isa::pack(bin(0), bin(1), bin(2), bin(3)));
    }
  }
  if constexpr (std::is_same_v<T, typename Read::Stored>) {
    for (; i < count; ++i)
      out[i] = static_cast<std::uint8_t>(bin_of(load<T>(data, i), scale, first));
  }
}

template <typename Isa, typename Word>
void digits(const Word* __restrict words, std::size_t count, Word low, unsigned shift,
            std::uint8_t* __restrict out) {
  for (std::size_t i = 0; i < count; ++i) {
    out[i] = static_cast<std::uint8_t>((words[i] - low) >> shift);
  }
}

template <typename Isa, typename Read, typename Word = WordOf<typename Read::Real>>
std::size_t keep(const void* data, std::size_t count, Word mask, Word low, Word high, void* out) {
  std::size_t kept = 0;
  std::size_t i = 0;
  if constexpr (Isa::has_masks && sizeof(Word) == 4) {
    // The loads are grouped, because a load may have to wait for the address of each earlier store.
    constexpr std::size_t group_size = 8 * Isa::bytes / sizeof(Word);
    static_assert(half_multiple % group_size == 0);
    for (; i + group_size <= count; i += group_size) {
      typename Read::V group[8];
      read_group<Isa, Read>(data, i, group);
#pragma GCC unroll 8
      for (const auto& values : group) {
        const auto words = __builtin_bit_cast(typename Isa::Words, values);
        kept += Isa::compress(words, (words & mask) - low, high - low,
                              static_cast<char*>(out) + kept * sizeof(Word));
      }
    }
  }
  if constexpr (sizeof(Word) == sizeof(typename Read::Stored)) {
    for (; i < count; ++i) {
      const auto word = load<Word>(data, i);
      store(out, kept, word);
      kept += (word & mask) - low <= high - low ? 1 : 0;
    }
  }
  return kept;
}

template <typename Isa, typename T>
T powers(const void* data, std::size_t count, Standardizer<T> standardizer, Powers<double>& sums) {
  using V = Vector<T, Isa::bytes>;
  constexpr std::size_t lanes = Isa::bytes / sizeof(T);
  constexpr auto infinity = static_cast<T>(HUGE_VAL);
  Powers<V> own{};
  V largest{};
  for (std::size_t first = 0; first < count; first += lanes) {
    V x = V{} + infinity;
    if (first + lanes <= count) {
      x = load<V>(data, first / lanes);
    } else {
      for (std::size_t i = first; i < count; ++i) x[i - first] = load<T>(data, i);
    }
    const V magnitude = Isa::abs(x);
    add_powers<V>(own, magnitude < infinity ? x * standardizer.scale - standardizer.shift : V{});
    largest = Isa::max(largest, magnitude < infinity ? magnitude : V{});
  }
  for (int i = 0; i < 4; ++i)
    sums.of[i] += fold<T>(own.of[i], [](auto a, auto b) { return a + b; });
  return fold<T>(largest, [](auto a, auto b) { return a > b ? a : b; });
}

template <typename Isa, typename T>
void add_signed(const void* data, std::size_t count, const T* signs, T* sums) {
  using V = Vector<T, Isa::bytes>;
  constexpr std::size_t lanes = Isa::bytes / sizeof(T);
  constexpr auto infinity = static_cast<T>(HUGE_VAL);
  std::size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    __builtin_prefetch(static_cast<const char*>(data) + i * sizeof(T) + 4096);
    const auto x = load<V>(data, i / lanes);
    store(sums + i, 0, load<V>(sums + i) + load<V>(signs + i) * (Isa::abs(x) < infinity ? x : V{}));
  }
  for (; i < count; ++i) {
    if (const T x = load<T>(data, i); x > -infinity && x < infinity) sums[i] += signs[i] * x;
  }
}

template <typename Isa, typename Word>
void exponents(const void* __restrict data, std::size_t count, int top, unsigned last,
               std::uint8_t* __restrict out) {
  for (std::size_t i = 0; i < count; ++i) {
    const auto below = static_cast<unsigned>(top - exponent_bin(load<Word>(data, i)));
    out[i] = static_cast<std::uint8_t>(lesser(below, last));
  }
}

template <typename Isa, typename Read, typename T = typename Read::Real>
constexpr Loops<T> make_loops() noexcept {
  if constexpr (Isa::has_masks || std::is_same_v<T, typename Read::Stored>) {
    return {sums<Isa, Read>, bins<Isa, Read>,           keep<Isa, Read>,   digits<Isa, WordOf<T>>,
            powers<Isa, T>,  exponents<Isa, WordOf<T>>, add_signed<Isa, T>};
  } else {
    return {};
  }
}

template <typename Isa>
constexpr Kernels make_kernels(const char* name) noexcept {
  return {name,
          make_loops<Isa, ReadReal<Isa, float>>(),
          make_loops<Isa, ReadReal<Isa, double>>(),
          make_loops<Isa, ReadHalf<Isa, DType::float16>>(),
          make_loops<Isa, ReadHalf<Isa, DType::bfloat16>>(),
          widen_float16<Isa>,
          widen_bfloat16<Isa>,
          tally<Isa>};
}

}  // namespace tensortap::detail::cpu
