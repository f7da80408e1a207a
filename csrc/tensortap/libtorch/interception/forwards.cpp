// Our definitions of the built-in modules' forwards. See Note [Interception].
// They share one object file with the anchor, so that a program gets all of them or none.

#include <torch/nn/modules.h>

#include "tensortap/libtorch/calls.h"
#include "tensortap/libtorch/interception/anchor.h"
#include "tensortap/libtorch/interception/norms.h"
#include "tensortap/libtorch/interception/original.h"

extern "C" tensortap::detail::Interception tensortap_interception() {
  using namespace tensortap::detail;
  const auto symbol = symbol_of<torch::nn::LinearImpl, const at::Tensor&>("forward");
  return is_interposed(symbol) ? Interception::on : Interception::overruled;
}

// LibTorch fixes the signatures, and the macros' arguments are parts of declarations.
// NOLINTBEGIN(performance-unnecessary-value-param, bugprone-macro-parentheses)

#define BODY(Class, method, ...)                                                             \
  {                                                                                          \
    using namespace tensortap::detail;                                                       \
    static const auto original = original_of(&Class::method, #method);                       \
    return run_hooked(                                                                       \
        *this, Via::interception, [&] { return original(this, __VA_ARGS__); }, __VA_ARGS__); \
  }

#define METHOD(Result, Name, method, parameters, ...) \
  Result Name##Impl::method parameters BODY(Name##Impl, method, __VA_ARGS__)

#define FORWARD(Name, parameters, ...) METHOD(Tensor, Name, forward, parameters, __VA_ARGS__)
#define UNARY(Name) FORWARD(Name, (In a), a)
#define UNARY_BY_VALUE(Name) FORWARD(Name, (Tensor a), a)
#define BINARY(Name) FORWARD(Name, (In a, In b), a, b)
#define TERNARY(Name) FORWARD(Name, (In a, In b, In c), a, b, c)
#define CONV_TRANSPOSE(Name) FORWARD(Name, (In a, const std::optional<IntArrayRef>& size), a, size)
#define MAX_POOL(Name) UNARY(Name) METHOD(Pair, Name, forward_with_indices, (In a), a)
#define MAX_UNPOOL(Name) \
  FORWARD(Name, (In a, In b, const std::optional<std::vector<int64_t>>& size), a, b, size)

#define RECURRENT(Name, State, Given)                                       \
  METHOD(With<State>::Padded, Name, forward, (In a, Given state), a, state) \
  METHOD(With<State>::Packed, Name, forward_with_packed_input,              \
         (const PackedSequence& a, Given state), a, state)

#define PAD(Name, D) \
  template <>        \
  Tensor Name##Impl<D, Name##D##dImpl>::forward(In a) BODY(Name##Impl, forward, a)

// See Note [Norms].
#define NORM(Name, unbatched)                                                                    \
  void Name##Impl::_check_input_dim(In a) {                                                      \
    using namespace tensortap::detail;                                                           \
    static const auto original = original_of(&Name##Impl::_check_input_dim, "_check_input_dim"); \
    original(this, a);                                                                           \
    expect_norm(*this, a, weight, running_mean, unbatched);                                      \
  }

namespace torch::nn {
namespace {

using utils::rnn::PackedSequence;
using In = const Tensor&;
using Pair = std::tuple<Tensor, Tensor>;

template <typename State>
struct With {
  using Padded = std::tuple<Tensor, State>;
  using Packed = std::tuple<PackedSequence, State>;
};

}  // namespace

#include "tensortap/libtorch/interception/forwards.def"

}  // namespace torch::nn

// NOLINTEND(performance-unnecessary-value-param, bugprone-macro-parentheses)
