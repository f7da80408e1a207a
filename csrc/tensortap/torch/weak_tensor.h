#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <optional>

namespace tensortap::detail {

/// Remembers where a tensor's elements are, without keeping them alive. It refers to the storage,
/// because what autograd saves for backward is another tensor on the same storage.
class WeakTensor {
 public:
  /// Whether the tensor is an ordinary one whose elements fill one range of memory.
  static bool can_refer_to(const at::Tensor& tensor);

  /// Refers to nothing.
  WeakTensor() = default;
  explicit WeakTensor(const at::Tensor& tensor);

  /// Whether the tensor has these very elements, in any shape, and they have not changed since.
  bool is(const at::Tensor& tensor) const;
  /// The elements as a flat tensor. It is undefined if they were freed or changed in place, or if
  /// they were made on another stream, which the current one may not have waited for.
  at::Tensor lock() const;

 private:
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;
  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  std::uint32_t version_ = 0;
  caffe2::TypeMeta dtype_;
  std::int64_t offset_ = 0;
  std::int64_t count_ = 0;
  std::optional<c10::Stream> stream_;  // None on the CPU.
};

}  // namespace tensortap::detail
