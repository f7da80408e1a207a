// GCC 12 warns of the undefined vectors inside its own intrinsics.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include "tensortap/stats/cpu/count_loops.h"

namespace tensortap::detail::cpu {
namespace {

struct Avx512 {
  static constexpr std::size_t bytes = 64;
  static constexpr bool has_masks = true;
  using Floats = Vector<float, bytes>;
  using Doubles = Vector<double, bytes>;
  using Words = Vector<std::uint32_t, bytes>;
  using Longs = Vector<std::uint64_t, bytes>;

  template <typename V>
  static __m512i raw(V v) {
    return __builtin_bit_cast(__m512i, v);
  }

  static Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
  static Doubles min(Doubles a, Doubles b) { return _mm512_min_pd(a, b); }
  static Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
  static Doubles max(Doubles a, Doubles b) { return _mm512_max_pd(a, b); }
  static Floats abs(Floats x) { return _mm512_abs_ps(x); }
  static Doubles abs(Doubles x) { return _mm512_abs_pd(x); }
  template <typename Counts, typename V>
  static Counts count_zero(Counts counts, V x) {
    return x == 0 ? counts + 1 : counts;
  }

  static Floats widen_float16(const char* data) { return _mm512_cvtph_ps(load<__m256i>(data)); }

  /// Stores the words whose offset is at most `most`, and returns their number.
  static std::size_t compress(Words words, Words offsets, std::uint32_t most, void* out) {
    const __mmask16 mask = _mm512_cmple_epu32_mask(raw(offsets), raw(Words{} + most));
    // Compressing straight to memory is very slow on Zen 4.
    store(out, 0, _mm512_mask_compress_epi32(raw(words), mask, raw(words)));
    return static_cast<std::size_t>(__builtin_popcount(mask));
  }

  static Longs count_bits(Longs v) {
    return __builtin_bit_cast(Longs, _mm512_popcnt_epi64(raw(v)));
  }

  static void bins(const void* data, std::size_t count, float scale, float first,
                   std::uint8_t* out) {
    const Floats scales = Floats{} + scale;
    const Floats offset = Floats{} - first;
    const auto bin = [&](std::size_t i) {
      read_ahead(data, i * bytes);
      // Rounding down never carries a value over an edge.
      const Floats y = _mm512_fmadd_round_ps(load<Floats>(data, i), scales, offset,
                                             _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
      return _mm512_cvttps_epi32(min(y, Floats{} + (grid_bins - 1)));
    };
    // The saturating packs raise what lies below the grid to bin 0.
    const std::size_t groups = count / bytes;
    for (std::size_t i = 0; i < groups; ++i) {
      store(out, i,
            _mm512_packus_epi16(_mm512_packs_epi32(bin(4 * i), bin(4 * i + 1)),
                                _mm512_packs_epi32(bin(4 * i + 2), bin(4 * i + 3))));
    }
    const std::size_t done = groups * bytes;
    cpu::bins<Avx512>(static_cast<const char*>(data) + done * sizeof(float), count - done, scale,
                      first, out + done);
  }
};

}  // namespace

constinit const Kernels avx512_kernels = make_kernels<Avx512>("avx512");

}  // namespace tensortap::detail::cpu
