#pragma once

// The arithmetic that the CPU kernels and the CUDA kernels share.
//
// Note [Shifted sums]
// For speed, a short block of elements is summed in its own precision. To keep the variance
// accurate, the sums are of `x - shift`, where the shift should be close to the block's mean. The
// sums themselves show whether the shift was close enough, and whether anything overflowed or was
// not finite. Only a block that fails this test is summed again. The blocks are then merged in
// double precision.

#include <cmath>
#include <cstdint>

#include "tensortap/stats/summary.h"

// Marks a function that both the CPU kernels and the CUDA kernels call. For why it is always
// inlined, see Note [One copy for each instruction set].
#ifdef __CUDACC__
#define TENSORTAP_SHARED __host__ __device__ __forceinline__
#else
#define TENSORTAP_SHARED [[gnu::always_inline]] inline
#endif

namespace tensortap::detail {

template <typename T>
TENSORTAP_SHARED T lesser(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
TENSORTAP_SHARED T greater(T a, T b) {
  return a > b ? a : b;
}

/// The sums of one block. `V` is a number or a vector of them.
template <typename V, typename Count>
struct Sums {
  V min;
  V max;
  V l1;
  V shifted;
  V squares;
  Count zeros;
};

/// The operations that `accumulate` needs, for plain numbers.
struct ScalarOps {
  template <typename T>
  TENSORTAP_SHARED static T min(T a, T b) {
    return lesser(a, b);
  }
  template <typename T>
  TENSORTAP_SHARED static T max(T a, T b) {
    return greater(a, b);
  }
  TENSORTAP_SHARED static float abs(float x) { return ::fabsf(x); }
  TENSORTAP_SHARED static double abs(double x) { return ::fabs(x); }
  template <typename T>
  TENSORTAP_SHARED static int count_zero(int count, T x) {
    return count + (x == 0 ? 1 : 0);
  }
};

template <typename Ops, typename V, typename Count>
TENSORTAP_SHARED void accumulate(Sums<V, Count>& sums, V x, V shift) {
  const V deviation = x - shift;
  sums.min = Ops::min(sums.min, x);
  sums.max = Ops::max(sums.max, x);
  sums.l1 += Ops::abs(x);
  sums.shifted += deviation;
  sums.squares += deviation * deviation;
  sums.zeros = Ops::count_zero(sums.zeros, x);
}

/// Whether the `sums` of `count` elements are accurate. See Note [Shifted sums].
template <typename T, typename Count>
TENSORTAP_SHARED bool is_accurate(const Sums<T, Count>& sums, int count, T shift) {
  constexpr bool single = sizeof(T) == 4;
  constexpr T large = static_cast<T>(single ? 0x1p110 : 0x1p400);
  constexpr T small = static_cast<T>(single ? 0x1p-100 : 0x1p-400);
  if (!(sums.l1 <= large)) return false;
  if (sums.min == sums.max) return single || sums.l1 == 0 || sums.l1 >= small;
  const auto n = static_cast<T>(count);
  return sums.squares >= small && sums.squares <= large &&
         sums.shifted * sums.shifted <= static_cast<T>(0.875) * n * sums.squares &&
         n * ScalarOps::abs(shift) <= 2 * sums.l1;
}

/// A Summary in a form that is cheap to merge.
struct Moments {
  std::int64_t finite = 0;
  std::int64_t nans = 0;
  std::int64_t infs = 0;
  std::int64_t zeros = 0;
  double min = HUGE_VAL;
  double max = -HUGE_VAL;
  // These three describe x / 2^exponent, so that the squares of any float64 stay in range.
  double sum = 0;
  double l1 = 0;
  double m2 = 0;  ///< The sum of the squared deviations from the mean.
  int exponent = 0;
};

TENSORTAP_SHARED Moments moments_of_zeros(std::int64_t count) {
  return count == 0 ? Moments{} : Moments{count, 0, 0, count, 0, 0};
}

template <typename T>
TENSORTAP_SHARED Moments to_moments(const Sums<T, int>& sums, int count, T shift) {
  const double n = count;
  const double shifted = sums.shifted;
  Moments out{count, 0, 0, sums.zeros, sums.min, sums.max};
  if (sums.min == sums.max) {
    out.sum = n * out.min;
    out.l1 = ::fabs(out.sum);
  } else {
    out.sum = n * shift + shifted;
    out.l1 = sums.l1;
    out.m2 = greater(0.0, sums.squares - shifted * shifted / n);
  }
  return out;
}

TENSORTAP_SHARED void set_exponent(Moments& moments, int exponent) {
  const int by = moments.exponent - exponent;
  moments.sum = ::ldexp(moments.sum, by);
  moments.l1 = ::ldexp(moments.l1, by);
  moments.m2 = ::ldexp(moments.m2, 2 * by);
  moments.exponent = exponent;
}

/// Adds the elements of `b` to `a`, by Chan's pairwise update of the variance.
TENSORTAP_SHARED void merge_into(Moments& a, Moments b) {
  if (a.exponent != b.exponent) {
    const bool keep = b.l1 == 0 || (a.l1 != 0 && a.exponent > b.exponent);
    if (keep) {
      set_exponent(b, a.exponent);
    } else {
      set_exponent(a, b.exponent);
    }
  }
  if (a.finite != 0 && b.finite != 0) {
    const auto na = static_cast<double>(a.finite);
    const auto nb = static_cast<double>(b.finite);
    const double gap = b.sum * na - a.sum * nb;
    a.m2 += gap * gap / (na * nb * (na + nb));
  }
  a.finite += b.finite;
  a.nans += b.nans;
  a.infs += b.infs;
  a.zeros += b.zeros;
  a.min = lesser(a.min, b.min);
  a.max = greater(a.max, b.max);
  a.sum += b.sum;
  a.l1 += b.l1;
  a.m2 += b.m2;
}

Summary summary_of(const Moments& moments);

/// Brings elements near a mean of 0 and a deviation of 1, so that their fourth powers stay in
/// range. The scale is a power of two, which adds no rounding error.
template <typename T>
struct Standardizer {
  T scale;
  T shift;
};

template <typename T>
TENSORTAP_SHARED Standardizer<T> standardizer_for(double mean, double deviation) {
  constexpr int limit = sizeof(T) == 4 ? 126 : 1022;
  const int exponent = deviation > 0 ? lesser(greater(::ilogb(deviation), -limit), int{limit}) : 0;
  const double scale = ::ldexp(1.0, -exponent);
  return {static_cast<T>(scale), static_cast<T>(mean * scale)};
}

/// The sums of the first four powers of standardized elements. `V` is a number or a vector of them.
template <typename V>
struct Powers {
  V of[4];
};

template <typename V>
TENSORTAP_SHARED void add_powers(Powers<V>& sums, V z) {
  const V square = z * z;
  sums.of[0] += z;
  sums.of[1] += square;
  sums.of[2] += square * z;
  sums.of[3] += square * square;
}

/// The reduction `exponents` has a count for each value of a float32's exponent field.
constexpr int exponent_bins = 256;

/// Returns the bin of a float's bits, or a number above all bins for a double's NaN or Inf.
TENSORTAP_SHARED int exponent_bin(std::uint32_t bits) {
  return static_cast<int>(bits >> 23U & 255U);
}
TENSORTAP_SHARED int exponent_bin(std::uint64_t bits) {
  const auto field = static_cast<int>(bits >> 52U & 2047U);
  return field == 2047 ? field : lesser(greater(field - (1023 - 127), 0), exponent_bins - 1);
}

/// Where NumPy's default quantile lies among the sorted elements: `weight` of the way from the
/// element of rank `below` to the element of rank `above`.
struct QuantilePosition {
  std::int64_t below;
  std::int64_t above;
  double weight;
};

TENSORTAP_SHARED QuantilePosition quantile_position(double percent, std::int64_t count) {
  const double position = static_cast<double>(count - 1) * (percent / 100);
  const auto below = static_cast<std::int64_t>(position);
  const double weight = position - static_cast<double>(below);
  return {below, weight > 0 ? below + 1 : below, weight};
}

TENSORTAP_SHARED double interpolate(double below, double above, double weight) {
  const double gap = above - below;
  if (gap == HUGE_VAL) return below * (1 - weight) + above * weight;
  return weight < 0.5 ? below + gap * weight : above - gap * (1 - weight);
}

}  // namespace tensortap::detail
