#pragma once

// Divides the elements of each job among the threads of a launch.
//
// Note [Kernels as templates]
// A kernel is a struct with a type `Shared` for its shared memory, and a function `run` for its
// body. It reaches the hardware only through its template parameter `Block`, which kernels.cu
// defines for a GPU. So the tests can define another Block, and run the same source on the CPU.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tensortap/stats/cuda/launch.h"

#ifdef __CUDACC__
#define TENSORTAP_DEVICE __device__ __forceinline__
#define TENSORTAP_UNROLL _Pragma("unroll")
#define TENSORTAP_KEEP_LOOP _Pragma("unroll 1")
#else
#define TENSORTAP_DEVICE inline
#define TENSORTAP_UNROLL
#define TENSORTAP_KEEP_LOOP
#endif

namespace tensortap::detail::cuda {

template <typename To, typename From>
TENSORTAP_DEVICE To from_bits(From bits) {
  To value;
  memcpy(&value, &bits, sizeof(To));
  return value;
}

/// Describes the bits of one dtype, and converts them to float or double.
template <DType dtype>
struct Format {
  static constexpr bool wide = dtype == DType::float64;
  static constexpr bool is_float8 = dtype >= DType::float8_e4m3fn;
  /// These have no -0, and use its bits for NaN.
  static constexpr bool is_fnuz =
      dtype == DType::float8_e4m3fnuz || dtype == DType::float8_e5m2fnuz;
  static constexpr bool is_signed = dtype != DType::float8_e8m0fnu;

  using Real = std::conditional_t<wide, double, float>;
  using Narrow = std::conditional_t<is_float8, std::uint8_t, std::uint16_t>;
  using Bits =
      std::conditional_t<wide, std::uint64_t,
                         std::conditional_t<dtype == DType::float32, std::uint32_t, Narrow>>;
  static constexpr unsigned width = 8 * sizeof(Bits);
  static constexpr Bits sign = Bits{1} << (width - 1);
  static constexpr Bits magnitude = sign - 1;
  static constexpr Bits nan = is_fnuz ? sign : static_cast<Bits>(sign | magnitude);
  /// A thread takes this many elements at once, in loads of 16 bytes.
  static constexpr int tile_size = wide ? 16 : 32;
  static constexpr int per_load = 16 / sizeof(Bits);

  TENSORTAP_DEVICE static Bits without_sign(Bits bits) {
    return !is_signed || (is_fnuz && bits == nan) ? bits : static_cast<Bits>(bits & magnitude);
  }

  template <typename Block>
  TENSORTAP_DEVICE static Real widen(Bits bits) {
    if constexpr (dtype == DType::float16) {
      return Block::widen_float16(bits);
    } else if constexpr (dtype == DType::bfloat16) {
      return from_bits<float>(std::uint32_t{bits} << 16U);
    } else if constexpr (dtype == DType::float8_e5m2) {
      return Block::widen_float16(static_cast<std::uint16_t>(bits << 8U));
    } else if constexpr (dtype == DType::float8_e8m0fnu) {
      // 2^-127 is a subnormal float32, and all ones is NaN. Both have the top bit of the fraction.
      const std::uint32_t fraction = bits == 0 || bits == nan ? 0x400000U : 0U;
      return from_bits<float>(std::uint32_t{bits} << 23U | fraction);
    } else if constexpr (is_float8) {
      // The bits move into a float32's fields, and a multiplication corrects the exponent's bias.
      constexpr unsigned places = dtype == DType::float8_e5m2fnuz ? 21 : 20;
      constexpr float bias = dtype == DType::float8_e5m2fnuz ? 0x1p111F
                             : is_fnuz                       ? 0x1p119F
                                                             : 0x1p120F;
      const std::uint32_t all = bits;
      const bool is_nan = is_fnuz ? all == nan : (all & magnitude) == magnitude;
      const std::uint32_t moved = (all & sign) << 24U | (all & magnitude) << places;
      return from_bits<float>(is_nan ? 0x7fc00000U : moved) * bias;
    } else {
      return from_bits<Real>(bits);
    }
  }
};

/// The elements that one thread loads at once. Positions outside the tensor hold NaN, and `padding`
/// counts them.
template <typename F>
struct Tile {
  using Word = std::conditional_t<F::wide, std::uint64_t, std::uint32_t>;
  static constexpr int loads = F::tile_size / F::per_load;
  static constexpr int per_word = 8 * sizeof(Word) / F::width;
  struct alignas(16) Words {
    Word words[16 / sizeof(Word)];
  };

