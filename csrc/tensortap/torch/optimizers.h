#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "tensortap/torch/measure_group.h"
#include "tensortap/torch/models.h"

namespace tensortap::detail {

/// The registered optimizers: whether they have stepped, their state, updates and loss scale.
class Optimizers {
 public:
  Optimizers(Selection& selection, Catalog& catalog, Models& models, Journal& journal)
      : selection_(selection), catalog_(catalog), models_(models), journal_(journal) {}

  std::size_t add(std::shared_ptr<OptimizerSource> source);
  bool empty() const { return entries_.empty(); }

  void begin_step();
  /// Whether one has neither stepped nor been skipped by its scaler.
  bool any_pending();
  /// Whether the `step` of one is running, as it is while a closure runs the model.
  bool any_stepping() const;
  /// Says whether its `step` is running, even with no step of ours open.
  void mark(std::size_t optimizer, bool is_stepping) {
    entries_.at(optimizer).is_stepping = is_stepping;
  }
  /// Says that a CUDA graph has run its `step`.
  void mark_done(std::size_t optimizer) { entries_.at(optimizer).done = true; }
  void before_update(std::size_t optimizer);
  void after_update(std::size_t optimizer, const Step& step);

  bool have_scaler() const;
  /// The factor on this step's gradients, on any device; undefined without a scaler.
  const at::Tensor& loss_scale();
  /// Of the scale, if `loss_scale` found one in this step.
  const std::optional<Measurement>& measured_loss_scale() const { return measured_scale_; }
  /// Measures a gradient as it would be without a scaler, and gives that to `done`.
  template <typename Done>
  void measure_unscaled(MeasureGroup& group, Slot& slot, const at::Tensor& gradient,
                        const Demand& demand, Done done) {
    if (!loss_scale().defined()) return group.add(slot, gradient, demand, std::move(done));
    if (can_divide_results(gradient, demand)) {
      return group.add(slot, gradient, demand,
                       [done = std::move(done), scale = *measured_scale_](Measurement scaled) {
                         done(divided(std::move(scaled), scale));
                       });
    }
    // It goes alone, so that its copy is freed at once.
    at::Tensor copy;
    const bool fits = journal_.if_memory_allows([&] { copy = unscaled(gradient); });
    done(journal_.measure(slot, fits ? copy : gradient, fits ? demand : Demand{}));
  }
  Measurement measure_unscaled(Slot& slot, const at::Tensor& gradient, const Demand& demand);
  /// The scaler may change its factor before the next backward pass.
  void end_backward() { scale_is_current_ = false; }

 private:
  struct Entry {
    std::shared_ptr<OptimizerSource> source;
    bool done = false;
    bool is_stepping = false;
    std::vector<std::pair<Slot*, at::Tensor>> before;  // Copies of parameters whose update is due.
  };
  struct Item {
    Slot* parameter;
    std::string key;
    at::Tensor tensor;
  };
  bool can_divide_results(const at::Tensor& gradient, const Demand& demand) const;
  at::Tensor unscaled(const at::Tensor& gradient);
  std::vector<Item> list(Entry& entry);
  void record(const Step& step, Slot& slot, const at::Tensor& tensor);

  Selection& selection_;
  Catalog& catalog_;
  Models& models_;
  Journal& journal_;
  std::vector<Entry> entries_;
  at::Tensor scale_;
  std::optional<Measurement> measured_scale_;
  bool scale_is_current_ = false;
};

}  // namespace tensortap::detail
