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
  /// Whether the optimizers' updates also end steps, in loops that do not begin with a call of the
  /// first model. See Note [Steps without a call of the model].
  virtual bool follows_updates() const { return false; }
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
  bool follows_updates() const override { return true; }
  bool counts_empty_steps() const override { return false; }
};

// Note [Steps without a call of the model]
// Many loops never call the model itself: they call `model.forward(x)`, `model.loss(x)` or its
// parts. Others begin with a second model, as a GAN does with its discriminator. There, the first
// call after the update begins the next step. Without an optimizer, the backward pass counts as the
// update. An evaluation has neither, so there a step ends when its first call has come more
// often than it does in a forward pass of training.

/// A call of a layer or of a second model, made by the loop itself and not from within a model.
struct DirectCall {
  const void* layer = nullptr;
  bool is_reported_before = false;  ///< A layer without children is reported only once it has run.
  bool of_first_model = false;
  bool has_graph = false;  ///< Gradients are enabled.

  bool repeats(const DirectCall& other) const {
    return layer == other.layer && is_reported_before == other.is_reported_before;
  }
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

  /// Whether a direct call could end the open step, in any mode. If not, it need not be reported.
  bool may_end_step(const DirectCall& call) const;
  /// Whether the open step has had no call of the first model, so that any layer's call may end it.
  bool needs_direct_calls() const { return open_ && follows_updates() && forwards_ == 0; }
  /// Whether this optimizer's update would begin a step, since no call has begun one for it.
  bool update_would_begin_step(std::size_t optimizer) const;
  /// Whether that answer may depend on the first model's training flag.
  bool may_begin_step(std::size_t optimizer) const {
    return follows_updates() && !optimizers_.at(optimizer).has_seen_call;
  }

  /// Says that there is a first model, whose forward passes may end steps.
  void expect_forwards() { expects_forwards_ = has_first_model_ = true; }
  /// Says that the frontend calls `on_forward` for each iteration, whatever its models do.
  void expect_iterations() { expects_forwards_ = true; }
  /// Gives the present value of the first model's training flag.
  void set_training(bool training) { is_training_ = training; }
  void set_mode(Mode mode);
  /// Says that a model's forward pass begins. A step is open afterwards.
  void on_forward(bool of_first_root, Mode mode);
  /// A step is open afterwards.
  void on_direct_call(const DirectCall& call);
  void on_backward();
  /// Begins the step that the kept values wait for. The next forward pass still belongs to it.
  void begin_early();
  /// Begins a step unless one is open.
  void ensure_open(Mode mode);

  /// Returns the optimizer's number.
  std::size_t add_optimizer();
  /// Gives the number to another optimizer, which the steps wait for from the next one on.
  void replace_optimizer(std::size_t optimizer);
  bool has_optimizers() const { return !optimizers_.empty(); }
  /// Says whether the optimizer's `step` is running. With a closure, it runs the whole iteration.
  void set_stepping(std::size_t optimizer, bool is_stepping);
  bool is_stepping(std::size_t optimizer) const { return optimizers_.at(optimizer).is_stepping; }
  bool any_stepping() const { return std::ranges::any_of(optimizers_, &Optimizer::is_stepping); }
  /// Whether each optimizer that the open step waits for has had its turn.
  bool is_updated() const;
  /// Whether steps wait for optimizers of which none has ever had its turn.
  bool awaits_first_update() const {
    return !has_had_update_ && std::ranges::any_of(optimizers_, &Optimizer::is_awaited);
  }
  /// Says that the optimizer has stepped.
  void on_update(std::size_t optimizer);
  /// Says that the optimizer's scaler has ended an iteration, with or without an update.
  /// `was_given` says that this optimizer is known to have had its turn, since several may share
  /// one.
  void on_scaler_update(std::size_t optimizer, bool was_given);
  /// Steps no longer wait for this optimizer, until it steps again.
  void stop_awaiting(std::size_t optimizer) { optimizers_.at(optimizer).is_awaited = false; }
  /// The open step waits for all optimizers, even those that were added within it.
  void await_new_optimizers() {
    for (Optimizer& optimizer : optimizers_) optimizer.is_new = false;
  }
  /// Call it if the weights change although no registered optimizer has stepped. If that is why
  /// steps do not end, they no longer wait for those optimizers, and it returns true.
  bool give_up_on_optimizers();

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
    bool is_awaited = true;
    bool has_seen_call = false;  // A module was called in training since its last update.
    bool is_new = false;    // It joined others within the open step, which so does not wait for it.
    bool had_turn = false;  // It has stepped in the open step, or its scaler has skipped it.
    int updates = 0;        // In the open step.

    bool counts() const { return is_awaited && !is_new; }
    bool is_pending() const { return counts() && !is_done; }
  };

  bool follows_updates() const { return policy_->follows_updates() && has_first_model_; }
  void note_call();

  std::shared_ptr<const StepPolicy> policy_;
  Listener& listener_;
  StepCounts next_;
  std::optional<Step> open_;
  std::optional<Mode> last_mode_;
  std::int64_t first_step_of_mode_ = 0;
  std::int64_t forwards_ = 0;
  std::optional<DirectCall> first_call_;  // The direct call that began the open step.
  bool awaits_forward_ = false;           // The open step began ahead of its forward pass.
  int repeats_of_first_call_ = 0;
  int repeats_in_a_pass_ = 0;  // How many of those one forward pass of training has had.
  bool has_backward_ = false;
  bool has_had_update_ = false;
  bool expects_forwards_ = false;
  bool has_first_model_ = false;
  bool is_training_ = true;
  std::optional<Mode> set_mode_;
  std::vector<Optimizer> optimizers_;
  std::optional<Mode> kept_values_mode_;  // It is set while values are kept for the next step.
  // For each saved name, whether it was first saved between two steps.
  std::unordered_map<std::string, bool> precedes_forward_;
};

}  // namespace tensortap::detail
