#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "tensortap/torch/gradients.h"

namespace tensortap::detail {

/// A parameter or a buffer, and its entry. Both are valid only as long as the view.
struct NamedTensor {
  TensorEntry* entry;
  const at::Tensor* tensor;
};

/// Names and observes the parameters and buffers of the registered models. They are read anew at
/// each step and never held, because training code replaces, moves and swaps them.
class ModelState {
 public:
  ModelState(Catalog& catalog, const SavePolicy& policy, Observer& observer, Gradients& gradients)
      : catalog_(catalog), policy_(policy), observer_(observer), gradients_(gradients) {}

  /// Finds the entry of each tensor in the view, if that has the parameters. The methods below
  /// are about those tensors.
  void update(const ProgramView& view);
  /// Each distinct parameter and buffer once, even if it is tied.
  const std::vector<NamedTensor>& tensors() const { return tensors_; }
  /// Returns null for a tensor that the last view did not have.
  TensorEntry* entry_of(const at::Tensor& tensor) const;
  /// The device of the first tensor on an accelerator, if there is one.
  const std::optional<c10::Device>& accelerator() const { return accelerator_; }
  /// Whether a parameter is a subclass such as DTensor, whose gradient may come with no hook.
  bool has_subclasses() const { return has_subclasses_; }
  bool trains_in_half_precision() const { return trains_in_half_precision_; }
  /// The size of this rank's parameters, if some are on an accelerator.
  std::int64_t parameter_bytes() const { return parameter_bytes_; }

  /// `saves` says whether the step may save any tensor of the model.
  void begin_step(bool saves, std::int64_t first_step_of_mode);
  /// Says whether the parameters may have changed. For example, a GAN unfreezes some of them for
  /// each forward pass.
  void set_stale(bool is_stale) { is_stale_ = is_stale; }
  bool is_stale() const { return is_stale_; }
  /// Whether `observe` must be called during a forward pass, or at the end of its outermost call.
  bool needs_observing(bool at_end_of_call) const;
  /// Whether gradients are enabled for the first time in this step.
  bool awaits_gradients() const;
  /// Observes each tensor that the step has not yet seen, and follows the parameters' gradients.
  /// `functional_call` puts computed tensors in the place of parameters, and with `may_postpone`
  /// those parameters are left to `observe_postponed`.
  void observe(bool at_end_of_call, bool may_postpone);
  bool has_postponed() const { return !postponed_.empty(); }
  /// Call it before the update.
  void observe_postponed();
  /// For a step without module calls: observes the tensors and the parameters' `.grad` as they are.
  void observe_with_gradients();
  /// Gives the watch the parameters on the CPU, to search them for the cause of an alarm.
  void show_parameters_to_watch();
  /// The same for the buffers, on any device.
  void show_buffers_to(Watch& watch);

 private:
  // Where the last view had a tensor.
  struct Place {
    const c10::TensorImpl* tensor;
    const Layer* layer;
    std::string key;
    TensorEntry* entry;
    bool is_first;  // A tied tensor has several places.
  };

  void queue(TensorEntry& entry, const at::Tensor& tensor);

  Catalog& catalog_;
  const SavePolicy& policy_;
  Observer& observer_;
  Gradients& gradients_;

  std::vector<Place> places_;
  ska::flat_hash_map<const c10::TensorImpl*, TensorEntry*> entries_;
  std::vector<NamedTensor> tensors_;
  std::optional<c10::Device> accelerator_;
  std::int64_t parameter_bytes_ = 0;
  bool has_subclasses_ = false;
  bool trains_in_half_precision_ = false;

  bool saves_ = false;
  std::int64_t first_step_of_mode_ = 0;
  bool is_stale_ = true;
  bool follows_gradients_ = false;
  bool awaits_end_of_call_ = false;
  std::unordered_set<const TensorEntry*> postponed_;
};

}  // namespace tensortap::detail
