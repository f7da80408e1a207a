#include "tensortap/torch/gradients.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <ranges>

#include "tensortap/torch/proxy_tensor.h"

namespace tensortap::detail {
namespace {

using Of = AwaitedGradient::Of;

std::pair<const void*, std::int64_t> identity_of(const at::Tensor& gradient) {
  if (!gradient.defined()) return {};
  return {gradient.unsafeGetTensorImpl(), gradient.is_inference() ? 0 : gradient._version()};
}

}  // namespace

GradientCallback report_to(std::weak_ptr<BackwardListener> listener, AwaitedGradient awaited) {
  return [listener = std::move(listener), awaited = std::move(awaited)](const at::Tensor& value) {
    if (const auto alive = listener.lock()) alive->on_gradient(awaited, value);
  };
}

void Gradients::follow_activation(TensorEntry& entry, const KeyedTensor& keyed,
                                  std::int32_t event) {
  const auto& [key, tensor] = keyed;
  const Step& step = observer_.step();
  const bool has_graph = c10::GradMode::is_enabled();
  const bool may_get_gradient =
      has_graph ? tensor.requires_grad() : trains(step.mode) && !c10::InferenceMode::is_enabled();
  if (!may_get_gradient) return;
  TensorEntry& gradient = catalog_.gradient_of(entry);
  const SaveSpec* spec = observer_.spec_if_due(gradient);
  AwaitedGradient awaited{Of::activation, &gradient, step, spec ? *spec : SaveSpec{}, event};
  if (!has_graph || (packs_saved_tensors() && is_proxy(tensor))) {
    deferred_[entry.layer()].push_back({entry.kind(), key, next_node_number(), awaited, has_graph});
  }
  if (!has_graph) return;
  if (spec != nullptr && entry.kind() == TensorKind::output) omissions_.expect(gradient);
  attach(tensor, std::move(awaited));
}

void Gradients::follow_recomputed(const Layer& layer, TensorKind kind, const KeyedTensor& keyed) {
  const auto found = deferred_.find(&layer);
  if (found == deferred_.end() || !c10::GradMode::is_enabled()) return;
  // A reentrant checkpoint's own node was made just before the calls that it now repeats.
  const std::uint64_t checkpoint = running_node_number();
  auto& candidates = found->second;
  auto chosen = candidates.end();
  for (auto candidate = candidates.begin(); candidate != candidates.end(); ++candidate) {
    if (candidate->kind != kind || candidate->key != keyed.key) continue;
    const bool is_later = candidate->node_number > checkpoint;
    // A non-reentrant checkpoint has no node of its own, and any node within it may repeat it.
    if (is_later || candidate->is_compiled) chosen = candidate;
    if (is_later) break;
  }
  if (chosen == candidates.end()) return;
  if (keyed.tensor.requires_grad()) attach(keyed.tensor, chosen->awaited);
  candidates.erase(chosen);
}

void Gradients::attach(const at::Tensor& tensor, AwaitedGradient awaited) {
  if (!awaited.spec.due && awaited.index < 0) return;
  if (!has_elements(tensor) && !tensor.is_meta() && !observer_.has_readable_shard(tensor)) return;
  GradientCallback callback = report_to(listener_, std::move(awaited));
  if (!tensor.is_leaf()) return detail::on_gradient(tensor, std::move(callback));
  release_activations();
  activation_hooks_.add(tensor, std::move(callback));
}

void Gradients::follow_parameter(TensorEntry& entry, const at::Tensor& parameter) {
  if (!parameter.requires_grad() || !parameter.is_leaf()) return;
  TensorEntry& gradient = catalog_.gradient_of(entry);
  if (!Catalog::visit_once(gradient, observer_.step().global)) return;
  const bool is_due = observer_.spec_if_due(gradient) != nullptr;
  if (!is_due && !observer_.watches_gradients()) return;
  if (is_due) omissions_.expect(gradient);
  follows_subclasses_ |= has_python_dispatch(parameter);

  const Parameter fresh{&gradient, parameter.unsafeGetTensorImpl(), identity_of(parameter.grad()),
                        is_due};
  if (followed_ < parameters_.size()) {
    Parameter& old = parameters_[followed_];
    if (old.entry == fresh.entry && old.tensor == fresh.tensor &&
        parameter_hooks_.is_current(followed_, parameter)) {
      parameters_[followed_++] = fresh;
      return;
    }
    release_parameters();
  }
  const auto number = static_cast<std::int32_t>(followed_++);
  parameter_hooks_.add(
      parameter, report_to(listener_, {.of = Of::parameter, .entry = &gradient, .index = number}));
  parameters_.push_back(fresh);
}

void Gradients::follow_gathered(TensorEntry& entry, const at::Tensor& whole) {
  TensorEntry* gradient = entry.gradient();
  if (gradient != nullptr && gradient->visited_step() == observer_.step().global &&
      whole.requires_grad() && gathered_.insert(gradient).second) {
    gathered_hooks_.add(whole, report_to(listener_, {Of::gathered_parameter, gradient}));
  }
}

void Gradients::release_parameters() {
  parameters_.resize(followed_);
  parameter_hooks_.clear(followed_);
}

void Gradients::release_model(const Layer& root) {
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const TensorEntry& parameter = *parameters_[i].entry->source();
    const auto is_of_root = [&](const auto& place) { return place.first->root == &root; };
    if (parameter.layer()->root != &root || !std::ranges::all_of(parameter.tied(), is_of_root)) {
      continue;
    }
    parameters_[i].tensor = nullptr;
    parameter_hooks_.release(i);
  }
}

