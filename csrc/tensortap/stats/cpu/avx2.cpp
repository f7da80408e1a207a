#include <immintrin.h>

#include "tensortap/stats/cpu/loops.h"

namespace tensortap::detail::cpu {
namespace {

/// For each mask of eight lanes, the indices of the lanes that are set, one index in each byte.
struct Compressions {
  constexpr Compressions() {
    for (unsigned mask = 0; mask < 256; ++mask) {
      for (unsigned lane = 8; lane-- > 0;) {
        if ((mask >> lane & 1U) != 0) lanes[mask] = lanes[mask] << 8U | lane;
      }
    }
  }
  std::uint64_t lanes[256] = {};
};
constexpr Compressions compressions;

struct Avx2 : VectorTypes<32> {
  static constexpr bool has_masks = true;

  template <typename V>
  static __m256i raw(V v) {
    return __builtin_bit_cast(__m256i, v);
  }

  static Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
  static Doubles min(Doubles a, Doubles b) { return _mm256_min_pd(a, b); }
  static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static Doubles max(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
  static Floats abs(Floats x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0F), x); }
  static Doubles abs(Doubles x) { return _mm256_andnot_pd(_mm256_set1_pd(-0.0), x); }
  template <typename Counts, typename V>
  static Counts count_zero(Counts counts, V x) {
    return counts - __builtin_bit_cast(Counts, x == 0);
  }

  static Floats widen_float16(const char* data) { return _mm256_cvtph_ps(load<__m128i>(data)); }

  /// Stores the words whose offset is at most `limit`, and returns how many it stored.
  static std::size_t compress(Words words, Words offsets, std::uint32_t limit, void* out) {
    const auto mask =
        static_cast<unsigned>(_mm256_movemask_ps(__builtin_bit_cast(__m256, offsets <= limit)));
    const __m128i lanes = _mm_cvtsi64_si128(static_cast<long long>(compressions.lanes[mask]));
    store(out, 0, _mm256_permutevar8x32_epi32(raw(words), _mm256_cvtepu8_epi32(lanes)));
    return static_cast<std::size_t>(__builtin_popcount(mask));
  }

  static Longs count_bits(Longs v) {
    constexpr std::uint64_t nibbles = 0x0f0f0f0f0f0f0f0f;
    const __m256i table =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
    const __m256i each = _mm256_add_epi8(_mm256_shuffle_epi8(table, raw(v & nibbles)),
                                         _mm256_shuffle_epi8(table, raw(v >> 4 & nibbles)));
    return __builtin_bit_cast(Longs, _mm256_sad_epu8(each, _mm256_setzero_si256()));
  }

  /// Like `bin_of`, but a value below the grid gets a negative bin, which `pack` turns into 0.
  static __m256i bins(Floats x, float scale, float first) {
    Floats y = x * scale;
    if (scale < 1)
      y += x < 0 ? Floats{} - 0x1p-126F : Floats{};  // The product may have underflowed.
    return _mm256_cvttps_epi32(min(_mm256_floor_ps(y) - first, Floats{} + (grid_bins - 1)));
  }

  /// Packs the bins into bytes, in any order. Negative numbers become 0.
  static __m256i pack(__m256i a, __m256i b, __m256i c, __m256i d) {
    return _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
  }
};

}  // namespace

constinit const Kernels avx2_kernels = make_kernels<Avx2>("avx2");

}  // namespace tensortap::detail::cpu
