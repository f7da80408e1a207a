#pragma once

// The kernel that computes a Summary in one launch. It merges sums in a fixed order, so the result
// is deterministic. See Note [Kernels as templates] and Note [Shifted sums].

#include "tensortap/stats/cuda/tiles.h"

namespace tensortap::detail::cuda {

/// A GPU has one instruction for each of these.
struct DeviceOps : ScalarOps {
  TENSORTAP_SHARED static float min(float a, float b) { return ::fminf(a, b); }
  TENSORTAP_SHARED static double min(double a, double b) { return ::fmin(a, b); }
  TENSORTAP_SHARED static float max(float a, float b) { return ::fmaxf(a, b); }
  TENSORTAP_SHARED static double max(double a, double b) { return ::fmax(a, b); }
  /// Counting in floating point takes two instructions, where an integer would take three.
  template <typename T>
  TENSORTAP_SHARED static T count_zero(T count, T x) {
    return count + (x == 0 ? T{1} : T{0});
  }
};

template <typename Real, typename Count>
TENSORTAP_DEVICE Totals<Real, Count> empty_totals() {
  return {0, 0, 0, 0, static_cast<Real>(HUGE_VAL), static_cast<Real>(-HUGE_VAL), 0, 0, 0, 0};
}

template <typename Real, typename Count, typename From>
TENSORTAP_DEVICE Totals<Real, Count> converted(const From& from) {
  return {from.pivot,
          from.shifted,
          from.squares,
          from.l1,
          static_cast<Real>(from.min),
          static_cast<Real>(from.max),
          from.finite,
          from.nans,
          from.zeros,
          from.exponent};
}

template <typename Count>
TENSORTAP_DEVICE void rescale(Totals<double, Count>& totals, int exponent) {
  const int by = totals.exponent - exponent;
  totals.pivot = ::ldexp(totals.pivot, by);
  totals.shifted = ::ldexp(totals.shifted, by);
  totals.squares = ::ldexp(totals.squares, 2 * by);
  totals.l1 = ::ldexp(totals.l1, by);
  totals.exponent = exponent;
}

template <typename Real, typename Count>
TENSORTAP_DEVICE void add_totals(Totals<Real, Count>& a, Totals<Real, Count> b) {
  if constexpr (sizeof(Real) == 8) {
    if (a.exponent != b.exponent) {
      if (b.l1 == 0 || (a.l1 != 0 && a.exponent > b.exponent)) {
        rescale(b, a.exponent);
      } else {
        rescale(a, b.exponent);
      }
    }
  }
  if (a.finite == 0) a.pivot = b.pivot;
  const double gap = b.pivot - a.pivot;
  const double moved = b.shifted + static_cast<double>(b.finite) * gap;
  a.squares += b.squares + gap * (b.shifted + moved);
  a.shifted += moved;
  a.l1 += b.l1;
  a.min = DeviceOps::min(a.min, b.min);
  a.max = DeviceOps::max(a.max, b.max);
  a.finite += b.finite;
  a.nans += b.nans;
  a.zeros += b.zeros;
}

/// Sums a tile again, in double precision. It skips NaN and Inf, and scales the rest into range.
template <typename F, typename Block>
TENSORTAP_DEVICE Totals<typename F::Real, unsigned> sum_finite_of_tile(const Tile<F>& given) {
  // This rare path loops over a copy in local memory, to leave the registers to the common path.
  typename F::Bits tile[F::tile_size];
  memcpy(tile, given.parts, sizeof tile);
  using Real = typename F::Real;
  const auto infinity = static_cast<Real>(HUGE_VAL);
  auto out = empty_totals<Real, unsigned>();
  unsigned infs = 0;
  TENSORTAP_KEEP_LOOP
  for (int i = 0; i < F::tile_size; ++i) {
    const Real x = F::template widen<Block>(tile[i]);
    infs += DeviceOps::abs(x) == infinity ? 1 : 0;
    if (!(DeviceOps::abs(x) < infinity)) continue;
    ++out.finite;
    out.zeros += x == 0 ? 1 : 0;
    out.min = DeviceOps::min(out.min, x);
    out.max = DeviceOps::max(out.max, x);
  }
  out.nans = F::tile_size - out.finite - infs - given.padding;
  if (out.finite == 0) return out;

  const double largest = greater(-out.min, out.max);
  const bool extreme = F::wide && largest != 0 && (largest < 0x1p-200 || largest > 0x1p200);
  out.exponent = extreme ? lesser(greater(::ilogb(largest), -1000), 1000) : 0;
  const double factor = extreme ? ::ldexp(1.0, -out.exponent) : 1;
  out.pivot = out.min * factor;
  TENSORTAP_KEEP_LOOP
  for (int i = 0; i < F::tile_size; ++i) {
    const Real x = F::template widen<Block>(tile[i]);
    if (!(DeviceOps::abs(x) < infinity)) continue;
    const double scaled = x * factor;
    out.shifted += scaled - out.pivot;
    out.squares += (scaled - out.pivot) * (scaled - out.pivot);
    out.l1 += ::fabs(scaled);
  }
  return out;
}

/// Sums a tile. It is already in registers, so the mean of its first half can serve as the shift.
/// That mean always lies within one standard deviation of the whole tile's mean.
template <typename F, typename Block>
TENSORTAP_DEVICE Totals<typename F::Real, unsigned> sum_tile(const Tile<F>& tile) {
  using Real = typename F::Real;
  Real shift = 0;
  TENSORTAP_UNROLL
  for (int i = 0; i < F::tile_size / 2; ++i) shift += F::template widen<Block>(tile[i]);
  shift *= Real{2} / F::tile_size;
  Sums<Real, Real> sums{static_cast<Real>(HUGE_VAL), static_cast<Real>(-HUGE_VAL), 0, 0, 0, 0};
  TENSORTAP_UNROLL
  for (int i = 0; i < F::tile_size; ++i) {
    accumulate<DeviceOps>(sums, F::template widen<Block>(tile[i]), shift);
  }
  if (!is_accurate(sums, F::tile_size, shift)) return sum_finite_of_tile<F, Block>(tile);
  if (sums.min == sums.max) {  // The mean of equal values may have been rounded.
    shift = sums.min;
    sums.shifted = sums.squares = 0;
    sums.l1 = F::tile_size * DeviceOps::abs(shift);
  }
  return {shift,
          sums.shifted,
          sums.squares,
          sums.l1,
          sums.min,
          sums.max,
          F::tile_size,
          0,
          static_cast<unsigned>(sums.zeros),
          0};
}

/// Adds the `totals` of all threads into those of thread 0. `warps` must be shared memory.
template <typename Block, typename T>
TENSORTAP_DEVICE void add_threads(const Block& block, T* warps, T& totals) {
  const int lane = block.thread() % Block::warp_size;
  TENSORTAP_UNROLL
  for (int distance = Block::warp_size / 2; distance > 0; distance /= 2) {
    const T other = block.shuffle_down(totals, distance);
    if (lane < distance) add_totals(totals, other);
  }
  if (lane == 0) warps[block.thread() / Block::warp_size] = totals;
  block.sync();
  if (block.thread() != 0) return;
  TENSORTAP_KEEP_LOOP
  for (int i = 1; i < Block::threads / Block::warp_size; ++i) add_totals(totals, warps[i]);
}

/// Each block sums its share of a job. The block that finishes last adds up the shares and writes
/// the job's Row. That block also chooses a histogram's grid, and zeroes later kernels' counts.
template <typename F, typename Block, int capacity>
struct Summarize {
  using Real = typename F::Real;
  using Arguments = LaunchOf<capacity>;
  static constexpr int warps = Block::threads / Block::warp_size;

