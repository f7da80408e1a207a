// The part of Recording that follows backward passes and the optimizers' updates.

#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/torch/recording.h"

namespace tensortap::detail {

// Gradients

void Recording::on_gradient(const AwaitedGradient& awaited, const at::Tensor& gradient) {
  if (awaited.of == AwaitedGradient::Of::snapshot)
    return kept_calls_.on_gradient(awaited, gradient);
  if (awaited.of == AwaitedGradient::Of::backward_start) return on_backward_start(*awaited.root);
  view_->ask(gradient, program_);
  if (!need_loss_scale() || !mark_used_gradients() || view_->is_incomplete()) return;
  if (watch_.is_on() && steps_.open()) watch_.open_trace().on_backward(c10::GradMode::is_enabled());
  if (awaited.of != AwaitedGradient::Of::light_watch) {
    await_backward_end();
    return gradients_.on_gradient(awaited, gradient, steps_.open());
  }
  notice_capture(model_.accelerator());
  await_backward_end();
  const bool is_of_this_trace =
      steps_.open() ? steps_.open() == awaited.step : awaited.step.global < 0;
  if (Trace* trace = awaited.entry != nullptr && is_of_this_trace ? light_trace() : nullptr) {
    light_.read_output_gradient(*trace, gradient_flags(), *awaited.entry, gradient);
  }
}

void Recording::on_backward_start(const Layer& root) {
  if (!steps_.open() || is_capturing() || !need_state()) return;
  if (!model_.has_subclasses()) loop_faults_.on_backward_start(root, current_backward());
}

void Recording::on_given_gradient(Layer& layer, const std::string& key,
                                  const at::Tensor& gradient) {
  if (!steps_.open() || !needs_of_layers().call) return;
  TensorEntry& parameter = catalog_.of_state(layer, TensorKind::parameter, key, nullptr);
  saw_backward_ = true;
  if (calls_.follows_all()) gradients_.observe_given(parameter, gradient);
  if (Trace* trace = light_trace()) light_.read_gradient(*trace, {}, parameter, gradient);
  light_.set_expects_gradients(false);
  watch_.check();
}

void Recording::await_backward_end() {
  saw_backward_ = true;
  steps_.on_backward();
  const int pass = current_backward();
  if (pass < 0 || !backward_passes_.insert(pass).second) return;
  at_backward_end([listener = listener_, pass] {
    if (const auto alive = listener.lock()) alive->on_backward_end(pass);
  });
}

void Recording::on_backward_end(int pass) {
  // A reentrant checkpoint runs passes within the pass, and the outermost one ends last.
  backward_passes_.erase(pass);
  if (within_node() && !backward_passes_.empty()) return;
  const bool reads_lightly = light_trace() != nullptr;
  if (reads_lightly || gradients_.follows_subclasses()) need_state();
  need_loss_scale();
  // A scaler may skip the update, and then no hook of the optimizer runs.
  if (observer_.has_scaler() && !is_capturing())
    need_learning_rates(0, program_->optimizers.size());
  if (needs_backward_loss()) need(ProgramView::loss);
  if (!need(ProgramView::reducing) || view_->is_incomplete()) return;

  take_learning_rates();
  if (view_->backward_loss.defined() && needs_backward_loss())
    observer_.watch_backward_loss(view_->backward_loss);
  has_ended_backward_ = true;
  // If they are still being reduced, the next pass or the update finds the gradients changed.
  gradients_.end_backward(view_->is_reducing_gradients);
  light_.remove_parameter_hook();
  if (reads_lightly && !view_->is_reducing_gradients) read_gradients_lightly();
  observer_.end_backward();
  if (steps_.open()) long_step_.count(/*is_backward=*/true);
  // A GAN may now unfreeze the parameters of its other part.
  if (saw_call_) model_.set_stale(true);
  calls_of_other_roots_ = 0;
  // With a registered optimizer, its own hook comes later and still before the update.
  if (!is_capturing()) check_watch(!steps_.has_optimizers() || steps_.any_stepping());
}

// Updates

void Recording::on_optimizer(std::size_t optimizer, Phase phase, bool has_closure) {
  const bool is_before = phase == Phase::before;
  const bool is_evaluating = steps_.open() && !trains(steps_.open()->mode);
  if (is_evaluating || (is_before && steps_.may_begin_step(optimizer))) {
    if (!need_to_end_step()) return;
  }
  const bool begins_step = is_before && !has_closure && steps_.update_would_begin_step(optimizer);
  const bool reads_state =
      begins_step || (is_before && reads_state_at_step_end_ && !(steps_.open() && saw_call_));
  const bool saves =
      !is_before && steps_.open() && run_.is_writing() &&
      (selection_.is_due(TensorKind::optimizer_state) || optimizers_.has_copies(optimizer));
  if (reads_state) need_to_begin_step();
  if (reads_state || (is_before && (has_unread_gradients() || gradients_.follows_subclasses() ||
                                    model_.has_postponed()))) {
    need_state();
  }
  const bool samples = is_before && !has_closure && samples_update();
  const bool notes = !is_before && (marks_parameters(optimizer) || loop_faults_.needs_flags() ||
                                    rounded_updates_.has_sample(optimizer));
  if (saves || samples || notes) need_optimizer(optimizer);
  if (!is_before && loop_faults_.needs_flags()) need(ProgramView::flags);
  // A closure may begin the step, and the scheduler comes only after the optimizer.
  if (is_before != has_closure) need_learning_rates(optimizer, optimizer + 1);
  if (!need(ProgramView::scalers) || view_->is_incomplete()) return;

  steps_.set_stepping(optimizer, is_before);
  if (notice_capture(model_.accelerator())) {
    if (!is_before) capturing_.load()->optimizers.push_back(optimizer);
    return;
  }
  if (begins_step) steps_.end();
  if (reads_state) steps_.ensure_open(steps_.coming_mode());
  if (!is_before) watch_.note_update(skips_update_);
  if (!steps_.open()) return;
  take_learning_rates();
  if (samples) rounded_updates_.before_update(optimizer, view_->optimizer_state);
  if (!is_before) note_update(optimizer);
  is_before ? before_update(optimizer, reads_state, has_closure) : after_update(optimizer, saves);
}

// Optimizers that step within the backward pass are too many: there is one for each parameter.
bool Recording::marks_parameters(std::size_t optimizer) const {
  return current_backward() < 0 && !marked_optimizers_.contains(optimizer);
}

bool Recording::samples_update() const {
  return model_.trains_in_half_precision() && steps_.open() && vitals_.saves(*steps_.open()) &&
         selection_.is_due(TensorKind::parameter) && current_backward() < 0;
}

// Gathers what the rules need to know of an update.
void Recording::note_update(std::size_t optimizer) {
  if (marks_parameters(optimizer) && !skips_update_) {
    marked_optimizers_.insert(optimizer);
    for (const auto& [key, tensor] : view_->optimizer_state) {
      TensorEntry* parameter = key.empty() ? model_.entry_of(tensor) : nullptr;
      if (parameter != nullptr) Catalog::mark(*parameter, &TensorInfo::is_optimized);
    }
  }
  if (rounded_updates_.has_sample(optimizer) && !skips_update_) {
    if (auto share = rounded_updates_.after_update(view_->optimizer_state))
      vitals_.add_unchanged_share(std::move(*share));
  }
  loop_faults_.on_update(*program_, *view_);
}

void Recording::before_update(std::size_t optimizer, bool reads_state, bool has_closure) {
  if (reads_state) observe_state_without_calls();
  model_.observe_postponed();
  // A GradScaler may have unscaled the gradients by now, and it skips any update with a NaN. ZeRO
  // has them only now, and unscales them within its step.
  const bool reads_lightly = has_unread_gradients();
  if (!observer_.has_scaler() || gradients_.awaits_reduction()) {
    saw_backward_ |= gradients_.before_update();
  }
  if (reads_lightly) read_gradients_lightly();
  observer_.end_backward();
  check_watch(/*before_update=*/true);
  // A closure may be about to begin the next step. Within a backward pass, most gradients are yet
  // to come.
  if ((has_closure && steps_.is_updated()) || current_backward() >= 0) awaits_verdict_ = false;
  if (run_.is_writing() && selection_.is_due(TensorKind::update)) optimizers_to_copy_ = {optimizer};
}

void Recording::after_update(std::size_t optimizer, bool saves) {
  const Step& step = *steps_.open();
  steps_.on_update(optimizer);
  first_step_after_update_ = step.global + 1;
  if (!skips_update_) kept_calls_.on_update(steps_.is_updated());
  if (setup_.has_logger && steps_.is_updated() && trains(step.mode)) {
    watch_.check();
    watch_.log_open_step();
    incidents_.release_log(step.number);
  }
  if (saves) optimizers_.after_update(optimizer, view_->optimizer_state);
  if (saw_call_) model_.set_stale(true);
  // An optimizer that steps within the backward pass drops its gradient itself.
  if (current_backward() < 0 && std::ranges::count(unmarked_updates_, optimizer) == 0) {
    unmarked_updates_.push_back(optimizer);
  }
  if (!trains(step.mode) && !trains(steps_.coming_mode())) {
    warnings_.once("update in eval mode",
                   concat("an optimizer has stepped in ", name_of(step.mode), " step ", step.number,
                          ". If the model was left in eval mode after a validation, call its "
                          "train(). If you train in eval mode on purpose, set the hook's mode to "
                          "TRAIN with set_mode."));
  }
}

// In a GAN, the generator's backward pass adds to the discriminator's `.grad` after its optimizer
// has stepped. Most steps have no pass after an update, so this waits until one comes.
bool Recording::mark_used_gradients() {
  for (; !unmarked_updates_.empty(); unmarked_updates_.pop_back()) {
    if (!need_optimizer(unmarked_updates_.back())) return false;
    std::unordered_set<const TensorEntry*> gradients;
    for (const auto& [key, tensor] : view_->optimizer_state) {
      const TensorEntry* parameter = key.empty() ? model_.entry_of(tensor) : nullptr;
      if (parameter == nullptr || parameter->gradient() == nullptr) continue;
      run_.mark_used(*parameter->gradient());
      gradients.insert(parameter->gradient());
    }
    if (watch_.is_on()) watch_.open_trace().mark_used(std::move(gradients));
    has_marked_gradients_ = true;
  }
  return true;
}

}  // namespace tensortap::detail
