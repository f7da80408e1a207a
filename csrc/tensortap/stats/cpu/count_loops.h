#pragma once

// The loops that turn elements into digits, and the table of all loops.
// See Note [One copy for each instruction set].

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "tensortap/stats/cpu/kernels.h"
#include "tensortap/stats/cpu/sum_loops.h"
#include "tensortap/stats/cpu/tally_loops.h"
#include "tensortap/stats/grid.h"

namespace tensortap::detail::cpu {

/// Reads `vectors` vectors from element `first` on.
template <typename Isa, typename Read, std::size_t vectors>
[[gnu::always_inline]] inline void read_group(const void* data, std::size_t first,
                                              typename Read::V (&group)[vectors]) {
  constexpr std::size_t stored = sizeof(typename Read::Stored);
  constexpr std::size_t vector_bytes = Isa::bytes / sizeof(typename Read::Real) * stored;
  const char* at = static_cast<const char*>(data) + first * stored;
#pragma GCC unroll 8
  for (std::size_t line = 0; line < vectors * vector_bytes; line += 64) read_ahead(at, line);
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
    // Loads come in groups, because a load may wait for the address of each store before it.
    constexpr std::size_t group_size = 8 * Isa::bytes / sizeof(Word);
    static_assert(half_step % group_size == 0);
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

template <typename Isa, typename Read, typename T = typename Read::Real>
constexpr Loops<T> make_loops() noexcept {
  if constexpr (Isa::has_masks || std::is_same_v<T, typename Read::Stored>) {
    return {sums<Isa, Read>, bins<Isa, Read>, keep<Isa, Read>, digits<Isa, WordOf<T>>};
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
