#include "tensortap/torch/weak_tensor.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <utility>

#include "tensortap/torch/tensors.h"

namespace tensortap::detail {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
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

void RecentTensors::add(const at::Tensor& tensor, std::int32_t event) {
  // `torch.utils.swap_tensors` refuses a parameter that has a weak reference.
  if (tensor.requires_grad() && tensor.is_leaf()) return;
  Recent& recent = recent_[count_++ % recent_.size()];
  recent.tensor.emplace(tensor.getIntrusivePtr());
  recent.version = version_of(tensor);
  recent.event = event;
  if (!tensor.is_cpu()) {
    recent.elements = WeakTensor::can_refer_to(tensor) ? WeakTensor(tensor) : WeakTensor();
  }
}

std::int32_t RecentTensors::find(const at::Tensor& tensor, std::int64_t changes) const {
  for (const Recent& recent : recent_) {
    if (recent.tensor && recent.tensor->_unsafe_get_target() == tensor.unsafeGetTensorImpl() &&
        recent.version + changes == version_of(tensor)) {
      return recent.event;
    }
  }
  return -1;
}

std::int32_t RecentTensors::find_view(const at::Tensor& view) const {
  if (view.is_cpu() || !view.is_view() || !WeakTensor::can_refer_to(view)) return -1;
  const auto found =
      std::ranges::find_if(recent_, [&](const Recent& recent) { return recent.elements.is(view); });
  return found != recent_.end() ? found->event : -1;
}

void RecentTensors::clear() {
  if (std::exchange(count_, 0) > 0) recent_ = {};
}

}  // namespace tensortap::detail
