#pragma once

// Tracks the module calls that are open on each thread, and runs the observers around them.

#include <cstdint>
#include <tuple>
#include <type_traits>
#include <utility>

#include "tensortap/libtorch/flatten.h"

namespace torch::nn {
class Module;
}

namespace tensortap::detail {

/// The ways in which we see a call, from the outermost to the innermost. A call that is seen in
/// several ways, such as `tensortap::call` of a built-in module, runs its hooks once.
enum class SeenBy : std::uint8_t { call, traced, interception };

struct ObservedCall;

/// Represents one call of a module. Call `enter` before the forward and `leave` after it. If the
/// scope is destroyed before `leave`, as by an exception, the observers get `abandon`.
class CallScope {
 public:
  CallScope(const torch::nn::Module* module, SeenBy seen_by);
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope() {
    if (call_ != nullptr) close();
  }

  /// Whether the module has observers. Call `enter` and `leave` only if it has.
  bool hooked() const { return call_ != nullptr; }
  void enter(const LazyTensors& inputs);
  void leave(const LazyTensors& outputs);

 private:
  void close() noexcept;

  ObservedCall* call_ = nullptr;
};

/// Runs `body` as one call of `module`, with its observers around it, and returns the result.
template <typename Body, typename... Inputs>
decltype(auto) run_hooked(const torch::nn::Module& module, SeenBy seen_by, Body&& body,
                          const Inputs&... inputs) {
  using Result = std::invoke_result_t<Body>;
  static_assert(!HidesTensors<std::remove_cvref_t<Result>>,
                "tensortap cannot see the tensors in this forward's result. Give its type a "
                "method `tensors() const` that returns them in a tuple or a map.");
  CallScope scope(&module, seen_by);
  if (!scope.hooked()) return std::forward<Body>(body)();
  scope.enter(LazyTensors(std::tie(inputs...)));
  if constexpr (std::is_void_v<Result>) {
    std::forward<Body>(body)();
    scope.leave(LazyTensors(std::tuple()));
  } else {
    Result result = std::forward<Body>(body)();
    scope.leave(LazyTensors(result));
    return result;
  }
}

/// These report the beginning and the end of a TorchScript call. See Note [Unscoped calls].
void enter_unscoped_call(const void* module, const LazyTensors& inputs);
void leave_unscoped_call(const void* module, const LazyTensors& outputs);

/// Abandons the unscoped calls that this thread has left open.
void abandon_unscoped_calls() noexcept;

}  // namespace tensortap::detail
