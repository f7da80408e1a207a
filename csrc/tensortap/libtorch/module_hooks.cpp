#include "tensortap/libtorch/module_hooks.h"

#include <c10/core/GradMode.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "tensortap/base/text.h"
#include "tensortap/libtorch/observe.h"
#include "tensortap/torch/autograd.h"

namespace tensortap::detail {
namespace {

/// Passes the gradients of a module's outputs to one gradient hook.
class GradientRelay : public std::enable_shared_from_this<GradientRelay> {
 public:
  explicit GradientRelay(GradientHook hook) : hook_(std::move(hook)) {}

  /// Passes on the gradient of the output's present value, even if it is later changed in place.
  void add_output(const KeyedTensor& output) {
    const at::Tensor& tensor = output.tensor;
    if (!c10::GradMode::is_enabled() || !tensor.requires_grad()) return;
    if (tensor.is_leaf()) return add_leaf(output);
    on_gradient(tensor, [self = shared_from_this(), key = output.key](const at::Tensor& gradient) {
      self->deliver(key, gradient);
    });
  }

  void stop() { stopped_ = true; }

 private:
  /// An output that is a leaf tensor, such as the input that an Identity returns. A leaf's hook
  /// outlives the graph, so we register it once, and it reports only after a call of the module.
  struct Leaf {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    std::string key;
    std::atomic<bool> awaits_gradient = true;
  };

  void add_leaf(const KeyedTensor& output) {
    const std::lock_guard lock(mutex_);
    std::erase_if(leaves_, [](const auto& leaf) { return leaf->tensor.expired(); });
    for (const auto& leaf : leaves_) {
      if (leaf->tensor.lock() == output.tensor.getIntrusivePtr() && leaf->key == output.key) {
        leaf->awaits_gradient = true;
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
          if (self && held && held->awaits_gradient.exchange(false))
            self->deliver(held->key, gradient);
        });
  }

  void deliver(const std::string& key, const at::Tensor& gradient) const {
    if (gradient.defined() && !stopped_) hook_({key, gradient});
  }

  GradientHook hook_;
  std::atomic<bool> stopped_ = false;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Leaf>> leaves_;
};

void require_callable(bool callable) {
  if (!callable) fail(Error::Kind::argument, "the hook is an empty function. Pass a callable.");
}

}  // namespace

HookHandle add_forward_pre_hook(const torch::nn::Module& module, ForwardPreHook hook) {
  require_callable(hook != nullptr);
  auto enter = [hook = std::move(hook)](const LazyTensors& inputs) { hook(inputs.get()); };
  return observe(module, {.enter = std::move(enter)});
}

HookHandle add_forward_hook(const torch::nn::Module& module, ForwardHook hook) {
  require_callable(hook != nullptr);
  auto leave = [hook = std::move(hook)](const KeyedTensors& inputs, const LazyTensors& outputs) {
    hook(inputs, outputs.get());
  };
  return observe(module, {.leave = std::move(leave), .keeps_inputs = true});
}

HookHandle add_gradient_hook(const torch::nn::Module& module, GradientHook hook) {
  require_callable(hook != nullptr);
  const auto relay = std::make_shared<GradientRelay>(std::move(hook));
  auto leave = [relay](const KeyedTensors& /*inputs*/, const LazyTensors& outputs) {
    for (const auto& output : outputs.get()) relay->add_output(output);
  };
  // An autograd graph that was built before the hook's removal still holds the relay, so stop it.
  const HookHandle stop([weak = std::weak_ptr(relay)] {
    if (const auto held = weak.lock()) held->stop();
  });
  return join({stop, observe(module, {.leave = std::move(leave)})});
}

}  // namespace tensortap::detail
