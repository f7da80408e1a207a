#pragma once

// The statistics pass, for any vector width. See Note [One copy for each instruction set].

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tensortap/stats/cpu/kernels.h"
#include "tensortap/stats/cpu/vectors.h"
#include "tensortap/stats/dtype.h"
#include "tensortap/stats/moments.h"

namespace tensortap::detail::cpu {

// How the elements of each dtype become pairs of vectors. The order of the lanes is free.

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
[[gnu::always_inline]] inline Sums<T, int> sums_about(const void* data, std::size_t count,
                                                      T shift) {
  using V = typename Read::V;
  using Counts = Vector<std::make_signed_t<WordOf<T>>, Isa::bytes>;
  constexpr std::size_t pair_size = 2 * Isa::bytes / sizeof(T);
  constexpr std::size_t pair_bytes = pair_size * sizeof(typename Read::Stored);
  // A lane adds at most this many values in a row, which bounds its rounding error.
  constexpr std::size_t strip = 128;
  constexpr auto infinity = static_cast<T>(HUGE_VAL);

  // Zeros among 16-bit floats are counted before they are widened, twice as many at once.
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
      for (std::size_t line = 0; line < pair_bytes; line += 64) read_ahead(at, line);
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
  // Most tensors need no shift, and the adders are what limits the loop.
  return shift == 0 ? sums_about<Isa, Read>(data, count, T{0})
                    : sums_about<Isa, Read>(data, count, shift);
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

}  // namespace tensortap::detail::cpu