void Gradients::on_gradient(const AwaitedGradient& awaited, const at::Tensor& gradient,
                            const std::optional<Step>& open) {
  if (awaited.of == Of::activation) {
    const bool is_open = open == awaited.step;
    // A gradient that comes after its step has ended is listed last.
    observer_.observe({.entry = awaited.entry,
                       .order = observer_.next_order(is_open ? Section::flow : Section::optimizer),
                       .save = awaited.spec.due ? &awaited.spec : nullptr,
                       .earlier_step = is_open ? nullptr : &awaited.step,
                       .watch = awaited.index >= 0,
                       .origin = awaited.index},
                      gradient);
  } else if (awaited.of == Of::gathered_parameter) {
    if (!open || !observer_.watches_gradients()) return;
    observer_.observe(
        {.entry = awaited.entry, .order = observer_.next_order(Section::flow), .watch = true},
        gradient);
  } else if (std::cmp_less(awaited.index, followed_) &&
             parameters_[awaited.index].entry == awaited.entry &&
             parameters_[awaited.index].tensor != nullptr) {
    // The check is needed because another thread may have ended the step since the hook began.
    on_parameter_gradient(parameters_[awaited.index], gradient);
  }
}

void Gradients::on_parameter_gradient(Parameter& parameter, const at::Tensor& of_this_pass) {
  parameter.hook_has_run = true;
  parameter.order = observer_.next_order(Section::flow);
  // An optimizer that steps within the backward pass has already dropped `.grad`.
  const bool saves_now = saves_last_pass_ || !parameter.tensor->grad().defined();
  // On a device, all `.grad` are read together at the end of the pass. That does not do with
  // several ranks, where only this rank's own gradient tells which of them made a NaN.
  if (!saves_now && is_on_accelerator(of_this_pass) && has_elements(of_this_pass) &&
      !observer_.has_other_ranks()) {
    if (parameter.reserved_event >= 0) return;
    parameter.reserved_event = observer_.reserve_event(*parameter.entry, parameter.order);
    return;
  }
  Observation observation =
      saves_now ? observation_of(parameter, false) : Observation{parameter.entry, parameter.order};
  observation.watch = observer_.watches_gradients();
  // The watch keeps what the optimizer will use. With several ranks it gets that at the end of the
  // pass, since a collective may be writing `.grad` now. A NaN in the sum may be left over from an
  // earlier run, so then this pass's own gradient counts.
  const bool reads_sum =
      !saves_now && !observer_.has_other_ranks() && !has_python_dispatch(of_this_pass);
  if (reads_sum && observation.watch &&
      observer_.watch_if_finite(observation, parameter.tensor->grad())) {
    return;
  }
  const bool is_sparse_sum = reads_sum && is_sparse(parameter.tensor->grad());
  observer_.observe(observation, is_sparse_sum ? parameter.tensor->grad() : of_this_pass);
}

