#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tensortap/base/mode.h"
#include "tensortap/torch/sources.h"

namespace tensortap::detail {

/// The registered models. Parameters and buffers are fetched anew each time and never held, since
/// training code replaces, moves and swaps them.
class Models {
 public:
  explicit Models(Catalog& catalog) : catalog_(catalog) {}

  std::vector<Layer*> add(const ModelSpec& spec);

  /// The first root that is no loss module; null if there is none.
  const Layer* first_root() const { return first_root_; }
  /// By the first root's training flag.
  Mode mode() const;
  ModelSource& source_of(const Layer& root) const { return *model_of(root).source; }
  const Parallelism& parallelism_of(const Layer& root) const { return model_of(root).parallelism; }
  /// The device of the first parameter that the last `visit_state` found on an accelerator.
  const std::optional<c10::Device>& accelerator() const { return accelerator_; }
  /// Whether a collective may still be writing to the parameters' `.grad`.
  bool are_reducing_gradients() const;

  /// Visits each distinct parameter and buffer once.
  void visit_state(const std::function<void(Slot&, const at::Tensor&)>& visit,
                   bool needs_buffers = true);
  /// Null unless the last `visit_state` met this tensor.
  Slot* slot_of(const at::Tensor& tensor) const;

 private:
  struct Model {
    std::shared_ptr<ModelSource> source;
    std::vector<Layer*> layers;
    Parallelism parallelism;
    std::function<bool()> is_reducing_gradients;
  };
  const Model& model_of(const Layer& root) const;

  /// One parameter or buffer, as the last `visit_state` met it.
  struct Place {
    const c10::TensorImpl* tensor;
    const Layer* layer;
    std::string key;
    Slot* slot;
    bool is_first;  // Of the places of this tensor.
  };

  Catalog& catalog_;
  std::vector<Model> models_;
  const Layer* first_root_ = nullptr;
  std::optional<c10::Device> accelerator_;
  std::vector<Place> places_;
  ska::flat_hash_map<const c10::TensorImpl*, Slot*> visited_;
};

}  // namespace tensortap::detail
