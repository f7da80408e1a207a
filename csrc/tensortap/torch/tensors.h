#pragma once

// Tells the many kinds of at::Tensor apart, and turns each into an ordinary strided one.

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>
#include <span>
#include <vector>

#include "tensortap/stats/dtype.h"

namespace tensortap::detail {

DType dtype_of(at::ScalarType type);
at::ScalarType scalar_type_of(DType dtype);

/// The dtype that is recorded: float32 for a quantized tensor.
DType dtype_of(const at::Tensor& tensor);

/// The shape that is recorded. A nested tensor is flat, and a symbolic size is -1.
std::vector<std::int64_t> shape_of(const at::Tensor& tensor);

/// The sizes of an ordinary tensor, without a copy.
inline std::span<const std::int64_t> sizes_of(const at::Tensor& tensor) {
  return {tensor.sizes().data(), tensor.sizes().size()};
}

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

inline bool is_half_precision(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16;
}

/// Whether it has exactly one element.
inline bool is_single(const at::Tensor& tensor) {
  return !tensor.is_nested() && tensor.sym_numel() == 1;
}

/// Whether it is a trainable leaf whose `.grad` is set.
inline bool has_gradient(const at::Tensor& tensor) {
  return tensor.requires_grad() && tensor.is_leaf() && tensor.grad().defined();
}

inline bool is_on_accelerator(const at::Tensor& tensor) {
  return !tensor.is_cpu() && !tensor.is_meta();
}

bool is_sparse(const at::Tensor& tensor);

/// Whether a strided tensor is dense, with dimension 1 running fastest.
bool is_channels_last(const at::Tensor& tensor);

/// How often a large tensor that was made by `expand` repeats each element of its memory. It is 1
/// for any other tensor.
std::int64_t repeats_of(const at::Tensor& tensor);
/// Returns such a tensor with size 1 along the expanded dimensions.
at::Tensor without_repeats(const at::Tensor& tensor);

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
