// The ops through which a compiled graph reports module calls and gradients.
// python/tensortap/_record/compiled.py puts them into the graph.

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <string>
#include <utility>
#include <vector>

#include "tensortap/bindings/python_recorder.h"
#include "tensortap/torch/proxy_tensor.h"

namespace tensortap::detail {
namespace {

/// A graph can pass only tensors from op to op. So we hide an object of ours in a tensor, as the
/// owner of that tensor's memory.
template <typename Content>
struct OpaqueHandle {
  alignas(64) std::int64_t element = 0;
  Content content;

  static void destroy(void* handle) { delete static_cast<OpaqueHandle*>(handle); }

  static at::Tensor pack(Content content) {
    auto* handle = new OpaqueHandle{0, std::move(content)};
    c10::Storage storage({}, sizeof element, {&handle->element, handle, destroy, at::kCPU});
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
        caffe2::TypeMeta::Make<std::int64_t>());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({1});
    return tensor;
  }

  /// Returns null if the tensor is a copy of the one that `pack` made.
  static Content* unpack(const at::Tensor& tensor) {
    auto* handle = tensor.storage().data_ptr().cast_context<OpaqueHandle>(destroy);
    return handle != nullptr ? &handle->content : nullptr;
  }
};

struct LayerOfRecorder {
  std::weak_ptr<PythonRecorder> owner;  // A graph may keep its inputs for ever.
  Layer* layer;
};

/// What `report` returns: the proxies of the call's distinct tensors. See Note [Proxy tensors].
using Proxies = OpaqueHandle<std::vector<ProxyTensor>>;

/// The four numbers that the argument `facts` has for each tensor.
struct Facts {
  std::int64_t awaits_gradient;
  std::int64_t earlier_report;  // An index into `earlier_reports`, or -1 for a new tensor.
  std::int64_t earlier_place;   // Its index among the tensors of that report.
  std::int64_t changes;         // How often it was changed in place since.
};

ProxyTensor proxy_for(const at::Tensor& value, const Facts& facts, at::TensorList earlier_reports) {
  const auto* earlier =
      facts.earlier_report < 0 ? nullptr : Proxies::unpack(earlier_reports[facts.earlier_report]);
  ProxyTensor proxy = earlier != nullptr && facts.earlier_place < std::ssize(*earlier)
                          ? ProxyTensor((*earlier)[facts.earlier_place], value, facts.changes)
                          : ProxyTensor(value);
  if (facts.awaits_gradient != 0) proxy.await_gradient();
  return proxy;
}

/// `keys` and `places` name the inputs and then the outputs, as indices of `tensors`.
at::Tensor report_call(const at::Tensor& handle, bool after, bool grad_enabled,
                       at::TensorList tensors, at::IntArrayRef facts,
                       at::TensorList earlier_reports, const std::vector<std::string>& keys,
                       at::IntArrayRef places, std::int64_t input_count) {
  const auto* site = OpaqueHandle<LayerOfRecorder>::unpack(handle);
  const auto owner = site != nullptr ? site->owner.lock() : nullptr;
  if (!owner) return Proxies::pack({});

  const Phase phase = after ? Phase::after : Phase::before;
  const CallNeeds needs = owner->needs_of(*site->layer, phase);
  std::vector<ProxyTensor> proxies;
  if (needs.call) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const auto own = facts.slice(4 * i, 4);
      proxies.push_back(proxy_for(tensors[i], {own[0], own[1], own[2], own[3]}, earlier_reports));
    }
    KeyedTensors inputs;
    KeyedTensors outputs;
    for (std::int64_t i = 0; i < std::ssize(keys); ++i) {
      const bool is_input = i < input_count;
      if (!(is_input ? needs.inputs : needs.outputs)) continue;
      (is_input ? inputs : outputs).push_back({keys[i], proxies.at(places.at(i)).tensor()});
    }
    const c10::AutoGradMode as_traced(grad_enabled);
    const CallTensors all{inputs, outputs, /*in_graph=*/true};
    PythonRecorder::without_gil(
        [&] { owner->recorder->report(&Recording::on_call, *site->layer, phase, all); });
    for (ProxyTensor& proxy : proxies) proxy.release();
  }
  if (owner->recorder->has_pending_messages()) {
    const py::gil_scoped_acquire gil;
    owner->deliver();
  }
  return Proxies::pack(std::move(proxies));
}

void report_gradient(const at::Tensor& of_report, std::int64_t place, const at::Tensor& gradient) {
  const auto* proxies = Proxies::unpack(of_report);
  if (proxies == nullptr || place >= std::ssize(*proxies)) return;
  PythonRecorder::without_gil([&] { (*proxies)[place].pass_gradient(gradient); });
}

}  // namespace

at::Tensor make_layer_handle(const Reporter& reporter) {
  const c10::InferenceMode ordinary(false);
  return OpaqueHandle<LayerOfRecorder>::pack({reporter.owner, reporter.layer});
}

// NOLINTNEXTLINE(bugprone-*,performance-*)
TORCH_LIBRARY_FRAGMENT(tensortap, library) {
  // A CUDA graph would replay our kernels without running the op that decides whether to launch
  // them.
  const std::vector tags{at::Tag::cudagraph_unsafe};
  library.def(
      "report(Tensor handle, bool after, bool grad_enabled, Tensor[] tensors, int[] facts, "
      "Tensor[] earlier_reports, str[] keys, int[] places, int input_count) -> Tensor",
      tags);
  library.def("report_gradient(Tensor report, int place, Tensor gradient) -> ()", tags);
  library.impl("report", c10::DispatchKey::CompositeExplicitAutograd, report_call);
  library.impl("report_gradient", c10::DispatchKey::CompositeExplicitAutograd, report_gradient);
  for (const char* name : {"report", "report_gradient"}) {
    library.impl(name, c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace tensortap::detail
