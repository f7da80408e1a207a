#pragma once

// Tensors, as the fused kernels take them. Call these under `Unobserved`.

#include <ATen/core/Tensor.h>

#include <span>
#include <string>

#include "tensortap/device/device_api.h"
#include "tensortap/device/staging.h"

namespace tensortap::detail {

struct Launched {
  Staged outputs;  ///< `cuda::output_bytes` for each tensor.
  const char* error = nullptr;
};

/// Queues one pass over up to `cuda::most_jobs` strided tensors that have elements, one device and
/// one dtype that the kernels support.
Launched launch_fused(DeviceApi& api, Staging& staging, std::span<const at::Tensor> tensors,
                      const Pass& pass);

/// Holds the kernels against ATen on small tensors, and waits for the device. Returns what went
/// wrong, or nothing.
std::string check_fused(const std::shared_ptr<DeviceApi>& api, c10::Device device);

}  // namespace tensortap::detail
