#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>

#include "tensortap/device/device_api.h"
#include "tensortap/device/staging.h"
#include "tensortap/store/measurement.h"

namespace tensortap::detail {

/// Queues the measuring of tensors on their devices. Call it under `Unobserved`.
class OnDevice {
 public:
  /// A strided tensor with elements, and the measurement to make pending.
  struct Task {
    at::Tensor tensor;
    Measurement* measurement;
  };

  OnDevice(std::shared_ptr<DeviceApi> api, std::function<void(const std::string&)> warn,
           std::size_t most_staged_bytes);

  /// Whether work queued for the device would run. During a graph capture it warns, once.
  bool available(c10::Device device);

  void measure(std::span<const Task> tasks, const std::shared_ptr<const Request>& request,
               bool raw);

  void commit() { staging_.commit(); }

 private:
  /// Tensors that share a device and a dtype, and their pending measurements.
  struct Group {
    std::vector<at::Tensor> tensors;
    std::vector<StagedMeasurement*> pending;
  };

  bool fused_for(const at::Tensor& tensor);
  void give_up_fused(c10::Device device, const std::string& why);
  bool queue_fused(const Group& group, const Pass& pass,
                   const std::shared_ptr<const Request>& request);
  void queue_by_aten(const Group& group, const Pass& pass,
                     const std::shared_ptr<const Request>& request);
  void queue_extras(const at::Tensor& tensor, const Request& request, StagedMeasurement& pending);
  void queue_raw(const at::Tensor& tensor, StagedMeasurement& pending);

  std::shared_ptr<DeviceApi> api_;
  std::function<void(const std::string&)> warn_;
  Staging staging_;
  std::unordered_map<c10::Device, bool> fused_works_;
  bool warned_of_capture_ = false;
};

}  // namespace tensortap::detail
