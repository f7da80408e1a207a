// The kernels for any processor. The compiler turns its generic 16-byte vectors into SSE2, NEON or
// scalar code.

#include "tensortap/stats/cpu/loops.h"

namespace tensortap::detail::cpu {
namespace {

struct Portable : VectorTypes<16>, ScalarOps {
  static constexpr bool has_masks = false;

  static Floats abs(Floats x) {
    return __builtin_bit_cast(Floats, __builtin_bit_cast(Words, x) & 0x7fffffff);
  }
  static Doubles abs(Doubles x) {
    return __builtin_bit_cast(Doubles, __builtin_bit_cast(Longs, x) << 1 >> 1);
  }
  template <typename Counts, typename V>
  static Counts count_zero(Counts counts, V x) {
    return counts - __builtin_bit_cast(Counts, x == 0);
  }

  static Floats widen_float16(const char* data) {
    const auto half = __builtin_convertvector(load<Vector<std::uint16_t, bytes / 2>>(data), Words);
    const Words magnitude = half & 0x7fff;
    const Words normal = (magnitude << 13) +
                         (magnitude >= 0x7c00 ? Words{} + (224U << 23U) : Words{} + (112U << 23U));
    const Floats subnormal =
        __builtin_convertvector(__builtin_bit_cast(Ints, magnitude), Floats) * 0x1p-24F;
    const Words widened = magnitude < 0x400 ? __builtin_bit_cast(Words, subnormal) : normal;
    return __builtin_bit_cast(Floats, widened | (half & 0x8000) << 16);
  }

  /// The vector form of `bin_of`.
  static Ints bins(Floats x, float scale, float first) {
    Floats y = x * scale;
    y += x < 0 ? Floats{} - 0x1p-126F : Floats{};  // The product may have underflowed.
    y = min(max(y, Floats{} + first), Floats{} + (first + (grid_bins - 1)));
    const Ints bin = __builtin_convertvector(y - first, Ints);
    return bin + (__builtin_convertvector(bin, Floats) + first > y);
  }

  static Ints pack(Ints a, Ints b, Ints c, Ints d) { return a | b << 8 | c << 16 | d << 24; }
};

}  // namespace

constinit const Kernels portable_kernels = make_kernels<Portable>("portable");

}  // namespace tensortap::detail::cpu
