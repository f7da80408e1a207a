#include "tensortap/torch/tensors.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

using Key = c10::DispatchKey;

constexpr std::array<std::pair<at::ScalarType, DType>, 21> dtypes{{
    {at::kFloat, DType::float32},
    {at::kBFloat16, DType::bfloat16},
    {at::kHalf, DType::float16},
    {at::kDouble, DType::float64},
    {at::kLong, DType::int64},
    {at::kBool, DType::boolean},
    {at::kChar, DType::int8},
    {at::kShort, DType::int16},
    {at::kInt, DType::int32},
    {at::kByte, DType::uint8},
    {at::kUInt16, DType::uint16},
    {at::kUInt32, DType::uint32},
    {at::kUInt64, DType::uint64},
    {at::kComplexHalf, DType::complex32},
    {at::kComplexFloat, DType::complex64},
    {at::kComplexDouble, DType::complex128},
    {at::kFloat8_e4m3fn, DType::float8_e4m3fn},
    {at::kFloat8_e4m3fnuz, DType::float8_e4m3fnuz},
    {at::kFloat8_e5m2, DType::float8_e5m2},
    {at::kFloat8_e5m2fnuz, DType::float8_e5m2fnuz},
    {at::kFloat8_e8m0fnu, DType::float8_e8m0fnu},
}};

/// Whether the storage holds every element. FSDP frees a storage and keeps the sizes.
bool storage_is_whole(const c10::TensorImpl& impl) {
  if (impl.numel() == 0) return true;
  if (!impl.has_storage()) return false;
  std::int64_t span = impl.numel();
  if (!impl.is_contiguous()) {
    span = 1;
    for (std::int64_t i = 0; i < impl.dim(); ++i) span += (impl.size(i) - 1) * impl.stride(i);
  }
  const c10::Storage& storage = impl.unsafe_storage();
  return storage.nbytes() >= (impl.storage_offset() + span) * impl.itemsize() &&
         storage.data() != nullptr;
}

at::Tensor flatten_nested(const at::Tensor& tensor) {
  std::vector<at::Tensor> parts{at::zeros({0}, at::device(tensor.device()).dtype(tensor.dtype()))};
  if (tensor.numel() == 0) return parts[0];
  for (const at::Tensor& part : tensor.unbind()) parts.push_back(part.reshape(-1));
  return at::cat(parts);
}

}  // namespace

DType dtype_of(at::ScalarType type) {
  for (const auto& [theirs, ours] : dtypes) {
    if (theirs == type) return ours;
  }
  return DType::unknown;
}

at::ScalarType scalar_type_of(DType dtype) {
  for (const auto& [theirs, ours] : dtypes) {
    if (ours == dtype) return theirs;
  }
  fail(Error::Kind::argument, "This dtype has no counterpart in torch.");
}

DType dtype_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return DType::unknown;
  return tensor.is_quantized() ? DType::float32 : dtype_of(tensor.scalar_type());
}

std::vector<std::int64_t> shape_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (tensor.is_nested()) {
    return {has_python_dispatch(tensor) ? -1 : tensor.sym_numel().maybe_as_int().value_or(-1)};
  }
  std::vector<std::int64_t> shape;
  shape.reserve(tensor.dim());
  for (const c10::SymInt& size : tensor.sym_sizes())
    shape.push_back(size.maybe_as_int().value_or(-1));
  return shape;
}

bool is_plain_cpu(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet ordinary{Key::CPU, Key::AutogradCPU, Key::ADInplaceOrView,
                                         Key::AutocastCPU};
  return tensor.defined() && (tensor.key_set() | ordinary) == ordinary &&
         dtype_of(tensor.scalar_type()) != DType::unknown &&
         storage_is_whole(*tensor.unsafeGetTensorImpl());
}

bool is_sparse(const at::Tensor& tensor) {
  return tensor.is_sparse() || tensor.key_set().has_any(c10::sparse_csr_ks);
}

bool is_channels_last(const at::Tensor& tensor) {
  return tensor.is_contiguous(at::MemoryFormat::ChannelsLast) ||
         tensor.is_contiguous(at::MemoryFormat::ChannelsLast3d);
}

bool has_elements(const at::Tensor& tensor) {
  if (is_plain_cpu(tensor)) return true;
  if (dtype_of(tensor) == DType::unknown || has_python_dispatch(tensor)) return false;
  constexpr c10::DispatchKeySet wrappers{Key::Batched, Key::FuncTorchBatched,
                                         Key::BatchedNestedTensor, Key::FuncTorchGradWrapper};
  if (tensor.is_meta() || tensor.key_set().has_any(wrappers)) return false;
  // Lazy backends have no storage, and always functionalize.
  if (tensor.is_xla() || tensor.is_lazy()) return true;
  if (tensor.key_set().has(Key::Functionalize)) return false;
  return tensor._is_zerotensor() || tensor.is_nested() || tensor.is_mkldnn() ||
         tensor.is_quantized() || is_sparse(tensor) ||
         storage_is_whole(*tensor.unsafeGetTensorImpl());
}

std::int64_t repeats_of(const at::Tensor& tensor) {
  constexpr std::int64_t fewest_elements = std::int64_t{1} << 16U;
  if (tensor.layout() != at::kStrided || tensor.is_nested() || !has_elements(tensor) ||
      tensor.numel() < fewest_elements) {
    return 1;
  }
  std::int64_t times = 1;
  for (std::int64_t i = 0; i < tensor.dim(); ++i)
    times *= tensor.stride(i) == 0 ? tensor.size(i) : 1;
  return times;
}

at::Tensor without_repeats(const at::Tensor& tensor) {
  const Unobserved unobserved;
  at::DimVector sizes(tensor.sizes());
  for (std::int64_t i = 0; i < tensor.dim(); ++i) sizes[i] = tensor.stride(i) == 0 ? 1 : sizes[i];
  return tensor.as_strided(sizes, tensor.strides());
}

at::Tensor plain_form(const at::Tensor& tensor) {
  if (tensor._is_zerotensor()) return at::zeros({}, tensor.options()).expand(tensor.sizes());
  if (tensor.is_nested()) return flatten_nested(tensor);
  if (tensor.is_quantized()) return tensor.dequantize();
  if (tensor.is_mkldnn() || is_sparse(tensor)) return tensor.to_dense();
  return tensor.is_conj() || tensor.is_neg() ? tensor.resolve_conj().resolve_neg() : tensor;
}

Unobserved::Unobserved()
    : keys_(c10::DispatchKeySet(Key::BackendSelect),
            c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}

}  // namespace tensortap::detail
