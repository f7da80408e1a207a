#pragma once

// Reductions by ATen ops, for any device. They only queue work; see aten_math.h.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>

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

}  // namespace tensortap::detail::aten
