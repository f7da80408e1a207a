#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <memory>

#include "tensortap/stats/transfer.h"

namespace tensortap::detail {
namespace cuda {
class Gpu;
}

/// Everything that the Reducer needs from streams, events and kernels. Tests can replace it.
class DeviceApi {
 public:
  virtual ~DeviceApi() = default;

  /// Whether CPU tensors take the same path as those of a device. Only tests return true.
  virtual bool treats_cpu_as_device() const = 0;
  virtual bool has_float64(c10::Device device) const = 0;
  /// Returns null for a type of device that has no kernels of ours. Throws an Error for a CUDA
  /// device that cannot run them.
  virtual cuda::Gpu* gpu(c10::Device device) const = 0;

  virtual c10::Stream current_stream(c10::Device device) const = 0;
  /// Returns the stream's cudaStream_t.
  virtual void* native_handle(c10::Stream stream) const = 0;
  /// Whether the stream's work is being captured into a graph, instead of run.
  virtual bool capturing(c10::Stream stream) const = 0;
  /// Queues a copy of `bytes` to the host on the stream, and returns without waiting. It is called
  /// only for devices that have no `gpu`, and never during a graph capture.
  virtual std::shared_ptr<const Transfer> copy_to_host(const at::Tensor& bytes,
                                                       c10::Stream stream) = 0;
};

/// Returns the DeviceApi of the real devices.
std::shared_ptr<DeviceApi> torch_device_api();

/// Treats devices of this type as NVIDIA GPUs. Tests use it to run a fake accelerator on a mock of
/// the CUDA driver.
void use_cuda_driver_for(c10::DeviceType type);

}  // namespace tensortap::detail
