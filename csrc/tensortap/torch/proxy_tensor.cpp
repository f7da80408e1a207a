#include "tensortap/torch/proxy_tensor.h"

#include <torch/csrc/autograd/function.h>

#include <memory>
#include <type_traits>
#include <utility>

namespace tensortap::detail {
namespace {

namespace ag = torch::autograd;

/// This node only holds hooks, and is part of no graph.
struct ProxyNode final : ag::Node {
  ag::variable_list apply(ag::variable_list&& gradients) override { return std::move(gradients); }
};

// Torch releases differ in how they point to a node.
template <typename Node = ProxyNode>
auto make_node() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>();
  } else {
    return std::make_shared<Node>();
  }
}

at::Tensor alias_of(const at::Tensor& value) {
  using Version = c10::VariableVersion;
  const Version version = value.is_inference() ? Version(Version::DISABLED) : Version(0);
  return at::Tensor(value.unsafeGetTensorImpl()->shallow_copy_and_detach(version, true));
}

}  // namespace

ProxyTensor::ProxyTensor(const at::Tensor& value) : tensor_(alias_of(value)) {}

ProxyTensor::ProxyTensor(const ProxyTensor& earlier, const at::Tensor& value, std::int64_t changes)
    : tensor_(earlier.tensor_) {
  if (tensor_.is_inference() || tensor_.key_set() != value.key_set()) {
    tensor_ = alias_of(value);
    return;
  }
  tensor_.unsafeGetTensorImpl()->shallow_copy_from(value.getIntrusivePtr());
  for (; changes > 0; --changes) ag::impl::bump_version(tensor_);
}

void ProxyTensor::await_gradient() {
  if (tensor_.is_inference()) return;
  const auto node = make_node();
  ag::impl::set_gradient_edge(tensor_, {node, 0});
  run_hooks_ = [node](const at::Tensor& gradient) {
    for (const auto& hook : node->tensor_pre_hooks()) (*hook)({gradient});
  };
}

void ProxyTensor::pass_gradient(const at::Tensor& gradient) const {
  if (run_hooks_) run_hooks_(gradient);
}

void ProxyTensor::release() {
  if (tensor_.has_storage()) tensor_.unsafeGetTensorImpl()->FreeMemory();
}

bool is_proxy(const at::Tensor& tensor) {
  return dynamic_cast<const ProxyNode*>(ag::impl::grad_fn_unsafe(tensor)) != nullptr;
}

}  // namespace tensortap::detail
