#pragma once

// The statistics pass. Every merge has a fixed order, so the result is deterministic.
// See Note [Kernels as templates] and Note [Shifted sums].

#include "tensortap/stats/cuda/tiles.h"

namespace tensortap::detail::cuda {

/// A GPU has one instruction for each of these.
struct DeviceOps : ScalarOps {
  TENSORTAP_SHARED static float min(float a, float b) { return ::fminf(a, b); }
  TENSORTAP_SHARED static double min(double a, double b) { return ::fmin(a, b); }
  TENSORTAP_SHARED static float max(float a, float b) { return ::fmaxf(a, b); }
  TENSORTAP_SHARED static double max(double a, double b) { return ::fmax(a, b); }
};

template <typename T>
TENSORTAP_DEVICE Sums<T, int> empty_sums() {
  return {static_cast<T>(HUGE_VAL), static_cast<T>(-HUGE_VAL), 0, 0, 0, 0};
}

/// Sums a tile again, in double, without its NaN and Inf, and scaled into range.
template <typename F, typename Block>
TENSORTAP_DEVICE Moments mend_tile(const Tile<F>& tile) {
  using Real = typename F::Real;
  constexpr auto infinity = static_cast<Real>(HUGE_VAL);
  Sums<Real, int> plain = empty_sums<Real>();
  int finite = 0;
  int infs = 0;
  TENSORTAP_UNROLL
  for (int i = 0; i < F::tile_size; ++i) {
    const Real x = F::template widen<Block>(tile[i]);
    infs += DeviceOps::abs(x) == infinity ? 1 : 0;
    if (!(DeviceOps::abs(x) < infinity)) continue;
    ++finite;
    accumulate<DeviceOps>(plain, x, Real{0});
  }

  Moments out;
  if (finite > 0) {
    const double largest = greater(-plain.min, plain.max);
    const bool extreme = F::wide && largest != 0 && (largest < 0x1p-200 || largest > 0x1p200);
    const int exponent = extreme ? lesser(greater(::ilogb(largest), -1000), 1000) : 0;
    const double factor = extreme ? ::ldexp(1.0, -exponent) : 1;
    // So few values lose at most a few of a double's bits about any one of them.
    const double shift = plain.min * factor;
    Sums<double, int> sums = empty_sums<double>();
    TENSORTAP_UNROLL
    for (int i = 0; i < F::tile_size; ++i) {
      const Real x = F::template widen<Block>(tile[i]);
      if (DeviceOps::abs(x) < infinity) accumulate<DeviceOps>(sums, x * factor, shift);
    }
    out = settle(sums, finite, shift);
    out.zeros = plain.zeros;
    out.min = plain.min;
    out.max = plain.max;
    out.exponent = exponent;
  }
  out.infs = infs;
  out.nans = F::tile_size - finite - infs - tile.padding;
  return out;
}

/// A tile is in registers, so its own mean can be the shift.
template <typename F, typename Block>
TENSORTAP_DEVICE Moments sum_tile(const Tile<F>& tile) {
  using Real = typename F::Real;
  Real shift = 0;
  TENSORTAP_UNROLL
  for (int i = 0; i < F::tile_size; ++i) shift += F::template widen<Block>(tile[i]);
  shift *= Real{1} / F::tile_size;
  Sums<Real, int> sums = empty_sums<Real>();
  TENSORTAP_UNROLL
  for (int i = 0; i < F::tile_size; ++i) {
    accumulate<DeviceOps>(sums, F::template widen<Block>(tile[i]), shift);
  }
  return trusted(sums, F::tile_size, shift) ? settle(sums, F::tile_size, shift)
                                            : mend_tile<F, Block>(tile);
}

/// Shared memory cannot hold a type with a constructor.
template <typename Block>
struct MergeSpace {
  alignas(Moments) std::byte bytes[Block::threads / 2 * sizeof(Moments)];
};

/// Leaves the merge of all threads' `moments` in those of thread 0.
template <typename Block>
TENSORTAP_DEVICE void merge_threads(const Block& block, MergeSpace<Block>& space,
                                    Moments& moments) {
  auto* others = reinterpret_cast<Moments*>(space.bytes);
  const int thread = block.thread();
  for (int half = Block::threads / 2; half > 0; half /= 2) {
    if (thread >= half && thread < 2 * half) others[thread - half] = moments;
    block.sync();
    if (thread < half) merge_into(moments, others[thread]);
    block.sync();
  }
}

/// Reads the elements, and writes each block's Moments.
template <typename F, typename Block>
struct SumTiles {
  using Shared = MergeSpace<Block>;

  TENSORTAP_DEVICE static void run(const Block& block, Shared& shared, const Launch& launch) {
    Moments total;
    for_each_tile<F>(block, launch, launch.job_of(block.index()),
                     [&](const Tile<F>& tile) { merge_into(total, sum_tile<F, Block>(tile)); });
    merge_threads(block, shared, total);
    if (block.thread() == 0) launch.partials[block.index()] = total;
  }
};

/// One block for each job: merges its blocks' Moments, and lays out its empty histogram.
template <typename F, typename Block>
struct MergeBlocks {
  struct Shared {
    MergeSpace<Block> merge;
    double sample[sample_size];
  };

  TENSORTAP_DEVICE static double sampled(const Job& job, int i, bool absolute) {
    const std::int64_t position = sample_position(i, job.count);
    const std::int64_t within = position % (job.channels * job.pixels);
    const std::int64_t offset =
        position - within + within % job.pixels * job.channels + within / job.pixels;
    const double x =
        F::template widen<Block>(static_cast<const typename F::Bits*>(job.data)[offset]);
    return absolute ? ::fabs(x) : x;
  }

  TENSORTAP_DEVICE static void run(const Block& block, Shared& shared, const Launch& launch) {
    const int job = block.index();
    if (launch.histogram) {
      for (int i = block.thread(); i < sample_size; i += Block::threads) {
        shared.sample[i] = sampled(launch.jobs[job], i, launch.absolute);
        if (i < grid_bins) launch.output_at<Bins>(job, bins_offset).counts[i] = 0;
      }
    }
    Moments total;
    const int end = launch.first_blocks[job + 1];
    for (int i = launch.first_blocks[job] + block.thread(); i < end; i += Block::threads) {
      merge_into(total, launch.partials[i]);
    }
    merge_threads(block, shared.merge, total);
    if (block.thread() != 0) return;
    launch.output_at<Moments>(job, 0) = total;
    if (launch.histogram) {
      launch.output_at<Bins>(job, bins_offset).grid =
          total.finite > 0 ? choose_grid(shared.sample, total.min, total.max, launch.resolution)
                           : Grid{};
    }
  }
};

}  // namespace tensortap::detail::cuda
