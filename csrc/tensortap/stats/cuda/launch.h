#pragma once

// The types that the host and the kernels share: launch arguments, scratch memory and results.

#include <cstddef>
#include <cstdint>

#include "tensortap/stats/arithmetic.h"
#include "tensortap/stats/grid.h"
#include "tensortap/stats/sketch.h"

namespace tensortap::detail::cuda {

constexpr int block_threads = 256;
/// How many blocks a multiprocessor should run at once. More would leave too few registers.
constexpr int resident_blocks(bool float64) { return float64 ? 2 : 3; }
/// The most tensors in one launch. Each Job is a kernel argument, and CUDA limits those to 4 KB.
/// For comparison, GPT-2 small has 148 parameter tensors.
constexpr int max_jobs = 192;
constexpr int max_blocks = 8192;
constexpr int max_conditions = 64;
constexpr unsigned digit_bits = 8;
constexpr int digit_values = 256;

/// A tensor that fills one range of device memory, and has at least one element.
struct Job {
  const void* data;
  std::int64_t count;
};

/// The start of a job's result. `Bins` follow if the pass has a histogram, then the `Neighbours` of
/// each quantile, and then an `OutlierRow` if the pass has outliers.
struct Row {
  /// The kernel writes the launch's sequence number here after the rest of the row.
  std::uint32_t sequence;
  /// Set if the launch's condition did not hold, so that the tensor was not read.
  std::uint32_t skipped;
  Moments moments;
};

struct Bins {
  Grid grid;
  std::int64_t counts[grid_bins];
};

/// The two elements around a quantile. The host interpolates, so that it rounds as NumPy does.
struct Neighbours {
  double values[2];
};

struct OutlierSums {
  Powers<double> powers;
  std::int64_t abs_argmax;
};

struct OutlierRow {
  OutlierSums sums;
  std::int64_t exponents[exponent_bins];
};

/// The finite elements of one channel, or of a share of it.
struct ChannelSums {
  double squares;
  double count;
};

/// Returns how many rows of a sketch a run of this length can touch.
TENSORTAP_SHARED std::int64_t most_rows_in(std::int64_t length) {
  return (length + sketch_size - 2) / sketch_size + 1;
}

constexpr std::size_t bins_offset = sizeof(Row);

TENSORTAP_SHARED std::size_t quantile_offset(bool histogram, std::size_t index) {
  return bins_offset + (histogram ? sizeof(Bins) : 0) + index * sizeof(Neighbours);
}

/// The statistics of some elements, in a form that merges without a division.
template <typename Real, typename Count>
struct Totals {
  // These four describe x / 2^exponent. The pivot lies among the elements, so cancellation costs
  // the variance at most log2(count) of a double's 53 bits.
  double pivot;
  double shifted;  ///< The sum of x - pivot.
  double squares;  ///< The sum of (x - pivot)^2.
  double l1;
  Real min;
  Real max;
  Count finite;
  Count nans;
  Count zeros;
  int exponent;  ///< Always 0, except for float64.
};

/// The state of a radix selection of two adjacent ranks.
struct Selection {
  std::uint64_t prefixes[2];  ///< The leading digits that have been found so far.
  std::int64_t ranks[2];      ///< The ranks among the keys that have that prefix.
  std::int64_t counts[2][digit_values];
};

/// Device memory that all launches on one stream share, one after another.
struct Scratch {
  /// How many of each job's blocks have finished. Zero between launches.
  unsigned finished[max_jobs];
  /// Whether each tensor of the latest condition held a NaN or an Inf.
  unsigned nonfinite[max_conditions];
  Totals<double, unsigned> partials[max_blocks];
  OutlierSums partial_outliers[max_blocks];
  Selection selections[max_jobs];
  /// The results of a pass that takes several kernels, until they are copied to the host.
  alignas(16) std::byte rows[512 * 1024];
};

/// The arguments of a launch, apart from its jobs.
struct Settings {
  int job_count;
  std::uint32_t sequence;
  std::byte* rows;
  std::size_t row_bytes;
  Scratch* scratch;
  /// Unless this is -1, job i sets `nonfinite[first_flag + i]` to whether it found a NaN or Inf.
  int first_flag;
  /// Unless this is 0, the jobs run only if one of this many entries of `nonfinite` is set.
  int conditions;
  /// For channels-last jobs, the channels and the pixels of one image. Otherwise both are 1.
  std::int64_t channels;
  std::int64_t pixels;
  Resolution resolution;
  bool absolute;
  bool histogram;
  // These three describe the quantile and the digit that are being selected.
  int quantile;
  double percent;
  unsigned shift;
  std::size_t outliers_offset;  ///< Within a row, or 0 if the pass has no outliers.
  /// The kernel for channels divides each into this many shares. For that kernel, `pixels` is how
  /// many neighbouring elements belong to one channel.
  int shares;
  Indices indices;  ///< Only for a sketch. Its `length` is never 0.

  template <typename T>
  TENSORTAP_SHARED T& result_at(int job, std::size_t offset) const {
    return *reinterpret_cast<T*>(rows + job * row_bytes + offset);
  }
};

/// All arguments of a launch. A single tensor uses `capacity` 1, which is faster to launch.
template <int capacity>
struct LaunchOf : Settings {
  Job jobs[capacity];
  int first_blocks[capacity + 1];  ///< Job i has the blocks from entry i up to entry i + 1.

  TENSORTAP_SHARED int job_of(int block) const {
    int job = 0;
    for (int step = capacity > 1 ? 128 : 0; step > 0; step /= 2) {
      if (job + step < job_count && first_blocks[job + step] <= block) job += step;
    }
    return job;
  }
};

using Launch = LaunchOf<max_jobs>;
static_assert(sizeof(Launch) <= 4096 && max_jobs <= 256);

}  // namespace tensortap::detail::cuda
