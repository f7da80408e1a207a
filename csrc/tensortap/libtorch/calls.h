#pragma once

// Runs a module's hooks around its calls.

#include <cstdint>
#include <tuple>
#include <type_traits>
#include <utility>

#include "tensortap/libtorch/flatten.h"

namespace torch::nn {
class Module;
}

namespace tensortap::detail {

/// How a call came to be seen, from the outside in. A call seen in several ways counts once.
enum class Via : std::uint8_t { call, traced, interception };

struct Frame;

/// Brackets one call. If `leave` is not reached, the call counts as abandoned.
class CallScope {
 public:
  CallScope(const torch::nn::Module* module, Via via);
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope() {
    if (frame_ != nullptr) close();
  }

  /// If not, `enter` and `leave` must not be called.
  bool hooked() const { return frame_ != nullptr; }
  void enter(const LazyTensors& inputs);
  void leave(const LazyTensors& outputs);

 private:
  void close() noexcept;

  Frame* frame_ = nullptr;
};

template <typename Body, typename... Inputs>
decltype(auto) run_hooked(const torch::nn::Module& module, Via via, Body&& body,
                          const Inputs&... inputs) {
  using Result = std::invoke_result_t<Body>;
  static_assert(!Opaque<std::remove_cvref_t<Result>>,
                "tensortap cannot see the tensors in this forward's result. Give its type a "
                "method `tensors() const` that returns them in a tuple or a map.");
  CallScope scope(&module, via);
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

// TorchScript reports the two ends of a call apart. See Note [Loose calls].
void enter_loose_call(const void* module, const LazyTensors& inputs);
void leave_loose_call(const void* module, const LazyTensors& outputs);

/// Abandons the loose calls that this thread has left open.
void abandon_loose_calls() noexcept;

}  // namespace tensortap::detail
