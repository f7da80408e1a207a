#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <map>

#include "tensortap/torch/model_state.h"

namespace tensortap::detail {

/// Observes the state of the optimizers, and the updates that they make to the parameters. It
/// leaves out parameters that belong to no registered model, since those have no names.
class OptimizerState {
 public:
  OptimizerState(Catalog& catalog, const ModelState& model, Observer& observer)
      : catalog_(catalog), model_(model), observer_(observer) {}

  // In these two, `tensors` is what OptimizerSource::visit gives at present.

  /// Copies the parameters whose update is to be saved.
  void before_update(std::size_t optimizer, const KeyedTensors& tensors);
  void after_update(std::size_t optimizer, const KeyedTensors& tensors);

  bool has_copies(std::size_t optimizer) const { return copies_.contains(optimizer); }
  void end_step() { copies_.clear(); }

 private:
  Catalog& catalog_;
  const ModelState& model_;
  Observer& observer_;
  // For each optimizer, the parameters before the update, by the entry of that update.
  std::map<std::size_t, std::map<const TensorEntry*, at::Tensor>> copies_;
};

}  // namespace tensortap::detail
