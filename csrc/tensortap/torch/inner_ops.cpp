#include "tensortap/torch/inner_ops.h"

#include <algorithm>

#include "tensortap/base/text.h"
#include "tensortap/store/answers.h"
#include "tensortap/torch/attention.h"

namespace tensortap::detail {
namespace {

/// A recurrent model may apply its ReLU at each of thousands of time steps.
constexpr std::int64_t most_activations_of_a_call = 64;

}  // namespace

void InnerOps::begin_step(bool is_writing) {
  saves_attention_ = is_writing && selection_.is_due(TensorKind::attention);
  saves_activations_ = is_writing && selection_.is_due(TensorKind::activation);
  sees_ops_ = (saves_attention_ || saves_activations_) && !listener_.expired();
}

void InnerOps::end_step() {
  stop_listening_to_ops(listener_);
  saves_attention_ = saves_activations_ = sees_ops_ = false;
  activation_counts_.clear();
  held_relu_.reset();
}

void InnerOps::before_report(const Layer& layer, const CallTensors& tensors) {
  if (!held_relu_) return;
  const auto is_it = [&](const KeyedTensor& output) {
    return output.tensor.is_same(held_relu_->second);
  };
  if (layer.is_activation && std::ranges::any_of(tensors.outputs, is_it)) held_relu_.reset();
  save_held_relu();
}

void InnerOps::after_report(Layer& layer, Phase phase, const CallTensors& tensors) {
  if (saves_activations_ && phase == Phase::after && !layer.activation.empty() &&
      !tensors.outputs.empty() && !calls_.has_stopped()) {
    at::Tensor result = tensors.outputs.front().tensor;
    const Unobserved unobserved;
    if (layer.has_channels_last && result.dim() >= 4) result = result.movedim(-1, 1);
    save_activation({&layer, layer.call_count - 1}, layer.activation, result);
  }
  if (!sees_ops_) return;
  // A compiled graph fuses and reorders its ops, so they belong to no module.
  sees_ops_ = !tensors.in_graph;
  sees_ops_&& calls_.is_running() ? listen_to_ops(listener_) : stop_listening_to_ops(listener_);
}

void InnerOps::on_op(const SeenOp& op) {
  save_held_relu();
  const auto place = sees_ops_ && !calls_.has_stopped() ? calls_.running_call() : std::nullopt;
  if (!place || op.kind == SeenOp::Kind::after_relu || current_backward() >= 0) return;
  if (op.kind != SeenOp::Kind::relu) {
    if (saves_attention_) save_attention(*place, op);
  } else if (saves_activations_ && !place->first->is_activation && !place->first->is_loss) {
    held_relu_.emplace(*place, op.tensor);
  }
}

void InnerOps::save_attention(const Place& place, const SeenOp& op) {
  const auto [layer, call] = place;
  std::optional<HeadStatistics> heads;
  try {
    observer_.if_memory_allows([&] {
      const Unobserved unobserved;
      heads = measure_attention(op, place.first->class_name.find("Attention") != std::string::npos);
    });
  } catch (const c10::Error& error) {
    warnings_.once("attention",
                   concat("the attention of ", quote(layer->name),
                          " is not measured: ", first_line(error.what_without_backtrace())));
  }
  if (!heads) return;
  const SaveSpec spec{.due = true, .raw = true, .request = unowned(plain_request())};
  for (const auto& [key, values] : {std::pair("attention_max_logit", heads->max_logit),
                                    std::pair("attention_entropy", heads->entropy)}) {
    observer_.observe({&catalog_.of_op(*layer, call, TensorKind::attention, key),
                       observer_.next_order(Section::flow), &spec},
                      values);
  }
}

void InnerOps::save_activation(const Place& place, const std::string& function,
                               const at::Tensor& result) {
  const std::int64_t number = activation_counts_[place]++;
  if (number >= most_activations_of_a_call) return;
  TensorEntry& entry = catalog_.of_op(*place.first, place.second, TensorKind::activation,
                                      concat(function, "_", number));
  observer_.observe({&entry, observer_.next_order(Section::flow), observer_.spec_if_due(entry)},
                    result);
}

void InnerOps::save_held_relu() {
  if (const auto held = std::exchange(held_relu_, std::nullopt))
    save_activation(held->first, "relu", held->second);
}

}  // namespace tensortap::detail