  struct Shared {
    Totals<Real, unsigned> of_block[warps];
    Totals<Real, std::int64_t> of_job[warps];
    double sample[sample_size];
    bool is_last;
  };

  TENSORTAP_DEVICE static void run(const Block& block, Shared& shared, const Arguments& launch) {
    const int job = launch.job_of(block.index());
    const int first = launch.first_blocks[job];
    const int end = launch.first_blocks[job + 1];
    Scratch& scratch = *launch.scratch;
    Row& row = launch.template result_at<Row>(job, 0);
    if (!condition_holds(launch)) {
      if (block.index() == first && block.thread() == 0) publish(row, launch, true);
      return;
    }

    auto share = empty_totals<Real, unsigned>();
    for_each_tile<F>(block, launch, job,
                     [&](const Tile<F>& tile) { add_totals(share, sum_tile<F, Block>(tile)); });
    add_threads(block, shared.of_block, share);
    auto total = converted<Real, std::int64_t>(share);
    if (end - first > 1) {
      if (block.thread() == 0) {
        scratch.partials[block.index()] = converted<double, unsigned>(share);
        shared.is_last = Block::arrive(scratch.finished[job], end - first);
      }
      block.sync();
      if (!shared.is_last) return;
      total = empty_totals<Real, std::int64_t>();
      TENSORTAP_KEEP_LOOP
      for (int i = first + block.thread(); i < end; i += Block::threads) {
        add_totals(total, converted<Real, std::int64_t>(scratch.partials[i]));
      }
      add_threads(block, shared.of_job, total);
    }

    TENSORTAP_KEEP_LOOP
    for (int i = block.thread(); launch.outliers_offset != 0 && i < exponent_bins;
         i += Block::threads) {
      launch.template result_at<OutlierRow>(job, launch.outliers_offset).exponents[i] = 0;
    }
    if (launch.histogram) {
      TENSORTAP_KEEP_LOOP
      for (int i = block.thread(); i < sample_size; i += Block::threads) {
        shared.sample[i] = sampled(launch, job, i);
        if (i < grid_bins) launch.template result_at<Bins>(job, bins_offset).counts[i] = 0;
      }
      block.sync();
    }
    if (block.thread() != 0) return;
    if (launch.histogram) {
      launch.template result_at<Bins>(job, bins_offset).grid =
          total.finite > 0 ? choose_grid(shared.sample, total.min, total.max, launch.resolution)
                           : Grid{};
    }
    const std::int64_t count = launch.jobs[job].count;
    if (launch.first_flag >= 0) scratch.nonfinite[launch.first_flag + job] = total.finite < count;
    row.moments = moments_of(total, count);
    publish(row, launch, false);
  }

