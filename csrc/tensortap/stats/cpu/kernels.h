#pragma once

// The inner loops of the CPU passes, with one table of them for each instruction set. Their inputs
// may have any alignment.

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "tensortap/stats/arithmetic.h"

namespace tensortap::detail::cpu {

/// The most elements that `sums` takes at once.
constexpr std::size_t block_size = 4096;
/// The output of `keep` needs room for this many elements beyond the ones that it keeps.
constexpr std::size_t keep_slack = 16;
/// The loops for 16-bit floats take only multiples of this many elements.
constexpr std::size_t half_multiple = 128;
/// A digit is a number below this, stored in one byte: a histogram bin, or six bits of a float.
constexpr std::size_t digit_values = 64;
/// The most digits that `tally` takes at once.
constexpr std::size_t tally_size = 4 * block_size;

/// The unsigned integer that holds the bits of a float or a double.
template <typename T>
using WordOf = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

/// Loops that read the elements of one dtype as `T`, which is float or double.
template <typename T>
struct Loops {
  using Word = WordOf<T>;
  /// Sums one block. See Note [Shifted sums].
  Sums<T, int> (*sums)(const void* data, std::size_t count, T shift);
  /// Writes the `bin_of` of each element, in any order. The elements must be finite.
  void (*bins)(const void* data, std::size_t count, T scale, T first, std::uint8_t* out);
  /// Copies the elements whose bits under `mask` lie in [low, high], and returns how many there
  /// are. It writes them as `T`, in any order. `out` may be `data` if the input is stored as `T`.
  std::size_t (*keep)(const void* data, std::size_t count, Word mask, Word low, Word high,
                      void* out);
  /// Writes the digit (word - low) >> shift of each word.
  void (*digits)(const Word* words, std::size_t count, Word low, unsigned shift, std::uint8_t* out);

  // These three always read values of `T`, and leave out NaN and Inf.

  /// Adds the powers of the standardized elements to `sums`, and returns the largest magnitude.
  T (*powers)(const void* data, std::size_t count, Standardizer<T> standardizer,
              Powers<double>& sums);
  /// Writes how far each element's `exponent_bin` lies below `top`. For a bin above `top`, or one
  /// further below than `last`, it writes `last`.
  void (*exponents)(const void* data, std::size_t count, int top, unsigned last, std::uint8_t* out);
  /// Adds each element times its sign to its sum.
  void (*add_signed)(const void* data, std::size_t count, const T* signs, T* sums);
};

/// All loops for one instruction set.
struct Kernels {
  const char* name;
  Loops<float> float32;
  Loops<double> float64;
  // In the portable table, the functions of these two are null.
  Loops<float> float16;
  Loops<float> bfloat16;
  void (*widen_float16)(const void* data, std::size_t count, float* out);
  void (*widen_bfloat16)(const void* data, std::size_t count, float* out);
  /// Adds to `counts` how often each digit occurs. All digits must be below `values`.
  void (*tally)(const std::uint8_t* digits, std::size_t count, std::size_t values,
                std::int64_t* counts);
};

extern const Kernels portable_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;

/// Returns the tables that this processor can run, fastest first.
std::span<const Kernels* const> supported_kernels();

/// Returns the fastest table, unless a test or a benchmark chose another with `use_kernels`.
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
