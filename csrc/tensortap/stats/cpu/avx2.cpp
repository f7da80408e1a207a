#include <immintrin.h>

#include "tensortap/stats/cpu/count_loops.h"

namespace tensortap::detail::cpu {
namespace {

/// For each mask of eight lanes, the numbers of its lanes, one in each byte.
struct Compressions {
  constexpr Compressions() {
    for (unsigned mask = 0; mask < 256; ++mask) {
      for (int lane = 7; lane >= 0; --lane) {
        if ((mask >> lane & 1) != 0) lanes[mask] = lanes[mask] << 8 | lane;
      }
    }
  }
  std::uint64_t lanes[256] = {};
};
constexpr Compressions compressions;

struct Avx2 {
  static constexpr std::size_t bytes = 32;
  static constexpr bool has_masks = true;
  using Floats = Vector<float, bytes>;
  using Doubles = Vector<double, bytes>;
  using Words = Vector<std::uint32_t, bytes>;
  using Longs = Vector<std::uint64_t, bytes>;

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

  /// Stores the words whose offset is at most `most`, and returns their number.
  static std::size_t compress(Words words, Words offsets, std::uint32_t most, void* out) {
    const auto mask =
        static_cast<unsigned>(_mm256_movemask_ps(__builtin_bit_cast(__m256, offsets <= most)));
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

  static void bins(const void* data, std::size_t count, float scale, float first,
                   std::uint8_t* out) {
    // A scale below 1 can make a product underflow, which only the general loop allows for.
    const std::size_t groups = scale < 1 ? 0 : count / bytes;
    const auto bin = [&](std::size_t i) {
      if (i % 2 == 0) read_ahead(data, i * bytes);
      const Floats whole = _mm256_floor_ps(load<Floats>(data, i) * scale);
      return _mm256_cvttps_epi32(min(whole - first, Floats{} + (grid_bins - 1)));
    };
    // The saturating packs raise what lies below the grid to bin 0.
    for (std::size_t i = 0; i < groups; ++i) {
      store(out, i,
            _mm256_packus_epi16(_mm256_packs_epi32(bin(4 * i), bin(4 * i + 1)),
                                _mm256_packs_epi32(bin(4 * i + 2), bin(4 * i + 3))));
    }
    const std::size_t done = groups * bytes;
    cpu::bins<Avx2>(static_cast<const char*>(data) + done * sizeof(float), count - done, scale,
                    first, out + done);
  }
};

}  // namespace

constinit const Kernels avx2_kernels = make_kernels<Avx2>("avx2");

}  // namespace tensortap::detail::cpu
