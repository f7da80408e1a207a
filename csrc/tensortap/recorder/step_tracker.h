#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "tensortap/base/step.h"
#include "tensortap/base/tensor_info.h"

namespace tensortap::detail {

/// Whether steps of this mode are expected to run backward and to change the parameters.
constexpr bool trains(Mode mode) { return mode == Mode::TRAIN || mode == Mode::GLOBAL; }

/// What is known when a model's forward pass begins while a step is open.
struct ForwardFacts {
  bool of_first_root = true;  ///< The model is the one that was registered first.
  Mode open_mode = Mode::TRAIN;
  Mode coming_mode = Mode::TRAIN;
  /// A registered optimizer has neither stepped nor been skipped by its scaler in the open step.
  bool optimizer_pending = false;
};

/// Says where steps end. With this base class, they end only when the user calls `step()`.
class StepPolicy {
 public:
  virtual ~StepPolicy() = default;

  virtual bool forward_ends_step(const ForwardFacts& /*facts*/) const { return false; }
  /// Whether `step()` makes a step even if nothing has happened since the last one.
  virtual bool counts_empty_steps() const { return true; }
  /// If not, a new mode applies from the next step on, and the mode is GLOBAL until one is set.
  virtual bool set_mode_ends_step() const { return true; }
  /// Whether a value of this kind, if it is saved before the forward pass, goes to that pass's
  /// step.
  virtual bool can_precede_forward(TensorKind /*kind*/) const { return true; }
};

/// A forward pass of the first model ends the step, unless gradients are being accumulated.
class AutomaticSteps : public StepPolicy {
 public:
  bool forward_ends_step(const ForwardFacts& facts) const override {
    const bool keeps_training = facts.open_mode == Mode::TRAIN && facts.coming_mode == Mode::TRAIN;
    return facts.of_first_root && !(keeps_training && facts.optimizer_pending);
  }
  bool counts_empty_steps() const override { return false; }
};

/// Turns the events of a training loop into numbered steps. At most one step is open at a time.
class StepTracker {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    /// Called just before the step becomes the open one. If it throws, no step begins.
    virtual void on_step_begin(const Step& step, bool mode_changed) = 0;
    /// Called while the step is still open.
    virtual void on_step_end(const Step& step) = 0;
  };

  /// `first` holds the numbers of the first steps, which are 0 unless a run is resumed.
  StepTracker(std::shared_ptr<const StepPolicy> policy, const StepCounts& first,
              Listener& listener);

  const std::optional<Step>& open() const { return open_; }
  /// The step that would begin next in this mode.
  Step next(Mode mode) const;
  /// The mode of the next step, if the first model's training flag is then `training`.
  Mode coming_mode(bool training) const;
  Mode coming_mode() const { return coming_mode(is_training_); }
  /// Whether the user has set a mode, so that the training flag no longer matters.
  bool has_set_mode() const { return set_mode_.has_value(); }
  /// The global number of the first step since the mode last changed.
  std::int64_t first_step_of_mode() const { return first_step_of_mode_; }
  /// How many forward passes of the first model the open step has had.
  std::int64_t forwards() const { return forwards_; }
  /// Whether a forward pass in this mode would end the open step. A step must be open.
  bool forward_would_end_step(bool of_first_root, Mode mode) const;

  /// Says that there is a first model, whose forward passes may end steps.
  void expect_forwards() { expects_forwards_ = true; }
  /// Gives the present value of the first model's training flag.
  void set_training(bool training) { is_training_ = training; }
  void set_mode(Mode mode);
  /// Says that a model's forward pass begins. A step is open afterwards.
  void on_forward(bool of_first_root, Mode mode);
  /// Begins a step unless one is open.
  void ensure_open(Mode mode);

  /// Returns the optimizer's number.
  std::size_t add_optimizer();
  bool has_optimizers() const { return !optimizers_.empty(); }
  /// Says whether the optimizer's `step` is running. With a closure, it runs the whole iteration.
  void set_stepping(std::size_t optimizer, bool is_stepping);
  bool is_stepping(std::size_t optimizer) const { return optimizers_.at(optimizer).is_stepping; }
  bool any_stepping() const { return std::ranges::any_of(optimizers_, &Optimizer::is_stepping); }
  /// Says that the optimizer has stepped, or that its scaler has skipped the update.
  void on_optimizer_done(std::size_t optimizer) { optimizers_.at(optimizer).is_done = true; }

  /// Says that the user saves a value. Returns true if it belongs to the next step, and so must be
  /// kept until that begins. For example, a learning rate that is saved at the top of the loop
  /// belongs to the forward pass that follows it, although the last step is still open.
  bool on_saved_value(const std::string& name, TensorKind kind);

  /// The first half of the user's `step()`. Returns whether there is a step to end. If so, that
  /// step is open, and the values that were kept for the next step belong to it.
  bool prepare_explicit_end();
  /// Ends the open step, if there is one.
  void end();
  /// Ends the open step, and writes any values that were kept for the next as a step of their own.
  void finish_pending_steps();

 private:
  struct Optimizer {
    bool is_done = false;
    bool is_stepping = false;
  };

  std::shared_ptr<const StepPolicy> policy_;
  Listener& listener_;
  StepCounts next_;
  std::optional<Step> open_;
  std::optional<Mode> last_mode_;
  std::int64_t first_step_of_mode_ = 0;
  std::int64_t forwards_ = 0;
  bool expects_forwards_ = false;
  bool is_training_ = true;
  std::optional<Mode> set_mode_;
  std::vector<Optimizer> optimizers_;
  std::optional<Mode> kept_values_mode_;  // It is set while values are kept for the next step.
  // For each saved name, whether it was first saved between two steps.
  std::unordered_map<std::string, bool> precedes_forward_;
};

}  // namespace tensortap::detail
