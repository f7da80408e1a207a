#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "tensortap/libtorch/hooks.h"

namespace tensortap::detail {

/// Hands the gradients of a module's outputs to one gradient hook.
class GradientRelay : public std::enable_shared_from_this<GradientRelay> {
 public:
  explicit GradientRelay(GradientHook hook) : hook_(std::move(hook)) {}

  /// The gradient is that of the output's present value, even if it is later changed in place.
  void follow(const KeyedTensor& output);
  void stop() { stopped_ = true; }

 private:
  struct Leaf;

  void follow_leaf(const KeyedTensor& output);
  void deliver(const std::string& key, const at::Tensor& gradient) const;

  GradientHook hook_;
  std::atomic<bool> stopped_ = false;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Leaf>> leaves_;
};

}  // namespace tensortap::detail
