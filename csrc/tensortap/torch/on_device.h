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

/// The part of the Reducer that queues work on devices. It uses our CUDA kernels where it can, and
/// ATen ops elsewhere. Call it under `Unobserved`. After a CUDA error, its measurements stay
/// pending forever, and their transfers report the error.
class OnDevice {
 public:
  /// A strided tensor that is not empty, and the measurement that will receive its results.
  struct Task {
    at::Tensor tensor;
    Measurement* measurement;
    Indices indices = {};
  };

  OnDevice(std::shared_ptr<DeviceApi> api, std::function<void(const std::string&)> warn,
           std::size_t max_staged_bytes);

  /// Whether work that is queued now would run. During a graph capture it would not, and the first
  /// such call warns.
  bool can_queue(c10::Device device);
  /// Whether our kernels can read this dtype on the device. Warns once if they fail to load.
  bool has_kernels(c10::Device device, DType dtype);

  /// Queues the work, and sets each measurement's `pending`. See Reducer::measure.
  void measure(std::span<const Task> tasks, const std::shared_ptr<const Request>& request,
               bool raw);
  /// See Reducer::check.
  void check(std::span<const Task> tasks, const Check& check);

  /// See the Reducer's functions of the same names.
  std::optional<std::uint64_t> capture_on(c10::Device device);
  Staged after_replay(c10::Device device, std::uint64_t capture, bool clears);

  void commit() { staging_.commit(); }

 private:
  /// Tensors that can share their launches, and their pending measurements.
  struct Group {
    std::vector<at::Tensor> tensors;
    std::vector<Measurement*> measurements;
    std::vector<StagedMeasurement*> pending;
    std::vector<Indices> indices;
  };
  struct DeviceState {
    cuda::Gpu* gpu = nullptr;
    bool has_kernels = false;
  };

  static std::vector<Group> make_groups(std::span<const Task> tasks, bool by_layout);
  DeviceState& state_of(c10::Device device);
  void* stream_of(c10::Device device) const;
  void disable_kernels(c10::Device device, const std::string& why);
  /// Calls queue(). If the device is out of memory, the group keeps only its shapes. If the GPU has
  /// failed, its measurements report that error.
  template <typename Queue>
  void queue_guarded(const Group& group, const Queue& queue);

  /// Returns false if our kernels cannot run, so that the caller falls back to ATen ops.
  bool queue_kernels(const Group& group, const Pass& pass,
                     const std::shared_ptr<const Request>& request, const Check& check = {});
  void queue_aten_ops(const Group& group, const Pass& pass,
                      const std::shared_ptr<const Request>& request);
  void queue_norms(const Group& group, bool with_l2);
  void queue_custom(const at::Tensor& tensor, const Request& request, StagedMeasurement& pending);
  void queue_channel_rms(const at::Tensor& tensor, StagedMeasurement& pending);
  void queue_sketch(const at::Tensor& tensor, Indices indices, StagedMeasurement& pending);
  void queue_copy(const at::Tensor& tensor, const std::shared_ptr<const Request>& reduced_on_host,
                  bool raw, StagedMeasurement& pending);
  /// Queues a row-major copy of the tensor to the host.
  Staged send(const at::Tensor& tensor);

  std::shared_ptr<DeviceApi> api_;
  std::function<void(const std::string&)> warn_;
  Staging staging_;
  std::unordered_map<c10::Device, DeviceState> devices_;
  bool warned_about_capture_ = false;
  bool warned_about_memory_ = false;
};

}  // namespace tensortap::detail
