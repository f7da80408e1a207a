#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <optional>
#include <vector>

#include "tensortap/torch/observer.h"

namespace tensortap::detail {

/// Measures which share of the weights in half precision an update leaves as they were, although
/// they have a gradient. It copies only a small sample of them.
class RoundedUpdates {
 public:
  explicit RoundedUpdates(Observer& observer) : observer_(observer) {}

  /// `tensors` are those of one optimizer, as OptimizerSource::visit gives them.
  void before_update(std::size_t optimizer, const KeyedTensors& tensors);
  bool has_sample(std::size_t optimizer) const {
    return sample_ && sample_->optimizer == optimizer;
  }
  /// Returns the share as a raw scalar. It needs a sample of that optimizer.
  std::optional<Measurement> after_update(const KeyedTensors& tensors);
  void end_step() { sample_.reset(); }

 private:
  struct Sample {
    std::size_t optimizer = 0;
    std::vector<const c10::TensorImpl*> parameters;  // They are only compared, and never used.
    at::Tensor weights;
    at::Tensor have_gradient;
  };

  at::Tensor first_elements(const at::Tensor& tensor) const;

  Observer& observer_;
  std::optional<Sample> sample_;
};

}  // namespace tensortap::detail