void Gradients::observe_given(TensorEntry& entry, const at::Tensor& gradient) {
  TensorEntry& given = catalog_.gradient_of(entry);
  observer_.observe({.entry = &given,
                     .order = observer_.next_order(Section::flow),
                     .save = observer_.spec_if_due(given),
                     .watch = observer_.watches_gradients()},
                    gradient);
}

// The watch has usually seen the gradient in the hook. It has not if other ranks have added to it,
// or if its event was only reserved.
Observation Gradients::observation_of(Parameter& parameter, bool reduced) {
  if (parameter.order == 0) parameter.order = observer_.next_order(Section::flow);
  const std::int32_t reserved = std::exchange(parameter.reserved_event, -1);
  return {.entry = parameter.entry,
          .order = parameter.order,
          .save = parameter.is_due ? observer_.spec_if_due(*parameter.entry) : nullptr,
          .is_replaceable = true,
          .watch = reserved >= 0 ||
                   (observer_.watches_gradients() && (reduced || !observer_.watches_all())),
          .reduced = reduced,
          .reserved = reserved};
}

void Gradients::await_backward(std::span<const KeyedTensor> outputs,
                               const AwaitedGradient& awaited) {
  for (const auto& [key, tensor] : outputs) {
    if (!tensor.requires_grad() || tensor.is_leaf()) continue;
    detail::on_gradient(tensor, report_to(listener_, awaited));
  }
}

void Gradients::end_backward(bool is_reducing) {
  activation_hooks_.release_all();
  was_reducing_ = is_reducing;
  if (is_reducing) return;
  // The first layer's gradient came last, and may still be in the cache, so it is read first.
  for (Parameter& parameter : parameters_ | std::views::take(followed_)) {
    if (parameter.tensor == nullptr) continue;
    const at::Tensor& gradient = parameter.tensor->grad();
    // Some wrappers set `.grad` themselves, so that no hook runs. FSDP also adds to it in a way
    // that leaves its version unchanged.
    const bool changed =
        std::exchange(parameter.seen, identity_of(gradient)) != identity_of(gradient) ||
        gathered_.contains(parameter.entry) || reads_all_;
    const bool hook_has_run = std::exchange(parameter.hook_has_run, false);
    if (changed && !gradient.defined() && !hook_has_run && parameter.order != 0)
      observer_.forget_gradient(*parameter.entry);
    if (gradient.defined() && (hook_has_run ? !saves_last_pass_ : changed)) {
      const bool reduced = !hook_has_run || observer_.has_other_ranks();
      observer_.queue(observation_of(parameter, reduced), gradient);
    }
  }
  observer_.observe_queued();
}

bool Gradients::before_update() {
  bool found = false;
  for (Parameter& parameter : parameters_ | std::views::take(followed_)) {
    if (parameter.tensor == nullptr || !parameter.tensor->grad().defined()) continue;
    const at::Tensor& gradient = parameter.tensor->grad();
    const auto now = identity_of(gradient);
    const auto seen = std::exchange(parameter.seen, now);
    // Clipping changes a gradient in place. Methods such as PCGrad put another in its place.
    const bool is_set = parameter.order == 0
                            ? seen != now
                            : seen.first != now.first && !has_python_dispatch(gradient);
    if (was_reducing_ || is_set) {
      found = true;
      observer_.queue(observation_of(parameter, /*reduced=*/true), gradient);
    }
  }
  observer_.observe_queued();
  was_reducing_ = false;
  return found;
}

void Gradients::end_step() {
  followed_ = 0;
  follows_subclasses_ = was_reducing_ = false;
  activation_hooks_.clear();
  gathered_hooks_.clear();
  deferred_.clear();
  gathered_.clear();
}

}  // namespace tensortap::detail
