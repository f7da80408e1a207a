#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <array>
#include <cstdint>
#include <optional>

namespace tensortap::detail {

/// Remembers where a tensor's elements are, without keeping them alive. It refers to the storage,
/// because what autograd saves for backward is another tensor on the same storage.
class WeakTensor {
 public:
  /// Whether the tensor is an ordinary one whose elements fill one range of memory.
  static bool can_refer_to(const at::Tensor& tensor);

  /// Refers to no tensor.
  WeakTensor() = default;
  explicit WeakTensor(const at::Tensor& tensor);

  /// Whether the tensor has these very elements, in any shape, and they have not changed since.
  bool is(const at::Tensor& tensor) const;
  /// Returns the elements as a flat tensor. It is undefined if they were freed or changed in place,
  /// or if they were made on another stream, which the current one may not have waited for.
  at::Tensor lock() const;

 private:
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;
  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  std::uint32_t version_ = 0;
  caffe2::TypeMeta dtype_;
  std::int64_t offset_ = 0;
  std::int64_t count_ = 0;
  std::optional<c10::Stream> stream_;  // It is empty on the CPU.
};

/// Remembers the watch's events for the last few tensors, without keeping those alive. One layer's
/// output is usually the next layer's input, and need not be read twice.
class RecentTensors {
 public:
  void add(const at::Tensor& tensor, std::int32_t event);
  /// Returns the event of this very tensor, if it has been changed in place exactly `changes` times
  /// since. Otherwise it returns -1.
  std::int32_t find(const at::Tensor& tensor, std::int64_t changes = 0) const;
  /// Returns the event of a tensor on a device that has the same elements as `view`, or -1.
  std::int32_t find_view(const at::Tensor& view) const;
  void clear();

 private:
  struct Recent {
    // This reference only keeps the tensor's address from being used again.
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> tensor;
    std::int64_t version = 0;
    std::int32_t event = -1;
    WeakTensor elements;  // It is set only on a device.
  };

  std::array<Recent, 16> recent_;
  std::size_t count_ = 0;
};

}  // namespace tensortap::detail
