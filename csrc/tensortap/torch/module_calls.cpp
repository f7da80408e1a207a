#include "tensortap/torch/module_calls.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "tensortap/torch/proxy_tensor.h"

namespace tensortap::detail {

void ModuleCalls::begin_step(bool is_writing) {
  using enum TensorKind;
  const auto due = [&](TensorKind kind) { return is_writing && selection_.is_due(kind); };
  is_writing_ = is_writing;
  calls_in_step_ = 0;
  stops_without_graph_ = stops_all_ = false;
  saves_outputs_ = due(output) || due(activation_gradient);
  saves_inputs_ = due(input) || (due(activation_gradient) && selection_.may_save(input));
  saves_model_inputs_ = is_writing && selection_.are_model_inputs_due();
  saves_model_ = saves_inputs_ || saves_outputs_ || due(parameter) || due(buffer) ||
                 due(gradient) || saves_model_inputs_ || due(attention) || due(activation);
  follows_all_ = saves_model_ || watch_.is_full();
}

void ModuleCalls::end_step() {
  std::erase_if(running_, [](const Call& call) { return !call.layer->is_root; });
}

bool ModuleCalls::has_stopped() const {
  return stops_all_ || (stops_without_graph_ && !c10::GradMode::is_enabled());
}

const ModuleCalls::Call* ModuleCalls::innermost(const Layer* layer) const {
  const auto thread = std::this_thread::get_id();
  for (const Call& call : running_ | std::views::reverse) {
    if (call.thread == thread && (layer == nullptr || call.layer == layer)) return &call;
  }
  return nullptr;
}

std::optional<std::pair<Layer*, std::int64_t>> ModuleCalls::running_call() const {
  const Call* call = innermost(nullptr);
  if (call == nullptr || call->global_step != observer_.step().global) return std::nullopt;
  return std::pair(call->layer, call->index);
}

bool ModuleCalls::is_within_model() const {
  return std::ranges::any_of(running_, [](const Call& call) { return call.layer->is_root.load(); });
}

// It also ends the calls within that one, which must have thrown.
std::optional<ModuleCalls::Call> ModuleCalls::pop(const Layer& layer) {
  const Call* found = innermost(&layer);
  if (found == nullptr) return std::nullopt;
  const Call call = *found;
  const auto is_of_thread = [&](const Call& other) { return other.thread == call.thread; };
  const auto first = running_.begin() + (found - running_.data());
  running_.erase(std::remove_if(first, running_.end(), is_of_thread), running_.end());
  return call;
}

void ModuleCalls::abandon(const Layer& layer) {
  while (pop(layer)) {
  }
}

void ModuleCalls::on_call(Layer& layer, Phase phase, const CallTensors& tensors) {
  if (phase == Phase::before) {
    const Call call = begin_call(layer, tensors);
    // Unless all calls are followed, the frontend may skip the `after` of the other layers.
    if (follows_all_ || layer.is_root || layer.is_loss) running_.push_back(call);
    return;
  }
  auto call = pop(layer);
  if (phase == Phase::aborted) return;
  if (!call || call->global_step != observer_.step().global) call = begin_call(layer, tensors);
  for (const auto& output : tensors.outputs) {
    observe(*call, TensorKind::output, output, call->traced >= 0);
  }
}

ModuleCalls::Call ModuleCalls::begin_call(Layer& layer, const CallTensors& tensors) {
  const std::int64_t step = observer_.step().global;
  if (std::exchange(layer.last_step, step) != step) layer.call_count = 0;
  // Once nothing is saved, all further calls of a layer share one number, and so their names.
  Call call{&layer, step, layer.call_count, -1, std::this_thread::get_id()};
  if (!has_stopped()) ++layer.call_count;
  ++calls_in_step_;
  if (!follows_all_) return call;

  if (Trace* trace = watch_.is_full() ? watch_.trace_with_room() : nullptr) {
    const Call* parent = innermost(nullptr);
    const bool has_parent = parent != nullptr && parent->global_step == step;
    call.traced = trace->add_call(layer, call.index, has_parent ? parent->traced : -1);
  }
  for (const auto& input : tensors.inputs) {
    const auto is_input = [&](const KeyedTensor& output) {
      return output.tensor.is_same(input.tensor);
    };
    const bool watched = call.traced >= 0 &&
                         !observer_.recognize_input(call.traced, input.tensor,
                                                    std::ranges::any_of(tensors.outputs, is_input));
    observe(call, TensorKind::input, input, watched);
  }
  return call;
}

void ModuleCalls::observe(const Call& call, TensorKind kind, const KeyedTensor& keyed,
                          bool watched) {
  const auto& [key, tensor] = keyed;
  const bool is_loss = kind == TensorKind::output && call.layer->gives_loss(key);
  const bool saves_input = saves_inputs_ || (saves_model_inputs_ && call.layer->is_root);
  const bool may_save =
      !has_stopped() && (kind == TensorKind::input ? saves_input : saves_outputs_);
  const bool may_do_harm = kind == TensorKind::output && (is_loss || call.layer->is_root);
  const bool is_checked = watched || (may_do_harm && watch_.has_overflowed());
  if (!is_checked && !is_loss && !may_save) return;

  TensorEntry& entry = catalog_.of_call(*call.layer, call.index, kind, key);
  const SaveSpec* spec =
      is_loss && is_single(tensor) ? selection_.spec_of_single_losses() : nullptr;
  if (spec == nullptr && (is_loss || may_save)) spec = observer_.spec_if_due(entry);
  const bool is_saved = is_writing_ && !has_stopped() && spec != nullptr && spec->due;
  const std::int32_t event =
      observer_.observe({.entry = &entry,
                         .order = observer_.next_order(Section::flow),
                         .save = is_saved ? spec : nullptr,
                         .watch = is_checked,
                         .call = call.traced,
                         .is_computed = kind == TensorKind::input && tensor.requires_grad() &&
                                        !tensor.is_leaf() && !is_proxy(tensor)},
                        tensor);
  if ((watched && !has_stopped()) ||
      (may_save && selection_.is_due(TensorKind::activation_gradient))) {
    gradients_.follow_activation(entry, keyed, event);
  }
}

}  // namespace tensortap::detail
