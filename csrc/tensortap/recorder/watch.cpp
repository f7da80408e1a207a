#include "tensortap/recorder/watch.h"

#include <algorithm>
#include <ranges>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/answers.h"

namespace tensortap::detail {
namespace {

constexpr std::size_t kept_steps = 8;
constexpr auto sleep_time = std::chrono::microseconds(20);
// While the watch waits, it asks the driver for an error and looks for Ctrl-C this often.
constexpr auto poll_interval = std::chrono::milliseconds(50);

// A scaler that starts at 2^16 halves its scale 20 times to get here. No overflow is that large.
constexpr double hopeless_scale = 0x1p-4;
constexpr std::int64_t fewest_hopeless_skips = 8;
constexpr std::int64_t most_skips = 64;  // This many are hopeless at any scale.

bool can_do_harm(const TensorEntry& entry) {
  return entry.kind() == TensorKind::gradient || entry.is_loss() ||
         (entry.kind() == TensorKind::output && entry.layer()->is_root);
}

// The light watch compares all gradients of the backward pass that raised the alarm.
bool has_whole_backward_pass(Trace& trace) {
  for (Event& event : trace.events | std::views::drop(trace.checked)) {
    if (!trace.is_light || !event.is_gradient()) break;
    if (!event.settle()) return false;
  }
  return true;
}

// An output that only passes a tensor on has that tensor's gradient, which was read once.
void add_shared_gradients(Trace& trace) {
  std::unordered_multimap<std::int32_t, TensorEntry*> sharers;
  for (const Event& event : trace.events) {
    if (event.kind() == TensorKind::output && event.origin >= 0 &&
        event.entry->gradient() != nullptr) {
      sharers.emplace(event.origin, event.entry->gradient());
    }
  }
  for (std::size_t i = 0, count = trace.events.size(); i < count; ++i) {
    if (trace.events[i].kind() != TensorKind::activation_gradient) continue;
    for (auto [sharer, end] = sharers.equal_range(trace.events[i].origin); sharer != end;
         ++sharer) {
      Event copy = trace.events[i];
      copy.entry = sharer->second;
      trace.events.push_back(std::move(copy));
    }
  }
}

bool came_from_another_rank(const Trace& trace, const Cause& cause) {
  if (cause.evidence->reduced) return true;
  if (trace.calls.empty()) return false;
  const Parallelism& parallelism = trace.calls.front().layer->parallelism;
  if (cause.phase == Cause::Phase::input) return parallelism.receives_inputs;
  return cause.phase == Cause::Phase::loss && parallelism.sends_outputs;
}

}  // namespace

void Watch::begin_step(const Step& step, bool light) {
  if (!on_) return;
  Trace trace;
  // A step that has not been checked may still raise the alarm, which needs the steps before it.
  while (traces_.size() >= kept_steps && !harm_ &&
         std::all_of(traces_.begin(), traces_.begin() + kept_steps,
                     [](const Trace& one) { return one.is_checked(); })) {
    trace = std::move(traces_.front());
    traces_.pop_front();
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
  if (harm_ || !open.is_checked()) return nullptr;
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
  if (!is_light() || harm_) return;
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

bool Watch::does_harm(const Trace& trace, const Event& event) {
  if (event.is_finite() || !can_do_harm(*event.entry)) return false;
  if (event.kind() == TensorKind::gradient) return !event.scaled || scaler_is_stuck(trace);
  return event.entry->is_loss() || event.summary.nans > 0;
}

// A scaler skips the update and lowers its scale, which cures an overflow but no other fault.
bool Watch::scaler_is_stuck(const Trace& trace) {
  const std::int64_t last = std::exchange(last_skipped_step_, trace.step.number);
  if (last != trace.step.number) {
    skipped_updates_ = last + 1 == trace.step.number ? skipped_updates_ + 1 : 1;
  }
  if (skipped_updates_ < fewest_hopeless_skips) return false;
  const auto had_hopeless_scale = [&](const Trace& earlier) {
    Event scale;
    if (earlier.loss_scale) scale.take(*earlier.loss_scale);
    return earlier.step.global < trace.step.global && scale.settle() && scale.was_read() &&
           scale.summary.max <= hopeless_scale;
  };
  return skipped_updates_ >= most_skips || std::ranges::any_of(traces_, had_hopeless_scale);
}

void Watch::check() {
  for (std::size_t t = 0; t < traces_.size() && !harm_; ++t) {
    Trace& trace = traces_[t];
    for (; trace.checked < trace.events.size(); ++trace.checked) {
      Event& event = trace.events[trace.checked];
      if (event.settle() && !does_harm(trace, event)) continue;
      if (!event.pending && !event.postponed && has_whole_backward_pass(trace)) {
        harm_ = {t, trace.checked};
        return;
      }
      // The error is read first, so that results that arrived before it are still checked.
      const auto transfer = awaited();
      if (transfer && !transfer->error().empty() && !transfer->ready()) {
        give_up(transfer->describe_error());
      }
      return;
    }
  }
}

std::shared_ptr<const Transfer> Watch::awaited() const {
  for (const Trace& trace : traces_) {
    for (const Event& event : trace.events | std::views::drop(trace.checked)) {
      if (event.postponed) return nullptr;
      if (!event.pending || !event.pending->pending) continue;
      if (auto transfer = event.pending->pending->awaited()) return transfer;
    }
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
  for (check(); on_ && !harm_; check()) {
    const auto transfer = awaited();
    if (!transfer) return check();
    const Waited waited = await(*transfer, patience);
    if (waited == Waited::hung)
      give_up(transfer->describe_hang(patience.value_or(setup_.patience)));
    if (waited != Waited::ended) return;
  }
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
  traces_[harm_->trace].add(event, measurement).settle();
}

void Watch::give_up(const std::string& cause) {
  on_ = false;
  traces_.clear();
  run_.stop_for_device(cause);
}

void Watch::diagnose_harm() {
  const auto [index, event] = *harm_;
  const Trace& trace = traces_[index];
  Cause cause = (trace.is_light ? find_light_cause : find_cause)(traces_, index, event);
  if (trace.events[event].scaled) cause.skipped_updates = skipped_updates_;
  const std::string worker = worker_name(*setup_.rank);
  const bool has_peers = run_.has_other_ranks();
  const bool received = has_peers && came_from_another_rank(trace, cause);
  Finding finding = diagnose(traces_, index, cause, setup_, has_peers ? worker : "");
  finding.worker = worker;
  if (received || (has_peers && cause.phase == Cause::Phase::parameter)) {
    finding.message += " It may have come from another rank.";
  }
  if (run_.is_writing()) {
    finding.message += " See: tensortap report " + shell_word(setup_.out_dir.string());
    if (!setup_.is_python) finding.message += " (a command of the Python package)";
  }
  // All ranks run the same program, so the one that met the fault earliest in the step made it.
  const std::uint64_t precedence = (received ? std::uint64_t{1} << 40 : 0) + cause.evidence->order;
  finding_ = {std::move(finding), trace.step.global, wall_time(), precedence};
  has_alarm_ = true;
}

std::optional<Finding> Watch::take_alarm() {
  return has_alarm_.exchange(false) ? std::optional(finding_->finding) : std::nullopt;
}

bool Watch::write_kept_steps() {
  if (!on_ || !finding_) return false;
  // A device that lags leaves more steps here, both before the alarm's step and after it.
  const std::size_t end = harm_->trace + 1;
  for (std::size_t t = end - std::min(end, kept_steps); t < end; ++t) write(traces_[t]);
  if (!std::exchange(finding_is_written_, true)) run_.add(*finding_);
  if (harm_is_in_open_step()) return true;
  on_ = false;
  traces_.clear();
  return false;
}

// A summary that is still on a device is passed on as it is, and the writer thread waits for it.
void Watch::write(Trace& trace) {
  add_shared_gradients(trace);
  Event scale;
  if (trace.loss_scale) scale.take(*trace.loss_scale);
  const bool has_scale = scale.settle() && scale.was_read();
  std::unordered_set<const TensorEntry*> written(trace.saved.begin(), trace.saved.end());
  std::unordered_set<const TensorEntry*> used;
  for (const Event& event : trace.events) {
    if (event.is_used) used.insert(event.entry);
    if (event.is_written && event.kind() != TensorKind::gradient) written.insert(event.entry);
  }
  // Going backwards keeps the last of the gradients that several backward passes gave a tensor.
  for (Event& event : trace.events | std::views::reverse) {
    if (event.postponed || (!event.is_used && used.contains(event.entry))) continue;
    const bool has_arrived = event.settle();
    // The device may yet skip the light watch's other reads, if the loss turns out to be finite.
    const bool will_arrive = !trace.is_light || event.kind() == TensorKind::gradient;
    if (!(has_arrived ? event.was_read() : will_arrive) || !written.insert(event.entry).second) {
      continue;
    }
    if (std::exchange(event.is_written, true)) continue;
    Measurement summary =
        has_arrived ? Measurement{event.dtype, {}, unowned(*event.request), {event.summary}}
                    : *event.pending;
    summary.shape.assign(trace.shape_of(event).begin(), trace.shape_of(event).end());
    if (event.scaled && !event.divided && trace.loss_scale) {
      if (!has_arrived) {
        summary = divided(std::move(summary), *trace.loss_scale);
      } else if (has_scale) {
        divide(summary.result.summary, scale.summary.max);
      } else {
        continue;
      }
    }
    if (!event.entry->has_placement()) run_.place(*event.entry);
    run_.add_kept(trace.step, *event.entry, event.order, std::move(summary));
  }
}

}  // namespace tensortap::detail
