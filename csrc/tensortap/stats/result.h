#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "tensortap/stats/request.h"
#include "tensortap/stats/summary.h"

namespace tensortap::detail {

/// The values that a Request asks for. `summary` is always filled, and the other fields only if the
/// request needs them. `extras` holds one value for each of `Request::extras`.
struct Result {
  Summary summary;
  std::optional<Summary> abs_summary;
  Histogram histogram;
  Histogram abs_histogram;
  std::vector<double> extras;
  /// It has `exponent_bins` counts of the finite elements that are not zero, or else is empty.
  std::vector<std::int64_t> exponents;
  /// It is empty for a tensor with more than `max_channels`.
  std::vector<double> channel_rms;
  /// See Note [The sketch]. It is empty for a shard whose place is not known.
  std::vector<double> sketch;
};

constexpr std::int64_t max_channels = std::int64_t{1} << 20U;

/// Updates `result` as if each element had been divided by `divisor`. `request.can_divide()` must
/// hold. If the divisor is not positive and finite, every element counts as NaN.
void divide(Result& result, const Request& request, double divisor);

/// Updates `result` as if each element occurred `times` times. `request.can_repeat()` must hold.
void repeat(Result& result, std::int64_t times);

/// Moves each position in `result` from a tensor of the shape `part` into one of the shape `whole`,
/// in which that begins at `offset` along `dimension`. Both have the same number of dimensions.
void move_positions(Result& result, const Request& request, std::span<const std::int64_t> part,
                    std::span<const std::int64_t> whole, std::size_t dimension = 0,
                    std::int64_t offset = 0);

/// The value of a reduction. Counts are integers.
using Number = std::variant<double, std::int64_t>;

/// Returns the value of a reduction whose `op` is `statistic`, and throws for any other. Except for
/// a count, it is NaN if no element is finite. The request of `result` must include `reduction`.
Number statistic(const Result& result, const Reduction& reduction);

/// Whether a statistic comes from the summary of the absolute values.
inline bool needs_abs_summary(const Reduction& reduction) {
  return reduction.absolute && reduction.kind->abs_needs_pass;
}

}  // namespace tensortap::detail
