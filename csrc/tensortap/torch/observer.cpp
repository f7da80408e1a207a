#include "tensortap/torch/observer.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <tuple>

#include "tensortap/base/text.h"
#include "tensortap/store/answers.h"

namespace tensortap::detail {
namespace {

constexpr std::size_t suspicious_repeats = 1000;
constexpr std::size_t most_repeats = 10'000;

bool has_summary(const Measurement& measurement) {
  return measurement.raw ? is_single(measurement) : measurement.request != nullptr;
}

// It is what the next use of the tensor would do. On a GPU, only the stream waits.
void wait_for_collective(const at::Tensor& tensor) {
  static const auto wait = c10::Dispatcher::singleton()
                               .findSchemaOrThrow("_c10d_functional::wait_tensor", "")
                               .typed<at::Tensor(const at::Tensor&)>();
  const Unobserved unobserved;
  wait.call(tensor);
}

Indices indices_of(const Shard& shard, at::IntArrayRef whole) {
  const at::IntArrayRef part = shard.local.sizes();
  Indices indices{shard.first_index};
  std::int64_t of_part = 1;
  std::int64_t of_whole = 1;
  // A split of dimension 0 leaves the elements in one run, and so does a flat shard.
  for (std::size_t i = part.size() == whole.size() ? part.size() : 0; i-- > 1;) {
    of_part *= part[i];
    of_whole *= whole[i];
    if (part[i] == whole[i]) continue;
    if (indices.stride > 0) return {-1};
    indices = {shard.first_index, of_part, of_whole};
  }
  return indices;
}

}  // namespace

at::Tensor widened(const at::Tensor& tensor) {
  const bool is_narrow = tensor.is_floating_point() && tensor.element_size() < 4;
  return is_narrow ? tensor.to(at::kFloat) : tensor;
}

Observer::Observer(Catalog& catalog, RunSink& run, Watch& watch, Warnings& warnings)
    : catalog_(catalog),
      run_(run),
      watch_(watch),
      warnings_(warnings),
      reducer_([&warnings](const std::string& message) { warnings.once(message, message); }) {}

void Observer::begin_step(const Step& step) {
  step_ = step;
  recent_.clear();
  scale_.reset();
  measured_scale_.reset();
  scale_is_fixed_ = false;
  add_kept_values();
}

std::int32_t Observer::observe(const Observation& observation, const at::Tensor& tensor) {
  if (observation.save == nullptr) return to_watch(observation, tensor, nullptr);
  TensorEntry& entry = *observation.entry;
  if (observation.is_replaceable && observation.save->raw) run_.release_latest(entry);
  Measurement saved = reduce_unscaled(entry, part_to_save(entry, tensor), *observation.save);
  const std::int32_t event = to_watch(observation, tensor, has_summary(saved) ? &saved : nullptr);
  const bool is_of_call = entry.kind() == TensorKind::input || entry.kind() == TensorKind::output;
  if (is_of_call && watch_.is_light() && has_summary(saved)) {
    saved_summaries_.emplace_back(tensor.unsafeGetTensorImpl(), saved);
  }
  to_run(observation, std::move(saved));
  return event;
}

bool Observer::watch_if_finite(const Observation& observation, const at::Tensor& tensor) {
  Trace* trace = watch_.trace_for(*observation.entry);
  const auto summary = trace != nullptr ? reducer_.summarize_on_host(tensor) : std::nullopt;
  if (!summary || summary->nans > 0 || summary->infs > 0) return false;
  trace->add(event_of(observation), dtype_of(tensor.scalar_type()), sizes_of(tensor), *summary);
  return true;
}

void Observer::queue(Observation observation, const at::Tensor& tensor) {
  at::Tensor part = tensor.is_cpu() ? at::Tensor() : readable_part(tensor);
  if (!part.defined()) {
    observe(observation, tensor);
    return;
  }
  const SaveSpec* spec = observation.save;
  // A raw or unscaled copy is made alone, so that only one such copy exists at a time. A sketch
  // needs to know where its own shard lies.
  if (spec != nullptr && (spec->raw || !spec->request || spec->request->needs_sketch() ||
                          (is_scaled(*observation.entry) && !can_divide_results(part, *spec)))) {
    Observation only_saved = observation;
    only_saved.watch = false;
    observe(only_saved, tensor);
    spec = observation.save = nullptr;
  }
  if (spec == nullptr && !observation.watch) return;
  Queued& queued = queued_[spec != nullptr ? spec->request : unowned(plain_request())];
  queued.observations.push_back(observation);
  queued.tensors.push_back(spec != nullptr ? part_to_save(*observation.entry, tensor) : part);
}

void Observer::observe_queued() {
  for (const auto& [request, queued] : std::exchange(queued_, {})) {
    std::vector<Measurement> results;
    if (!if_memory_allows([&] { results = reducer_.measure(queued.tensors, request, false); })) {
      results = reducer_.measure(queued.tensors, nullptr, false);
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Observation& observation = queued.observations[i];
      const bool divides = observation.save != nullptr && is_scaled(*observation.entry);
      if (divides) results[i] = divided(std::move(results[i]), *measured_scale_);
      if (observation.watch) add_event(observation, results[i], divides);
      if (observation.save != nullptr) to_run(observation, std::move(results[i]));
    }
  }
}

void Observer::save_part(const Observation& observation, const at::Tensor& part) {
  to_run(observation, reduce(*observation.entry, part, *observation.save));
}

// Finding this rank's part

at::Tensor Observer::readable_part(const at::Tensor& tensor) const {
  const Shard* shard = view_->shard_of(tensor);
  const at::Tensor& part = shard != nullptr ? shard->local : tensor;
  return has_elements(part) && !(shard != nullptr && shard->is_in_flight) ? part : at::Tensor();
}

bool Observer::has_readable_shard(const at::Tensor& tensor) const {
  const Shard* shard = view_->shard_of(tensor);
  return shard != nullptr && has_elements(shard->local);
}

at::Tensor Observer::part_to_save(TensorEntry& entry, const at::Tensor& tensor) {
  const Shard* shard = view_->shard_of(tensor);
  run_.place(entry, shard != nullptr ? &shard->place : nullptr);
  if (shard != nullptr && shard->place.placement) {
    indices_of_shards_[&entry] = indices_of(*shard, shard->place.placement->whole_shape);
  } else if (!indices_of_shards_.empty()) {
    indices_of_shards_.erase(&entry);
  }
  if (shard == nullptr) return tensor;
  if (shard->is_in_flight) wait_for_collective(shard->local);
  return shard->local;
}

// Reducing

// A tensor whose elements cannot be read gets its shape alone, and a warning.
Measurement Observer::reduce(const TensorEntry& entry, const at::Tensor& part,
                             const SaveSpec& spec) {
  if (!spec.request && !spec.raw) return reducer_.measure(part, nullptr, false);
  std::string cause;
  try {
    const auto known = indices_of_shards_.find(&entry);
    const Indices indices = known != indices_of_shards_.end() ? known->second : Indices{};
    if (has_elements(part)) return reducer_.measure(part, spec.request, spec.raw, indices);
    cause = "it is a meta, fake or functorch tensor, or a subclass with a dispatch of its own";
  } catch (const c10::Error& error) {
    cause = first_line(error.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    cause = "there is no memory for a copy";
  }
  warnings_.once(
      "unreadable",
      concat("only the shape of ", quote(entry.name()),
             ", and of any like it, is saved, since its elements cannot be read: ", cause,
             ". Record such tensors with save_shape, or pass a plain copy to save_tensor."));
  return reducer_.measure(part, nullptr, false);
}

Measurement Observer::reduce_unscaled(const TensorEntry& entry, const at::Tensor& part,
                                      const SaveSpec& spec) {
  if (!is_scaled(entry) || !has_elements(part)) return reduce(entry, part, spec);
  if (can_divide_results(part, spec)) return divided(reduce(entry, part, spec), *measured_scale_);
  at::Tensor copy;
  const bool fits = if_memory_allows([&] {
    const Unobserved unobserved;
    copy = widened(part).div(scale_.to(part.device(), scale_.scalar_type(), !part.is_cpu()));
  });
  return fits ? reduce(entry, copy, spec) : reduce(entry, part, {});
}

// On a device, dividing the results by the loss scale spares a copy of the gradient.
bool Observer::can_divide_results(const at::Tensor& gradient, const SaveSpec& spec) const {
  return !gradient.is_cpu() && !spec.raw && spec.request && measured_scale_ &&
         spec.request->can_divide();
}

bool Observer::is_scaled(const TensorEntry& entry) {
  const TensorKind kind = entry.kind();
  return (kind == TensorKind::gradient || kind == TensorKind::activation_gradient) &&
         gradients_are_scaled();
}

bool Observer::gradients_are_scaled() {
  if (!std::exchange(scale_is_fixed_, true) && latest_scale_.defined()) {
    scale_ = latest_scale_;
    measured_scale_ = summarize(scale_);  // It is read now, since the scaler changes it in place.
  }
  return scale_.defined();
}

std::optional<Measurement> Observer::summarize(const at::Tensor& tensor) {
  const at::Tensor part = readable_part(tensor);
  std::optional<Measurement> summary;
  if (part.defined()) {
    if_memory_allows([&] { summary = reducer_.measure(part, unowned(plain_request()), false); });
  }
  return summary && summary->request ? summary : std::nullopt;
}

void Observer::warn_of_memory() {
  warnings_.once("memory",
                 "the device had no memory left for a copy of a tensor, so some values are "
                 "missing from the run. Use a smaller batch, or save fewer tensors.");
}

// Giving results to the watch

bool Observer::recognize_input(std::int32_t call, const at::Tensor& tensor, bool was_returned) {
  if (!can_be_nonfinite(tensor)) return true;
  Trace& trace = watch_.open_trace();
  std::int32_t known = recent_.find(tensor);
  if (known < 0 && was_returned) known = recent_.find(tensor, /*changes=*/1);
  if (known >= 0) trace.add_input(call, known);
  trace.calls[call].lost_input |= known < 0 && was_returned;
  return known >= 0 || was_returned;
}

Event Observer::event_of(const Observation& observation) {
  return {.entry = observation.entry,
          .order = observation.order,
          .call = observation.call,
          .origin = observation.origin,
          .scaled = is_scaled(*observation.entry),
          .reduced = observation.reduced,
          .is_computed = observation.is_computed};
}

std::int32_t Observer::to_watch(const Observation& observation, const at::Tensor& tensor,
                                const Measurement* saved) {
  const bool is_wanted = observation.watch && observation.earlier_step == nullptr;
  Trace* trace = is_wanted ? watch_.trace_for(*observation.entry) : nullptr;
  if (trace == nullptr || !can_be_nonfinite(tensor)) return -1;
  const auto index = static_cast<std::int32_t>(trace->events.size());
  Event event = event_of(observation);

  // An inference tensor has no version, so an in-place module's output would pass for its input.
  const bool may_be_known = !event.is_gradient() && !tensor.is_inference();
  if (const std::int32_t same = may_be_known ? recent_.find(tensor) : -1; same >= 0) {
    Event copy = trace->events[same];
    std::tie(copy.entry, copy.order, copy.call, copy.origin) =
        std::tie(event.entry, event.order, event.call, same);
    trace->events.push_back(std::move(copy));
    return -1;
  }

  if (saved != nullptr) {
    add_event(observation, *saved, /*divided=*/true);
  } else if (const auto summary = reducer_.summarize_on_host(tensor)) {
    trace->add(std::move(event), dtype_of(tensor.scalar_type()), sizes_of(tensor), *summary);
  } else if (const std::int32_t base = may_be_known ? recent_.find_view(tensor) : -1; base >= 0) {
    // A loss module is often given a view of the logits, which are a model's largest tensor.
    const Event& known = trace->events[base];
    std::tie(event.request, event.summary, event.pending) =
        std::tie(known.request, known.summary, known.pending);
    trace->add(std::move(event), known.dtype, sizes_of(tensor));
  } else if (const auto measured = summarize(tensor)) {
    add_event(observation, *measured, /*divided=*/false);
  } else {
    return -1;
  }

  if (observation.call < 0 || trace->first_unfollowed) return -1;
  recent_.add(tensor, index);
  if (observation.entry->kind() == TensorKind::input) trace->add_input(observation.call, index);
  return index;
}

void Observer::add_event(const Observation& observation, const Measurement& summary, bool divided) {
  if (!watch_.is_on() || (observation.reserved < 0 && !watch_.trace_for(*observation.entry)))
    return;
  Trace& trace = watch_.open_trace();
  Event& event =
      observation.reserved >= 0 ? trace.events[observation.reserved] : trace.events.emplace_back();
  event = event_of(observation);
  event.divided = divided;
  event.take(summary);
  trace.set_shape(event, summary.dtype, summary.shape);
}

std::int32_t Observer::reserve_event(TensorEntry& gradient, std::uint64_t order) {
  if (!watch_.is_full()) return -1;
  auto& events = watch_.open_trace().events;
  events.push_back({.entry = &gradient, .order = order, .postponed = true});
  return static_cast<std::int32_t>(events.size() - 1);
}

void Observer::watch_backward_loss(const at::Tensor& loss) {
  auto& losses = watch_.open_trace().backward_losses;
  const auto summary = losses.size() < most_repeats ? summarize(loss) : std::nullopt;
  if (summary) losses.emplace_back(Event{.scaled = gradients_are_scaled()}).take(*summary);
}

const Measurement* Observer::saved_summary_of(const at::Tensor& tensor) const {
  for (const auto& [identity, summary] : saved_summaries_) {
    if (identity == tensor.unsafeGetTensorImpl()) return &summary;
  }
  return nullptr;
}

// Giving results to the run

void Observer::to_run(const Observation& observation, Measurement measurement) {
  TensorEntry& entry = *observation.entry;
  if (observation.earlier_step != nullptr) {
    return run_.add(*observation.earlier_step, entry, observation.order, std::move(measurement));
  }
  const std::size_t earlier = entry.last_step() == step_.global ? entry.times_saved() : 0;
  if (earlier == 0 && watch_.is_on() && !run_.has_latest(entry)) {
    watch_.open_trace().saved.push_back(&entry);
  }
  if (observation.is_replaceable) {
    run_.add_latest(entry, observation.order, std::move(measurement));
  } else if (has_room_for_repeat(entry, earlier)) {
    run_.add(step_, entry, observation.order, std::move(measurement));
  }
}

bool Observer::keep_for_next_step(TensorEntry& entry, const SaveSpec& spec,
                                  const at::Tensor& tensor) {
  if (!has_room_for_repeat(entry, kept_counts_[&entry]++)) return false;
  kept_.push_back({&entry, reduce(entry, part_to_save(entry, tensor), spec),
                   entry.is_loss() && watch_.is_on() ? summarize(tensor) : std::nullopt});
  const auto& loss = kept_.back().summary;
  return loss && loss->result.summary.nans + loss->result.summary.infs > 0;
}

void Observer::add_kept_values() {
  kept_counts_.clear();
  for (auto& [entry, value, summary] : std::exchange(kept_, {})) {
    if (summary) add_event({entry}, *summary, /*divided=*/false);
    to_run({entry, next_order(Section::flow)}, std::move(value));
  }
}

// Each repeat gets a name of its own, which would fill the memory in a step that never ends.
bool Observer::has_room_for_repeat(const TensorEntry& entry, std::size_t earlier_values) {
  if (earlier_values == (entry.layer() == nullptr ? suspicious_repeats : most_repeats)) {
    warnings_.once("repeats", concat(quote(entry.name()), " was saved over ", suspicious_repeats,
                                     " times in one step, and only the first ", most_repeats,
                                     " values are kept. End each iteration with step()."));
  }
  return earlier_values < most_repeats;
}

}  // namespace tensortap::detail
