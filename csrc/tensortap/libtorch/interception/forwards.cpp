// Note [Interception]
// LibTorch exports the `forward` of each built-in module, and calls it through the dynamic linker,
// which prefers a definition in the program. This file defines those forwards. Each runs the hooks
// around LibTorch's own definition. They are all in one object file with `tensortap_interception`,
// so that a program links either all of them or none.

#include <ATen/core/Tensor.h>
#include <ATen/ops/batch_norm_ops.h>
#include <ATen/ops/instance_norm_ops.h>
#include <dlfcn.h>
#include <torch/nn/modules.h>

#include <optional>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/libtorch/calls.h"
#include "tensortap/libtorch/interception/status.h"

using MaybeTensor = std::optional<at::Tensor>;

namespace tensortap::detail {
namespace {

using at::Tensor;

/// Returns the symbol of a method of `type` in the Itanium ABI. `signature` is the type
/// `void (type::*)(parameters)`.
std::string mangle(const std::type_info& type, const char* method,
                   const std::type_info& signature) {
  // `type` is N<scopes>E, and `signature` is M<type>Fv<parameters>E. A void result adds nothing to
  // the table of abbreviations, so the parameters are spelled as they are in the symbol.
  const std::string_view scopes = type.name();
  const std::string_view name = method;
  std::string_view parameters = signature.name();
  parameters.remove_prefix(scopes.size() + 3);
  parameters.remove_suffix(1);
  return concat("_Z", scopes.substr(0, scopes.size() - 1), name.size(), name, 'E', parameters);
}

/// Returns LibTorch's definition of a symbol that we define too. Throws if it has none.
void* find_original(const std::string& symbol) {
  if (void* next = dlsym(RTLD_NEXT, symbol.c_str())) return next;
  // RTLD_NEXT finds nothing if our library was loaded after LibTorch.
  static void* const libtorch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* original = libtorch != nullptr ? dlsym(libtorch, symbol.c_str()) : nullptr;
  if (original == nullptr) {
    fail(Error::Kind::internal, "this LibTorch does not export ", symbol,
         ". Build tensortap against the LibTorch that the program runs with.");
  }
  return original;
}

/// Whether the dynamic linker prefers another definition of the symbol to LibTorch's.
bool is_interposed(const std::string& symbol) {
  return dlsym(RTLD_DEFAULT, symbol.c_str()) != find_original(symbol);
}

template <typename Class, typename... Parameters>
std::string symbol_of(const char* method) {
  return mangle(typeid(Class), method, typeid(void (Class::*)(Parameters...)));
}

/// Returns LibTorch's method as a plain function. This ABI passes `this` like a first argument.
template <typename Result, typename Class, typename... Parameters>
auto original_of(Result (Class::* /*ours*/)(Parameters...), const char* method) {
  return reinterpret_cast<Result (*)(Class*, Parameters...)>(
      find_original(symbol_of<Class, Parameters...>(method)));
}

/// Returns LibTorch's definition of the static `call` of an ATen operator.
template <typename Op, typename Result, typename... Parameters>
auto original_of(Result (* /*ours*/)(Parameters...)) {
  return reinterpret_cast<Result (*)(Parameters...)>(
      find_original(symbol_of<Op, Parameters...>("call")));
}

// Note [Norms]
// The forwards of BatchNorm and InstanceNorm are inline, so we cannot intercept them. But each
// starts by calling the exported `_check_input_dim`, which tells us the module, and ends by calling
// an exported ATen operator. We intercept both, and run the hooks around the operator.

/// The module that this thread's next norm operator belongs to, if it gets these tensors. The
/// forward may throw before it reaches the operator, so the pointers may dangle: only compare them.
struct ExpectedNorm {
  const torch::nn::Module* module = nullptr;
  const void* input = nullptr;
  const void* weight = nullptr;
  const void* running_mean = nullptr;
  bool unbatched = false;  ///< The forward adds a dimension for the operator, and then drops it.
};

constinit thread_local ExpectedNorm expected_norm;

const void* address_of(const Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

template <typename Run>
Tensor run_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& running_mean,
                const Run& run) {
  const ExpectedNorm call = std::exchange(expected_norm, {});
  if (call.module == nullptr || !weight || !running_mean) return run();
  if (call.weight != address_of(*weight) || call.running_mean != address_of(*running_mean) ||
      (call.input != address_of(input) && !call.unbatched)) {
    return run();
  }
  CallScope scope(call.module, SeenBy::interception);
  if (!scope.hooked()) return run();
  const Tensor given = call.unbatched ? input.squeeze(0) : input;
  scope.enter(LazyTensors(given));
  const Tensor output = call.unbatched ? run().squeeze(0) : run();
  scope.leave(LazyTensors(output));
  // The gradient must flow through the tensor that the hooks saw.
  return call.unbatched ? output.unsqueeze(0) : output;
}

void expect_norm(const torch::nn::Module& module, const Tensor& input, const Tensor& weight,
                 const Tensor& running_mean, bool unbatched) {
  expected_norm = {&module, address_of(input), address_of(weight), address_of(running_mean),
                   unbatched};
}

}  // namespace
}  // namespace tensortap::detail

extern "C" tensortap::detail::Interception tensortap_interception() {
  using namespace tensortap::detail;
  const auto symbol = symbol_of<torch::nn::LinearImpl, const at::Tensor&>("forward");
  return is_interposed(symbol) ? Interception::on : Interception::shadowed;
}

#define TENSORTAP_NORM_OPERATOR(op)                                                          \
  at::Tensor at::_ops::op::call(const Tensor& input, const MaybeTensor& weight,              \
                                const MaybeTensor& bias, const MaybeTensor& mean,            \
                                const MaybeTensor& variance, bool training, double momentum, \
                                double eps, bool cudnn) {                                    \
    static const auto original = tensortap::detail::original_of<op>(&call);                  \
    return tensortap::detail::run_norm(input, weight, mean, [&] {                            \
      return original(input, weight, bias, mean, variance, training, momentum, eps, cudnn);  \
    });                                                                                      \
  }

TENSORTAP_NORM_OPERATOR(batch_norm)
TENSORTAP_NORM_OPERATOR(instance_norm)

// The signatures must be LibTorch's, and parentheses would break the declarations in the macros.
// NOLINTBEGIN(performance-unnecessary-value-param, bugprone-macro-parentheses)

#define BODY(Class, method, ...)                                                                \
  {                                                                                             \
    using namespace tensortap::detail;                                                          \
    static const auto original = original_of(&Class::method, #method);                          \
    return run_hooked(                                                                          \
        *this, SeenBy::interception, [&] { return original(this, __VA_ARGS__); }, __VA_ARGS__); \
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
