#include "tensortap/capture/models.h"

#include <algorithm>
#include <string>
#include <utility>

#include "tensortap/plan/checks.h"

namespace tensortap::detail {

std::vector<Layer*> Models::add(const ModelSpec& spec) {
  if (!spec.name.empty()) check_name(spec.name, "a module");
  std::vector<std::pair<std::size_t, std::string>> state;
  spec.source->visit_state([&](std::size_t layer, TensorKind, std::string_view key,
                               const at::Tensor&) { state.emplace_back(layer, key); });
  auto layers = catalog_.add_model(spec.name, spec.layers, state);

  const auto same_root = [&](const Model& model) { return model.layers.front() == layers.front(); };
  if (const auto earlier = std::ranges::find_if(models_, same_root); earlier != models_.end()) {
    *earlier = {spec.source, layers};
  } else {
    models_.push_back({spec.source, layers});
  }
  if (first_root_ == nullptr && !layers.front()->is_loss) first_root_ = layers.front();
  // Claims their names now, ahead of any that the user saves.
  visit_state([](Slot&, const at::Tensor&) {});
  return layers;
}

Mode Models::mode() const {
  return first_root_ == nullptr || source_of(*first_root_).is_training() ? Mode::TRAIN : Mode::EVAL;
}

ModelSource& Models::source_of(const Layer& root) const {
  return *std::ranges::find_if(models_, [&](const Model& model) {
            return model.layers.front() == &root;
          })->source;
}

void Models::visit_state(const std::function<void(Slot&, const at::Tensor&)>& visit) {
  visited_.clear();
  // A source may hold a lock of its own, such as the GIL, so tensors are visited after it returns.
  std::vector<std::pair<Slot*, at::Tensor>> found;
  found.reserve(visited_.bucket_count());
  for (const Model& model : models_) {
    model.source->visit_state(
        [&](std::size_t layer, TensorKind kind, std::string_view key, const at::Tensor& tensor) {
          Slot*& first = visited_[tensor.unsafeGetTensorImpl()];
          const bool is_new = first == nullptr;
          first = &catalog_.of_state(*model.layers[layer], kind, key, first);
          if (is_new) found.emplace_back(first, tensor);
        });
  }
  for (const auto& [slot, tensor] : found) visit(*slot, tensor);
}

Slot* Models::slot_of(const at::Tensor& tensor) const {
  const auto found = visited_.find(tensor.unsafeGetTensorImpl());
  return found == visited_.end() ? nullptr : found->second;
}

}  // namespace tensortap::detail
