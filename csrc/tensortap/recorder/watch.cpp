#include "tensortap/recorder/watch.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <ranges>
#include <thread>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/recorder/kept_steps.h"

namespace tensortap::detail {
namespace {

constexpr std::size_t kept_steps = 8;
constexpr auto sleep_time = std::chrono::microseconds(20);
// While the watch waits, it asks the driver for an error and looks for Ctrl-C this often.
constexpr auto poll_interval = std::chrono::milliseconds(50);

// The light watch compares all gradients of the backward pass that raised the alarm.
bool has_whole_backward_pass(Trace& trace) {
  for (Event& event : trace.events | std::views::drop(trace.checked)) {
    if (!trace.is_light || !event.is_gradient()) break;
    if (!event.settle()) return false;
  }
  return true;
}

bool came_from_another_rank(const Trace& trace, const Cause& cause) {
  if (cause.evidence->reduced) return true;
  if (trace.calls.empty()) return false;
  const Parallelism& parallelism = trace.calls.front().layer->parallelism;
  if (cause.phase == Cause::Phase::input) return parallelism.receives_inputs;
  return cause.phase == Cause::Phase::loss && parallelism.sends_outputs;
}

}  // namespace

Watch::Watch(const Setup& setup, RunSink& run, VitalsSink& vitals, Incidents& incidents,
             Warnings& warnings)
    : setup_(setup),
      run_(run),
      vitals_(vitals),
      incidents_(incidents),
      warnings_(warnings),
      on_(setup.options.watch) {
  if (setup.options.on_spike) spikes_.emplace(setup, incidents, warnings);
}

void Watch::begin_step(const Step& step, bool light) {
  if (!on_) return;
  Trace trace;
  // A step that has not been checked may still raise the alarm, which needs the steps before it.
  while (traces_.size() >= kept_steps && !harmful_event_ &&
         std::all_of(traces_.begin(), traces_.begin() + kept_steps,
                     [](const Trace& one) { return one.is_concluded && !one.awaits_writing; })) {
    trace = std::move(traces_.front());
    traces_.pop_front();
    // A long evaluation may end the run, and the last step of training is to be written then.
    if (trains(trace.step.mode) && !trace.calls.empty() && !trains(traces_.front().step.mode)) {
      std::swap(trace, last_of_training_);
    }
  }
  trace.restart(step, light);
  traces_.push_back(std::move(trace));
  is_step_open_ = true;
  is_light_ = light;
  overflowed_ = false;
}

Trace* Watch::trace_for(const TensorEntry& entry) {
  if (!on_ || (overflowed_ && !can_do_harm(entry))) return nullptr;
  Trace& open = traces_.back();
  // Gradients need no call, so only this limits them in a step that never ends.
  if (open.events.size() < 2 * max_events) return &open;
  overflowed_ = true;
  open.first_unfollowed = open.first_unfollowed.value_or(open.events.size());
  if (open.events.size() < *open.first_unfollowed + max_events) return &open;
  if (harmful_event_ || !open.is_checked()) return nullptr;
  open.events.resize(open.checked = *open.first_unfollowed);
  const auto last = std::ranges::max_element(open.events, {}, &Event::end_size);
  open.sizes.resize(last != open.events.end() ? last->end_size : 0);
  return &open;
}

Trace* Watch::trace_with_room() {
  if (!on_ || overflowed_) return nullptr;
  Trace& open = traces_.back();
  // One forward pass adds all its calls and tensors to the light watch's trace at once.
  if (open.events.size() + open.calls.size() < (is_light_ ? 5 : 1) * max_events) return &open;
  overflowed_ = true;
  open.first_unfollowed = open.events.size();
  warnings_.once("watch overflow",
                 concat("the watch follows only the first ", max_events,
                        " calls and tensors of a step. After those it still finds a NaN, but not "
                        "its layer. End steps more often, with step()."));
  return nullptr;
}

void Watch::make_room() {
  if (!is_light() || harmful_event_) return;
  Trace& open = traces_.back();
  if (open.events.size() + open.calls.size() < max_events || !open.is_checked()) return;
  open.clear_events();
  overflowed_ = false;
}

void Watch::end_step() {
  if (!on_) return;
  Trace& trace = traces_.back();
  is_step_open_ = false;
  // If the backward pass threw, these gradients were never read.
  for (Event& event : trace.events | std::views::drop(trace.checked)) event.postponed = false;
  check();
  write_kept_steps();
}

void Watch::set_loss_scale(const std::optional<Measurement>& scale) {
  if (!on_ || !is_step_open_ || !scale) return;
  traces_.back().measured_loss_scale = scale;
  traces_.back().loss_scale.emplace().take(*scale);
}

void Watch::check() {
  for (std::size_t t = 0; t < traces_.size() && !harmful_event_; ++t) {
    Trace& trace = traces_[t];
    if (trace.is_concluded) continue;
    if (!check_events(t) || !trace.settle_other_numbers()) {
      // The error is read first, so that results that arrived before it are still checked.
      const auto transfer = harmful_event_ ? nullptr : awaited();
      if (transfer && !transfer->error().empty() && !transfer->ready()) {
        give_up(transfer->describe_error());
      }
      return;
    }
    if (!is_step_open_ || t + 1 < traces_.size()) conclude(t);
  }
}

// Returns false if it must wait for a device, or for the diagnosis of a harmful value.
bool Watch::check_events(std::size_t index) {
  Trace& trace = traces_[index];
  for (; trace.checked < trace.events.size(); ++trace.checked) {
    Event& event = trace.events[trace.checked];
    if (!event.settle()) return false;
    if (!harm_.is_done_by(traces_, trace, event)) continue;
    // A loop that catches the error and goes on must not be given the next bad update.
    const bool raises_again = action_on_nonfinite(setup_.options) == Action::raise &&
                              trace.step.global > step_of_last_alarm_;
    if (harm_.is_new(trace, event) || raises_again) {
      if (has_whole_backward_pass(trace)) harmful_event_ = {index, trace.checked};
      return false;
    }
    trace.has_harm = true;
    harm_.note(trace.step);
  }
  return true;
}

void Watch::conclude(std::size_t index) {
  Trace& trace = traces_[index];
  trace.is_concluded = true;
  if (spikes_ && index + 1 >= kept_steps && traces_[index + 1 - kept_steps].is_ordinary) {
    spikes_->learn_magnitudes(traces_[index + 1 - kept_steps]);
  }
  if (trace.events.empty()) return;
  if (!trace.has_harm) harm_.note_sound(trace.step);
  if (steps_to_write_ > 0 && trace.step.global > step_of_incident_) {
    trace.awaits_writing = true;
    --steps_to_write_;
  }
  if (!needs_vitals(trace.step)) return;
  const Vitals vitals = take_vitals(trace);
  vitals_.add(trace, vitals);
  const auto spike = spikes_ ? spikes_->add_step(traces_, index, vitals) : Spikes::Outcome{};
  if (spike.stores_incident) keep_steps_around(trace.step);
  if (vitals.gradient_norm) {
    note_whether_shared(vitals);
    has_spike_without_update_ = spike.skips_update;
  }
  trace.is_ordinary = !trace.has_harm && !spike.is_in_spike;
}

bool Watch::needs_vitals(const Step& step) const {
  return on_ && trains(step.mode) && (spikes_ || setup_.has_logger || vitals_.saves(step));
}

bool Watch::has_checked_open_step() const {
  if (!on_ || !is_step_open_ || harmful_event_ || !traces_.back().is_checked()) return false;
  return (traces_.size() == 1 || traces_[traces_.size() - 2].is_concluded) && !awaited();
}

bool Watch::judge_open_step() {
  if (!has_checked_open_step()) return false;
  Trace& trace = traces_.back();
  trace.settle_other_numbers();
  const Vitals vitals = take_vitals(trace);
  const bool has_peers = run_.has_other_ranks();
  if (vitals.gradient_norm) {
    note_whether_shared(vitals);
    has_spike_without_update_ = false;  // These gradients include the earlier step's.
  }
  const auto spike = spikes_ && trains(trace.step.mode)
                         ? spikes_->judge_open_step(traces_, traces_.size() - 1, vitals)
                         : Spikes::Outcome{};
  if (spike.stores_incident) keep_steps_around(trace.step);
  // A NaN in one rank's loss need not reach the gradients, and only those are the same on all
  // ranks.
  const bool is_nonfinite =
      !std::isfinite(vitals.gradient_norm.value_or(0)) || (trace.has_harm && !has_peers);
  return spike.skips_update ||
         (is_nonfinite && action_on_nonfinite(setup_.options) == Action::skip);
}

void Watch::note_whether_shared(const Vitals& vitals) {
  if (has_action(setup_.options, Action::skip) && run_.has_other_ranks())
    ranks_can_agree_ = vitals.is_shared;
}

void Watch::note_update(bool was_skipped) {
  has_spike_without_update_ = false;
  if (!on_ || !is_step_open_) return;
  traces_.back().has_had_update = true;
  traces_.back().has_skipped_update = was_skipped;
}

void Watch::log_open_step() {
  if (has_checked_open_step()) vitals_.log(traces_.back(), take_vitals(traces_.back()));
}

std::int64_t Watch::first_unconcluded_step() const {
  const auto first = std::ranges::find(traces_, false, &Trace::is_concluded);
  return first != traces_.end() ? first->step.global : std::numeric_limits<std::int64_t>::max();
}

std::shared_ptr<const Transfer> Watch::awaited() const {
  const auto of = [](const Event& event) {
    return event.pending && event.pending->pending ? event.pending->pending->awaited() : nullptr;
  };
  for (const Trace& trace : traces_) {
    if (trace.is_concluded) continue;
    for (const Event& event : trace.events | std::views::drop(trace.checked)) {
      if (event.postponed) return nullptr;
      if (auto transfer = of(event)) return transfer;
    }
    for (const Event& loss : trace.backward_losses) {
      if (auto transfer = of(loss)) return transfer;
    }
    if (auto transfer = trace.loss_scale ? of(*trace.loss_scale) : nullptr) return transfer;
  }
  return nullptr;
}

Watch::Waited Watch::await(const Transfer& transfer,
                           std::optional<std::chrono::milliseconds> patience) const {
  using Clock = std::chrono::steady_clock;
  // This counts polls instead of time, so that a suspended job is not taken for a hung device.
  std::chrono::milliseconds waited{};
  for (auto polled = Clock::now(); !transfer.ready(); std::this_thread::sleep_for(sleep_time)) {
    if (Clock::now() - polled < poll_interval) continue;
    polled = Clock::now();
    waited += poll_interval;
    transfer.ask_for_error();
    if (!transfer.error().empty()) break;
    if (patience && waited >= *patience) return Waited::hung;
    if (setup_.interrupted && setup_.interrupted()) return Waited::interrupted;
  }
  return Waited::ended;
}

void Watch::wait(std::optional<std::chrono::milliseconds> patience) {
  for (check(); on_ && !harmful_event_; check()) {
    const auto transfer = awaited();
    if (!transfer) return check();
    const Waited waited = await(*transfer, patience);
    if (waited == Waited::hung)
      give_up(transfer->describe_hang(patience.value_or(setup_.patience)));
    if (waited != Waited::ended) return;
  }
}

bool Watch::await_result(Measurement& measurement) const {
  while (const auto transfer = measurement.pending ? measurement.pending->awaited() : nullptr) {
    if (await(*transfer, std::nullopt) != Waited::ended || !transfer->ready()) return false;
  }
  settle(measurement);
  return true;
}

void Watch::add_buffer(TensorEntry& entry, const Measurement& measurement) {
  while (const auto transfer = measurement.pending ? measurement.pending->awaited() : nullptr) {
    // The finding matters more than the buffers, so it does not wait long for a device that hangs.
    if (std::exchange(device_is_slow_, true)) return;
    if (await(*transfer, std::chrono::seconds(5)) != Waited::ended || !transfer->ready()) return;
    device_is_slow_ = false;
  }
  const bool is_late = !harm_is_in_open_step();
  const Event event{.entry = &entry,
                    .order = run_.next_order(Section::state),
                    .is_late = is_late,
                    .is_written = is_late};
  traces_[harmful_event_->trace].add(event, measurement).settle();
}

void Watch::give_up(const std::string& cause) {
  on_ = false;
  traces_.clear();
  run_.stop_for_device(cause);
}

void Watch::diagnose_harm() {
  const auto [index, event] = *std::exchange(harmful_event_, std::nullopt);
  Trace& trace = traces_[index];
  Cause cause = (trace.is_light ? find_light_cause : find_cause)(traces_, index, event);
  if (trace.events[event].scaled) cause.skipped_updates = harm_.skipped_updates();
  const bool has_peers = run_.has_other_ranks();
  const bool received = has_peers && came_from_another_rank(trace, cause);
  Finding finding =
      diagnose(traces_, index, cause, setup_, has_peers ? worker_name(*setup_.rank) : "");
  if (std::exchange(has_found_harm_, true)) finding.message.erase(0, std::strlen("first "));
  if (received || (has_peers && cause.phase == Cause::Phase::parameter)) {
    finding.message += " It may have come from another rank.";
  }
  if (action_on_nonfinite(setup_.options) == Action::skip && trains(trace.step.mode)) {
    finding.message += " Updates are skipped for as long as this lasts.";
  }
  // All ranks run the same program, so the one that met the fault earliest in the step made it.
  const std::uint64_t precedence = (received ? std::uint64_t{1} << 40 : 0) + cause.evidence->order;
  Incident incident{{std::move(finding), trace.step.global, wall_time(), precedence}, received};
  const bool is_new = harm_.is_new(trace, trace.events[event]);
  harm_.begin_incident(trace, trace.events[event]);
  harm_.note(trace.step);
  step_of_last_alarm_ = traces_.back().step.global;
  if (!is_new) {
    incidents_.repeat(std::move(incident));
  } else if (incidents_.add(std::move(incident))) {
    keep_steps_around(trace.step);
  }
  check();
}

// A device that lags leaves more steps here, both before the incident's step and after it.
void Watch::keep_steps_around(const Step& step) {
  step_of_incident_ = step.global;
  steps_to_write_ = following_steps;
  for (Trace& trace : traces_) {
    const std::int64_t earlier = step.global - trace.step.global;
    trace.awaits_writing |= earlier >= 0 && std::cmp_less(earlier, kept_steps);
  }
}

bool Watch::write_kept_steps() {
  bool has_written_open_step = false;
  for (Trace& trace : traces_) {
    if (!trace.awaits_writing) continue;
    write_kept_step(trace, run_, KeptTensors::all);
    // The open step is written again when it ends.
    has_written_open_step = trace.awaits_writing = is_step_open_ && &trace == &traces_.back();
  }
  return has_written_open_step;
}

void Watch::finish(bool writes_last_step) {
  if (!on_) return;
  if (spikes_) spikes_->finish();
  write_kept_steps();
  if (!writes_last_step) return;
  const auto is_training = [](const Trace& trace) {
    return trains(trace.step.mode) && !trace.calls.empty();
  };
  auto latest_first = traces_ | std::views::reverse;
  const auto last = std::ranges::find_if(latest_first, is_training);
  const auto write = [&](Trace& trace) {
    const auto is_of_layer = [](const TensorEntry* entry) {
      return entry->layer() != nullptr && !entry->is_loss();
    };
    if (std::ranges::none_of(trace.saved, is_of_layer))
      write_kept_step(trace, run_, KeptTensors::selected);
  };
  write(last != latest_first.end() ? *last : last_of_training_);
  if (!traces_.empty()) write(traces_.back());
}

}  // namespace tensortap::detail
