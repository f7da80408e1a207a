#include "tensortap/recorder/step_tracker.h"

#include <utility>

namespace tensortap::detail {
namespace {

// A step stops waiting for an optimizer once another has stepped this often. A GAN's critic steps
// five or ten times for each of the generator's updates.
constexpr int most_updates_in_a_step = 16;

}  // namespace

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
  // The direct call was the beginning of this very forward pass, as an encoder's is in `generate`.
  if (awaits_forward_ && !has_backward_ && mode == open_->mode) return false;
  const bool optimizer_pending = std::ranges::any_of(optimizers_, &Optimizer::is_pending);
  return policy_->forward_ends_step({of_first_root, open_->mode, mode, optimizer_pending});
}

bool StepTracker::is_updated() const {
  const auto awaited = std::ranges::count_if(optimizers_, &Optimizer::counts);
  if (awaited == 0) {
    return forwards_ == 0 &&
           (has_backward_ || std::ranges::any_of(optimizers_, &Optimizer::is_done));
  }
  return std::ranges::all_of(optimizers_, [&](const Optimizer& one) {
    return !one.counts() || one.had_turn || (one.is_done && awaited == 1);
  });
}

bool StepTracker::may_end_step(const DirectCall& call) const {
  if (!open_ || !follows_updates()) return false;
  if (is_updated()) return true;
  return call.of_first_model && (forwards_ > 0 || !first_call_ || call.repeats(*first_call_));
}

void StepTracker::on_direct_call(const DirectCall& call) {
  const Mode mode = coming_mode();
  if (may_end_step(call)) {
    const bool stands_for_forward = call.of_first_model && forwards_ == 0;
    if (stands_for_forward && first_call_ && call.repeats(*first_call_)) ++repeats_of_first_call_;
    const bool is_next_batch = !trains(open_->mode) && repeats_of_first_call_ > repeats_in_a_pass_;
    // A call without gradients after the update, as for a metric, still belongs to that step.
    const bool trains_anew =
        is_updated() && (stands_for_forward || (call.has_graph && trains(mode)));
    if (is_next_batch || trains_anew || (call.of_first_model && mode != open_->mode)) {
      end();
      ensure_open(mode);
      awaits_forward_ = true;
    }
  }
  ensure_open(mode);
  if (!first_call_ && call.of_first_model) first_call_ = call;
  note_call();
}

void StepTracker::on_backward() {
  if (!std::exchange(has_backward_, true)) repeats_in_a_pass_ = repeats_of_first_call_;
}

void StepTracker::begin_early() {
  ensure_open(kept_values_mode_.value_or(coming_mode()));
  awaits_forward_ = true;
}

void StepTracker::note_call() {
  if (!trains(open_->mode)) return;
  for (Optimizer& optimizer : optimizers_) optimizer.has_seen_call = true;
}

bool StepTracker::update_would_begin_step(std::size_t optimizer) const {
  if (!may_begin_step(optimizer)) return false;
  if (!open_) return true;
  const Optimizer& its = optimizers_[optimizer];
  return open_->mode != coming_mode() || (its.updates > 0 && (forwards_ == 0 || its.updates > 1));
}

void StepTracker::on_update(std::size_t optimizer) {
  Optimizer& its = optimizers_.at(optimizer);
  its.is_done = its.had_turn = its.is_awaited = has_had_update_ = true;
  its.has_seen_call = awaits_forward_ = false;
  if (++its.updates < most_updates_in_a_step) return;
  for (Optimizer& other : optimizers_) other.is_awaited &= other.is_done;
}

void StepTracker::on_scaler_update(std::size_t optimizer, bool was_given) {
  Optimizer& its = optimizers_.at(optimizer);
  its.is_done = has_had_update_ = true;
  its.had_turn |= was_given;
}

bool StepTracker::give_up_on_optimizers() {
  if (!follows_updates() || std::ranges::any_of(optimizers_, &Optimizer::is_done) ||
      std::ranges::none_of(optimizers_, &Optimizer::is_awaited)) {
    return false;
  }
  for (Optimizer& optimizer : optimizers_) optimizer.is_awaited = false;
  return true;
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
  note_call();
  if (!of_first_root) return;
  ++forwards_;
  awaits_forward_ = false;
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
  first_call_.reset();
  repeats_of_first_call_ = 0;
  awaits_forward_ = has_backward_ = false;
  for (Optimizer& optimizer : optimizers_) {
    optimizer.is_done = optimizer.had_turn = optimizer.is_new = false;
    optimizer.updates = 0;
  }
}

std::size_t StepTracker::add_optimizer() {
  optimizers_.push_back(
      {.has_seen_call = open_ && trains(open_->mode), .is_new = open_ && !optimizers_.empty()});
  return optimizers_.size() - 1;
}

void StepTracker::replace_optimizer(std::size_t optimizer) {
  Optimizer& its = optimizers_.at(optimizer);
  its.is_awaited = true;
  its.is_new = open_.has_value();
  its.updates = 0;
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
