// The search for a cause when every tensor was read. It follows the non-finite values back from the
// alarm to the call that made them. So it ignores those that did no harm, such as a NaN that the
// model replaced.

#include <algorithm>

#include "tensortap/recorder/cause.h"

namespace tensortap::detail {
namespace {

using Phase = Cause::Phase;

class Search : public CauseSearch {
 public:
  using CauseSearch::CauseSearch;

  Cause from(std::int32_t alarm) const {
    if (!event(alarm).is_gradient()) return forward_from(alarm);
    // An Inf in the model's output raises no alarm until it spoils a gradient.
    const std::int32_t output = latest_suspect_output(alarm);
    return output >= 0 ? forward_from(output) : backward_from(alarm);
  }

 private:
  bool is_within(std::int32_t inner, std::int32_t outer) const {
    while (inner > outer) inner = call(inner).parent;
    return inner == outer;
  }

  // Returns the latest suspect tensor that the forward method of call `scope` had received, from
  // its caller or from a child, before event `end`.
  std::int32_t latest_suspect(std::int32_t scope, std::int32_t end) const {
    for (std::int32_t i = end; i-- > (scope < 0 ? 0 : call(scope).first_event);) {
      const Event& candidate = event(i);
      if (candidate.kind() == TensorKind::output && candidate.call != scope &&
          call(candidate.call).parent == scope && is_suspect(i)) {
        return i;
      }
    }
    if (scope < 0) return -1;
    for (const auto input : trace_.inputs_of(call(scope))) {
      if (input < end && is_suspect(input)) return input;
    }
    return -1;
  }

  Cause forward_from(std::int32_t index) const {
    while (true) {
      const Event& here = event(index);
      if (here.origin >= 0) {
        index = here.origin;
        continue;
      }
      // An output was made by its call's code, and an input by the caller's.
      const bool is_input =
          here.kind() == TensorKind::input || (here.call >= 0 && call(here.call).lost_input);
      const std::int32_t scope = is_input ? call(here.call).parent : here.call;
      const bool is_batch = is_input && scope < 0;
      // The input of a second model or of a loss may be the first model's output. Its own is not.
      const bool follows_output = !is_batch || call(here.call).layer != trace_.calls.front().layer;
      const std::int32_t earlier = follows_output ? latest_suspect(scope, index) : -1;
      if (earlier >= 0) {
        index = earlier;
      } else if (is_batch) {
        // An input that requires a gradient came from the model, through the user's own loss code.
        const bool computed = call(here.call).layer->is_loss && here.entry->gradient() != nullptr;
        return blame(computed ? Phase::loss : Phase::input, here.call, here);
      } else if (const Event* parameter = suspect_state_of(scope)) {
        return {Phase::parameter, parameter->entry->layer(), std::nullopt, parameter};
      } else {
        return blame(here.entry->is_loss() || scope < 0 ? Phase::loss : Phase::forward, scope,
                     here);
      }
    }
  }

  // A module may also use the parameters of children that it never calls.
  const Event* suspect_state_of(std::int32_t scope) const {
    if (scope < 0) return nullptr;
    const Layer* layer = call(scope).layer;
    const auto is_used = [&](const Layer* holder) {
      if (holder == layer) return true;
      const bool below = layer->is_root || holder->name.starts_with(layer->name + ".");
      return below && holder->last_step < trace_.step.global;
    };
    for (const Event& state : trace_.events) {
      if (!is_suspect_state(state)) continue;
      const auto& tied = state.entry->tied();
      if (is_used(state.entry->layer()) ||
          std::ranges::any_of(tied, [&](const auto& place) { return is_used(place.first); })) {
        return &state;
      }
    }
    return nullptr;
  }

  Cause backward_from(std::int32_t alarm) const {
    std::int32_t first = alarm;
    for (std::int32_t i = alarm - 1; i >= 0 && event(i).is_gradient(); --i) {
      if (!event(i).is_finite()) first = i;
    }
    const Event& gradient = event(first);
    if (gradient.origin < 0) {
      const Layer* owner = gradient.entry->layer();
      const auto is_owner = [&](const TracedCall& one) { return one.layer == owner; };
      const bool once = std::ranges::count_if(trace_.calls, is_owner) == 1;
      return {Phase::backward, owner, once ? std::optional<std::int64_t>(0) : std::nullopt,
              &gradient};
    }
    const std::int32_t consumer = consumer_of(gradient.origin);
    const bool in_loss = consumer < 0 || call(consumer).layer->is_loss;
    return blame(in_loss ? Phase::loss : Phase::backward, consumer, gradient);
  }

  // Returns the innermost call that took the tensor, or else the outermost one it was returned to.
  std::int32_t consumer_of(std::int32_t tensor) const {
    for (auto index = static_cast<std::int32_t>(trace_.calls.size()); index-- > 0;) {
      const auto inputs = trace_.inputs_of(call(index));
      if (std::ranges::find(inputs, tensor) != inputs.end()) return index;
    }
    std::int32_t returned_by = event(tensor).call;
    for (const Event& later : trace_.events) {
      if (later.kind() == TensorKind::output && later.origin == tensor &&
          is_within(returned_by, later.call)) {
        returned_by = later.call;
      }
    }
    return call(returned_by).parent;
  }

  Cause blame(Phase phase, std::int32_t scope, const Event& evidence) const {
    if (scope < 0) return {phase, nullptr, std::nullopt, &evidence};
    return {phase, call(scope).layer, call(scope).index, &evidence};
  }
};

}  // namespace

std::int32_t CauseSearch::latest_suspect_output(std::int32_t end) const {
  for (std::int32_t i = end; i-- > 0;) {
    const bool is_output = event(i).kind() == TensorKind::output;
    if (is_output && call(event(i).call).parent < 0 && is_suspect(i)) return i;
  }
  return -1;
}

bool CauseSearch::is_suspect(std::int32_t index) const {
  const Event& event = trace_.events[index];
  const Summary& summary = event.summary;
  if (event.is_finite()) return false;
  const bool is_constant =
      trace_.is_light ? !event.needs_gradient : event.entry->gradient() == nullptr;
  // Without counts, only the tensor's position among the arguments tells a mask from a batch.
  const InfCounts counts{summary.infs, summary.finite, summary.zeros};
  const bool has_mask_values =
      event.has_counts() ? holds_mask(event.kind(), event.entry->is_loss(), {&counts, 1})
                         : event.kind() == TensorKind::input && event.entry->key() != "input_0";
  if (is_constant && summary.nans == 0 && has_mask_values) return false;
  bool seen_before = false;
  for (std::size_t t = 0; t < index_; ++t) {
    for (const Event& earlier : traces_[t].events) {
      if (earlier.entry != event.entry || !earlier.was_read()) continue;
      if (earlier.is_finite() || (summary.nans > 0 && earlier.summary.nans == 0)) return true;
      seen_before = true;
    }
  }
  return !seen_before;
}

bool CauseSearch::is_suspect_state(const Event& event) const {
  if (event.kind() == TensorKind::parameter) return !event.is_finite();
  // A buffer may hold a mask. In training it also follows the batch, as BatchNorm's statistics do,
  // so there a NaN in it is an effect and not a cause.
  return event.kind() == TensorKind::buffer && event.summary.nans > 0 && !trains(trace_.step.mode);
}

Cause find_cause(const std::deque<Trace>& traces, std::size_t trace, std::size_t alarm) {
  return Search(traces, trace).from(static_cast<std::int32_t>(alarm));
}

}  // namespace tensortap::detail
