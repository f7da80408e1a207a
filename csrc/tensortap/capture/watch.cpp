#include "tensortap/capture/watch.h"

#include <algorithm>
#include <ranges>
#include <thread>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "tensortap/capture/prefetch.h"
#include "tensortap/store/answers.h"
#include "tensortap/text.h"

namespace tensortap::detail {
namespace {

constexpr std::size_t kept_steps = 8;
constexpr auto nap = std::chrono::microseconds(20);
/// While the watch waits, so often it asks the driver for an error and looks for Ctrl-C.
constexpr auto poll_interval = std::chrono::milliseconds(50);

std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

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

std::int32_t Watch::begin_call(Layer& layer, std::int64_t index, std::int32_t parent) {
  if (!has_room()) return -1;
  Trace& trace = traces_.back();
  const auto inputs = static_cast<std::int32_t>(trace.inputs.size());
  trace.calls.push_back(
      {&layer, index, parent, static_cast<std::int32_t>(trace.events.size()), inputs, inputs});
  return static_cast<std::int32_t>(trace.calls.size() - 1);
}

std::int32_t Watch::recall_elements(const at::Tensor& view) const {
  if (view.is_cpu() || !view.is_view() || !WeakTensor::can_refer_to(view)) return -1;
  const auto found =
      std::ranges::find_if(recent_, [&](const Recent& recent) { return recent.elements.is(view); });
  return found != recent_.end() ? found->event : -1;
}

std::int32_t Watch::recall(const at::Tensor& tensor, std::int64_t changes) const {
  for (const Recent& recent : recent_) {
    if (recent.tensor && recent.tensor->_unsafe_get_target() == tensor.unsafeGetTensorImpl() &&
        recent.version + changes == version_of(tensor)) {
      return recent.event;
    }
  }
  return -1;
}

void Watch::remember(const at::Tensor& tensor, std::int32_t event) {
  // Torch cannot swap a parameter that has a weak reference.
  if (tensor.requires_grad() && tensor.is_leaf()) return;
  Recent& recent = recent_[next_recent_++ % recent_.size()];
  recent.tensor.emplace(tensor.getIntrusivePtr());
  recent.version = version_of(tensor);
  recent.event = event;
  if (!tensor.is_cpu()) {
    recent.elements = WeakTensor::can_refer_to(tensor) ? WeakTensor(tensor) : WeakTensor();
  }
}

bool Watch::knows_input(std::int32_t call, const at::Tensor& tensor, bool returned) {
  if (!can_be_nonfinite(tensor)) return true;
  Trace& trace = traces_.back();
  std::int32_t known = recall(tensor);
  if (known < 0 && returned) known = recall(tensor, 1);
  if (known < 0) {
    trace.calls[call].lost_input |= returned;
    return returned;
  }
  trace.inputs.push_back(known);
  ++trace.calls[call].end_input;
  return true;
}

Event* Watch::add(Event&& event, const at::Tensor& tensor,
                  const std::optional<Measurement>& saved) {
  Trace& trace = traces_.back();
  event.saved = saved.has_value();
  if (saved && (saved->raw ? is_single(*saved) : saved->request != nullptr)) {
    event.divided = true;
    return &trace.add(std::move(event), *saved);
  }
  const auto sizes = [&] { return std::span(tensor.sizes().data(), tensor.sizes().size()); };
  if (const auto numbers = journal_.summarize_on_host(tensor)) {
    Event& added = trace.add(std::move(event), dtype_of(tensor.scalar_type()), sizes());
    added.numbers = *numbers;
    added.request = &plain_request();
    // The next event lies where one was written 8 steps ago, and has left the cache since.
    prefetch(&added + 1);
    return &added;
  }
  // A loss module is often given a view of the logits, which are a model's largest tensor.
  if (const std::int32_t same = event.is_gradient() ? -1 : recall_elements(tensor); same >= 0) {
    const Event& known = trace.events[same];
    std::tie(event.request, event.numbers, event.pending) =
        std::tie(known.request, known.numbers, known.pending);
    return &trace.add(std::move(event), known.dtype, sizes());
  }
  if (journal_.ranks().is_in_flight(tensor)) return nullptr;
  const auto summary = journal_.summarize(tensor);
  return summary && summary->request ? &trace.add(std::move(event), *summary) : nullptr;
}

std::int32_t Watch::see(Slot& slot, const at::Tensor& tensor, std::uint64_t order,
                        std::int32_t call, const std::optional<Measurement>& saved) {
  if (!is_on() || !can_be_nonfinite(tensor)) return -1;
  Trace& trace = traces_.back();
  const auto index = static_cast<std::int32_t>(trace.events.size());
  // Inference tensors have no version, so an in-place module's output would pass for its input.
  const std::int32_t origin = tensor.is_inference() ? -1 : recall(tensor);
  if (origin >= 0) {
    Event copy = trace.events[origin];
    std::tie(copy.slot, copy.order, copy.call, copy.origin, copy.saved) =
        std::tuple(&slot, order, call, origin, saved.has_value());
    trace.events.push_back(std::move(copy));
    return -1;
  }
  if (add({&slot, order, call}, tensor, saved) == nullptr || call < 0) return -1;
  remember(tensor, index);
  if (slot.base.kind == TensorKind::input) {
    trace.inputs.push_back(index);
    ++trace.calls[call].end_input;
  }
  return index;
}

void Watch::see_gradient(Slot& slot, const at::Tensor& gradient, std::uint64_t order,
                         std::int32_t origin, const std::optional<Measurement>& saved,
                         bool scaled) {
  if (is_full() && traces_.back().events.size() < 2 * most_events) {
    add({.slot = &slot, .order = order, .origin = origin, .scaled = scaled}, gradient, saved);
  }
}

void Watch::see_reduced(Slot& slot, const at::Tensor& gradient, std::uint64_t order, bool scaled) {
  if (!is_full()) return;
  add({.slot = &slot, .order = order, .scaled = scaled, .reduced = true}, gradient, std::nullopt);
}

void Watch::see_summary(Slot& slot, std::uint64_t order, const Measurement& summary, bool saved) {
  if (is_on()) traces_.back().add({.slot = &slot, .order = order, .saved = saved}, summary);
}

std::int32_t Watch::postpone(Slot& slot, std::uint64_t order, bool scaled) {
  if (!is_full()) return -1;
  auto& events = traces_.back().events;
  events.push_back({.slot = &slot, .order = order, .scaled = scaled, .postponed = true});
  return static_cast<std::int32_t>(events.size() - 1);
}

void Watch::fill(std::int32_t event, const Measurement& summary, bool divided) {
  if (!on_) return;
  Trace& trace = traces_.back();
  trace.events[event].divided = divided;
  trace.events[event].take(summary);
  trace.set_shape(trace.events[event], summary.dtype, summary.shape);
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
