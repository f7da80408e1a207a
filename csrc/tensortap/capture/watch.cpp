#include "tensortap/capture/watch.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "tensortap/capture/prefetch.h"
#include "tensortap/text.h"

namespace tensortap::detail {
namespace {

constexpr std::size_t kept_steps = 8;
// Bounds the memory of a step that never ends.
constexpr std::size_t most_events = 100'000;

bool can_be_nonfinite(const at::Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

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

void divide(Summary& summary, double scale) {
  for (double* field :
       {&summary.min, &summary.max, &summary.sum, &summary.l1, &summary.l2, &summary.spread}) {
    *field /= scale;
  }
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

void Watch::begin_step(const Step& step) {
  if (!on_) return;
  Trace trace;
  // A step whose summaries are still on a device is kept until it has been checked.
  while (traces_.size() >= kept_steps && traces_.front().checked == traces_.front().events.size()) {
    trace = std::move(traces_.front());
    traces_.pop_front();
  }
  trace.step = step;
  trace.checked = 0;
  trace.events.clear();
  trace.calls.clear();
  trace.inputs.clear();
  trace.saved_gradients.clear();
  trace.loss_scale.reset();
  traces_.push_back(std::move(trace));
  overflowed_ = false;
}

void Watch::end_step(const std::optional<Measurement>& loss_scale) {
  if (!on_) return;
  recent_ = {};
  traces_.back().loss_scale = loss_scale;
  check(false);
  if (finding_) write_kept_steps();
}

void Watch::finish() {
  if (!on_) return;
  journal_.commit();
  check(true);
  if (finding_) write_kept_steps();
}

std::int32_t Watch::begin_call(Layer& layer, std::int64_t index, std::int32_t parent) {
  Trace& trace = traces_.back();
  if (trace.events.size() + trace.calls.size() >= most_events) {
    overflowed_ = true;
    warnings_.once("watch overflow",
                   concat("the watch follows only the first ", most_events,
                          " calls and tensors of a step. End steps more often, with step()."));
    return -1;
  }
  const auto inputs = static_cast<std::int32_t>(trace.inputs.size());
  trace.calls.push_back(
      {&layer, index, parent, static_cast<std::int32_t>(trace.events.size()), inputs, inputs});
  return static_cast<std::int32_t>(trace.calls.size() - 1);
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
  event.saved = saved.has_value();
  if (saved && saved->request && !saved->raw) {
    event.take(*saved);
    event.divided = true;
  } else if (const auto numbers = journal_.summarize_on_host(tensor)) {
    Event& added = traces_.back().events.emplace_back(std::move(event));
    added.dtype = dtype_of(tensor.scalar_type());
    added.shape.assign(tensor.sizes().begin(), tensor.sizes().end());
    added.numbers = *numbers;
    // The next event lies where one was written 8 steps ago, and has left the cache since.
    prefetch(&added + 1);
    return &added;
  } else if (const auto summary = journal_.summarize(tensor)) {
    event.take(*summary);
  } else {
    return nullptr;
  }
  // While a CUDA graph is captured, nothing is reduced.
  const bool is_blank = !event.pending && event.numbers.finite == 0 && event.is_finite();
  if (is_blank && tensor.sym_numel() != 0) return nullptr;
  return &traces_.back().events.emplace_back(std::move(event));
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
  if (is_on() && traces_.back().events.size() < 2 * most_events) {
    add({.slot = &slot, .order = order, .origin = origin, .scaled = scaled}, gradient, saved);
  }
}

void Watch::see_reduced(Slot& slot, const at::Tensor& gradient, std::uint64_t order, bool scaled) {
  if (!is_on()) return;
  add({.slot = &slot, .order = order, .scaled = scaled, .reduced = true}, gradient, std::nullopt);
}

void Watch::see_summary(Slot& slot, std::uint64_t order, const Measurement& summary, bool saved) {
  if (!is_on() || !summary.request) return;
  traces_.back()
      .events.emplace_back(Event{.slot = &slot, .order = order, .saved = saved})
      .take(summary);
}

void Watch::mark_saved(const Slot& gradient) {
  if (on_) traces_.back().saved_gradients.push_back(&gradient);
}

void Watch::check(bool wait) {
  for (std::size_t t = 0; t < traces_.size() && !finding_; ++t) {
    Trace& trace = traces_[t];
    for (; trace.checked < trace.events.size(); ++trace.checked) {
      Event& event = trace.events[trace.checked];
      if (!event.settle(wait)) return;
      if (does_harm(event)) return raise(t, trace.checked);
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
  // A device's parameters are in each trace, since an update may have changed them by now.
  if (trace + 1 == traces_.size()) {
    models_.visit_state([&](Slot& slot, const at::Tensor& tensor) {
      if (!tensor.is_cpu() || !can_be_nonfinite(tensor)) return;
      Event* added = add({&slot, journal_.next_order(Section::state)}, tensor, std::nullopt);
      if (added != nullptr) added->saved = slot.last_step == traces_.back().step.global;
    });
  }
  const Cause cause = find_cause(traces_, trace, event);
  const bool has_peers = journal_.ranks().are_many();
  const bool received = has_peers && came_from_another_rank(traces_[trace], cause);
  Finding finding = diagnose(traces_, trace, cause, has_peers ? worker_ : "");
  finding.worker = worker_;
  if (received || (has_peers && cause.phase == Cause::Phase::parameter)) {
    finding.message += " It may have come from another rank.";
  }
  if (journal_.is_writing()) finding.message += " See: tensortap report " + shell_word(out_dir_);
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
  journal_.commit();
  for (Trace& trace : std::exchange(traces_, {})) {
    if (trace.loss_scale) settle(*trace.loss_scale);
    add_shared_gradients(trace);
    std::ranges::sort(trace.saved_gradients);
    std::unordered_set<const Slot*> written;
    // Of a gradient that came in several passes, the last share is kept.
    for (auto event = trace.events.rbegin(); event != trace.events.rend(); ++event) {
      if (event->saved || std::ranges::binary_search(trace.saved_gradients, event->slot) ||
          !written.insert(event->slot).second) {
        continue;
      }
      event->settle(true);
      if (event->scaled && !event->divided && trace.loss_scale) {
        divide(event->numbers, trace.loss_scale->result.summary.max);
      }
      if (!event->slot->base.placement) journal_.ranks().place(*event->slot);
      journal_.add(trace.step, *event->slot, event->order,
                   {event->dtype,
                    {event->shape.begin(), event->shape.end()},
                    Journal::summary_demand().request,
                    {event->numbers}});
    }
  }
  journal_.add(*finding_);
}

}  // namespace tensortap::detail
