#include "tensortap/torch/weak_tensor.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "tensortap/torch/tensors.h"

namespace tensortap::detail {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

bool WeakTensor::can_refer_to(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet unusual{Key::Python,     Key::Conjugate, Key::Negative,
                                        Key::ZeroTensor, Key::Batched,   Key::Functionalize};
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  // An inference tensor has no version, so a change in place would go unnoticed.
  return impl.has_storage() && !impl.key_set().has_any(unusual) && !impl.is_nested() &&
         !tensor.is_inference() && (impl.is_cpu() ? is_plain_cpu(tensor) : has_elements(tensor)) &&
         impl.is_non_overlapping_and_dense();
}

WeakTensor::WeakTensor(const at::Tensor& tensor)
    : storage_(tensor.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl()),
      counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      version_(counter_.current_version()),
      dtype_(tensor.dtype()),
      offset_(tensor.storage_offset()),
      count_(tensor.numel()) {
  if (!tensor.is_cpu()) stream_ = current_stream(tensor.device());
}

// The weak reference keeps the storage's address from being used again.
bool WeakTensor::is(const at::Tensor& tensor) const {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return storage_ &&
         storage_->_unsafe_get_target() == impl.unsafe_storage().unsafeGetStorageImpl() &&
         offset_ == impl.storage_offset() && count_ == impl.numel() && dtype_ == impl.dtype() &&
         version_ == counter_.current_version() &&
         version_ == impl.version_counter().current_version();
}

at::Tensor WeakTensor::lock() const {
  if (!storage_ || storage_->expired() || version_ != counter_.current_version()) return {};
  if (stream_ && *stream_ != current_stream(stream_->device())) return {};
  c10::Storage storage(storage_->lock());
  if (!storage) return {};
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(dtype_.toScalarType(), c10::kStrided, storage.device()));
  at::Tensor flat = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype_);
  flat.unsafeGetTensorImpl()->set_sizes_contiguous({count_});
  flat.unsafeGetTensorImpl()->set_storage_offset(offset_);
  return has_elements(flat) ? flat : at::Tensor();  // Offloading empties a storage and keeps it.
}

}  // namespace tensortap::detail