  TENSORTAP_DEVICE static typename F::Bits element_of(Word word, int i) {
    return static_cast<typename F::Bits>(word >> (i * F::width));
  }

  TENSORTAP_DEVICE typename F::Bits operator[](int i) const {
    return element_of(parts[i / F::per_load].words[i % F::per_load / per_word], i % per_word);
  }

  TENSORTAP_DEVICE void drop_signs() {
    TENSORTAP_UNROLL
    for (Words& part : parts) {
      TENSORTAP_UNROLL
      for (Word& word : part.words) {
        Word out = 0;
        TENSORTAP_UNROLL
        for (int i = 0; i < per_word; ++i) {
          out |= Word{F::without_sign(element_of(word, i))} << (i * F::width);
        }
        word = out;
      }
    }
  }

  /// Returns where element `i` lies in the job's memory.
  TENSORTAP_DEVICE std::int64_t offset_of(int i, int threads) const {
    return first + (i / F::per_load * threads * F::per_load + i % F::per_load);
  }

  Words parts[loads];
  int padding;
  std::int64_t first;
};

/// Returns how many elements the job starts after a 16-byte boundary.
template <typename F>
TENSORTAP_SHARED std::int64_t misalignment_of(const Job& job) {
  return static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(job.data) % 16 /
                                   sizeof(typename F::Bits));
}

/// Loads 16 bytes at `data[first]`, but reads only the elements in [begin, end).
template <typename F>
TENSORTAP_DEVICE typename Tile<F>::Words load_partial(const typename F::Bits* data, int first,
                                                      int begin, int end, int& padding) {
  // Only the ends of a tensor come here, so the loop is not unrolled. That saves registers.
  alignas(16) typename F::Bits elements[F::per_load];
  TENSORTAP_KEEP_LOOP
  for (int i = 0; i < F::per_load; ++i) {
    const bool inside = first + i >= begin && first + i < end;
    elements[i] = inside ? data[first + i] : F::nan;
    padding += inside ? 0 : 1;
  }
  typename Tile<F>::Words out;
  memcpy(&out, elements, sizeof(out));
  return out;
}

/// Calls visit(tile) for this thread's tiles of a job. Neighbouring threads load neighbouring
/// bytes.
template <typename F, typename Block, typename Arguments, typename Visit>
TENSORTAP_DEVICE void for_each_tile(const Block& block, const Arguments& launch, int job_index,
                                    const Visit& visit) {
  using Words = typename Tile<F>::Words;
  constexpr int row = Block::threads * F::per_load;
  constexpr int span = row * Tile<F>::loads;
  const Job& job = launch.jobs[job_index];
  const int first_block = launch.first_blocks[job_index];
  const int step = (launch.first_blocks[job_index + 1] - first_block) * span;
  const auto* data = static_cast<const typename F::Bits*>(job.data);

  std::int64_t first = (block.index() - first_block) * span + block.thread() * F::per_load;
  for (first -= misalignment_of<F>(job); first < job.count; first += step) {
    Tile<F> tile;
    tile.padding = 0;
    tile.first = first;
    if (first >= 0 && first + span - row + F::per_load <= job.count) {
      TENSORTAP_UNROLL
      for (int i = 0; i < Tile<F>::loads; ++i) {
        tile.parts[i] = *reinterpret_cast<const Words*>(data + first + i * row);
      }
    } else {
      const auto begin = static_cast<int>(greater<std::int64_t>(-first, 0));
      const auto end = static_cast<int>(lesser<std::int64_t>(job.count - first, span));
      TENSORTAP_UNROLL
      for (int i = 0; i < Tile<F>::loads; ++i) {
        tile.parts[i] = load_partial<F>(data + first, i * row, begin, end, tile.padding);
      }
    }
    if (launch.absolute) tile.drop_signs();
    visit(tile);
  }
}

}  // namespace tensortap::detail::cuda
