#pragma once

// The kernels for kurtosis, abs_argmax, exponents and channel_rms. They add real numbers in a fixed
// order, so the results are deterministic. See Note [Kernels as templates].

#include "tensortap/stats/cuda/count_kernels.h"
#include "tensortap/stats/cuda/moment_kernels.h"

namespace tensortap::detail::cuda {

TENSORTAP_DEVICE void add_totals(OutlierSums& a, const OutlierSums& b) {
  TENSORTAP_UNROLL
  for (int i = 0; i < 4; ++i) a.powers.of[i] += b.powers.of[i];
  a.abs_argmax = lesser(a.abs_argmax, b.abs_argmax);
}

TENSORTAP_DEVICE void add_totals(ChannelSums& a, const ChannelSums& b) {
  a.squares += b.squares;
  a.count += b.count;
}

/// It runs after Summarize, whose Row gives it the mean, the deviation and the largest magnitude.
template <typename F, typename Block>
struct FindOutliers {
  using Real = typename F::Real;
  using Word = typename Tile<F>::Word;

  struct Shared {
    unsigned counts[exponent_bins];
    OutlierSums of_block[Block::threads / Block::warp_size];
    OutlierSums of_job[Block::threads / Block::warp_size];
    bool is_last;
  };

  TENSORTAP_DEVICE static void run(const Block& block, Shared& shared, const Launch& launch) {
    const int job = launch.job_of(block.index());
    const Moments& moments = launch.result_at<Row>(job, 0).moments;
    if (moments.finite == 0) return;
    const auto count = static_cast<double>(moments.finite);
    const auto standardizer =
        standardizer_for<Real>(::ldexp(moments.sum / count, moments.exponent),
                               ::ldexp(::sqrt(moments.m2 / count), moments.exponent));
    const auto largest = static_cast<Real>(greater(-moments.min, moments.max));
    auto& row = launch.result_at<OutlierRow>(job, launch.outliers_offset);

    OutlierSums total{{}, launch.jobs[job].count};
    count_in_block(block, shared.counts, row.exponents, [&] {
      for_each_tile<F>(block, launch, job, [&](const Tile<F>& tile) {
        Powers<Real> powers{};
        unsigned are_largest = 0;
        TENSORTAP_UNROLL
        for (int i = 0; i < F::tile_size; ++i) {
          const Real x = F::template widen<Block>(tile[i]);
          if (!(ScalarOps::abs(x) < static_cast<Real>(HUGE_VAL))) continue;
          add_powers<Real>(powers, x * standardizer.scale - standardizer.shift);
          if (x != 0) Block::add(shared.counts[exponent_bin(from_bits<Word>(x))], 1);
          are_largest |= ScalarOps::abs(x) == largest ? 1U << static_cast<unsigned>(i) : 0U;
        }
        TENSORTAP_UNROLL
        for (int i = 0; i < 4; ++i) total.powers.of[i] += powers.of[i];
        TENSORTAP_KEEP_LOOP
        for (int i = 0; are_largest != 0; ++i, are_largest >>= 1U) {
          if ((are_largest & 1U) == 0) continue;
          total.abs_argmax =
              lesser(total.abs_argmax, position_of(tile.offset_of(i, Block::threads), launch));
        }
      });
    });
    add_threads(block, shared.of_block, total);

    const int first = launch.first_blocks[job];
    const int end = launch.first_blocks[job + 1];
    Scratch& scratch = *launch.scratch;
    if (block.thread() == 0) {
      scratch.partial_outliers[block.index()] = total;
      shared.is_last = Block::arrive(scratch.finished[job], end - first);
    }
    block.sync();
    if (!shared.is_last) return;
    total = {{}, launch.jobs[job].count};
    TENSORTAP_KEEP_LOOP
    for (int i = first + block.thread(); i < end; i += Block::threads)
      add_totals(total, scratch.partial_outliers[i]);
    add_threads(block, shared.of_job, total);
    if (block.thread() == 0) row.sums = total;
  }

  /// Turns an offset in the memory of a channels-last tensor into a row-major position.
  TENSORTAP_DEVICE static std::int64_t position_of(std::int64_t offset, const Settings& launch) {
    if (launch.channels == 1) return offset;
    const std::int64_t within = offset % (launch.channels * launch.pixels);
    return offset - within + within % launch.channels * launch.pixels + within / launch.channels;
  }
};

/// Writes the ChannelSums of each share of each channel of one job to `launch.rows`. If the
/// channels run fastest in memory, a thread takes one channel, and otherwise a block does. Either
/// way, neighbouring threads read neighbouring elements.
template <typename F, typename Block>
struct SumChannels {
  struct Shared {
    ChannelSums of_block[Block::threads / Block::warp_size];
  };

  TENSORTAP_DEVICE static void run(const Block& block, Shared& shared, const Launch& launch) {
    const auto* data = static_cast<const typename F::Bits*>(launch.jobs[0].data);
    const std::int64_t channels = launch.channels;
    const std::int64_t length = launch.jobs[0].count / channels;
    const std::int64_t share = block.index() % launch.shares;
    const std::int64_t group = block.index() / launch.shares;
    ChannelSums* out = reinterpret_cast<ChannelSums*>(launch.rows) + share * channels;
    const auto add = [&](ChannelSums& sums, std::int64_t offset) {
      const double x = F::template widen<Block>(data[offset]);
      if (::fabs(x) < HUGE_VAL) add_totals(sums, {x * x, 1});
    };

    if (launch.pixels == 1) {
      const std::int64_t end = lesser(channels, (group + 1) * block_threads);
      for (std::int64_t channel = group * block_threads + block.thread(); channel < end;
           channel += Block::threads) {
        ChannelSums sums{};
        for (std::int64_t i = share; i < length; i += launch.shares)
          add(sums, i * channels + channel);
        out[channel] = sums;
      }
      return;
    }
    ChannelSums sums{};
    const std::int64_t step = std::int64_t{launch.shares} * Block::threads;
    for (std::int64_t i = share * Block::threads + block.thread(); i < length; i += step) {
      add(sums, (i / launch.pixels * channels + group) * launch.pixels + i % launch.pixels);
    }
    add_threads(block, shared.of_block, sums);
    if (block.thread() == 0) out[group] = sums;
  }
};

}  // namespace tensortap::detail::cuda
