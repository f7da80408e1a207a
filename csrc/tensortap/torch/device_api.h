#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <memory>

#include "tensortap/stats/transfer.h"

namespace tensortap::detail {
namespace cuda {
class Gpu;
}

/// All that the Reducer needs of streams, events and kernels, so that a test can script them.
class DeviceApi {
 public:
  virtual ~DeviceApi() = default;

  /// Whether to treat the CPU as one more device.
  virtual bool stages_cpu() const = 0;
  virtual bool has_float64(c10::Device device) const = 0;
  /// Null for a kind of device that has no kernels. Throws if a CUDA device cannot have them.
  virtual cuda::Gpu* gpu(c10::Device device) const = 0;

  virtual c10::Stream current_stream(c10::Device device) const = 0;
  /// The cudaStream_t behind it.
  virtual void* native_handle(c10::Stream stream) const = 0;
  /// Whether the stream's work is being captured into a graph, instead of run.
  virtual bool capturing(c10::Stream stream) const = 0;
  /// Queues a copy of `bytes` behind the stream's work, and does not wait. It is for devices
  /// without a `gpu`, and is never called during a capture.
  virtual std::shared_ptr<const Transfer> copy_to_host(const at::Tensor& bytes,
                                                       c10::Stream stream) = 0;
};

/// The real devices, through torch.
std::shared_ptr<DeviceApi> torch_device_api();

/// Sends tensors of this type to the CUDA driver. Tests use it to put a fake accelerator on a mock
/// of the driver.
void use_cuda_driver_for(c10::DeviceType type);

}  // namespace tensortap::detail
