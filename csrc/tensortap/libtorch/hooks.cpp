#include "tensortap/libtorch/hooks.h"

#include "tensortap/base/text.h"
#include "tensortap/libtorch/gradient_relay.h"
#include "tensortap/libtorch/observe.h"

namespace tensortap::detail {
namespace {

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
    for (const auto& output : outputs.get()) relay->follow(output);
  };
  // A graph that was built before the removal still holds the relay.
  const HookHandle stop([weak = std::weak_ptr(relay)] {
    if (const auto held = weak.lock()) held->stop();
  });
  return join({stop, observe(module, {.leave = std::move(leave)})});
}

}  // namespace tensortap::detail
