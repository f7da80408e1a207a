#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "tensortap/stats/dtype.h"
#include "tensortap/stats/request.h"
#include "tensortap/stats/result.h"
#include "tensortap/stats/transfer.h"

namespace tensortap::detail {

/// Bytes in host memory, which `data` keeps alive.
struct Bytes {
  std::shared_ptr<const std::byte> data;
  std::size_t size = 0;
};

struct Measurement;

/// The part of a measurement that is still being copied from a device.
class Pending {
 public:
  virtual ~Pending() = default;
  /// Returns one of the transfers that have not finished, or null if all have.
  virtual std::shared_ptr<const Transfer> awaited() const = 0;
  /// Whether `finish` would return at once.
  bool ready() const { return awaited() == nullptr; }
  /// Waits for the device, then fills `result` and `raw`. If the device skipped the tensor, it
  /// clears `request`. Any thread may call it.
  virtual void finish(Measurement& measurement) const = 0;
};

/// What is saved of one tensor at one step: its reductions, its raw value, or both.
struct Measurement {
  DType dtype = DType::unknown;
  std::vector<std::int64_t> shape;
  std::shared_ptr<const Request> request;  ///< Null if nothing was reduced.
  Result result;
  std::optional<Bytes> raw;  ///< Dense and row-major. Its size is known even while pending.
  std::shared_ptr<const Pending> pending;
};

}  // namespace tensortap::detail
