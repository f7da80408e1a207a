#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <cstddef>
#include <memory>

#include "tensortap/stats/cuda/kernels.h"

namespace tensortap::detail {

/// A copy to the host that has been queued. Any thread may use it.
class Transfer {
 public:
  virtual ~Transfer() = default;
  virtual bool ready() const = 0;
  /// Blocks until the bytes have arrived. They live as long as the transfer.
  virtual const std::byte* wait() const = 0;
};

/// All that the Reducer needs of streams, events and kernels, so that a test can script them.
class DeviceApi {
 public:
  virtual ~DeviceApi() = default;

  /// Whether to treat the CPU as one more device.
  virtual bool stages_cpu() const = 0;
  virtual bool has_float64(c10::Device device) const = 0;
  /// Null where there are no fused kernels.
  virtual const cuda::Kernels* kernels(c10::Device device) const = 0;

  virtual c10::Stream current_stream(c10::Device device) const = 0;
  /// The cudaStream_t behind it.
  virtual void* native_handle(c10::Stream stream) const = 0;
  /// Whether the stream's work is being captured into a CUDA graph, instead of run.
  virtual bool capturing(c10::Stream stream) const = 0;
  /// Queues a copy of `bytes` behind the stream's work, and does not wait.
  virtual std::unique_ptr<Transfer> copy_to_host(const at::Tensor& bytes, c10::Stream stream) = 0;
};

/// The real devices, through torch.
std::shared_ptr<DeviceApi> torch_device_api();

}  // namespace tensortap::detail
