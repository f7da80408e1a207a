#pragma once

// Note [Stand-ins]: the recorder knows a tensor by its identity and version, and follows its
// gradient through its autograd node. A compiled graph has none of these: it refills its buffers,
// and is one node as a whole. So each value that it reports gets a stand-in that has all three, and
// the recorder takes a compiled call like any other.

#include <ATen/core/Tensor.h>

#include <functional>

namespace tensortap::detail {

class StandIn {
 public:
  /// Of a new value.
  explicit StandIn(const at::Tensor& value);
  /// Of a value that was reported before, and has since been changed in place so many times.
  StandIn(const StandIn& earlier, const at::Tensor& value, std::int64_t changes);

  const at::Tensor& tensor() const { return tensor_; }
  /// Makes it require a gradient, which `pass_gradient` will bring.
  void await_gradient();
  void pass_gradient(const at::Tensor& gradient) const;
  /// Lets go of the value's memory, and keeps the identity.
  void release();

 private:
  at::Tensor tensor_;
  std::function<void(const at::Tensor&)> run_hooks_;
};

bool is_stand_in(const at::Tensor& tensor);

}  // namespace tensortap::detail
