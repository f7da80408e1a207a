#include "tensortap/recorder/trace.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tensortap/store/answers.h"

namespace tensortap::detail {

void Event::take(const Measurement& measurement) {
  postponed = false;
  request = measurement.request.get();
  if (measurement.pending) {
    pending = std::make_shared<Measurement>(measurement);
    request = nullptr;
  } else if (request != nullptr) {
    summary = measurement.result.summary;
    const bool has_only_norms = request == &norms_request(true) || request == &norms_request(false);
    if (!has_only_norms) request = &plain_request();
  } else if (is_single(measurement)) {
    summary = computed_answer(measurement, {}).summary;
    request = &plain_request();
  }
}

bool Event::settle() {
  if (!pending) return !postponed;
  if (pending->pending && !pending->pending->ready()) return false;
  const auto arrived = std::exchange(pending, nullptr);
  detail::settle(*arrived);
  take(*arrived);
  return true;
}

bool Event::has_counts() const { return request == &plain_request(); }

void Trace::restart(const Step& next, bool light) {
  step = next;
  is_light = light;
  clear_events();
  saved.clear();
  measured_loss_scale.reset();
  loss_scale.reset();
  batch_size = 0;
  learning_rates.clear();
  backward_losses.clear();
  has_had_update = has_skipped_update = false;
  has_harm = is_concluded = is_ordinary = is_logged = awaits_writing = false;
}

bool Trace::settle_other_numbers() {
  return (!loss_scale || loss_scale->settle()) &&
         std::ranges::all_of(backward_losses, &Event::settle);
}

std::optional<double> Trace::scale_of(const Event& event) const {
  if (!event.scaled || event.divided) return 1;
  const bool is_known = loss_scale && loss_scale->was_read() && loss_scale->summary.max > 0;
  return is_known ? std::optional(loss_scale->summary.max) : std::nullopt;
}

double Trace::magnitude_of(const Event& event) const {
  const auto scale = scale_of(event);
  if (!event.was_read() || !scale) return 0;
  double count = 1;
  for (const std::int64_t size : shape_of(event)) count *= static_cast<double>(size);
  return count > 0 ? event.summary.l2 / std::sqrt(count) / *scale : 0;
}

void Trace::clear_events() {
  checked = 0;
  events.clear();
  calls.clear();
  inputs.clear();
  sizes.clear();
  first_unfollowed = first_of_second_backward = std::nullopt;
  has_graph_of_gradients = false;
}

void Trace::on_backward(bool creates_graph) {
  if (!creates_graph && has_graph_of_gradients && !first_of_second_backward) {
    first_of_second_backward = events.size();
  }
  has_graph_of_gradients |= creates_graph;
}

void Trace::mark_used(std::unordered_set<const TensorEntry*> gradients) {
  for (auto event = events.rbegin(); event != events.rend() && !gradients.empty(); ++event) {
    if (gradients.erase(event->entry) > 0) event->is_used = true;
  }
}

void Trace::mark_cleared(const TensorEntry* gradient) {
  for (auto event = events.rbegin(); event != events.rend(); ++event) {
    if (gradient != nullptr ? event->entry != gradient : event->kind() != TensorKind::gradient)
      continue;
    if (std::exchange(event->is_cleared, true)) return;
  }
}

std::int32_t Trace::add_call(Layer& layer, std::int64_t index, std::int32_t parent) {
  const auto first_input = static_cast<std::int32_t>(inputs.size());
  calls.push_back(
      {&layer, index, parent, static_cast<std::int32_t>(events.size()), first_input, first_input});
  return static_cast<std::int32_t>(calls.size() - 1);
}

void Trace::add_input(std::int32_t call, std::int32_t event) {
  inputs.push_back(event);
  ++calls[call].end_input;
}

void Trace::set_shape(Event& event, DType dtype, std::span<const std::int64_t> shape) {
  event.dtype = dtype;
  event.first_size = static_cast<std::int32_t>(sizes.size());
  for (const std::int64_t size : shape) sizes.push_back(size);
  event.end_size = static_cast<std::int32_t>(sizes.size());
}

Event& Trace::add(Event event, DType dtype, std::span<const std::int64_t> shape) {
  set_shape(event, dtype, shape);
  return events.emplace_back(std::move(event));
}

void Trace::add(Event event, DType dtype, std::span<const std::int64_t> shape,
                const Summary& summary) {
  Event& added = add(std::move(event), dtype, shape);
  added.summary = summary;
  added.request = &plain_request();
}

Event& Trace::add(Event event, const Measurement& measurement) {
  event.take(measurement);
  return add(std::move(event), measurement.dtype, measurement.shape);
}

std::vector<Measurement*> Trace::append(const Trace& other) {
  const auto first_event = static_cast<std::int32_t>(events.size());
  const auto first_call = static_cast<std::int32_t>(calls.size());
  const auto first_input = static_cast<std::int32_t>(inputs.size());
  for (const std::int32_t input : other.inputs) inputs.push_back(first_event + input);
  for (TracedCall call : other.calls) {
    if (call.parent >= 0) call.parent += first_call;
    if (call.like_input >= 0) call.like_input += first_event;
    call.first_event += first_event;
    call.first_input += first_input;
    call.end_input += first_input;
    calls.push_back(call);
  }
  std::vector<Measurement*> copies;
  for (const Event& original : other.events) {
    Event& event = add(original, original.dtype, other.shape_of(original));
    if (event.call >= 0) event.call += first_call;
    if (event.origin >= 0) event.origin += first_event;
    if (!event.pending) continue;
    event.pending = std::make_shared<Measurement>(*event.pending);
    copies.push_back(event.pending.get());
  }
  return copies;
}

}  // namespace tensortap::detail
