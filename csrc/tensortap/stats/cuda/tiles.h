#pragma once

// How the threads of a launch share out the elements of its jobs.
//
// Note [Kernels as templates]
// A kernel is a struct with its shared memory, `Shared`, and its body, `run`. All that it needs of
// the hardware comes from `Block`: threads, thread(), index(), sync(), add() and widen_float16().
// So a test can run the same source on CPU threads.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tensortap/stats/cuda/kernels.h"
#include "tensortap/stats/cuda/output.h"

#ifdef __CUDACC__
#define TENSORTAP_DEVICE __device__ __forceinline__
#define TENSORTAP_UNROLL _Pragma("unroll")
#else
#define TENSORTAP_DEVICE inline
#define TENSORTAP_UNROLL
#endif

namespace tensortap::detail::cuda {

constexpr unsigned digit_bits = 8;
constexpr int digit_values = 256;

/// The state of a radix selection of two adjacent ranks.
struct Selection {
  std::uint64_t prefixes[2];  ///< The digits that are known.
  std::int64_t ranks[2];      ///< Among the keys with that prefix.
  std::int64_t counts[2][digit_values];
};

/// The arguments of every kernel.
struct Launch {
  Job jobs[most_jobs];
  int first_blocks[most_jobs + 1];  ///< Job i has the blocks from entry i to entry i + 1.
  int job_count;
  std::byte* output;
  std::size_t output_stride;
  Moments* partials;      ///< One for each block.
  Selection* selections;  ///< One for each job.
  Resolution resolution;
  bool absolute;
  bool histogram;
  // Of the quantile and the digit in hand.
  int quantile;
  double percent;
  unsigned shift;

  template <typename T>
  TENSORTAP_DEVICE T& output_at(int job, std::size_t offset) const {
    return *reinterpret_cast<T*>(output + job * output_stride + offset);
  }

  TENSORTAP_DEVICE int job_of(int block) const {
    int job = 0;
    for (int step = most_jobs / 2; step > 0; step /= 2) {
      if (job + step < job_count && first_blocks[job + step] <= block) job += step;
    }
    return job;
  }
};
static_assert(sizeof(Launch) <= 4096, "CUDA limits the size of a kernel's arguments");

template <typename To, typename From>
TENSORTAP_DEVICE To from_bits(From bits) {
  To value;
  memcpy(&value, &bits, sizeof(To));
  return value;
}

/// The elements of one dtype.
template <DType dtype>
struct Format {
  static constexpr bool wide = dtype == DType::float64;
  using Real = std::conditional_t<wide, double, float>;
  using Bits =
      std::conditional_t<wide, std::uint64_t,
                         std::conditional_t<dtype == DType::float32, std::uint32_t, std::uint16_t>>;
  static constexpr unsigned width = 8 * sizeof(Bits);
  static constexpr Bits sign = Bits{1} << (width - 1);
  static constexpr Bits magnitude = sign - 1;  ///< As an element, a NaN.
  /// A thread takes this many elements at once, in loads of 16 bytes.
  static constexpr int tile_size = wide ? 16 : 32;
  static constexpr int per_load = 16 / sizeof(Bits);

  template <typename Block>
  TENSORTAP_DEVICE static Real widen(Bits bits) {
    if constexpr (dtype == DType::float16) {
      return Block::widen_float16(bits);
    } else if constexpr (dtype == DType::bfloat16) {
      return from_bits<float>(std::uint32_t{bits} << 16U);
    } else {
      return from_bits<Real>(bits);
    }
  }
};

/// A thread's elements. Places outside the tensor hold NaN.
template <typename F>
struct Tile {
  static constexpr int loads = F::tile_size / F::per_load;
  struct alignas(16) Words {
    std::conditional_t<F::wide, std::uint64_t, std::uint32_t> words[F::wide ? 2 : 4];
  };

  TENSORTAP_DEVICE typename F::Bits operator[](int i) const {
    if constexpr (F::width == 16) {
      return static_cast<std::uint16_t>(parts[i / 8].words[i % 8 / 2] >> (i % 2 == 0 ? 0U : 16U));
    } else {
      return parts[i / F::per_load].words[i % F::per_load];
    }
  }

  Words parts[loads];
  int padding;
};

/// The elements that lie between the 16-byte boundary before a job and its first.
template <typename F>
TENSORTAP_SHARED std::int64_t lead_of(const Job& job) {
  return static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(job.data) % 16 /
                                   sizeof(typename F::Bits));
}

/// The 16 bytes from element `first` on, which may reach outside the tensor.
template <typename F>
TENSORTAP_DEVICE typename Tile<F>::Words load_ragged(const Job& job, std::int64_t first,
                                                     int& padding) {
  using Bits = typename F::Bits;
  Bits elements[F::per_load];
  TENSORTAP_UNROLL
  for (int i = 0; i < F::per_load; ++i) {
    const bool inside = first + i >= 0 && first + i < job.count;
    elements[i] = inside ? static_cast<const Bits*>(job.data)[first + i] : Bits{F::magnitude};
    padding += inside ? 0 : 1;
  }
  typename Tile<F>::Words out;
  memcpy(&out, elements, sizeof(out));
  return out;
}

/// Calls visit(tile) for this thread's tiles of a job. Neighbouring threads load neighbouring
/// bytes.
template <typename F, typename Block, typename Visit>
TENSORTAP_DEVICE void for_each_tile(const Block& block, const Launch& launch, int job_index,
                                    const Visit& visit) {
  using Words = typename Tile<F>::Words;
  constexpr std::int64_t row = std::int64_t{Block::threads} * F::per_load;
  constexpr std::int64_t span = row * Tile<F>::loads;
  const Job& job = launch.jobs[job_index];
  const int first_block = launch.first_blocks[job_index];
  const std::int64_t step = (launch.first_blocks[job_index + 1] - first_block) * span;
  const auto* data = static_cast<const typename F::Bits*>(job.data);
  const std::uint64_t magnitudes =
      ~std::uint64_t{0} / (std::uint64_t{F::sign} + F::magnitude) * F::magnitude;
  const std::uint64_t mask = launch.absolute ? magnitudes : ~std::uint64_t{0};

  std::int64_t first = (block.index() - first_block) * span + block.thread() * F::per_load;
  for (first -= lead_of<F>(job); first < job.count; first += step) {
    Tile<F> tile;
    tile.padding = 0;
    if (first >= 0 && first + span - row + F::per_load <= job.count) {
      TENSORTAP_UNROLL
      for (int i = 0; i < Tile<F>::loads; ++i) {
        tile.parts[i] = *reinterpret_cast<const Words*>(data + first + i * row);
      }
    } else {
      TENSORTAP_UNROLL
      for (int i = 0; i < Tile<F>::loads; ++i) {
        tile.parts[i] = load_ragged<F>(job, first + i * row, tile.padding);
      }
    }
    TENSORTAP_UNROLL
    for (Words& part : tile.parts) {
      TENSORTAP_UNROLL
      for (auto& word : part.words) word &= mask;
    }
    visit(tile);
  }
}

}  // namespace tensortap::detail::cuda
