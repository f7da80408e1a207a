#pragma once

#include <cstdint>
#include <optional>

#include "tensortap/base/step.h"
#include "tensortap/base/tensor_info.h"

namespace tensortap::detail {

/// What is known as an outermost forward of a root begins, while a step is open.
struct ForwardFacts {
  bool of_first_root = true;
  Mode open_mode = Mode::TRAIN;
  Mode coming_mode = Mode::TRAIN;
  /// Whether a registered optimizer has neither stepped nor been skipped in the open step.
  bool optimizer_pending = false;
};

/// Where steps end. With this base, only when the user says so.
class StepPolicy {
 public:
  virtual ~StepPolicy() = default;
  virtual bool forward_ends_step(const ForwardFacts& /*facts*/) const { return false; }
  /// Whether `step()` makes a step though nothing happened since the last.
  virtual bool counts_empty_steps() const { return true; }
  /// If so, steps run in GLOBAL until a mode is set, and setting one ends no step.
  virtual bool has_modeless_steps() const { return false; }
  /// Whether a value of this kind that is saved at the top of a loop goes to the coming step.
  virtual bool may_lead_step(TensorKind /*kind*/) const { return true; }
};

/// A forward of the first root ends the step, unless gradients are being accumulated.
class AutomaticSteps : public StepPolicy {
 public:
  bool forward_ends_step(const ForwardFacts& facts) const override {
    const bool training_on = facts.open_mode == Mode::TRAIN && facts.coming_mode == Mode::TRAIN;
    return facts.of_first_root && !(training_on && facts.optimizer_pending);
  }
  bool counts_empty_steps() const override { return false; }
};

/// Whether steps of this mode are expected to run backward and to change the parameters.
constexpr bool trains(Mode mode) { return mode == Mode::TRAIN || mode == Mode::GLOBAL; }

/// Numbers the steps.
class StepClock {
 public:
  explicit StepClock(const StepCounts& first = {}) : next_(first) {}

  const Step& begin(Mode mode) {
    starts_stretch_ = last_mode_ != mode;
    last_mode_ = mode;
    stretch_ += starts_stretch_ ? 1 : 0;
    open_ = next(mode);
    ++next_[index_of(Mode::GLOBAL)];
    if (mode != Mode::GLOBAL) ++next_[index_of(mode)];
    return *open_;
  }
  /// The step that `begin` would give.
  Step next(Mode mode) const {
    return {mode, next_[index_of(mode)], next_[index_of(Mode::GLOBAL)]};
  }
  void end() { open_.reset(); }

  const std::optional<Step>& open() const { return open_; }
  /// Numbers the stretches of consecutive steps of one mode, from 1.
  std::int64_t stretch() const { return stretch_; }
  bool starts_stretch() const { return starts_stretch_; }

 private:
  StepCounts next_;
  std::optional<Step> open_;
  std::optional<Mode> last_mode_;
  std::int64_t stretch_ = 0;
  bool starts_stretch_ = false;
};

}  // namespace tensortap::detail
