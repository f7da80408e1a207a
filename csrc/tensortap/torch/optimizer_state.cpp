#include "tensortap/torch/optimizer_state.h"

#include <utility>

namespace tensortap::detail {

void OptimizerState::before_update(std::size_t optimizer, const KeyedTensors& tensors) {
  auto& copies = copies_[optimizer];
  copies.clear();
  const bool fits = observer_.if_memory_allows([&] {
    for (const auto& [key, tensor] : tensors) {
      TensorEntry* parameter = key.empty() ? model_.entry_of(tensor) : nullptr;
      if (parameter == nullptr || !tensor.requires_grad()) continue;
      TensorEntry& update = catalog_.derived_from(*parameter, TensorKind::update, {});
      if (observer_.spec_if_due(update) == nullptr) continue;
      const at::Tensor part = observer_.readable_part(tensor);
      const Unobserved unobserved;
      copies[&update] = part.defined() ? part.clone() : part;
    }
  });
  if (!fits) copies_.erase(optimizer);  // The optimizer needs that memory more.
}

void OptimizerState::after_update(std::size_t optimizer, const KeyedTensors& tensors) {
  const auto observation_of = [&](TensorEntry& entry) {
    return Observation{&entry, observer_.next_order(Section::optimizer),
                       observer_.spec_if_due(entry)};
  };
  TensorEntry* parameter = nullptr;
  for (const auto& [key, tensor] : tensors) {
    if (key.empty()) {
      parameter = model_.entry_of(tensor);
    } else if (parameter != nullptr) {
      TensorEntry& state = catalog_.derived_from(*parameter, TensorKind::optimizer_state, key);
      observer_.observe(observation_of(state), tensor);
    }
  }

  auto copies = copies_.extract(optimizer);
  if (copies.empty()) return;
  observer_.if_memory_allows([&] {
    for (const auto& [key, tensor] : tensors) {
      parameter = key.empty() ? model_.entry_of(tensor) : nullptr;
      if (parameter == nullptr) continue;
      TensorEntry& update = catalog_.derived_from(*parameter, TensorKind::update, {});
      const auto old = copies.mapped().extract(&update);
      const Observation observation = observation_of(update);
      if (old.empty() || observation.save == nullptr) continue;
      at::Tensor change = observer_.part_to_save(update, tensor);
      // A parameter that cannot be read has no copy, and only its shape is saved.
      if (old.mapped().defined()) {
        const Unobserved unobserved;
        change = widened(change).sub(old.mapped());
      }
      observer_.save_part(observation, change);
    }
  });
}

}  // namespace tensortap::detail
