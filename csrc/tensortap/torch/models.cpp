#include "tensortap/torch/models.h"

#include <algorithm>
#include <string>
#include <utility>

#include "tensortap/recorder/checks.h"
#include "tensortap/torch/prefetch.h"
#include "tensortap/torch/tensors.h"

namespace tensortap::detail {

std::vector<Layer*> Models::add(const ModelSpec& spec) {
  if (!spec.name.empty()) check_name(spec.name, "a module");
  std::vector<std::pair<std::size_t, std::string>> state;
  spec.source->visit_state([&](std::size_t layer, TensorKind, std::string_view key,
                               const at::Tensor&) { state.emplace_back(layer, key); });
  auto layers = catalog_.add_model(spec.name, spec.layers, state);

  const auto same_root = [&](const Model& model) { return model.layers.front() == layers.front(); };
  if (const auto earlier = std::ranges::find_if(models_, same_root); earlier != models_.end()) {
    *earlier = {spec.source, layers, spec.parallelism, spec.is_reducing_gradients};
  } else {
    models_.push_back({spec.source, layers, spec.parallelism, spec.is_reducing_gradients});
  }
  if (first_root_ == nullptr && !layers.front()->is_loss) first_root_ = layers.front();
  // Claims their names now, ahead of any that the user saves.
  visit_state([](Slot&, const at::Tensor&) {});
  return layers;
}

Mode Models::mode() const {
  return first_root_ == nullptr || source_of(*first_root_).is_training() ? Mode::TRAIN : Mode::EVAL;
}

bool Models::are_reducing_gradients() const {
  return std::ranges::any_of(models_, [](const Model& model) {
    return model.is_reducing_gradients && model.is_reducing_gradients();
  });
}

const Models::Model& Models::model_of(const Layer& root) const {
  return *std::ranges::find_if(models_,
                               [&](const Model& model) { return model.layers.front() == &root; });
}

void Models::visit_state(const std::function<void(Slot&, const at::Tensor&)>& visit,
                         bool needs_buffers) {
  // A source may hold a lock of its own, such as the GIL, so tensors are visited after it returns.
  std::vector<std::pair<Slot*, at::Tensor>> found;
  found.reserve(places_.size());
  std::size_t count = 0;
  const auto forget_the_rest = [&] {
    for (; places_.size() > count; places_.pop_back()) {
      if (places_.back().is_first) visited_.erase(places_.back().tensor);
    }
  };
  for (const Model& model : models_) {
    const auto method = needs_buffers ? &ModelSource::visit_state : &ModelSource::visit_parameters;
    (*model.source.*method)(
        [&](std::size_t spec, TensorKind kind, std::string_view key, const at::Tensor& tensor) {
          Layer& layer = *model.layers[spec];
          const auto* identity = tensor.unsafeGetTensorImpl();
          // As long as all is as it was the last time, nothing needs to be looked up.
          if (count == places_.size() || places_[count].tensor != identity ||
              places_[count].layer != &layer || places_[count].key != key) {
            forget_the_rest();
            Slot*& first = visited_[identity];
            const bool is_first = first == nullptr;
            first = &catalog_.of_state(layer, kind, key, first);
            places_.push_back({identity, &layer, std::string(key), first, is_first});
          }
          if (const Place& place = places_[count++]; place.is_first)
            found.emplace_back(place.slot, tensor);
        });
  }
  forget_the_rest();
  for (const auto& [slot, tensor] : found) {  // See Note [Cold caches].
    prefetch(slot, 192);
    prefetch(tensor.unsafeGetTensorImpl());
  }
  accelerator_.reset();
  for (const auto& [slot, tensor] : found) {
    if (!accelerator_ && is_on_accelerator(tensor)) accelerator_ = tensor.device();
    prefetch(slot->gradient, 64);
    prefetch(tensor.unsafeGetTensorImpl()->autograd_meta(), 128);
  }
  for (const auto& [slot, tensor] : found) visit(*slot, tensor);
}

Slot* Models::slot_of(const at::Tensor& tensor) const {
  const auto found = visited_.find(tensor.unsafeGetTensorImpl());
  return found == visited_.end() ? nullptr : found->second;
}

}  // namespace tensortap::detail
