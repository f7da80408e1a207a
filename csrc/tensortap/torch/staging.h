#pragma once

// How results leave a device other than an NVIDIA GPU, which has Note [The result ring].
//
// Note [A buffer for each stream]
// A buffer is allocated, written, copied to the host and freed on one stream. Stream order alone
// then keeps a snapshot ahead of a later in-place op, and keeps the caching allocator from reusing
// the buffer too soon. No stream ever waits for another.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "tensortap/store/measurement.h"
#include "tensortap/torch/device_api.h"

namespace tensortap::detail {

class StreamBuffer;

/// A measurement whose parts are staged.
class StagedMeasurement final : public Pending {
 public:
  using Read = std::function<void(const std::shared_ptr<const std::byte>&, Measurement&)>;

  /// The parts are read in the order in which they were added.
  void add(Staged bytes, Read read) { parts_.emplace_back(std::move(bytes), std::move(read)); }

  std::shared_ptr<const Transfer> awaited() const override;
  void finish(Measurement& measurement) const override;

  /// For a measurement that a CUDA graph holds: the same of one replay, whose results these are.
  std::shared_ptr<StagedMeasurement> of_replay(const Staged& results) const;

 private:
  std::vector<std::pair<Staged, Read>> parts_;
};

/// Collects what devices produce, to copy it to the host at once. Call it under `Unobserved`.
class Staging {
 public:
  /// A buffer that would pass `most_bytes` is sent early. One larger piece goes alone.
  Staging(std::shared_ptr<DeviceApi> api, std::size_t most_bytes);

  /// Calls fill(slot), which queues writes on the device's current stream to `slot`, a uint8 tensor
  /// of `bytes` that is aligned for any dtype.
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
  std::size_t most_bytes_;
  std::vector<std::shared_ptr<StreamBuffer>> open_;
};

}  // namespace tensortap::detail
