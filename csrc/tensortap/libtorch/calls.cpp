// Note [Unscoped calls]
// Most calls run inside a CallScope, whose destructor notices an exception. Two kinds cannot:
// - Sequential's forward is a template, which we cannot intercept. We assume that its call begins
//   when its first child's call begins, and ends when its last child's call ends.
// - A TorchScript method reports its beginning and its end through two separate operators.
// After an exception, the end of such a call is never reported. So we abandon the call as soon as
// the thread does something that cannot be part of it, such as calling a module outside it.

#include "tensortap/libtorch/calls.h"

#include <memory>

#include "tensortap/libtorch/registry.h"

namespace tensortap::detail {

/// A call of an observed module that has not ended yet. Each thread has a stack of these.
struct ObservedCall {
  const void* module = nullptr;
  std::shared_ptr<const ModuleObservers> observers;
  std::shared_ptr<const UnscopedModule> unscoped;  ///< Null if a CallScope owns the call.
  SeenBy seen_by = SeenBy::interception;
  bool is_duplicate = false;  ///< `below` is the same call, seen further out, and runs the hooks.
  bool in_hooks = false;  ///< Its hooks are running. The modules that they call are not part of it.
  // The observers in [left, entered) still await their `leave` or `abandon`.
  std::size_t entered = 0;
  std::size_t left = 0;
  KeyedTensors inputs;
  ObservedCall* below = nullptr;
};

namespace {

// This is a raw pointer, so that it still works in static destructors. Those run after
// thread-local objects have been destroyed.
constinit thread_local ObservedCall* top = nullptr;

ObservedCall* push(ObservedCall call) {
  call.below = top;
  return top = new ObservedCall(std::move(call));
}

void pop() noexcept {
  const std::unique_ptr<ObservedCall> call(std::exchange(top, top->below));
  for (std::size_t i = call->left; i < call->entered; ++i) {
    const InstalledObserver& hook = *call->observers->installed[i];
    if (hook.observer.abandon && !hook.removed) hook.observer.abandon();
  }
}

void pop_above(const ObservedCall* call) noexcept {
  while (top != call) pop();
}

bool top_is_unscoped() { return top != nullptr && top->unscoped && !top->in_hooks; }

/// Abandons the unscoped calls on top of the stack that a call of `module` cannot be part of.
void abandon_calls_outside(const void* module) {
  while (top_is_unscoped() &&
         (module == top->unscoped->first_child || !top->unscoped->descendants.contains(module))) {
    pop();
  }
}

void run_enter(ObservedCall& call, const LazyTensors& inputs) {
  call.in_hooks = true;
  for (const auto& hook : call.observers->installed) {
    if (hook->observer.keeps_inputs && call.inputs.empty()) call.inputs = inputs.get();
    if (hook->observer.enter && !hook->removed) hook->observer.enter(inputs);
    ++call.entered;
  }
  call.in_hooks = false;
}

void run_leave(ObservedCall& call, const LazyTensors& outputs) {
  pop_above(&call);
  call.in_hooks = true;
  while (call.left < call.entered) {
    const InstalledObserver& hook = *call.observers->installed[call.left++];
    if (hook.observer.leave && !hook.removed) hook.observer.leave(call.inputs, outputs);
  }
}

/// Runs `run_enter` or `run_leave` for an unscoped call. If a hook throws, this closes the call,
/// because no CallScope will.
void run_unscoped(void (*run)(ObservedCall&, const LazyTensors&), ObservedCall& call,
                  const LazyTensors& tensors) {
  try {
    run(call, tensors);
  } catch (...) {
    pop_above(call.below);
    throw;
  }
}

ObservedCall* push_unscoped(std::shared_ptr<const UnscopedModule> unscoped,
                            std::shared_ptr<const ModuleObservers> observers) {
  struct AtThreadExit {
    ~AtThreadExit() { abandon_unscoped_calls(); }
  };
  static thread_local const AtThreadExit at_thread_exit;
  const void* module = unscoped->module;
  return push(
      {.module = module, .observers = std::move(observers), .unscoped = std::move(unscoped)});
}

/// Returns the Sequential whose call begins with this call of its first child. Returns null if
/// there is none, if there are several, or if the Sequential's call is already open.
std::shared_ptr<const UnscopedModule> sequential_begun_by(const ObservedCall& child) {
  std::shared_ptr<const UnscopedModule> found;
  for (const auto& hook : child.observers->installed) {
    const auto& unscoped = hook->observer.unscoped;
    if (!unscoped || unscoped->first_child != child.module || !unscoped->unchanged()) continue;
    if (found && found->module != unscoped->module) return nullptr;
    found = unscoped;
  }
  const bool is_open = found && child.below != nullptr && child.below->module == found->module;
  return is_open ? nullptr : found;
}

}  // namespace

CallScope::CallScope(const torch::nn::Module* module, SeenBy seen_by) {
  auto observers = observers_of(module);
  if (!observers) return;
  abandon_calls_outside(module);
  const bool is_duplicate =
      top != nullptr && top->module == module && top->seen_by < seen_by && !top->in_hooks;
  call_ = push({.module = module,
                .observers = std::move(observers),
                .seen_by = seen_by,
                .is_duplicate = is_duplicate});
}

void CallScope::enter(const LazyTensors& inputs) {
  if (call_->is_duplicate) return;
  auto unscoped = sequential_begun_by(*call_);
  if (auto observers = unscoped ? observers_of(unscoped->module) : nullptr) {
    // Insert the Sequential's call below its child's in the stack.
    std::unique_ptr<ObservedCall> child(std::exchange(call_, nullptr));
    top = child->below;
    run_unscoped(run_enter, *push_unscoped(std::move(unscoped), std::move(observers)), inputs);
    child->below = top;
    call_ = top = child.release();
  }
  run_enter(*call_, inputs);
}

void CallScope::leave(const LazyTensors& outputs) {
  run_leave(*call_, outputs);
  const void* module = std::exchange(call_, nullptr)->module;
  pop();
  if (top_is_unscoped() && top->unscoped->last_child == module) {
    run_unscoped(run_leave, *top, outputs);
    pop();
  }
}

void CallScope::close() noexcept {
  pop_above(call_->below);
  abandon_unscoped_calls();
}

void enter_unscoped_call(const void* module, const LazyTensors& inputs) {
  auto observers = observers_of(module);
  if (!observers) return;
  abandon_calls_outside(module);
  auto unscoped = observers->installed.front()->observer.unscoped;
  run_unscoped(run_enter, *push_unscoped(std::move(unscoped), std::move(observers)), inputs);
}

void leave_unscoped_call(const void* module, const LazyTensors& outputs) {
  for (ObservedCall* call = top; call != nullptr && call->unscoped && !call->in_hooks;
       call = call->below) {
    if (call->module == module) {
      run_unscoped(run_leave, *call, outputs);
      return pop();
    }
  }
}

void abandon_unscoped_calls() noexcept {
  while (top_is_unscoped()) pop();
}

}  // namespace tensortap::detail
