// The engine's module calls, and the parameters and buffers that they see.

#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/torch/engine.h"
#include "tensortap/torch/prefetch.h"

namespace tensortap::detail {
namespace {

constexpr std::int64_t suspicious_forwards = 1000;

bool is_single(const at::Tensor& tensor) { return !tensor.is_nested() && tensor.sym_numel() == 1; }

std::optional<c10::Device> accelerator_of(std::span<const KeyedTensor> tensors) {
  for (const auto& [key, tensor] : tensors) {
    if (is_on_accelerator(tensor)) return tensor.device();
  }
  return std::nullopt;
}

}  // namespace

void Engine::on_call(Layer& layer, Phase phase, const CallTensors& tensors) {
  if (current_backward() >= 0) {
    if (needs().only_light) return;
    for (const auto& [key, tensor] : tensors.inputs) {
      gradients_.follow_recomputed(layer, TensorKind::input, key, tensor);
    }
    for (const auto& [key, tensor] : tensors.outputs) {
      gradients_.follow_recomputed(layer, TensorKind::output, key, tensor);
    }
    return;
  }
  const bool gives_loss = layer.is_root || layer.is_loss;
  if (layer.is_root ? phase == Phase::before : is_capturing() && !light_.is_within_call()) {
    const auto device = accelerator_of(tensors.inputs);
    if (notice_capture(device ? device : models_.accelerator()) && &layer == models_.first_root()) {
      capturing_.load()->forward = coming_mode();
    }
  }
  if (is_capturing()) {
    // So it is not reported as never called.
    layer.last_step = std::max<std::int64_t>(layer.last_step, 0);
    return watch_lightly(layer, phase, tensors);
  }
  if (needs().only_light && !gives_loss) {
    saw_call_ = true;
  } else {
    follow_call(layer, phase, tensors);
  }
  if (watch_.is_light()) watch_lightly(layer, phase, tensors);
  if (gives_loss && phase == Phase::after) watch_.check();
}

void Engine::follow_call(Layer& layer, Phase phase, const CallTensors& tensors) {
  const auto [inputs, outputs, in_graph] = tensors;
  if (phase == Phase::before) {
    if (layer.is_root) enter_root(layer, accelerator_of(inputs).has_value());
    const Call call = begin_call(layer, inputs);
    if (layer.is_root) gradients_.release_parameters();
    // The `after` of another layer may be skipped on a step that needs no calls.
    if (follows_calls_ || layer.is_root || layer.is_loss) stack_.push(call);
    return;
  }
  auto call = stack_.pop(layer);
  if (phase == Phase::aborted) return;
  if (!call || !clock_.open() || call->global_step != clock_.open()->global) {
    call = begin_call(layer, inputs, outputs);
  }
  for (const auto& output : outputs) take(*call, TensorKind::output, output, call->traced >= 0);
  if ((has_lazy_parameters_ || has_unfollowed_parameters_) && stack_.find() == nullptr) {
    take_state(true);
  }
}

void Engine::enter_root(Layer& root, bool has_inputs_on_accelerator) {
  if (stack_.find(&root) != nullptr) {
    if (models_.source_of(root).is_reentered()) return;
    while (stack_.pop(root)) {
    }
  }
  if (root.is_loss) return;
  const bool is_first = &root == models_.first_root();
  if (clock_.open() && forward_would_end_step(is_first)) end_step(true);
  if (!clock_.open()) begin_step(coming_mode(), has_inputs_on_accelerator);
  // Parameters may have been unfrozen since the last forward, as a GAN's are.
  state_is_stale_ = true;
  if (is_first && ++forwards_ == suspicious_forwards + 1) {
    warnings_->once(
        "long step",
        concat("one step has passed ", suspicious_forwards,
               " forwards. It ends only when every registered optimizer has stepped, or "
               "at step(). Call step(), or put the model in eval mode to evaluate."));
  }
}

Call Engine::begin_call(Layer& layer, std::span<const KeyedTensor> inputs,
                        std::span<const KeyedTensor> outputs) {
  if (!clock_.open()) begin_step(coming_mode(), accelerator_of(inputs).has_value());
  const std::int64_t step = clock_.open()->global;
  saw_call_ = true;
  if (std::exchange(layer.last_step, step) != step) layer.call_count = 0;
  Call call{&layer, step, layer.call_count++};
  if (!follows_calls_) return call;

  // See Note [Cold caches]. The next layer itself was asked for one call ago.
  if (last_called_ != nullptr) last_called_->next = &layer;
  last_called_ = &layer;
  if (layer.first_output != nullptr) prefetch(layer.first_output->gradient, 64);
  if (const Layer* next = layer.next) {
    prefetch(next->first_output, 192);
    prefetch(next->next, 64);
  }

  if (state_is_stale_ || (!follows_parameters_ && c10::GradMode::is_enabled())) take_state(false);
  if (watch_.is_full()) {
    const Call* parent = stack_.find();
    const bool traced = parent != nullptr && parent->global_step == step;
    call.traced = watch_.begin_call(layer, call.index, traced ? parent->traced : -1);
  }
  for (const auto& input : inputs) {
    const bool returned = std::ranges::any_of(
        outputs, [&](const KeyedTensor& output) { return output.tensor.is_same(input.tensor); });
    take(call, TensorKind::input, input,
         call.traced >= 0 && !watch_.knows_input(call.traced, input.tensor, returned));
  }
  return call;
}

void Engine::take(const Call& call, TensorKind kind, const KeyedTensor& keyed, bool watched) {
  const auto& [key, tensor] = keyed;
  Layer& layer = *call.layer;
  const bool is_input = kind == TensorKind::input;
  const bool is_loss = !is_input && (layer.is_loss || (layer.is_root && key == "loss"));
  const bool may_save = saving_calls_ && (is_input ? saving_inputs_ : saving_outputs_);
  if (!watched && !is_loss && !may_save) return;

  Slot& slot = catalog_.of_call(layer, call.index, kind, key);
  const std::uint64_t order = journal_.next_order(Section::flow);
  std::optional<Measurement> saved;
  if (journal_.is_writing()) {
    const Demand& demand =
        is_loss && is_single(tensor) ? catalog_.demand_of_loss(slot) : catalog_.demand(slot);
    if (demand.due) saved = journal_.measure(slot, tensor, demand);
  }
  const std::int32_t event = watched ? watch_.see(slot, tensor, order, call.traced, saved) : -1;
  if (saved) {
    if (watch_.is_light()) light_.offer(tensor, *saved);
    journal_.add(*clock_.open(), catalog_.use(slot, call.global_step), order, std::move(*saved));
  }
  if (watched || (may_save && selection_.is_due(TensorKind::activation_gradient))) {
    gradients_.follow_activation(slot, key, tensor, event);
  }
}

void Engine::take_state(bool after_call) {
  const bool follows = c10::GradMode::is_enabled();
  state_is_stale_ = has_lazy_parameters_ = has_unfollowed_parameters_ = false;
  follows_parameters_ = follows;
  MeasureGroup group(journal_);
  models_.visit_state(
      [&](Slot& slot, const at::Tensor& tensor) {
        // A lazy module's tensors are empty until its first call. A gradient node that was made for
        // that shape would reject the real gradient.
        if (!tensor.is_nested() && tensor.sym_numel() == 0) {
          has_lazy_parameters_ = !after_call;
          if (after_call) record_state(group, slot, tensor);
          return;
        }
        record_state(group, slot, tensor);
        if (!follows || slot.base.kind != TensorKind::parameter) return;
        // A gradient node remembers the stream on which it was made, so the forward must make it.
        if (after_call || !is_on_accelerator(tensor)) {
          gradients_.follow_parameter(slot, tensor);
        } else {
          has_unfollowed_parameters_ = true;
        }
      },
      /*needs_buffers=*/selection_.may_save(TensorKind::buffer));
  group.finish();
}

void Engine::take_state_without_calls() {
  if (!needs().calls || !std::exchange(state_is_stale_, false)) return;
  if (trains(clock_.open()->mode)) read_gradients_lightly();
  if (!follows_calls_) return;
  MeasureGroup group(journal_);
  models_.visit_state([&](Slot& slot, const at::Tensor& tensor) {
    record_state(group, slot, tensor);
    if (trains(clock_.open()->mode) && slot.base.kind == TensorKind::parameter &&
        tensor.requires_grad() && tensor.is_leaf() && tensor.grad().defined()) {
      gradients_.take_given(slot, tensor.grad());
    }
  });
  group.finish();
}

void Engine::record_state(MeasureGroup& group, Slot& slot, const at::Tensor& tensor) {
  const Step& step = *clock_.open();
  if (std::exchange(slot.followed_step, step.global) == step.global) return;
  const std::uint64_t order = journal_.next_order(Section::state);
  // Outside TRAIN they do not change, so a stretch of steps has them once.
  const bool due =
      saving_calls_ &&
      (trains(step.mode) || scheme().repeats_state || slot.last_stretch != clock_.stretch()) &&
      catalog_.demand(slot).due;
  if (due) {
    slot.last_stretch = clock_.stretch();
    group.add(slot, tensor, catalog_.demand(slot), [this, &step, &slot, order](Measurement saved) {
      journal_.add(step, catalog_.use(slot, step.global), order, std::move(saved));
    });
  }
  // On a device the alarm may come after the update, too late to look at the parameters.
  if (watch_.is_full() && !tensor.is_cpu() && slot.base.kind == TensorKind::parameter &&
      has_elements(journal_.ranks().local(tensor))) {
    group.add(slot, tensor, Journal::summary_demand(),
              [this, &slot, order, due](const Measurement& summary) {
                watch_.see_summary(slot, order, summary, due);
              });
  }
}

}  // namespace tensortap::detail
