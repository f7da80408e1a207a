#include "tensortap/torch/watch.h"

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
constexpr auto nap = std::chrono::microseconds(20);
/// While the watch waits, so often it asks the driver for an error and looks for Ctrl-C.
constexpr auto poll_interval = std::chrono::milliseconds(50);

bool does_harm(const Event& event) {
  if (event.is_finite()) return false;
  if (event.kind() == TensorKind::gradient) return !event.scaled;  // The scaler skips that update.
  if (event.slot->traits.is_loss) return true;
  return event.kind() == TensorKind::output && event.slot->layer->is_root &&
         event.summary().nans > 0;
}

// The light watch compares all gradients of the backward pass that raised the alarm.
bool has_settled_pass(Trace& trace) {
  for (Event& event : trace.events | std::views::drop(trace.checked)) {
    if (!trace.is_light || !event.is_gradient()) break;
    if (!event.settle()) return false;
  }
  return true;
}

// A call that only passes a tensor on shares its gradient, which was measured once.
void add_shared_gradients(Trace& trace) {
  std::unordered_multimap<std::int32_t, Slot*> sharers;
  for (const Event& event : trace.events) {
    if (event.kind() == TensorKind::output && event.origin >= 0 &&
        event.slot->gradient != nullptr) {
      sharers.emplace(event.origin, event.slot->gradient);
    }
  }
  for (std::size_t i = 0, count = trace.events.size(); i < count; ++i) {
    if (trace.events[i].kind() != TensorKind::activation_gradient) continue;
    for (auto [sharer, end] = sharers.equal_range(trace.events[i].origin); sharer != end;
         ++sharer) {
      Event copy = trace.events[i];
      copy.slot = sharer->second;
      trace.events.push_back(std::move(copy));
    }
  }
}

}  // namespace

void Watch::begin_step(const Step& step, bool light) {
  if (!on_) return;
  Trace trace;
  // An alarm can come only from a step that has not been checked. It needs the steps before it.
  while (traces_.size() >= kept_steps && !finding_ &&
         std::all_of(traces_.begin(), traces_.begin() + kept_steps,
                     [](const Trace& one) { return one.is_checked(); })) {
    trace = std::move(traces_.front());
    traces_.pop_front();
  }
  trace.restart(step, light);
  traces_.push_back(std::move(trace));
  is_light_ = light;
  overflowed_ = false;
}

void Watch::end_step(const std::optional<Measurement>& loss_scale) {
  if (!on_) return;
  Trace& trace = traces_.back();
  if (!is_light_) recent_ = {};
  trace.loss_scale = loss_scale;
  for (Event& event : trace.events) {
    event.postponed = false;  // The backward pass may have thrown.
    if (is_light_ && event.kind() != TensorKind::gradient) {
      event.saved |= event.slot->last_step == trace.step.global;
    }
  }
  check();
  if (finding_) write_kept_steps();
}

void Watch::finish() {
  await(setup_.patience);
  if (on_ && finding_) write_kept_steps();
}

