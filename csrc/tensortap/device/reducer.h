#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "tensortap/device/tensors.h"
#include "tensortap/stats/request.h"
#include "tensortap/store/measurement.h"

namespace tensortap::detail {

/// Whether no element of a CPU tensor is NaN or Inf. `has_elements` must hold.
bool all_finite(const at::Tensor& tensor);

/// Reduces and copies tensors on the device where they live. Not thread-safe.
class Reducer {
 public:
  Reducer();
  ~Reducer();

  /// Takes the tensor as it is now: a later in-place op does not alter the measurement, and the
  /// tensor is not kept alive. With no request and no `raw`, reads no element and takes any
  /// tensor; otherwise `has_elements` must hold. On the CPU the measurement is whole on return; on
  /// another device it is `pending` until `commit`.
  Measurement measure(const at::Tensor& tensor, const std::shared_ptr<const Request>& request,
                      bool raw);

  /// Starts the copy to the host of all that is pending. Does not wait for it.
  void commit();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensortap::detail
