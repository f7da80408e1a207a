#pragma once

// The loops that count digits. See Note [One copy for each instruction set].

#include <cstddef>
#include <cstdint>

#include "tensortap/stats/cpu/kernels.h"
#include "tensortap/stats/cpu/vectors.h"

namespace tensortap::detail::cpu {

/// Four tables, so that a run of equal digits does not wait on one counter.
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

/// The digits that equal a value are an `and` of bit planes, so a population count tallies a whole
/// vector of them.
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
      // Total j counts the digits that have at least the bits of j, which takes no negations.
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
    // Four totals share a word, to save on sums across lanes.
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

}  // namespace tensortap::detail::cpu
