#pragma once

// Merges the results that several workers have of one tensor.

#include <cstdint>
#include <optional>
#include <vector>

#include "tensortap/base/tensor_info.h"
#include "tensortap/stats/result.h"

namespace tensortap::detail {

/// What one worker has of a tensor. Without a placement, that is its own batch.
struct ShardResult {
  Result result;
  std::vector<std::int64_t> shape;
  std::optional<Placement> placement;
};

/// The shards must be distinct, and in the order of their ranks. Throws if a reduction, such as a
/// quantile, cannot be merged. A position is NaN if the run does not say how the shards join.
Result merged_answer(std::vector<ShardResult> shards, const Request& request);

}  // namespace tensortap::detail
