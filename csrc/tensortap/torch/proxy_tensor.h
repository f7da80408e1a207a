#pragma once

// Note [Proxy tensors]
// The recorder recognizes a tensor by its address and its version, and follows its gradient through
// its autograd node. The values in a compiled graph have none of these: the graph refills the same
// buffers, and is a single autograd node. So each value that a graph reports gets a proxy that has
// all three, and the recorder treats a compiled call like any other.

#include <ATen/core/Tensor.h>

#include <functional>

namespace tensortap::detail {

class ProxyTensor {
 public:
  /// Makes a proxy for a value that the graph reports for the first time.
  explicit ProxyTensor(const at::Tensor& value);
  /// Makes one for a value that was reported before, and was changed in place `changes` times.
  ProxyTensor(const ProxyTensor& earlier, const at::Tensor& value, std::int64_t changes);

  const at::Tensor& tensor() const { return tensor_; }
  /// Makes the proxy require a gradient. `pass_gradient` then runs its gradient hooks.
  void await_gradient();
  void pass_gradient(const at::Tensor& gradient) const;
  /// Drops the reference to the value's memory. The proxy keeps its address and its version.
  void release();

 private:
  at::Tensor tensor_;
  std::function<void(const at::Tensor&)> run_hooks_;
};

bool is_proxy(const at::Tensor& tensor);

}  // namespace tensortap::detail
