#pragma once

// The kernels for histograms and quantiles. They add only integers atomically, so the order of the
// additions does not matter. See Note [Kernels as templates].

#include "tensortap/stats/cuda/tiles.h"

namespace tensortap::detail::cuda {

/// Counts into shared memory, and then adds those counts to `totals`.
template <int size, typename Block, typename Count>
TENSORTAP_DEVICE void count_in_block(const Block& block, unsigned (&counts)[size],
                                     std::int64_t* totals, const Count& count) {
  for (int i = block.thread(); i < size; i += Block::threads) counts[i] = 0;
  block.sync();
  count();
  block.sync();
  for (int i = block.thread(); i < size; i += Block::threads) {
    if (counts[i] != 0) Block::add(totals[i], counts[i]);
  }
}

template <typename F, typename Block>
struct CountBins {
  struct Shared {
    unsigned counts[grid_bins];
  };

  TENSORTAP_DEVICE static void run(const Block& block, Shared& shared, const Launch& launch) {
    using Real = typename F::Real;
    const int job = launch.job_of(block.index());
    Bins& bins = launch.result_at<Bins>(job, bins_offset);
    const auto scale = static_cast<Real>(1 / bins.grid.width);
    const auto first = static_cast<Real>(bins.grid.first);
    count_in_block(block, shared.counts, bins.counts, [&] {
      for_each_tile<F>(block, launch, job, [&](const Tile<F>& tile) {
        TENSORTAP_UNROLL
        for (int i = 0; i < F::tile_size; ++i) {
          const Real x = F::template widen<Block>(tile[i]);
          if (ScalarOps::abs(x) < static_cast<Real>(HUGE_VAL))
            Block::add(shared.counts[bin_of(x, scale, first)], 1);
        }
      });
    });
  }
};

/// Turns the bits of a float into an unsigned key that sorts as the value does.
template <typename F>
TENSORTAP_DEVICE typename F::Bits key_of(typename F::Bits bits) {
  if (!F::is_signed) return bits;
  return static_cast<typename F::Bits>((bits & F::sign) != 0 ? ~bits : bits | F::sign);
}

template <typename F>
TENSORTAP_DEVICE typename F::Bits bits_of(std::uint64_t key) {
  if (!F::is_signed) return static_cast<typename F::Bits>(key);
  return static_cast<typename F::Bits>((key & F::sign) != 0 ? key ^ F::sign : ~key);
}

/// Counts the digits at `launch.shift`, among the keys that have one of the two prefixes.
template <typename F, typename Block>
struct CountDigits {
  struct Shared {
    unsigned counts[2 * digit_values];
  };

  TENSORTAP_DEVICE static void run(const Block& block, Shared& shared, const Launch& launch) {
    using Key = std::conditional_t<F::wide, std::uint64_t, std::uint32_t>;
    const int job = launch.job_of(block.index());
    Selection& selection = launch.scratch->selections[job];
    const auto lower = static_cast<Key>(selection.prefixes[0]);
    const auto upper = static_cast<Key>(selection.prefixes[1]);
    count_in_block(block, shared.counts, &selection.counts[0][0], [&] {
      for_each_tile<F>(block, launch, job, [&](const Tile<F>& tile) {
        TENSORTAP_UNROLL
        for (int i = 0; i < F::tile_size; ++i) {
          const auto x = F::template widen<Block>(tile[i]);
          const Key head = Key{key_of<F>(tile[i])} >> launch.shift;
          const Key prefix = head >> digit_bits;
          // While the prefixes are equal, the first table serves both ranks.
          if ((prefix == lower || prefix == upper) &&
              ScalarOps::abs(x) < static_cast<decltype(x)>(HUGE_VAL)) {
            Block::add(shared.counts[(prefix == lower ? 0 : digit_values) + head % digit_values],
                       1);
          }
        }
      });
    });
  }
};

/// Runs one block for each job. If `launch.shift` is the width of the dtype, it starts a selection.
/// Otherwise it appends the digits that were just counted to the prefixes. After the last digit, it
/// writes the two selected elements.
template <typename F, typename Block>
struct ChooseDigits {
  struct Shared {
    std::int64_t counts[2][digit_values];
  };

  TENSORTAP_DEVICE static void run(const Block& block, Shared& shared, const Launch& launch) {
    const int job = block.index();
    Selection& selection = launch.scratch->selections[job];
    const bool start = launch.shift == F::width;
    for (int i = block.thread(); i < 2 * digit_values; i += Block::threads) {
      std::int64_t& count = selection.counts[i / digit_values][i % digit_values];
      if (!start) shared.counts[i / digit_values][i % digit_values] = count;
      count = 0;
    }
    block.sync();
    if (block.thread() != 0) return;

    if (start) {
      const std::int64_t finite = launch.result_at<Row>(job, 0).moments.finite;
      const QuantilePosition ranks =
          quantile_position(launch.percent, greater<std::int64_t>(finite, 1));
      selection.prefixes[0] = selection.prefixes[1] = 0;
      selection.ranks[0] = ranks.below;
      selection.ranks[1] = ranks.above;
      return;
    }
    const bool apart = selection.prefixes[0] != selection.prefixes[1];
    auto& found =
        launch.result_at<Neighbours>(job, quantile_offset(launch.histogram, launch.quantile));
    for (int side = 0; side < 2; ++side) {
      const std::int64_t* counts = shared.counts[apart ? side : 0];
      std::int64_t rank = selection.ranks[side];
      unsigned digit = 0;
      while (digit < digit_values - 1 && counts[digit] <= rank) rank -= counts[digit++];
      selection.ranks[side] = rank;
      selection.prefixes[side] = selection.prefixes[side] << digit_bits | digit;
      if (launch.shift == 0)
        found.values[side] = F::template widen<Block>(bits_of<F>(selection.prefixes[side]));
    }
  }
};

}  // namespace tensortap::detail::cuda
