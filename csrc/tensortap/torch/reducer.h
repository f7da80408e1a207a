#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensortap/stats/request.h"
#include "tensortap/stats/sketch.h"
#include "tensortap/store/measurement.h"
#include "tensortap/torch/tensors.h"

namespace tensortap::detail {

class DeviceApi;
namespace cuda {
struct Condition;
}

/// Options for Reducer::check. See cuda::Work for the two conditions.
struct Check {
  bool wants_norm = false;
  cuda::Condition* sets = nullptr;
  const cuda::Condition* needs = nullptr;
};

/// Reduces and copies tensors on the device where they are. It is not thread-safe.
class Reducer {
 public:
  /// Receives warnings on the thread that calls the Reducer, at most once for each cause.
  using Warn = std::function<void(const std::string&)>;

  /// Warns through torch.
  Reducer();
  explicit Reducer(Warn warn);
  /// If a stream's buffer would exceed `max_staged_bytes`, it goes to the host before `commit`.
  Reducer(Warn warn, std::shared_ptr<DeviceApi> api, std::size_t max_staged_bytes = 2U << 20U);
  ~Reducer();

  /// Computes `request` if it is not null, and copies the elements if `raw` is set. If neither is
  /// wanted, it reads no element and accepts any tensor. Otherwise it throws unless `has_elements`
  /// holds. A later in-place op does not change the measurement, and the tensor is not kept alive.
  ///
  /// For a CPU tensor, the measurement is complete on return. For another device it is `pending`,
  /// and its results may not leave the device until `commit`. While a CUDA graph is being captured,
  /// the measurement has only the dtype and the shape.
  Measurement measure(const at::Tensor& tensor, const std::shared_ptr<const Request>& request,
                      bool raw, const Indices& indices = {});

  /// Measures each tensor in the same way. On a GPU, the tensors share their kernel launches.
  std::vector<Measurement> measure(std::span<const at::Tensor> tensors,
                                   const std::shared_ptr<const Request>& request, bool raw);

  /// Looks for NaN and Inf in strided tensors on a device, as cheaply as that device can. Our
  /// kernels give the ten statistics, even within a CUDA graph. Without them it gives abs_max, and
  /// l2 if `wants_norm` is set. If a tensor was not read, its measurement has no `request`.
  std::vector<Measurement> check(std::span<const at::Tensor> tensors, const Check& check);
  /// Whether the tensor is reduced immediately, by the CPU kernels.
  bool is_on_host(const at::Tensor& tensor) const;
  /// Whether a tensor on a device is reduced by our CUDA kernels, and not by ATen ops.
  bool has_kernels(const at::Tensor& tensor);

  /// Returns the id of the CUDA graph being captured on the device's current stream, if any.
  std::optional<std::uint64_t> capture_on(c10::Device device);
  /// Call this after each replay of a graph. Pass copies of the measurements that `check` returned
  /// during the capture, and it points them to the results of this replay. See cuda::Gpu for
  /// `clears`.
  void after_replay(c10::Device device, std::uint64_t capture,
                    std::span<Measurement* const> measurements, bool clears = true);

  /// Returns the Summary of an ordinary CPU tensor, faster than `measure`. For any other tensor it
  /// returns nothing.
  std::optional<Summary> summarize_on_host(const at::Tensor& tensor) const;

  /// Starts copying all pending results to the host, and returns without waiting.
  void commit();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensortap::detail