bool Watch::guards_weights() const {
  const Options& options = setup_.options;
  return on_ && options.on_nonfinite == OnNonFinite::raise && !options.nonfinite_callback;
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

void Watch::await(std::optional<std::chrono::milliseconds> patience) {
  using Clock = std::chrono::steady_clock;
  if (!on_) return;
  journal_.commit();
  for (check(); on_ && !finding_; check()) {
    const auto transfer = awaited();
    if (!transfer) return check();
    // Polls are counted, not clock time, so that a suspended job is not taken for a hung device.
    std::chrono::milliseconds waited{};
    for (auto polled = Clock::now(); !transfer->ready(); std::this_thread::sleep_for(nap)) {
      if (Clock::now() - polled < poll_interval) continue;
      polled = Clock::now();
      waited += poll_interval;
      transfer->ask_for_error();
      if (!transfer->error().empty()) break;
      if (patience && waited >= *patience) return give_up(transfer->describe_hang(waited));
      if (setup_.interrupted && setup_.interrupted()) return;
    }
  }
}

void Watch::give_up(const std::string& cause) {
  on_ = false;
  traces_.clear();
  journal_.stop_for_device(cause);
}

bool Watch::has_room() {
  const Trace& trace = traces_.back();
  if (trace.events.size() + trace.calls.size() < most_events) return true;
  overflowed_ = true;
  warnings_.once("watch overflow",
                 concat("the watch follows only the first ", most_events,
                        " calls and tensors of a step. End steps more often, with step()."));
  return false;
}

Trace* Watch::light_trace() {
  return is_on() && is_light_ && has_room() ? &traces_.back() : nullptr;
}

Trace* Watch::trace_for_replay() {
  if (!is_on() || !has_room()) return nullptr;
  traces_.back().is_light = true;
  return &traces_.back();
}

void Watch::mark_saved(const Slot& gradient) {
  if (on_) traces_.back().saved_gradients.push_back(&gradient);
}

void Watch::check() {
  for (std::size_t t = 0; t < traces_.size() && !finding_; ++t) {
    Trace& trace = traces_[t];
    for (; trace.checked < trace.events.size(); ++trace.checked) {
      Event& event = trace.events[trace.checked];
      if (event.settle() && !does_harm(event)) continue;
      if (!event.pending && !event.postponed && has_settled_pass(trace)) {
        return raise(t, trace.checked);
      }
      // In this order, so that what arrived before an error is still checked.
      const auto transfer = awaited();
      if (transfer && !transfer->error().empty() && !transfer->ready()) {
        give_up(transfer->describe_error());
      }
      return;
    }
  }
}

bool Watch::came_from_another_rank(const Trace& trace, const Cause& cause) const {
  if (cause.evidence->reduced) return true;
  const Layer* layer = trace.calls.empty() ? nullptr : trace.calls.front().layer;
  if (layer == nullptr || !layer->is_root) return false;
  const Parallelism& parallelism = models_.parallelism_of(*layer);
  if (cause.phase == Cause::Phase::input) return parallelism.receives_inputs;
  return cause.phase == Cause::Phase::loss && parallelism.sends_outputs;
}

void Watch::raise(std::size_t trace, std::size_t event) {
  // A device's parameters are in the trace already, since an update may have changed them by now.
  if (trace + 1 == traces_.size()) {
    models_.visit_state([&](Slot& slot, const at::Tensor& tensor) {
      if (!tensor.is_cpu() || !can_be_nonfinite(tensor)) return;
      Event* added = add({&slot, journal_.next_order(Section::state)}, tensor, std::nullopt);
      if (added != nullptr) added->saved = slot.last_step == traces_.back().step.global;
    });
  }
  const bool light = traces_[trace].is_light;
  if (light && guards_weights() && trace + 1 == traces_.size()) {
    light_.read_parameters_and_wait(traces_[trace]);
  }
  const Cause cause = (light ? find_light_cause : find_cause)(traces_, trace, event);
  const std::string worker = worker_name(*setup_.rank);
  const bool has_peers = journal_.ranks().are_many();
  const bool received = has_peers && came_from_another_rank(traces_[trace], cause);
  Finding finding = diagnose(traces_, trace, cause, has_peers ? worker : "");
  finding.worker = worker;
  if (received || (has_peers && cause.phase == Cause::Phase::parameter)) {
    finding.message += " It may have come from another rank.";
  }
  if (journal_.is_writing())
    finding.message += " See: tensortap report " + shell_word(setup_.out_dir.string());
  // Ranks that run one program meet a fault in its order, so the earliest made it.
  const std::uint64_t precedence = (received ? std::uint64_t{1} << 40 : 0) + cause.evidence->order;
  finding_ = {std::move(finding), traces_[trace].step.global, wall_time(), precedence};
  has_alarm_ = true;
}

std::optional<Finding> Watch::take_alarm() {
  return has_alarm_.exchange(false) ? std::optional(finding_->finding) : std::nullopt;
}

void Watch::write_kept_steps() {
  on_ = false;
  // A device that lags leaves more steps here, both before the alarm's step and after it.
  while (traces_.back().step.global > finding_->global_step) traces_.pop_back();
  while (traces_.size() > kept_steps) traces_.pop_front();
  for (Trace& trace : std::exchange(traces_, {})) write(trace);
  journal_.add(*finding_);
}

// What is still on a device is left for the writer to wait for.
void Watch::write(Trace& trace) {
  add_shared_gradients(trace);
  std::ranges::sort(trace.saved_gradients);
  Event scale;
  if (trace.loss_scale) scale.take(*trace.loss_scale);
  const bool has_scale = scale.settle() && scale.was_read();
  std::unordered_set<const Slot*> written;
  // Of a gradient that came in several passes, the last share is kept.
  for (Event& event : trace.events | std::views::reverse) {
    const bool has_arrived = event.settle();
    // The light watch's other reads may yet turn out to have been skipped.
    const bool will_arrive = !trace.is_light || event.kind() == TensorKind::gradient;
    if (!(has_arrived ? event.was_read() : will_arrive) || event.saved ||
        std::ranges::binary_search(trace.saved_gradients, event.slot) ||
        !written.insert(event.slot).second) {
      continue;
    }
    Measurement summary =
        has_arrived ? Measurement{event.dtype, {}, unowned(*event.request), {event.numbers}}
                    : *event.pending;
    summary.shape.assign(trace.shape_of(event).begin(), trace.shape_of(event).end());
    if (event.scaled && !event.divided && trace.loss_scale) {
      if (!has_arrived) {
        summary = divided(std::move(summary), *trace.loss_scale);
      } else if (has_scale) {
        divide(summary.result.summary, scale.summary().max);
      } else {
        continue;
      }
    }
    if (!event.slot->base.placement) journal_.ranks().place(*event.slot);
    journal_.add(trace.step, *event.slot, event.order, std::move(summary));
  }
}

}  // namespace tensortap::detail
