#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>

#include "tensortap/stats/cuda/gpu.h"
#include "tensortap/store/measurement.h"
#include "tensortap/torch/device_api.h"
#include "tensortap/torch/reducer.h"
#include "tensortap/torch/staging.h"

namespace tensortap::detail {

/// Queues the measuring of tensors on their devices. Call it under `Unobserved`.
/// After a CUDA error its measurements stay pending for ever, and their transfers name the error.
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
  /// Whether our kernels would read the tensor. If they should and cannot, it warns, once.
  bool has_kernels(c10::Device device, DType dtype);

  void measure(std::span<const Task> tasks, const std::shared_ptr<const Request>& request,
               bool raw);
  /// See Reducer::check.
  void check(std::span<const Task> tasks, const Check& check);

  std::optional<std::uint64_t> capture_on(c10::Device device);
  Staged after_replay(c10::Device device, std::uint64_t capture, bool clears);

  void commit() { staging_.commit(); }

 private:
  /// Tensors that can share their launches, and their pending measurements.
  struct Group {
    std::vector<at::Tensor> tensors;
    std::vector<Measurement*> measurements;
    std::vector<StagedMeasurement*> pending;
  };
  struct Known {
    cuda::Gpu* gpu = nullptr;
    bool has_kernels = false;
  };

  static std::vector<Group> group(std::span<const Task> tasks, bool by_layout);
  Known& known(c10::Device device);
  void* stream_of(c10::Device device) const;
  void give_up_kernels(c10::Device device, const std::string& why);
  template <typename Queue>
  void guarded(const Group& group, const Queue& queue);

  bool queue_kernels(const Group& group, const Pass& pass,
                     const std::shared_ptr<const Request>& request, const Check& check = {});
  void queue_by_aten(const Group& group, const Pass& pass,
                     const std::shared_ptr<const Request>& request);
  void queue_norms(const Group& group, bool with_l2);
  void queue_custom(const at::Tensor& tensor, const Request& request, StagedMeasurement& pending);
  void queue_copy(const at::Tensor& tensor, const std::shared_ptr<const Request>& reduced_on_host,
                  bool raw, StagedMeasurement& pending);
  Staged send(const at::Tensor& tensor);

  std::shared_ptr<DeviceApi> api_;
  std::function<void(const std::string&)> warn_;
  Staging staging_;
  std::unordered_map<c10::Device, Known> known_;
  bool warned_of_capture_ = false;
  bool warned_of_memory_ = false;
};

}  // namespace tensortap::detail
