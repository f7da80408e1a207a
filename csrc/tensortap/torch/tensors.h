#pragma once

// The many kinds of at::Tensor, and how each comes down to plain strided memory.

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>
#include <vector>

#include "tensortap/stats/dtype.h"

namespace tensortap::detail {

DType dtype_of(at::ScalarType type);
at::ScalarType scalar_type_of(DType dtype);

/// The dtype that is recorded: float32 for a quantized tensor.
DType dtype_of(const at::Tensor& tensor);

/// The shape that is recorded. A nested tensor is flat, and a symbolic size is -1.
std::vector<std::int64_t> shape_of(const at::Tensor& tensor);

/// Whether it is a Python subclass with a dispatch of its own, such as DTensor.
inline bool has_python_dispatch(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

/// Whether its elements can be read. Those of a meta or fake tensor, of a functorch wrapper, of a
/// subclass with its own dispatch, of a freed storage or of an unknown dtype cannot.
bool has_elements(const at::Tensor& tensor);

/// Whether it is an ordinary strided CPU tensor, whose elements can be read in place.
bool is_plain_cpu(const at::Tensor& tensor);

inline bool can_be_nonfinite(const at::Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

inline bool is_on_accelerator(const at::Tensor& tensor) {
  return !tensor.is_cpu() && !tensor.is_meta();
}

bool is_sparse(const at::Tensor& tensor);

/// Whether a strided tensor is dense, with dimension 1 running fastest.
bool is_channels_last(const at::Tensor& tensor);

/// An ordinary strided tensor with the same elements, on the same device; the tensor itself if it
/// is one. Call it under `Unobserved`.
at::Tensor plain_form(const at::Tensor& tensor);

/// While it lives, this thread's ATen calls bypass autograd, autocast, tracing, functorch and
/// dispatch modes, so that they leave no mark on training.
class Unobserved {
 public:
  Unobserved();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::NoGradGuard no_grad_;
};

}  // namespace tensortap::detail
