#pragma once

// The table of reductions. Other code asks this table about a reduction, and tests for no name.
//
// Note [Adding a reduction]
// 1. Add a row to the table in reductions.cpp. If the value follows from a Summary, the row holds
//    the formula, and the reduction then works on every device.
// 2. Otherwise write its CPU function above the table, and its ATen function in
//    torch/aten_reductions.cpp.
// 3. Give its expected value in tests/cpp/stats/reference.cpp. The tests then run it on the CPU and
//    on devices, over every dtype and many layouts.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>

#include "tensortap/stats/summary.h"

namespace tensortap::detail {
namespace cpu {
struct Input;
}

/// One row of the table. Every reduction also has an `abs_` form, which applies the same row to the
/// absolute values.
struct ReductionKind {
  /// How the reduction is computed.
  enum class Op : std::uint8_t {
    statistic,  ///< From the tensor's Summary, by `count` or by `formula`.
    custom,     ///< By its own functions: `on_cpu` here, and one in torch/aten_reductions.cpp.
    quantile,
    outliers,  ///< A number of the pass that outliers.h describes.
    // The others are vectors.
    histogram,
    exponents,
    channel_rms,
    sketch,
  };
  /// What happens to the value when all elements are divided by a positive number, as a gradient is
  /// by the loss scale. With `recomputed`, the recorder must divide the tensor before reducing it.
  enum class Scaling : std::uint8_t { recomputed, unchanged, divided };

  std::string_view name;
  Op op = Op::statistic;

  // A statistic sets one of these two. It merges and scales with the Summary that it comes from.
  std::int64_t Summary::* count = nullptr;
  double (*formula)(const Summary&) = nullptr;  ///< Called only if some element is finite.
  /// Set it if the formula reads `min` or `spread`. For the absolute values, those two fields take
  /// a second pass over the tensor. Merging a kurtosis reads them too.
  bool abs_needs_pass = false;

  // The other fields describe a custom reduction. A quantile uses `scaling` too.
  /// Computes the value on the CPU. It is called only if some element is finite.
  double (*on_cpu)(const cpu::Input&, const Summary&) = nullptr;
  /// Combines the values of two ranks. It is null if they cannot be combined.
  double (*merge)(double, double) = nullptr;
  Scaling scaling = Scaling::recomputed;
};

/// Returns all rows, in the order in which error messages list them.
std::span<const ReductionKind> reduction_kinds();

/// The row that is computed and stored along with each kurtosis. No user can name it.
const ReductionKind& skewness_kind();

/// Many summaries, with an array of 64-bit words for each field, in the order of the fields.
using SummaryColumns = std::array<const std::uint64_t*, 10>;

/// Writes a statistic of the first `out.size()` summaries. `kind` must be one of
/// `reduction_kinds()`, and `derives_abs` is as for `evaluate`.
void evaluate_all(const ReductionKind& kind, const SummaryColumns& summaries, bool derives_abs,
                  std::span<double> out);

/// Applies a statistic's formula. With `derives_abs`, it first turns the summary into that of the
/// absolute values, which is possible unless `abs_needs_pass` is set.
inline double evaluate(double (*formula)(const Summary&), Summary summary, bool derives_abs) {
  if (derives_abs) {
    summary.max = std::max(std::abs(summary.min), std::abs(summary.max));
    summary.sum = summary.l1;
  }
  return summary.finite == 0 ? std::numeric_limits<double>::quiet_NaN() : formula(summary);
}

}  // namespace tensortap::detail
