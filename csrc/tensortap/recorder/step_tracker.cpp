#include "tensortap/recorder/step_tracker.h"

#include <utility>

namespace tensortap::detail {

StepTracker::StepTracker(std::shared_ptr<const StepPolicy> policy, const StepCounts& first,
                         Listener& listener)
    : policy_(std::move(policy)), listener_(listener), next_(first) {
  if (!policy_->set_mode_ends_step()) set_mode_ = Mode::GLOBAL;
}

Step StepTracker::next(Mode mode) const {
  return {mode, next_[index_of(mode)], next_[index_of(Mode::GLOBAL)]};
}

Mode StepTracker::coming_mode(bool training) const {
  return set_mode_.value_or(training ? Mode::TRAIN : Mode::EVAL);
}

bool StepTracker::forward_would_end_step(bool of_first_root, Mode mode) const {
  const bool optimizer_pending = !std::ranges::all_of(optimizers_, &Optimizer::is_done);
  return policy_->forward_ends_step({of_first_root, open_->mode, mode, optimizer_pending});
}

void StepTracker::set_mode(Mode mode) {
  if (!policy_->set_mode_ends_step()) {
    if (kept_values_mode_) kept_values_mode_ = mode;
  } else if (open_ ? open_->mode != mode : kept_values_mode_ != mode) {
    finish_pending_steps();
  }
  set_mode_ = mode;
}

void StepTracker::on_forward(bool of_first_root, Mode mode) {
  if (open_ && forward_would_end_step(of_first_root, mode)) end();
  ensure_open(mode);
  if (of_first_root) ++forwards_;
}

void StepTracker::ensure_open(Mode mode) {
  if (open_) return;
  const Step step = next(mode);
  listener_.on_step_begin(step, last_mode_ != mode);
  open_ = step;
  if (std::exchange(last_mode_, mode) != mode) first_step_of_mode_ = step.global;
  ++next_[index_of(Mode::GLOBAL)];
  if (mode != Mode::GLOBAL) ++next_[index_of(mode)];
  forwards_ = 0;
  kept_values_mode_.reset();
  for (Optimizer& optimizer : optimizers_) optimizer.is_done = false;
}

std::size_t StepTracker::add_optimizer() {
  optimizers_.emplace_back();
  return optimizers_.size() - 1;
}

void StepTracker::set_stepping(std::size_t optimizer, bool is_stepping) {
  optimizers_.at(optimizer).is_stepping = is_stepping;
}

bool StepTracker::on_saved_value(const std::string& name, TensorKind kind) {
  const bool can_precede = policy_->can_precede_forward(kind);
  // Even where a new mode ends no step, it shows that the open step's iteration is over.
  const bool is_between_steps =
      !open_ || (can_precede && !policy_->set_mode_ends_step() && coming_mode() != open_->mode);
  const bool precedes = precedes_forward_.try_emplace(name, is_between_steps).first->second;
  const bool is_for_next_step = is_between_steps || (precedes && can_precede && expects_forwards_ &&
                                                     forward_would_end_step(true, coming_mode()));
  if (is_for_next_step && !kept_values_mode_) kept_values_mode_ = coming_mode();
  return is_for_next_step;
}

bool StepTracker::prepare_explicit_end() {
  if (kept_values_mode_ || policy_->counts_empty_steps()) {
    ensure_open(kept_values_mode_.value_or(coming_mode()));
  }
  kept_values_mode_.reset();
  return open_.has_value();
}

void StepTracker::end() {
  if (open_) listener_.on_step_end(*open_);
  open_.reset();
}

void StepTracker::finish_pending_steps() {
  end();
  if (kept_values_mode_) ensure_open(*kept_values_mode_);
  end();
}

}  // namespace tensortap::detail
