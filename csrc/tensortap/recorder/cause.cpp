// The search for a cause when every tensor was read. It follows the non-finite values back from the
// alarm to the call that made them. So it ignores those that did no harm, such as a NaN that the
// model replaced.

#include <algorithm>
#include <utility>

#include "tensortap/recorder/cause.h"

namespace tensortap::detail {
namespace {

using Phase = Cause::Phase;
using Unseen = Cause::Unseen;

bool is_running_statistic(const Event& buffer) {
  const std::string& key = buffer.entry->key();
  return key.starts_with("running_") || key.starts_with("moving_");  // Keras says "moving".
}

class Search : public CauseSearch {
 public:
  using CauseSearch::CauseSearch;

  Cause from(std::int32_t alarm) const {
    if (std::cmp_greater_equal(alarm, trace_.first_unfollowed.value_or(alarm + 1))) {
      return {.phase = Phase::unknown, .evidence = &event(alarm), .unseen = Unseen::later_calls};
    }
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
      const bool follows_output =
          !is_batch || call(here.call).layer != trace_.calls.front().layer || here.is_computed;
      const std::int32_t earlier = follows_output ? latest_suspect(scope, index) : -1;
      if (earlier >= 0) {
        index = earlier;
      } else if (is_batch) {
        return blame_input(index);
      } else if (const Event* parameter = suspect_state_of(scope)) {
        return {Phase::parameter, parameter->entry->layer(), std::nullopt, parameter};
      } else if (here.entry->is_loss() || scope < 0) {
        return blame_loss(scope, index);
      } else {
        return blame(Phase::forward, scope, here);
      }
    }
  }

  // The event is an input of an outermost call, and nothing that the watch saw has made it.
  Cause blame_input(std::int32_t index) const {
    const Event& here = event(index);
    const Layer& layer = *call(here.call).layer;
    // An input that requires a gradient came from the model, through the user's own loss code.
    const bool is_from_model = layer.is_loss && here.entry->gradient() != nullptr;
    const bool is_given = layer.is_loss ? !is_from_model : layer.is_root && !here.is_computed;
    if (is_given) return blame(Phase::input, here.call, here);
    if (const Event* parameter = layer.is_root && !layer.is_loss ? nullptr : suspect_state_of(-1)) {
      return {Phase::parameter, parameter->entry->layer(), std::nullopt, parameter};
    }
    if (is_from_model) return blame_loss(here.call, index);
    const bool is_batch = layer.is_root || (here.call == 0 && !here.is_computed);
    Cause cause = blame(is_batch ? Phase::input : Phase::unknown, is_batch ? here.call : -1, here);
    cause.unseen = Unseen::earlier_code;
    return cause;
  }

  Cause blame_loss(std::int32_t scope, std::int32_t index) const {
    Cause cause = blame(Phase::loss, scope, event(index));
    if (!saw_model_call(index)) cause.unseen = Unseen::model_call;
    return cause;
  }

  // A module may also use the parameters of children that it never calls. Outside any call, it may
  // be those of any module whose call was not seen.
  const Event* suspect_state_of(std::int32_t scope) const {
    const Layer* layer = scope < 0 ? nullptr : call(scope).layer;
    const auto is_used = [&](const Layer* holder) {
      if (holder == layer) return true;
      const bool below =
          layer == nullptr || layer->is_root || holder->name.starts_with(layer->name + ".");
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
    const std::int32_t consumer = gradient.origin < 0 ? -1 : consumer_of(gradient.origin);
    if (const std::int32_t masked = masked_fault(gradient, consumer, first); masked >= 0) {
      return forward_from(masked);
    }
    if (const auto cause = blame_second_backward(first)) return *cause;
    if (gradient.origin < 0) {
      const Layer* owner = gradient.entry->layer();
      const auto is_owner = [&](const TracedCall& one) { return one.layer == owner; };
      const bool once = std::ranges::count_if(trace_.calls, is_owner) == 1;
      return {Phase::backward, owner, once ? std::optional<std::int64_t>(0) : std::nullopt,
              &gradient};
    }
    const bool in_loss = consumer < 0 || call(consumer).layer->is_loss;
    return in_loss ? blame_loss(consumer, first) : blame(Phase::backward, consumer, gradient);
  }

  // A loss may leave a NaN out, as it does padding. Its gradient is then 0, but the backward pass
  // of a module that saw it multiplies that 0 by the NaN. So this looks for a suspect tensor in the
  // forward pass of the module whose backward pass gave the first non-finite gradient.
  std::int32_t masked_fault(const Event& gradient, std::int32_t consumer, std::int32_t end) const {
    const Layer* user = gradient.origin < 0 ? gradient.entry->layer() : nullptr;
    while (user != nullptr && user->last_step < trace_.step.global) user = user->parent;
    for (auto scope = static_cast<std::int32_t>(trace_.calls.size()); scope-- > 0;) {
      if (scope != consumer && call(scope).layer != user) continue;
      if (const std::int32_t received = latest_suspect(scope, end); received >= 0) return received;
      for (std::int32_t i = call(scope).first_event; i < end; ++i) {
        if (event(i).call == scope && !event(i).is_gradient() && is_suspect(i)) return i;
        if (event(i).call >= 0 && !is_within(event(i).call, scope)) break;
      }
    }
    return -1;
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

bool CauseSearch::saw_model_call(std::int32_t end) const {
  return std::ranges::any_of(trace_.calls, [&](const TracedCall& one) {
    return one.first_event <= end && one.layer->is_root && !one.layer->is_loss;
  });
}

std::optional<Cause> CauseSearch::blame_second_backward(std::int32_t gradient) const {
  const auto first = trace_.first_of_second_backward;
  if (!first || std::cmp_less(gradient, *first)) return std::nullopt;
  return Cause{
      .phase = Phase::unknown, .evidence = &event(gradient), .unseen = Unseen::second_backward};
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
  // In training, BatchNorm's statistics follow the batch, so there a NaN in them is an effect and
  // not a cause. The same may hold for any buffer that was read only after later steps.
  return is_spoiled_buffer(event) &&
         !(trains(trace_.step.mode) && (is_running_statistic(event) || event.is_late));
}

bool is_spoiled_buffer(const Event& event) {
  return event.kind() == TensorKind::buffer &&
         (event.summary.nans > 0 || (event.summary.infs > 0 && is_running_statistic(event)));
}

Cause find_cause(const std::deque<Trace>& traces, std::size_t trace, std::size_t alarm) {
  return Search(traces, trace).from(static_cast<std::int32_t>(alarm));
}

}  // namespace tensortap::detail
