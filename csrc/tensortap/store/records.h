#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tensortap/base/finding.h"
#include "tensortap/base/step.h"
#include "tensortap/base/tensor_info.h"
#include "tensortap/store/measurement.h"

namespace tensortap::detail {

constexpr std::uint32_t format_version = 1;

// The limits of what a reader accepts from a file. docs/guarantees.md lists them.
/// Far above any real count or step, and low enough that a few of them add up without overflow.
constexpr std::uint64_t max_count = std::uint64_t{1} << 58;
constexpr std::size_t max_dimensions = 64;  // As NumPy, and most of torch.
constexpr std::size_t max_reductions = 4096;

/// The number of elements, if an array could have this shape.
std::optional<std::uint64_t> checked_size(std::span<const std::int64_t> shape);

/// Seconds since 1970.
double wall_time();

struct Header {
  std::uint64_t segment_id = 0;
  std::int64_t rank = 0;
  std::int64_t world_size = 1;
  std::int64_t writers = 1;
  std::int64_t attempt = 0;
  std::int64_t first_global_step = 0;
  double start_time = 0;
};

struct Value {
  std::shared_ptr<const TensorInfo> tensor;
  std::uint64_t order = 0;  ///< Sorts a step's values into execution order.
  Measurement measurement;
};

struct StepEnd {
  Step step;
  double wall_time = 0;
  double loss_scale = 0;  ///< 0 without a scaler.
};

struct FindingRecord {
  Finding finding;
  std::int64_t global_step = 0;
  double wall_time = 0;
  std::uint64_t precedence = 0;  ///< Among the ranks' findings of one step, the lowest is first.
};

/// The numbers are those of proto/run.proto.
enum class SegmentEnd : std::uint8_t { sealed, closed, stopped };

/// A step, or a part of one. All parts of a step come before the next step's first.
struct Batch {
  Step step;
  std::vector<Value> values;
  std::vector<FindingRecord> findings;
  bool ends_step = false;
  double wall_time = 0;
  std::optional<Measurement> loss_scale;  ///< Measured, since it may live on a device.
};

/// The memory that a measurement holds, roughly.
std::size_t bytes_held(const Measurement& measurement);

/// Waits for whatever is still on its way from a device.
void settle(Measurement& measurement);

/// The measurement of a tensor over `divisor`, which is the summary of one number. The division
/// happens on the host, so the tensor needs no copy. The request must not hold prod.
Measurement divided(Measurement measurement, Measurement divisor);

}  // namespace tensortap::detail
