#pragma once

// See Note [The sketch] and Note [Kernels as templates].

#include "tensortap/stats/cuda/tiles.h"

namespace tensortap::detail::cuda {

/// Each block writes the sketch of some rows of one job to `launch.rows`. A thread owns one sum,
/// and takes from each row the element that belongs to it. So no addition is atomic, and
/// neighbouring threads read neighbouring elements.
template <typename F, typename Block>
struct AddToSketch {
  struct Shared {};

  TENSORTAP_DEVICE static void run(const Block& block, Shared& /*shared*/, const Launch& launch) {
    const auto* data = static_cast<const typename F::Bits*>(launch.jobs[0].data);
    const Indices& indices = launch.indices;
    const std::int64_t rows_of_run = most_rows_in(indices.length);
    const std::int64_t rows = launch.jobs[0].count / indices.length * rows_of_run;
    const std::int64_t of_block = (rows - 1) / launch.first_blocks[1] + 1;
    const std::int64_t begin = block.index() * of_block;
    const std::int64_t end = lesser(begin + of_block, rows);
    auto* out = reinterpret_cast<double*>(launch.rows) + std::int64_t{sketch_size} * block.index();
    for (int sum = block.thread(); sum < sketch_size; sum += Block::threads) {
      double total = 0;
      std::int64_t run = begin / rows_of_run;
      std::int64_t within = begin % rows_of_run;
      for (std::int64_t i = begin; i < end; ++i) {
        const std::int64_t first = indices.first + run * indices.stride;
        const std::int64_t number = first / sketch_size + within;
        const SketchRow row(number);
        const unsigned column = (static_cast<unsigned>(sum) - row.rotation) % sketch_size;
        if (const std::int64_t at = number * sketch_size + column - first;
            at >= 0 && at < indices.length) {
          const double x = F::template widen<Block>(data[run * indices.length + at]);
          if (::fabs(x) < HUGE_VAL)
            total += is_minus(row.first_sign + column) != row.is_negated ? -x : x;
        }
        if (++within == rows_of_run) {
          within = 0;
          ++run;
        }
      }
      out[sum] = total;
    }
  }
};

}  // namespace tensortap::detail::cuda
