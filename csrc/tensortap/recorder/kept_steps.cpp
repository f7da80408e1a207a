#include "tensortap/recorder/kept_steps.h"

#include <ranges>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "tensortap/store/answers.h"

namespace tensortap::detail {
namespace {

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

}  // namespace

// A summary that is still on a device is passed on as it is, and the writer thread waits for it.
void write_kept_step(Trace& trace, RunSink& run, KeptTensors which) {
  add_shared_gradients(trace);
  if (trace.loss_scale) trace.loss_scale->settle();
  std::unordered_set<const TensorEntry*> written(trace.saved.begin(), trace.saved.end());
  std::unordered_set<const TensorEntry*> used;
  for (const Event& event : trace.events) {
    if (event.is_used) used.insert(event.entry);
    if (event.is_written && event.kind() != TensorKind::gradient) written.insert(event.entry);
  }
  // Going backwards keeps the last of the gradients that several backward passes gave a tensor.
  for (Event& event : trace.events | std::views::reverse) {
    if (event.postponed || (!event.is_used && used.contains(event.entry))) continue;
    if (which == KeptTensors::selected && !run.is_selected(*event.entry)) continue;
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
        summary = divided(std::move(summary), trace.measured_loss_scale.value());
      } else if (const auto scale = trace.scale_of(event)) {
        divide(summary.result.summary, *scale);
      } else {
        continue;
      }
    }
    if (!event.entry->has_placement()) run.place(*event.entry);
    run.add_kept(trace.step, *event.entry, event.order, std::move(summary));
  }
}

}  // namespace tensortap::detail
