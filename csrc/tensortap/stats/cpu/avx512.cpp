// GCC 12 warns about the undefined vectors inside its own intrinsics.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include "tensortap/stats/cpu/loops.h"

namespace tensortap::detail::cpu {
namespace {

struct Avx512 : VectorTypes<64> {
  static constexpr bool has_masks = true;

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

  /// Stores the words whose offset is at most `limit`, and returns how many it stored.
  static std::size_t compress(Words words, Words offsets, std::uint32_t limit, void* out) {
    const __mmask16 mask = _mm512_cmple_epu32_mask(raw(offsets), raw(Words{} + limit));
    // Compressing straight to memory is very slow on Zen 4.
    store(out, 0, _mm512_mask_compress_epi32(raw(words), mask, raw(words)));
    return static_cast<std::size_t>(__builtin_popcount(mask));
  }

  static Longs count_bits(Longs v) {
    return __builtin_bit_cast(Longs, _mm512_popcnt_epi64(raw(v)));
  }

  /// Like `bin_of`, but a value below the grid gets a negative bin, which `pack` turns into 0.
  static __m512i bins(Floats x, float scale, float first) {
    // Rounding down never moves a value across an edge.
    const Floats y = _mm512_fmadd_round_ps(x, _mm512_set1_ps(scale), _mm512_set1_ps(-first),
                                           _MM_FROUND_TO_NEG_INF + _MM_FROUND_NO_EXC);
    return _mm512_cvttps_epi32(min(y, Floats{} + (grid_bins - 1)));
  }

  /// Packs the bins into bytes, in any order. Negative numbers become 0.
  static __m512i pack(__m512i a, __m512i b, __m512i c, __m512i d) {
    return _mm512_packus_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d));
  }
};

}  // namespace

constinit const Kernels avx512_kernels = make_kernels<Avx512>("avx512");

}  // namespace tensortap::detail::cpu
