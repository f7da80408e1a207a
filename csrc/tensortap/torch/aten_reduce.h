#pragma once

// Reductions by ATen ops, for any device. They only queue work; see aten_math.h.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "tensortap/stats/pass.h"

namespace tensortap::detail::aten {

/// Work that has been queued: its outcome as a uint8 tensor, and how to read that on the host.
template <typename T>
struct Queued {
  at::Tensor bytes;
  std::function<T(const std::byte*)> read;
};

/// `tensor` is strided and not empty, here and below.
Queued<PassResult> queue_pass(const at::Tensor& tensor, const Pass& pass, bool has_float64);

/// Takes prod or dead_units. The value means nothing if no element is finite.
Queued<double> queue_extra(const at::Tensor& tensor, const Reduction& reduction, bool has_float64);

/// Takes abs_max, and perhaps l2, of tensors of one device and dtype, with one op for each. The
/// first is finite exactly if all elements are.
class Norms {
 public:
  /// `tensors` must outlive it.
  Norms(std::span<const at::Tensor> tensors, bool with_l2);

  std::size_t bytes() const;
  /// Each of these two queues the work. The second writes to a uint8 tensor of `bytes()`.
  at::Tensor stacked() const;
  void stack_into(const at::Tensor& bytes) const;
  /// Reads one tensor's numbers on the host. Of NaN and Inf, it tells only that there is one.
  std::function<Summary(const std::byte*)> reader(std::size_t index) const;

 private:
  std::vector<at::Tensor> all() const;

  std::span<const at::Tensor> tensors_;
  bool with_l2_;
  at::ScalarType real_;
  at::ScalarType computed_in_;
};

}  // namespace tensortap::detail::aten
