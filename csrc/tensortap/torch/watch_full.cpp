// How the full watch turns tensors into events. watch.cpp checks them.

#include <algorithm>
#include <tuple>
#include <utility>

#include "tensortap/store/answers.h"
#include "tensortap/torch/prefetch.h"
#include "tensortap/torch/watch.h"

namespace tensortap::detail {
namespace {

std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace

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

}  // namespace tensortap::detail
