// ATen's ops for the fake accelerator. Each runs the CPU's kernel on the device's own memory, so a
// graph can repeat it on the same addresses.

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "accelerator.h"

namespace tensortap::mock {
namespace {

using torch::jit::Stack;

constexpr c10::DispatchKeySet device_keys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet cpu_keys(c10::DispatchKey::CPU);

bool is_on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_privateuseone();
}
bool is_capturing() { return capture_of(current_stream()) != 0; }

/// A CPU tensor on the same memory, which keeps nothing of `tensor` alive. If an op needs it
/// larger, it moves to memory of its own.
at::Tensor on_host(const at::Tensor& tensor) {
  if (!is_on_device(tensor)) return tensor;
  const c10::Storage& storage = tensor.storage();
  note_use_in_capture(storage);
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                   c10::DataPtr(storage.data_ptr().get(), at::kCPU), c10::GetCPUAllocator(), true),
      cpu_keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

/// Returns the value with each of its tensors replaced by change(tensor).
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, change));
  return list;
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  }
  return tensors;
}

Stack map_tensors(const Stack& values, const std::function<at::Tensor(const at::Tensor&)>& change) {
  Stack out;
  for (const c10::IValue& value : values) {
    out.push_back(value.isDevice() ? c10::Device(at::kCPU) : map_tensors(value, change));
  }
  return out;
}

void make_room(const at::Tensor& tensor) {
  const std::size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.element_size(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef sizes,
                         std::optional<c10::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  make_room(tensor);
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the op has this signature.
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(sizes, &accelerator_allocator(), device_keys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype,
                         std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                         std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(sizes, strides, &accelerator_allocator(), device_keys,
                                           c10::dtype_or_default(dtype));
}

/// Counts an op that has just run. During a capture, it adds `again` to the graph.
void finish_op(std::size_t bytes_read, const std::function<void()>& again) {
  count(&Counters::ops);
  count(&Counters::bytes_read, static_cast<std::int64_t>(bytes_read));
  check(queue(current_stream(), [again](Stream /*on*/) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if (again) again();
  }));
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const c10::DeviceGuard on_device(is_on_device(to) ? to.device() : from.device());
  check(sticky_error());
  // CUDA waits in both directions, but only a wait for results is of interest outside a capture.
  if (!non_blocking && (to.is_cpu() || (from.is_cpu() && is_capturing()))) synchronize();
  const auto run = [source = on_host(from), target = on_host(to)] { target.copy_(source); };
  run();
  finish_op(from.is_cpu() ? 0 : from.nbytes(), is_capturing() ? run : std::function<void()>());
  return to;
}

at::Scalar read_scalar(const at::Tensor& tensor) {
  const c10::DeviceGuard on_device(tensor.device());
  synchronize();
  return on_host(tensor).item();
}

/// On a GPU the host waits for these, since it needs their values or the size of their result.
bool makes_host_wait(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
}

/// The tensors of one call, on the device and as the CPU's kernel sees them.
class Aliases {
 public:
  at::Tensor to_host(const at::Tensor& tensor) {
    if (!is_on_device(tensor)) return tensor;
    for (const auto& [device, host] : pairs_) {
      if (device.is_same(tensor)) return host;
    }
    return pairs_.emplace_back(tensor, on_host(tensor)).second;
  }

  at::Tensor to_device(const at::Tensor& result) const {
    for (const auto& [device, host] : pairs_) {
      if (host.is_same(result)) return device;
    }
    const at::Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
    at::Tensor made =
        empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, {}, {});
    on_host(made).copy_(dense);
    return made;
  }

  /// An op may have resized its `out` argument.
  void follow_resizes() const {
    for (const auto& [device, host] : pairs_) {
      const bool has_moved = host.storage().data() != device.storage().data();
      if (!has_moved && host.sizes() == device.sizes() && host.strides() == device.strides()) {
        continue;
      }
      device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
      if (!has_moved) continue;
      make_room(device);
      on_host(device).copy_(host);
    }
  }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
};

/// A graph keeps the value that a number on the CPU had during the capture.
std::function<void()> repetition_of(const c10::OperatorHandle& op, const Stack& arguments,
                                    const Stack& results) {
  Aliases aliases;
  const auto kept = [&](const at::Tensor& tensor) {
    const bool may_change = tensor.is_cpu() && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return may_change ? tensor.clone() : aliases.to_host(tensor);
  };
  return
      [op, given = map_tensors(arguments, kept), places = tensors_in(map_tensors(results, kept))] {
        Stack stack = given;
        op.redispatchBoxed(cpu_keys, &stack);
        const std::vector<at::Tensor> found = tensors_in(stack);
        for (std::size_t i = 0; i < places.size(); ++i) {
          if (!places[i].is_same(found[i])) places[i].copy_(found[i]);
        }
      };
}

void run_any_op(const c10::OperatorHandle& op, Stack* stack) {
  const auto& parameters = op.schema().arguments();
  const Stack arguments = torch::jit::pop(*stack, parameters.size());
  c10::OptionalDeviceGuard on_device;
  std::size_t bytes_read = 0;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    for (const at::Tensor& tensor : tensors_in(arguments[i])) {
      if (!is_on_device(tensor)) continue;
      on_device.reset_device(tensor.device());
      if (!parameters[i].is_out()) bytes_read += tensor.nbytes();
    }
  }
  check(sticky_error());
  if (makes_host_wait(op)) synchronize();

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Aliases aliases;
  Stack on_cpu =
      map_tensors(arguments, [&](const at::Tensor& one) { return aliases.to_host(one); });
  op.redispatchBoxed(cpu_keys, &on_cpu);
  aliases.follow_resizes();
  const Stack results =
      map_tensors(on_cpu, [&](const at::Tensor& one) { return aliases.to_device(one); });
  finish_op(bytes_read, is_capturing() ? repetition_of(op, arguments, results) : nullptr);
  stack->insert(stack->end(), results.begin(), results.end());
}

// NOLINTBEGIN(bugprone-throwing-static-initialization)
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_local_scalar_dense", read_scalar);
  library.impl("record_stream", [](at::Tensor& /*tensor*/, c10::Stream /*stream*/) {});

  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage",
               static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);

  // For an unknown device, ATen would refuse these or take them apart into many ops.
  for (const char* name :
       {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_any_op>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_any_op>());
}
// NOLINTEND(bugprone-throwing-static-initialization)

}  // namespace
}  // namespace tensortap::mock
