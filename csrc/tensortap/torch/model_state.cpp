#include "tensortap/torch/model_state.h"

#include <c10/core/GradMode.h>

#include <utility>

#include "tensortap/store/answers.h"

namespace tensortap::detail {

void ModelState::update(const ProgramView& view) {
  tensors_.clear();
  if (!view.has(ProgramView::parameters)) return;
  std::size_t count = 0;
  const auto forget_later_places = [&] {
    for (; places_.size() > count; places_.pop_back()) {
      if (places_.back().is_first) entries_.erase(places_.back().tensor);
    }
  };
  accelerator_.reset();
  parameter_bytes_ = 0;
  has_subclasses_ = trains_in_half_precision_ = false;
  for (const auto& [layer, kind, key, tensor] : view.state) {
    const auto* identity = tensor.unsafeGetTensorImpl();
    // As long as each tensor is where it was the last time, no entry needs to be looked up.
    if (count == places_.size() || places_[count].tensor != identity ||
        places_[count].layer != layer || places_[count].key != key) {
      forget_later_places();
      TensorEntry*& first = entries_[identity];
      const bool is_first = first == nullptr;
      first = &catalog_.of_state(*layer, kind, key, first);
      places_.push_back({identity, layer, key, first, is_first});
    }
    const Place& place = places_[count++];
    if (!place.is_first) continue;
    tensors_.push_back({place.entry, &tensor});
    has_subclasses_ |= has_python_dispatch(tensor);
    trains_in_half_precision_ |= is_half_precision(tensor) && tensor.requires_grad();
    if (!is_on_accelerator(tensor)) continue;
    if (!accelerator_) accelerator_ = tensor.device();
    const at::Tensor part = observer_.readable_part(tensor);
    if (part.defined() && kind == TensorKind::parameter) {
      parameter_bytes_ += part.numel() * part.element_size();
    }
  }
  forget_later_places();
}

TensorEntry* ModelState::entry_of(const at::Tensor& tensor) const {
  const auto found = entries_.find(tensor.unsafeGetTensorImpl());
  return found == entries_.end() ? nullptr : found->second;
}

void ModelState::begin_step(bool saves, std::int64_t first_step_of_mode) {
  saves_ = saves;
  first_step_of_mode_ = first_step_of_mode;
  is_stale_ = true;
  follows_gradients_ = awaits_end_of_call_ = false;
  postponed_.clear();
}

bool ModelState::needs_observing(bool at_end_of_call) const {
  return is_stale_ || (at_end_of_call && awaits_end_of_call_) || awaits_gradients();
}

bool ModelState::awaits_gradients() const {
  return !follows_gradients_ && c10::GradMode::is_enabled();
}

void ModelState::observe(bool at_end_of_call, bool may_postpone) {
  is_stale_ = awaits_end_of_call_ = false;
  follows_gradients_ = c10::GradMode::is_enabled();
  for (const auto& [entry, tensor] : tensors_) {
    if (may_postpone && entry->kind() == TensorKind::parameter && !tensor->is_leaf()) {
      postponed_.insert(entry);
      continue;
    }
    if (saves_ && follows_gradients_ && tensor->requires_grad() && tensor->is_leaf() &&
        trains(observer_.step().mode)) {
      Catalog::mark(*entry, &TensorInfo::is_trainable);
    }
    // A lazy module's tensors are empty until its first call. A gradient node that was made for
    // that shape would reject the real gradient.
    const bool is_empty = !tensor->is_nested() && tensor->sym_numel() == 0;
    if (!is_empty || at_end_of_call) queue(*entry, *tensor);
    const bool follows = follows_gradients_ && entry->kind() == TensorKind::parameter;
    // A gradient node remembers the stream that it was made on, so the forward pass must make it.
    if (!at_end_of_call && (is_empty || (follows && is_on_accelerator(*tensor)))) {
      awaits_end_of_call_ = true;
    } else if (follows && !is_empty) {
      gradients_.follow_parameter(*entry, *tensor);
    }
  }
  observer_.observe_queued();
}

void ModelState::observe_postponed() {
  if (postponed_.empty()) return;
  for (const auto& [entry, tensor] : tensors_) {
    if (!postponed_.contains(entry)) continue;
    queue(*entry, *tensor);
    // A scaler may or may not have unscaled the gradient by now.
    if (has_gradient(*tensor) && !observer_.has_scaler() &&
        Catalog::visit_once(catalog_.gradient_of(*entry), observer_.step().global)) {
      gradients_.observe_given(*entry, tensor->grad());
    }
  }
  postponed_.clear();
  observer_.observe_queued();
}

void ModelState::observe_with_gradients() {
  for (const auto& [entry, tensor] : tensors_) {
    queue(*entry, *tensor);
    if (trains(observer_.step().mode) && has_gradient(*tensor)) {
      gradients_.observe_given(*entry, tensor->grad());
    }
  }
  observer_.observe_queued();
}

void ModelState::queue(TensorEntry& entry, const at::Tensor& tensor) {
  const Step& step = observer_.step();
  if (!Catalog::visit_once(entry, step.global)) return;
  const bool saves =
      saves_ && policy_.saves_state({step.mode, entry.last_step() >= first_step_of_mode_,
                                     entry.layer()->root->last_step == step.global});
  // On a device the alarm may come after the update, which is too late to look at the parameters.
  const bool watched =
      observer_.watches_all() && !tensor.is_cpu() && entry.kind() == TensorKind::parameter;
  observer_.queue({.entry = &entry,
                   .order = observer_.next_order(Section::state),
                   .save = saves ? observer_.spec_if_due(entry) : nullptr,
                   .watch = watched},
                  tensor);
}

void ModelState::show_parameters_to_watch() {
  for (const auto& [entry, tensor] : tensors_) {
    if (!tensor->is_cpu() || entry->kind() != TensorKind::parameter) continue;
    observer_.observe(
        {.entry = entry, .order = observer_.next_order(Section::state), .watch = true}, *tensor);
  }
}

void ModelState::show_buffers_to(Watch& watch) {
  std::vector<TensorEntry*> entries;
  std::vector<at::Tensor> parts;
  for (const auto& [entry, tensor] : tensors_) {
    if (entry->kind() != TensorKind::buffer || !can_be_nonfinite(*tensor)) continue;
    if (at::Tensor part = observer_.readable_part(*tensor); part.defined()) {
      entries.push_back(entry);
      parts.push_back(std::move(part));
    }
  }
  observer_.if_memory_allows([&] {
    const auto summaries = observer_.reducer().measure(parts, unowned(plain_request()), false);
    observer_.reducer().commit();
    for (std::size_t i = 0; i < entries.size(); ++i) watch.add_buffer(*entries[i], summaries[i]);
  });
}

}  // namespace tensortap::detail
