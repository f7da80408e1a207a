#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensortap/device/tensors.h"
#include "tensortap/stats/request.h"
#include "tensortap/store/measurement.h"

namespace tensortap::detail {

class DeviceApi;

/// Reduces and copies tensors on the device where they live. Not thread-safe.
class Reducer {
 public:
  /// Called inside `measure`, at most once for each cause.
  using Warn = std::function<void(const std::string&)>;

  /// Warns through torch.
  Reducer();
  explicit Reducer(Warn warn);
  /// A stream's staged bytes go to the host early when they would pass `most_staged_bytes`.
  Reducer(Warn warn, std::shared_ptr<DeviceApi> api, std::size_t most_staged_bytes = 64U << 20U);
  ~Reducer();

  /// Takes the tensor as it is now: a later in-place op does not alter the measurement, and the
  /// tensor is not kept alive. With no request and no `raw`, reads no element and takes any
  /// tensor; otherwise `has_elements` must hold. On the CPU the measurement is whole on return; on
  /// another device it is `pending` until `commit`. While a CUDA graph is being captured it has
  /// only the shape: no `request` and no `raw`.
  Measurement measure(const at::Tensor& tensor, const std::shared_ptr<const Request>& request,
                      bool raw);

  /// The same of each tensor. On a GPU they share their launches.
  std::vector<Measurement> measure(std::span<const at::Tensor> tensors,
                                   const std::shared_ptr<const Request>& request, bool raw);

  /// A short cut for an ordinary CPU tensor. Gives nothing for any other.
  std::optional<Summary> summarize_on_host(const at::Tensor& tensor) const;

  /// Starts the copy to the host of all that is pending. Does not wait for it.
  void commit();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensortap::detail
