#pragma once

// The inner loops, in one table for each instruction set. Inputs may have any alignment.

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "tensortap/stats/arithmetic.h"

namespace tensortap::detail::cpu {

/// The most elements that `sums` takes at once.
constexpr std::size_t block_size = 4096;
/// The room that `keep` needs after the elements that it keeps.
constexpr std::size_t keep_slack = 16;
constexpr std::size_t half_step = 128;
/// The values of a digit, and the most digits that `tally` takes at once.
constexpr std::size_t digit_values = 64;
constexpr std::size_t tally_size = 4 * block_size;

/// The bits of a float or a double.
template <typename T>
using WordOf = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

/// Loops that read the elements of one dtype as `T`, which is float or double.
template <typename T>
struct Loops {
  using Word = WordOf<T>;
  Sums<T, int> (*sums)(const void* data, std::size_t count, T shift);
  /// Writes the `bin_of` of finite elements, in any order.
  void (*bins)(const void* data, std::size_t count, T scale, T first, std::uint8_t* out);
  /// Copies, as `T` and in any order, the elements whose bits under `mask` lie in [low, high].
  /// `out` may be `data` if that holds `T`.
  std::size_t (*keep)(const void* data, std::size_t count, Word mask, Word low, Word high,
                      void* out);
  /// Writes (word - low) >> shift.
  void (*digits)(const Word* words, std::size_t count, Word low, unsigned shift, std::uint8_t* out);
};

struct Kernels {
  const char* name;
  Loops<float> float32;
  Loops<double> float64;
  // These two take only multiples of `half_step` elements, and are null in the portable table.
  Loops<float> float16;
  Loops<float> bfloat16;
  void (*widen_float16)(const void* data, std::size_t count, float* out);
  void (*widen_bfloat16)(const void* data, std::size_t count, float* out);
  /// Adds to `counts` how often each value occurs. All digits are below `values`.
  void (*tally)(const std::uint8_t* digits, std::size_t count, std::size_t values,
                std::int64_t* counts);
};

extern const Kernels portable_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;

/// The tables that this processor can run, fastest first.
std::span<const Kernels* const> supported_kernels();

/// The table in use: the fastest, unless a test or a benchmark chose another.
const Kernels& kernels();
void use_kernels(const Kernels& table);

template <typename T>
const Loops<T>& loops_for() {
  if constexpr (std::is_same_v<T, float>) {
    return kernels().float32;
  } else {
    return kernels().float64;
  }
}

}  // namespace tensortap::detail::cpu
