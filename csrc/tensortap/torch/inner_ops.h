#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "tensortap/torch/module_calls.h"
#include "tensortap/torch/op_listener.h"

namespace tensortap::detail {

/// Saves the collections "attention" and "activations". Their values come from ops, and each is
/// named after the innermost module call that runs its op.
class InnerOps {
 public:
  /// With an empty `listener`, it sees no op, and only the activations that layers declare.
  InnerOps(Catalog& catalog, const Selection& selection, const ModuleCalls& calls,
           Observer& observer, Warnings& warnings, std::weak_ptr<OpListener> listener)
      : catalog_(catalog),
        selection_(selection),
        calls_(calls),
        observer_(observer),
        warnings_(warnings),
        listener_(std::move(listener)) {}

  void begin_step(bool is_writing);
  void end_step();
  /// Call these just before and just after ModuleCalls::on_call.
  void before_report(const Layer& layer, const CallTensors& tensors);
  void after_report(Layer& layer, Phase phase, const CallTensors& tensors);
  void on_op(const SeenOp& op);

 private:
  using Place = std::pair<Layer*, std::int64_t>;  // A layer, and the number of its call.

  void save_attention(const Place& place, const SeenOp& op);
  void save_activation(const Place& place, const std::string& function, const at::Tensor& result);
  void save_held_relu();

  Catalog& catalog_;
  const Selection& selection_;
  const ModuleCalls& calls_;
  Observer& observer_;
  Warnings& warnings_;
  std::weak_ptr<OpListener> listener_;

  bool saves_attention_ = false;
  bool saves_activations_ = false;
  bool sees_ops_ = false;
  std::map<Place, std::int64_t> activation_counts_;
  // A call of nn.ReLU is reported only once it has run. So a ReLU's result waits for the next op or
  // the next report, which shows whether it is that module's output and is saved already.
  std::optional<std::pair<Place, at::Tensor>> held_relu_;
};

}  // namespace tensortap::detail
