#include "tensortap/libtorch/interception/norms.h"

#include <ATen/ops/batch_norm_ops.h>
#include <ATen/ops/instance_norm_ops.h>

#include <optional>
#include <utility>

#include "tensortap/libtorch/calls.h"
#include "tensortap/libtorch/interception/original.h"

using MaybeTensor = std::optional<at::Tensor>;

namespace tensortap::detail {
namespace {

using at::Tensor;

// The forward may throw before its operator, so these are only ever compared, never followed.
struct Expected {
  const torch::nn::Module* module = nullptr;
  const void* input = nullptr;
  const void* weight = nullptr;
  const void* running_mean = nullptr;
  bool unbatched = false;  ///< The forward adds a dimension for the operator, and then drops it.
};

constinit thread_local Expected expected;

const void* identity(const Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

template <typename Run>
Tensor run_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& running_mean,
                const Run& run) {
  const Expected call = std::exchange(expected, {});
  if (call.module == nullptr || !weight || !running_mean) return run();
  if (call.weight != identity(*weight) || call.running_mean != identity(*running_mean) ||
      (call.input != identity(input) && !call.unbatched)) {
    return run();
  }
  CallScope scope(call.module, Via::interception);
  if (!scope.hooked()) return run();
  const Tensor given = call.unbatched ? input.squeeze(0) : input;
  scope.enter(LazyTensors(given));
  const Tensor output = call.unbatched ? run().squeeze(0) : run();
  scope.leave(LazyTensors(output));
  // The gradient must flow through the tensor that the hooks saw.
  return call.unbatched ? output.unsqueeze(0) : output;
}

}  // namespace

void expect_norm(const torch::nn::Module& module, const Tensor& input, const Tensor& weight,
                 const Tensor& running_mean, bool unbatched) {
  expected = {&module, identity(input), identity(weight), identity(running_mean), unbatched};
}

}  // namespace tensortap::detail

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
