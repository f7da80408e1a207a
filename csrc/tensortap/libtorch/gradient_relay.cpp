#include "tensortap/libtorch/gradient_relay.h"

#include <c10/core/GradMode.h>

#include "tensortap/torch/autograd.h"

namespace tensortap::detail {

/// A leaf outlives the graph, and so does its hook. It gets one, which each call arms.
struct GradientRelay::Leaf {
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  std::string key;
  std::atomic<bool> armed = true;
};

void GradientRelay::follow(const KeyedTensor& output) {
  const at::Tensor& tensor = output.tensor;
  if (!c10::GradMode::is_enabled() || !tensor.requires_grad()) return;
  if (tensor.is_leaf()) return follow_leaf(output);
  on_gradient(tensor, [self = shared_from_this(), key = output.key](const at::Tensor& gradient) {
    self->deliver(key, gradient);
  });
}

void GradientRelay::follow_leaf(const KeyedTensor& output) {
  const std::lock_guard lock(mutex_);
  std::erase_if(leaves_, [](const auto& leaf) { return leaf->tensor.expired(); });
  for (const auto& leaf : leaves_) {
    if (leaf->tensor.lock() == output.tensor.getIntrusivePtr() && leaf->key == output.key) {
      leaf->armed = true;
      return;
    }
  }
  const std::shared_ptr<Leaf> leaf(
      new Leaf{decltype(Leaf::tensor)(output.tensor.getIntrusivePtr()), output.key});
  leaves_.push_back(leaf);
  output.tensor.register_hook(
      [relay = weak_from_this(), weak = std::weak_ptr(leaf)](const at::Tensor& gradient) {
        const auto self = relay.lock();
        const auto held = weak.lock();
        if (self && held && held->armed.exchange(false)) self->deliver(held->key, gradient);
      });
}

void GradientRelay::deliver(const std::string& key, const at::Tensor& gradient) const {
  if (gradient.defined() && !stopped_) hook_({key, gradient});
}

}  // namespace tensortap::detail
