#include "tensortap/torch/gradients.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <ranges>

#include "tensortap/torch/gate.h"
#include "tensortap/torch/prefetch.h"
#include "tensortap/torch/stand_in.h"

namespace tensortap::detail {
namespace {

std::pair<const void*, std::int64_t> identity_of(const at::Tensor& gradient) {
  if (!gradient.defined()) return {};
  return {gradient.unsafeGetTensorImpl(), gradient.is_inference() ? 0 : gradient._version()};
}

template <typename Action>
void enter(const std::weak_ptr<Gate>& weak, const Action& action) {
  if (const auto gate = weak.lock())
    gate->observe([&](Engine& engine) { action(engine.gradients()); });
}

}  // namespace

void Gradients::follow_activation(Slot& slot, std::string_view key, const at::Tensor& tensor,
                                  std::int32_t event) {
  const bool has_graph = c10::GradMode::is_enabled();
  if (has_graph ? !tensor.requires_grad()
                : !trains(step_->mode) || c10::InferenceMode::is_enabled()) {
    return;
  }
  Slot& gradient = catalog_.gradient_of(slot);
  const Tap tap{&gradient, *step_, journal_.is_writing() ? catalog_.demand(gradient) : Demand{},
                event};
  if (!has_graph || (packs_saved_tensors() && is_stand_in(tensor))) {
    deferred_[slot.layer].push_back(
        {slot.base.kind, std::string(key), next_node_number(), tap, has_graph});
  }
  if (!has_graph) return;
  if (tap.demand.due && slot.base.kind == TensorKind::output) omissions_.expect(gradient);
  attach(tensor, tap);
}

void Gradients::follow_recomputed(const Layer& layer, TensorKind kind, std::string_view key,
                                  const at::Tensor& tensor) {
  await_backward_end();
  const auto waiting = deferred_.find(&layer);
  if (waiting == deferred_.end() || !c10::GradMode::is_enabled()) return;
  // The checkpoint's own node was made just before the calls that it now repeats.
  const std::uint64_t checkpoint = running_node_number();
  auto& entries = waiting->second;
  auto chosen = entries.end();
  for (auto entry = entries.begin(); entry != entries.end(); ++entry) {
    if (entry->kind != kind || entry->key != key) continue;
    const bool is_later = entry->node_number > checkpoint;
    // The other kind has no node of its own, and is repeated from any node within it.
    if (is_later || entry->is_compiled) chosen = entry;
    if (is_later) break;
  }
  if (chosen == entries.end()) return;
  if (tensor.requires_grad()) attach(tensor, chosen->tap);
  entries.erase(chosen);
}

void Gradients::attach(const at::Tensor& tensor, const Tap& tap) {
  if ((!tap.demand.due && tap.event < 0) ||
      !(has_elements(tensor) || tensor.is_meta() || has_elements(journal_.ranks().local(tensor))))
    return;
  GradientCallback callback = [gate = gate_, tap](const at::Tensor& gradient) {
    enter(gate, [&](Gradients& self) { self.take_activation(tap, gradient); });
  };
  tensor.is_leaf() ? leaves_.add(tensor, std::move(callback))
                   : on_gradient(tensor, std::move(callback));
}

void Gradients::take_activation(const Tap& tap, const at::Tensor& gradient) {
  await_backward_end();
  const bool is_open = step_ == tap.step;
  const std::uint64_t order = journal_.next_order(is_open ? Section::flow : Section::optimizer);
  std::optional<Measurement> saved;
  if (tap.demand.due) saved = optimizers_.measure_unscaled(*tap.slot, gradient, tap.demand);
  if (is_open && tap.event >= 0) {
    watch_.see_gradient(*tap.slot, gradient, order, tap.event, saved,
                        optimizers_.loss_scale().defined());
  }
  if (saved)
    journal_.add(tap.step, catalog_.use(*tap.slot, tap.step.global), order, std::move(*saved));
}

void Gradients::follow_parameter(Slot& slot, const at::Tensor& parameter) {
  if (!parameter.requires_grad() || !parameter.is_leaf()) return;
  Slot& gradient = catalog_.gradient_of(slot);
  if (std::exchange(gradient.followed_step, step_->global) == step_->global) return;
  const bool due = journal_.is_writing() && catalog_.demand(gradient).due;
  if (!due && !watch_.is_full()) return;
  if (due) omissions_.expect(gradient);
  if (followed_ < parameters_.size()) {
    Parameter& kept = parameters_[followed_];
    if (kept.slot == &gradient && kept.tensor == parameter.unsafeGetTensorImpl() &&
        parameter_leaves_.is_current(followed_, parameter)) {
      kept.seen = identity_of(parameter.grad());
      kept.is_due = due;
      ++followed_;
      return;
    }
    release_parameters();
  }
  ++followed_;
  parameter_leaves_.add(parameter, [gate = gate_, index = parameters_.size(),
                                    slot = &gradient](const at::Tensor& share) {
    enter(gate, [&](Gradients& self) {
      // Another thread may have ended the step since the hook fired.
      if (index < self.followed_ && self.parameters_[index].slot == slot)
        self.take_share(index, share);
    });
  });
  parameters_.push_back(
      {&gradient, parameter.unsafeGetTensorImpl(), identity_of(parameter.grad()), due});
}

void Gradients::release_parameters() {
  parameters_.resize(followed_);
  parameter_leaves_.clear(followed_);
}

void Gradients::follow_gathered(Slot& slot, const at::Tensor& whole) {
  Slot* gradient = slot.gradient;
  if (!step_ || gradient == nullptr || gradient->followed_step != step_->global ||
      !whole.requires_grad() || !gathered_.insert(gradient).second) {
    return;
  }
  leaves_.add(whole, [gate = gate_, gradient](const at::Tensor& share) {
    enter(gate, [&](Gradients& self) {
      if (!self.step_) return;
      self.await_backward_end();
      self.watch_.see_gradient(*gradient, share, self.journal_.next_order(Section::flow), -1,
                               std::nullopt, self.optimizers_.loss_scale().defined());
    });
  });
}

void Gradients::take_unseen() {
  // A scaler may have unscaled them by now.
  if (optimizers_.have_scaler()) return;
  MeasureGroup group(journal_);
  for (Parameter& parameter : parameters_ | std::views::take(followed_)) {
    if (parameter.order != 0 && !was_reducing_) continue;
    const at::Tensor& gradient = parameter.tensor->grad();
    if (!gradient.defined() || (!was_reducing_ && parameter.seen == identity_of(gradient)))
      continue;
    had_backward_ = true;
    parameter.order = journal_.next_order(Section::flow);
    watch_.see_reduced(*parameter.slot, gradient, parameter.order, false);
    measure(group, parameter, gradient);
  }
  group.finish();
  was_reducing_ = false;
  watch_.check();
}

void Gradients::take_given(Slot& slot, const at::Tensor& gradient) {
  had_backward_ = true;
  Slot& given = catalog_.gradient_of(slot);
  const std::uint64_t order = journal_.next_order(Section::flow);
  std::optional<Measurement> saved;
  if (journal_.is_writing() && catalog_.demand(given).due) {
    saved = optimizers_.measure_unscaled(given, gradient, catalog_.demand(given));
    watch_.mark_saved(given);
  }
  watch_.see_gradient(given, gradient, order, -1, saved, optimizers_.loss_scale().defined());
  if (saved) journal_.add(*step_, catalog_.use(given, step_->global), order, std::move(*saved));
}

void Gradients::take_share(std::size_t index, const at::Tensor& share) {
  await_backward_end();
  Parameter& parameter = parameters_[index];
  if (index > 1)
    prefetch(&parameters_[index - 2], 2 * sizeof parameter);  // Backward goes that way.
  parameter.fresh = true;
  parameter.order = journal_.next_order(Section::flow);
  // An optimizer that steps within backward has already dropped `.grad`.
  const bool is_kept = parameter.tensor->grad().defined();
  const bool scaled = watch_.is_full() && optimizers_.loss_scale().defined();
  // On a device, all `.grad` are read together as the pass ends. But with several ranks, only the
  // share tells which of them made a NaN.
  if (is_kept && !keeps_last_share_ && is_on_accelerator(share) && has_elements(share) &&
      !journal_.ranks().are_many()) {
    if (parameter.event < 0)
      parameter.event = watch_.postpone(*parameter.slot, parameter.order, scaled);
  } else {
    watch_.see_gradient(*parameter.slot, share, parameter.order, -1, std::nullopt, scaled);
  }
  if (keeps_last_share_ || !is_kept) measure(parameter, share);
}

void Gradients::measure(Parameter& parameter, const at::Tensor& gradient) {
  MeasureGroup alone(journal_);
  measure(alone, parameter, gradient);
  alone.finish();
}

void Gradients::measure(MeasureGroup& group, Parameter& parameter, const at::Tensor& gradient) {
  const Demand none;
  const Demand& demand =
      parameter.is_due && journal_.is_writing() ? catalog_.demand(*parameter.slot) : none;
  std::int32_t event = std::exchange(parameter.event, -1);
  if (event >= 0 && (!demand.request || demand.raw)) {
    group.add(*parameter.slot, gradient, Journal::summary_demand(),
              [this, event](const Measurement& summary) { watch_.fill(event, summary, false); });
    event = -1;
  }
  if (!demand.due) return;
  // The earlier pass's copy goes before the next is made.
  if (parameter.latest) parameter.latest->raw.reset();
  optimizers_.measure_unscaled(group, *parameter.slot, gradient, demand,
                               [this, &parameter, event](Measurement latest) {
                                 if (event >= 0) watch_.fill(event, latest, true);
                                 if (!parameter.latest)
                                   parameter.latest = std::make_unique<Measurement>();
                                 *parameter.latest = std::move(latest);
                                 parameter.measured = true;
                               });
}

void Gradients::await_backward_end() {
  had_backward_ = true;
  const int id = current_backward();
  if (id < 0 || !backward_passes_.insert(id).second) return;
  at_backward_end([weak = gate_, id] {
    const auto gate = weak.lock();
    if (!gate) return;
    gate->observe([id](Engine& engine) {
      if (engine.gradients().end_backward(id)) engine.after_backward();
    });
    gate->announce_news();
  });
}

bool Gradients::end_backward(int id) {
  backward_passes_.erase(id);
  // A reentrant checkpoint runs passes within the pass, and only the outermost is the last.
  if (within_node() && !backward_passes_.empty()) return false;
  // The next pass, or else the update, finds them changed.
  if (!parameters_.empty() && models_.are_reducing_gradients()) {
    was_reducing_ = true;
    return true;
  }
  was_reducing_ = false;
  MeasureGroup group(journal_);
  // From the first layer's, which came last and may still be in the cache.
  for (Parameter& parameter : parameters_) {
    const at::Tensor& gradient = parameter.tensor->grad();
    // Some wrappers set `.grad` themselves, and then no hook fires. FSDP also adds to it unseen.
    const bool changed =
        std::exchange(parameter.seen, identity_of(gradient)) != identity_of(gradient) ||
        gathered_.contains(parameter.slot);
    const bool fresh = std::exchange(parameter.fresh, false);
    if (!gradient.defined() || (fresh ? keeps_last_share_ : !changed)) continue;
    if (parameter.order == 0) parameter.order = journal_.next_order(Section::flow);
    if (!fresh) {
      watch_.see_reduced(*parameter.slot, gradient, journal_.next_order(Section::flow),
                         optimizers_.loss_scale().defined());
    }
    measure(group, parameter, gradient);
  }
  group.finish();
  return true;
}

bool Gradients::end_step() {
  for (Parameter& parameter : parameters_) {
    parameter.fresh = false;
    parameter.event = -1;
    const std::uint64_t order = std::exchange(parameter.order, 0);
    if (!std::exchange(parameter.measured, false)) continue;
    journal_.add(*step_, catalog_.use(*parameter.slot, step_->global), order,
                 std::move(*parameter.latest));
    watch_.mark_saved(*parameter.slot);
  }
  followed_ = 0;
  was_reducing_ = false;
  leaves_.clear();
  deferred_.clear();
  gathered_.clear();
  backward_passes_.clear();
  step_.reset();
  return std::exchange(had_backward_, false);
}

}  // namespace tensortap::detail
