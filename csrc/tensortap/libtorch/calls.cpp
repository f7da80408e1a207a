// Note [Loose calls]
// No scope of ours brackets the call of a Sequential, whose forward is a template: it is taken to
// begin with its first child's call and to end with its last child's. Nor does one bracket a
// TorchScript method. The end of such a call may never come, so it is abandoned as soon as the
// thread does something that cannot be part of it.

#include "tensortap/libtorch/calls.h"

#include <memory>

#include "tensortap/libtorch/registry.h"

namespace tensortap::detail {

/// An open call of a hooked module.
struct Frame {
  const void* module = nullptr;
  std::shared_ptr<const Hooks> hooks;
  std::shared_ptr<const Span> span;  ///< Set if the call is loose.
  Via via = Via::interception;
  bool repeats = false;   ///< The frame below is the same call, and runs the hooks.
  bool in_hooks = false;  ///< A hook may call other modules.
  // The observers in [left, entered) still await their `leave` or `abandon`.
  std::size_t entered = 0;
  std::size_t left = 0;
  KeyedTensors inputs;
  Frame* below = nullptr;
};

namespace {

// A bare pointer stays usable in static destructors, which run after those of thread-locals.
constinit thread_local Frame* top = nullptr;

Frame* push(Frame frame) {
  frame.below = top;
  return top = new Frame(std::move(frame));
}

void pop() noexcept {
  const std::unique_ptr<Frame> frame(std::exchange(top, top->below));
  for (std::size_t i = frame->left; i < frame->entered; ++i) {
    const Installed& hook = *frame->hooks->installed[i];
    if (hook.observer.abandon && !hook.removed) hook.observer.abandon();
  }
}

void pop_above(const Frame* frame) noexcept {
  while (top != frame) pop();
}

bool top_is_loose() { return top != nullptr && top->span && !top->in_hooks; }

void abandon_calls_without(const void* module) {
  while (top_is_loose() &&
         (module == top->span->first || !top->span->descendants.contains(module))) {
    pop();
  }
}

void run_enter(Frame& frame, const LazyTensors& inputs) {
  frame.in_hooks = true;
  for (const auto& hook : frame.hooks->installed) {
    if (hook->observer.keeps_inputs && frame.inputs.empty()) frame.inputs = inputs.get();
    if (hook->observer.enter && !hook->removed) hook->observer.enter(inputs);
    ++frame.entered;
  }
  frame.in_hooks = false;
}

void run_leave(Frame& frame, const LazyTensors& outputs) {
  pop_above(&frame);
  frame.in_hooks = true;
  while (frame.left < frame.entered) {
    const Installed& hook = *frame.hooks->installed[frame.left++];
    if (hook.observer.leave && !hook.removed) hook.observer.leave(frame.inputs, outputs);
  }
}

/// Runs one end of a loose call. If a hook throws, nothing else would close its frame.
void run_loose(void (*run)(Frame&, const LazyTensors&), Frame& frame, const LazyTensors& tensors) {
  try {
    run(frame, tensors);
  } catch (...) {
    pop_above(frame.below);
    throw;
  }
}

Frame* push_loose(std::shared_ptr<const Span> span, std::shared_ptr<const Hooks> hooks) {
  struct AtThreadExit {
    ~AtThreadExit() { abandon_loose_calls(); }
  };
  static thread_local const AtThreadExit at_thread_exit;
  const void* module = span->module;
  return push({.module = module, .hooks = std::move(hooks), .span = std::move(span)});
}

/// The Sequential whose call begins with that of `child`, if there is no doubt about it.
std::shared_ptr<const Span> sequential_begun_by(const Frame& child) {
  std::shared_ptr<const Span> found;
  for (const auto& hook : child.hooks->installed) {
    const auto& span = hook->observer.span;
    if (!span || span->first != child.module || !span->unchanged()) continue;
    if (found && found->module != span->module) return nullptr;
    found = span;
  }
  const bool is_open = found && child.below != nullptr && child.below->module == found->module;
  return is_open ? nullptr : found;
}

}  // namespace

CallScope::CallScope(const torch::nn::Module* module, Via via) {
  auto hooks = hooks_of(module);
  if (!hooks) return;
  abandon_calls_without(module);
  const bool repeats = top != nullptr && top->module == module && top->via < via && !top->in_hooks;
  frame_ = push({.module = module, .hooks = std::move(hooks), .via = via, .repeats = repeats});
}

void CallScope::enter(const LazyTensors& inputs) {
  if (frame_->repeats) return;
  auto span = sequential_begun_by(*frame_);
  if (auto hooks = span ? hooks_of(span->module) : nullptr) {
    // The Sequential's frame goes below this one.
    std::unique_ptr<Frame> child(std::exchange(frame_, nullptr));
    top = child->below;
    run_loose(run_enter, *push_loose(std::move(span), std::move(hooks)), inputs);
    child->below = top;
    frame_ = top = child.release();
  }
  run_enter(*frame_, inputs);
}

void CallScope::leave(const LazyTensors& outputs) {
  run_leave(*frame_, outputs);
  const void* module = std::exchange(frame_, nullptr)->module;
  pop();
  if (top_is_loose() && top->span->last == module) {
    run_loose(run_leave, *top, outputs);
    pop();
  }
}

void CallScope::close() noexcept {
  pop_above(frame_->below);
  abandon_loose_calls();
}

void enter_loose_call(const void* module, const LazyTensors& inputs) {
  auto hooks = hooks_of(module);
  if (!hooks) return;
  abandon_calls_without(module);
  auto span = hooks->installed.front()->observer.span;
  run_loose(run_enter, *push_loose(std::move(span), std::move(hooks)), inputs);
}

void leave_loose_call(const void* module, const LazyTensors& outputs) {
  for (Frame* frame = top; frame != nullptr && frame->span && !frame->in_hooks;
       frame = frame->below) {
    if (frame->module == module) {
      run_loose(run_leave, *frame, outputs);
      return pop();
    }
  }
}

void abandon_loose_calls() noexcept {
  while (top_is_loose()) pop();
}

}  // namespace tensortap::detail
