#pragma once

// The records that the writer takes and the reader returns. proto/run.proto is their stored form.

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

constexpr std::uint32_t format_version = 2;

// A reader accepts only files within these limits, which docs/guarantees.md lists. `max_count` is
// far above any real count or step, and low enough that a few of them add up without overflow.
constexpr std::uint64_t max_count = std::uint64_t{1} << 58;
constexpr std::size_t max_dimensions = 64;  // The limit of NumPy, and of most of torch.
constexpr std::size_t max_reductions = 4096;

/// Returns the number of elements, or nothing if the shape is invalid or exceeds the limits.
std::optional<std::uint64_t> checked_size(std::span<const std::int64_t> shape);

/// Returns the current time in seconds since 1970.
double wall_time();

/// The first record of a segment. proto/run.proto describes the fields.
struct Header {
  std::uint64_t segment_id = 0;
  std::int64_t rank = 0;
  std::int64_t world_size = 1;
  std::int64_t writers = 1;
  std::int64_t attempt = 0;
  std::int64_t first_global_step = 0;
  double start_time = 0;
  std::optional<std::int64_t> resumed_from;  ///< A TRAIN step.
  std::int64_t overwritten_writers = 0;
  std::uint32_t version = format_version;
  bool is_sorted = false;
  std::uint64_t previous_segment_id = 0;
};

/// One tensor at one step, as the writer takes it.
struct Value {
  std::shared_ptr<const TensorInfo> tensor;
  std::uint64_t order = 0;  ///< Sorts a step's values into execution order.
  Measurement measurement;
};

/// The record that follows a step's values.
struct StepEnd {
  Step step;
  double wall_time = 0;
  double loss_scale = 0;  ///< The GradScaler's scale, or 0 if there is none.
};

struct FindingRecord {
  Finding finding;
  std::int64_t global_step = 0;
  double wall_time = 0;
  std::uint64_t precedence = 0;  ///< If ranks have findings at one step, the lowest comes first.
};

/// Why a segment ends: the next one continues it, the run was closed, or recording stopped early.
/// The numbers match proto/run.proto.
enum class SegmentEnd : std::uint8_t { sealed, closed, stopped };

/// A step, or a part of one. All parts of a step must be written before any of the next step.
struct Batch {
  Step step;
  std::vector<Value> values;
  std::vector<FindingRecord> findings;
  bool ends_step = false;
  double wall_time = 0;
  std::optional<Measurement> loss_scale;  ///< A measurement, because it may be on a device.
};

/// Estimates the memory that a measurement holds.
std::size_t bytes_held(const Measurement& measurement);

/// Waits until the measurement's pending data has arrived from its device, and fills it in.
void settle(Measurement& measurement);

/// Returns the pending `measurement` as if its tensor had been divided by the single number that
/// `divisor` measured. The results are divided on the host, which saves a copy of the tensor.
/// `Request::can_divide` must hold for the measurement's request.
Measurement divided(Measurement measurement, Measurement divisor);

/// The results of `measurement` are those of a tensor of the shape `once`. This makes them those of
/// that tensor expanded to the measurement's own shape. `Request::can_repeat` must hold.
void expand(Measurement& measurement, const std::vector<std::int64_t>& once);

}  // namespace tensortap::detail
