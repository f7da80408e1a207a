#pragma once

// Copies results to the host from devices other than NVIDIA GPUs. For those, see
// Note [The result ring].
//
// Note [A buffer for each stream]
// A buffer is allocated, written, copied to the host and freed on one stream. The order of that
// stream then ensures that a copy is taken before any later in-place op, and that the caching
// allocator does not reuse the buffer too soon. No stream ever has to wait for another.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "tensortap/store/measurement.h"
#include "tensortap/torch/device_api.h"

namespace tensortap::detail {

class StreamBuffer;

/// The parts of a measurement that are on their way from a device, each with the function that
/// reads it.
class StagedMeasurement final : public Pending {
 public:
  using Read = std::function<void(const std::shared_ptr<const std::byte>&, Measurement&)>;

  /// The parts are read in the order in which they were added.
  void add(Staged bytes, Read read) { parts_.emplace_back(std::move(bytes), std::move(read)); }

  std::shared_ptr<const Transfer> awaited() const override;
  void finish(Measurement& measurement) const override;

  /// For a measurement that was captured in a CUDA graph, returns a copy that reads the `results`
  /// of one replay.
  std::shared_ptr<StagedMeasurement> for_replay(const Staged& results) const;

 private:
  std::vector<std::pair<Staged, Read>> parts_;
};

/// Collects results in a buffer on the device, so that one copy brings them all to the host. Call
/// it under `Unobserved`.
class Staging {
 public:
  /// A buffer is sent early if it would exceed `max_bytes`. A larger result is sent on its own.
  Staging(std::shared_ptr<DeviceApi> api, std::size_t max_bytes);

  /// Calls fill(slot), where `slot` is a uint8 tensor of size `bytes` that is aligned for any
  /// dtype. `fill` must queue its writes on the device's current stream.
  Staged put(c10::Device device, std::size_t bytes,
             const std::function<void(const at::Tensor& slot)>& fill);

  /// Stages the elements of a strided tensor, in row-major order. A large contiguous one goes
  /// straight to the host, with no copy on the device.
  Staged put_copy(const at::Tensor& tensor);

  /// Starts one copy for each stream that was used, except during a graph capture.
  void commit();

 private:
  void send_open(c10::Stream stream);

  std::shared_ptr<DeviceApi> api_;
  std::size_t max_bytes_;
  std::vector<std::shared_ptr<StreamBuffer>> open_;
};

}  // namespace tensortap::detail
