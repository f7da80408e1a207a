// The part of Recording that feeds the vitals, and acts on the watch's incidents.

#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/answers.h"
#include "tensortap/torch/recording.h"

namespace tensortap::detail {

// Vitals

void Recording::need_learning_rates(std::size_t first, std::size_t end) {
  const Step step = steps_.open().value_or(steps_.next(Mode::TRAIN));
  if (!watch_.needs_vitals(step) && !vitals_.saves(step)) return;
  view_->about_rates = {first, end};
  need(ProgramView::rates);
}

void Recording::take_learning_rates() {
  constexpr double unknown = std::numeric_limits<double>::quiet_NaN();
  if (!steps_.open() || !trains(steps_.open()->mode)) return;
  const bool saves = vitals_.saves(*steps_.open());
  std::size_t optimizer = view_->about_rates.first;
  for (const auto& rates : std::exchange(view_->learning_rates, {})) {
    std::pair first_and_largest(unknown, unknown);
    for (std::size_t group = 0; group < rates.size(); ++group) {
      const auto& [value, on_device] = rates[group];
      if (!on_device.defined()) {
        if (saves) vitals_.add_learning_rate(optimizer, group, as_scalar(value));
        if (group == 0) first_and_largest.first = value;
        first_and_largest.second = std::fmax(first_and_largest.second, value);
      } else if (saves && has_elements(on_device)) {
        vitals_.add_learning_rate(optimizer, group,
                                  observer_.reducer().measure(on_device, nullptr, /*raw=*/true));
      }
    }
    if (watch_.is_on()) {
      auto& known = watch_.open_trace().learning_rates;
      known.resize(std::max(known.size(), optimizer + 1), {unknown, unknown});
      known[optimizer] = first_and_largest;
    }
    ++optimizer;
  }
}

// Most loops save their loss only after the update, which is too late to act on its spike.
bool Recording::needs_backward_loss() {
  if (!watch_.judges_before_update() || !steps_.open() || is_capturing()) return false;
  const Trace& trace = watch_.open_trace();
  const auto is_loss = [](const Event& event) { return event.entry->is_loss(); };
  return !trace.backward_losses.empty() || std::ranges::none_of(trace.events, is_loss);
}

void Recording::note_batch_size(const Layer& layer, const CallTensors& tensors) {
  if (tensors.inputs.empty() || !c10::GradMode::is_enabled()) return;
  const at::Tensor& batch = tensors.inputs.front().tensor;
  if ((&layer == program_->first_root || !saw_call_) && !layer.is_loss && !batch.is_nested()) {
    watch_.open_trace().batch_size += batch.sym_numel().maybe_as_int().value_or(0);
  }
}

void Recording::await_vitals() {
  if (last_step_ && vitals_.saves(*last_step_) &&
      watch_.first_unconcluded_step() < last_step_->global + (steps_.open() ? 0 : 1)) {
    observer_.reducer().commit();
    watch_.wait_with_patience();
  }
}

// Incidents

void Recording::check_watch(bool before_update) {
  awaits_verdict_ = before_update && watch_.judges_before_update();
  if (awaits_verdict_) watch_.set_loss_scale(observer_.loss_scale());
  before_update ? wait_for_watch() : watch_.check();
}

// An ordinary step waits for the device only here, and only if an incident must be known before the
// update.
void Recording::wait_for_watch() {
  if (!watch_.guards_weights()) return watch_.check();
  observer_.reducer().commit();
  watch_.wait_for_results();
}

void Recording::diagnose_harm() {
  // A device's parameters are in the trace already, since an update may have changed them by now.
  if (watch_.harm_is_in_open_step() && view_->has(ProgramView::parameters)) {
    model_.show_parameters_to_watch();
    Trace& trace = watch_.open_trace();
    if (trace.is_light && watch_.guards_weights()) light_.read_parameters_and_wait(trace);
  }
  if (!is_capturing()) model_.show_buffers_to(watch_);
  watch_.diagnose_harm();
}

// Returns false if it must be called again, when the view has what it asks for.
bool Recording::handle_incidents() {
  while (watch_.needs_diagnosis()) {
    if (!need_state(/*with_buffers=*/true)) return false;
    diagnose_harm();
    if (awaits_verdict_) wait_for_watch();
  }
  if (std::exchange(awaits_verdict_, false)) skips_update_ = watch_.judge_open_step();
  if (!announce_incidents()) return false;
  if (!setup_.options.snapshot) return true;
  if (std::exchange(has_ended_backward_, false)) {
    write_open_step_if(snapshots_.write_new_calls());
    // The program's own optimizer may step at any time from now on.
    if (!steps_.has_optimizers()) kept_calls_.on_update(/*is_last=*/false);
  }
  kept_calls_.forget_steps_before(watch_.first_unconcluded_step());
  return true;
}

// A job usually dies of its NaN soon, so the finding must be in the files before the user has it.
bool Recording::announce_incidents() {
  bool has_stored = false;
  while (const Incident* incident = incidents_.next()) {
    if (incident->is_stored && snapshots_.is_on()) {
      need(ProgramView::flags);
      if (!need_state(/*with_buffers=*/true) || view_->is_incomplete()) return false;
    }
    const bool is_in_open_step = incident->is_stored && steps_.open() == incident->step();
    has_stored |= incident->is_stored;
    const std::string advice = snapshots_.prepare(*incident, *program_, *view_);
    // The message of a manual incident is the user's own.
    if (incident->record.finding.rule == "manual" && setup_.options.snapshot &&
        incident->is_stored && run_.is_writing() && !snapshots_.has(incident->step())) {
      warnings_.once(
          advice, concat("an incident was reported at ", describe(incident->step()), ". ", advice));
    }
    incidents_.announce(advice);
    watch_.set_loss_scale(observer_.loss_scale());
    write_open_step_if(watch_.write_kept_steps() || is_in_open_step);
    // The snapshot comes after the finding, since it may be what fills the disk.
    write_open_step_if(snapshots_.write(*view_));
  }
  if (has_stored && !incidents_.next_alarm_raises()) run_.flush(Spool::Wait::briefly);
  return true;
}

void Recording::write_open_step_if(bool is_needed) {
  if (steps_.open() && (is_needed || run_.holds_back_earlier_steps())) {
    run_.write_open_step(observer_.loss_scale());
  }
}

void Recording::write_alarm() {
  if (!incidents_.next_alarm_raises()) return;
  steps_.end();  // The exception cuts this step short.
  run_.flush(Spool::Wait::briefly);
}

void Recording::report_incident(const std::string& message) {
  if (!last_step_) {
    if (!need_to_begin_step()) return;
    steps_.begin_early();
  }
  const Step step = last_step_.value();
  Finding finding{.rule = "manual", .step = step.number, .mode = step.mode, .message = message};
  if (incidents_.add({{std::move(finding), step.global, wall_time()}}))
    watch_.keep_steps_around(step);
}

void Recording::decide_on_update(std::size_t optimizer) {
  const bool skips_nonfinite = action_on_nonfinite(setup_.options) == Action::skip;
  if (is_capturing() || (skips_nonfinite && !need_optimizer(optimizer))) return;
  if (!steps_.open()) {
    skips_update_ = false;
    wait_for_watch();
  }
  skips_update_ |= watch_.has_spike_without_update();
  if (skips_update_ || !skips_nonfinite || !has_nonfinite_gradient()) return;
  skips_update_ = true;
  if (observer_.has_scaler() || watch_.has_found_harm()) return;
  warnings_.once(
      "unwatched gradient",
      "an update was skipped, since its gradients held a NaN or an Inf. That was made after "
      "the backward pass, or belongs to a parameter outside the model.");
}

// The watch has read the gradients when the backward pass ended, and only those of the models.
bool Recording::has_nonfinite_gradient() {
  Reducer& reducer = observer_.reducer();
  std::vector<at::Tensor> on_devices;
  const auto is_bad = [](const Summary& summary) { return summary.nans > 0 || summary.infs > 0; };
  for (const auto& [key, tensor] : view_->optimizer_state) {
    if (!key.empty() || !has_gradient(tensor) || !has_elements(tensor.grad())) continue;
    // With several ranks, only the models' gradients are known to be the same on all.
    if (run_.has_other_ranks() && model_.entry_of(tensor) == nullptr) continue;
    if (reducer.is_on_host(tensor)) {
      if (is_bad(reducer.measure(tensor.grad(), unowned(plain_request()), false).result.summary))
        return true;
    } else if (!is_sparse(tensor.grad())) {
      on_devices.push_back(tensor.grad());
    }
  }
  std::vector<Measurement> measurements;
  if (!on_devices.empty())
    observer_.if_memory_allows([&] { measurements = reducer.check(on_devices, {}); });
  reducer.commit();
  return std::ranges::any_of(measurements, [&](Measurement& one) {
    return watch_.await_result(one) && is_bad(one.result.summary);
  });
}

bool Recording::must_skip_update() const {
  if (!watch_.ranks_can_agree()) {
    fail(
        Error::Kind::argument,
        "updates cannot be skipped in this job, since its ranks have different gradients and would "
        "skip different updates. That needs DistributedDataParallel: attach to the wrapped model, "
        "or else choose another action than \"skip\".");
  }
  return skips_update_;
}

}  // namespace tensortap::detail