  TENSORTAP_DEVICE static bool condition_holds(const Settings& launch) {
    unsigned holds = launch.conditions == 0 ? 1 : 0;
    TENSORTAP_KEEP_LOOP
    for (int i = 0; i < launch.conditions; ++i) holds |= launch.scratch->nonfinite[i];
    return holds != 0;
  }

  TENSORTAP_DEVICE static void publish(Row& row, const Settings& launch, bool skipped) {
    row.skipped = skipped ? 1 : 0;
    Block::store_for_host(row.sequence, launch.sequence);
  }

  TENSORTAP_DEVICE static Moments moments_of(const Totals<Real, std::int64_t>& total,
                                             std::int64_t count) {
    Moments out{total.finite, total.nans, count - total.finite - total.nans,
                total.zeros,  total.min,  total.max};
    if (total.finite == 0) return out;
    const auto n = static_cast<double>(total.finite);
    out.sum = n * total.pivot + total.shifted;
    out.l1 = total.l1;
    out.m2 = greater(0.0, total.squares - total.shifted * (total.shifted / n));
    out.exponent = total.exponent;
    return out;
  }

  TENSORTAP_DEVICE static double sampled(const Arguments& launch, int job, int i) {
    const std::int64_t position = sample_position(i, launch.jobs[job].count);
    const std::int64_t within = position % (launch.channels * launch.pixels);
    const std::int64_t offset =
        position - within + within % launch.pixels * launch.channels + within / launch.pixels;
    const auto* data = static_cast<const typename F::Bits*>(launch.jobs[job].data);
    const double x = F::template widen<Block>(data[offset]);
    return launch.absolute ? ::fabs(x) : x;
  }
};

}  // namespace tensortap::detail::cuda
