// The search for a cause when only some tensors were read. A finite tensor proves nothing about a
// branch beside it, so a call is blamed only if its own inputs were read and were finite.

#include <algorithm>
#include <span>

#include "tensortap/recorder/cause.h"

namespace tensortap::detail {
namespace {

using Phase = Cause::Phase;

bool is_within(const Layer* inner, const Layer* outer) {
  while (inner != nullptr && inner != outer) inner = inner->parent;
  return inner != nullptr;
}

/// Returns null for layers of two different models.
const Layer* common_parent(const Layer* a, const Layer* b) {
  while (a != nullptr && !(a->expects_calls && is_within(b, a))) a = a->parent;
  return a;
}

/// A module that is never called has its parameters used by the nearest ancestor that is.
const Layer* user_of(const Layer* holder) {
  while (holder->position < 0 && holder->parent != nullptr) holder = holder->parent;
  return holder;
}

/// The layer that uses a parameter first in the forward pass.
const Layer* first_user(const TensorEntry& parameter) {
  const Layer* first = user_of(parameter.layer());
  for (const auto& [holder, key] : parameter.tied()) {
    if (user_of(holder)->position < first->position) first = user_of(holder);
  }
  return first;
}

class LightSearch : public CauseSearch {
 public:
  using CauseSearch::CauseSearch;

  Cause from(std::int32_t alarm) const {
    if (!event(alarm).is_gradient()) return forward_from(alarm);
    // An Inf in the model's output raises no alarm until it spoils a gradient.
    const std::int32_t output = latest_suspect_output(alarm);
    return output >= 0 ? forward_from(output) : backward_from(alarm);
  }

 private:
  std::int32_t outermost(std::int32_t index) const {
    while (index >= 0 && call(index).parent >= 0) index = call(index).parent;
    return index;
  }

  bool had_finite_inputs(const TracedCall& of) const {
    const auto is_finite = [&](std::int32_t one) {
      return event(one).was_read() && !is_suspect(one);
    };
    return (!of.lost_input || (of.like_input >= 0 && is_finite(of.like_input))) &&
           std::ranges::all_of(trace_.inputs_of(of), is_finite);
  }

  bool had_finite_outputs(std::int32_t of) const {
    return call(of).has_outputs && std::ranges::all_of(trace_.events, [&](const Event& one) {
             return one.call != of || one.kind() != TensorKind::output || one.was_read() ||
                    one.entry->is_loss();
           });
  }

  /// Whether the outputs of the last call of a model before event `end` were all read.
  bool model_outputs_were_read(std::int32_t end) const {
    for (auto i = static_cast<std::int32_t>(trace_.calls.size()); i-- > 0;) {
      if (call(i).parent < 0 && call(i).first_event <= end && !call(i).layer->is_loss) {
        return had_finite_outputs(i);
      }
    }
    return false;
  }

  std::int32_t latest_suspect_within(std::int32_t scope, std::int32_t end) const {
    for (std::int32_t i = end; scope >= 0 && i-- > call(scope).first_event;) {
      if (event(i).call >= 0 && is_suspect(i)) return i;
    }
    return -1;
  }

  Cause forward_from(std::int32_t index) const {
    while (true) {
      if (event(index).origin >= 0) index = event(index).origin;
      const Event& here = event(index);
      // An output was made by its call's code, and an input by the caller's.
      std::int32_t scope = here.kind() == TensorKind::input ? call(here.call).parent : here.call;
      while (scope >= 0 && !had_finite_inputs(call(scope))) scope = call(scope).parent;

      const std::int32_t top = outermost(here.call);
      std::int32_t earlier = latest_suspect_within(scope >= 0 ? scope : top, index);
      // The model's batch is not made from its own earlier output.
      if (earlier < 0 && scope < 0 && (top < 0 || call(top).layer != trace_.calls.front().layer)) {
        earlier = latest_suspect_output(index);
      }
      if (earlier < 0) return blame_forward(index, scope, top);
      index = earlier;
    }
  }

  /// `scope` is the innermost call around the event whose inputs were finite.
  Cause blame_forward(std::int32_t index, std::int32_t scope, std::int32_t top) const {
    const Event& here = event(index);
    const std::int32_t blamed = scope >= 0 ? scope : top;
    Cause cause{.phase = Phase::unknown, .evidence = &here};
    if (blamed >= 0) {
      cause.layer = call(blamed).layer;
      cause.call = call(blamed).index;
    }
    const bool is_given = here.kind() == TensorKind::input && here.call == top;
    if (is_given && !here.needs_gradient && (cause.layer->is_root || cause.layer->is_loss)) {
      cause.phase = Phase::input;
      return cause;
    }
    const bool in_loss_module = cause.layer != nullptr && cause.layer->is_loss;
    const bool follows_model = in_loss_module ? scope < 0 : here.entry->is_loss();
    if ((in_loss_module && scope >= 0) || (follows_model && model_outputs_were_read(index))) {
      cause.phase = Phase::loss;
      if (!in_loss_module && !saw_model_call(index)) cause.unseen = Cause::Unseen::model_call;
      return cause;
    }
    if (const Event* parameter = suspect_state_of(in_loss_module ? nullptr : cause.layer)) {
      return {Phase::parameter, parameter->entry->layer(), std::nullopt, parameter};
    }

    cause.is_exact = false;
    if (trace_.calls.empty()) cause.phase = Phase::loss;
    if (scope < 0) {
      if (cause.layer != nullptr && (in_loss_module || !cause.layer->is_root)) {
        cause.layer = nullptr;
        cause.call.reset();
      }
      return cause;
    }
    if (!here.entry->is_loss()) cause.phase = Phase::forward;
    cause.parameters_are_unread = std::ranges::none_of(trace_.events, [](const Event& one) {
      return one.kind() == TensorKind::parameter && one.was_read();
    });
    cause.is_exact = cause.phase == Phase::forward && !cause.layer->has_children;
    cause.last_finite = last_finite_within(scope, index);
    return cause;
  }

  const Event* last_finite_within(std::int32_t scope, std::int32_t end) const {
    for (std::int32_t i = end; i-- > call(scope).first_event;) {
      // A mask or a position table says nothing about how far the activations were finite.
      const bool is_alike =
          event(i).call >= 0 && event(i).needs_gradient == event(end).needs_gradient;
      if (is_alike && event(i).was_read() && event(i).is_finite()) return &event(i);
    }
    const auto inputs = trace_.inputs_of(call(scope));
    return inputs.empty() ? nullptr : &event(inputs.front());
  }

  // Searches within `layer`, or in all layers if that is null.
  const Event* suspect_state_of(const Layer* layer) const {
    const Event* first = nullptr;
    for (const Event& state : trace_.events) {
      if (!is_suspect_state(state)) continue;
      const auto is_used = [&](const auto& place) { return is_within(place.first, layer); };
      if (layer != nullptr && !is_within(state.entry->layer(), layer) &&
          std::ranges::none_of(state.entry->tied(), is_used)) {
        continue;
      }
      if (first == nullptr ||
          first_user(*state.entry)->position < first_user(*first->entry)->position) {
        first = &state;
      }
    }
    return first;
  }

  // The fault lies between the last layer with a non-finite gradient and the next with a finite
  // one.
  Cause backward_from(std::int32_t alarm) const {
    std::int32_t begin = alarm;
    std::int32_t end = alarm;
    while (begin > 0 && event(begin - 1).is_gradient()) --begin;
    while (end < std::ssize(trace_.events) && event(end).is_gradient()) ++end;
    if (const auto cause = blame_second_backward(alarm)) return *cause;
    const auto gradients = std::span(trace_.events).subspan(begin, end - begin);
    const auto user = [](const Event& gradient) { return first_user(*gradient.entry->source()); };

    const Event* bad = &event(alarm);
    const Event* of_output = nullptr;
    for (const Event& one : gradients) {
      if (one.kind() == TensorKind::activation_gradient && one.was_read()) {
        if (!one.is_finite()) return blame_loss(one);
        // The gradient of a loss is 1, and says nothing about the loss's own backward pass.
        if (!one.entry->source()->is_loss()) of_output = &one;
      } else if (!one.is_finite() && user(one)->position > user(*bad)->position) {
        bad = &one;
      }
    }
    const Event* finite = nullptr;
    for (const Event& one : gradients) {
      if (one.kind() != TensorKind::gradient || !one.was_read() || !one.is_finite()) continue;
      // A layer whose gradient is all zeros may not be in the graph at all.
      if (one.summary.min == 0 && one.summary.max == 0) continue;
      const std::int64_t position = user(one)->position;
      if (position > user(*bad)->position &&
          (finite == nullptr || position < user(*finite)->position)) {
        finite = &one;
      }
    }
    Cause cause{.phase = Phase::backward, .evidence = bad, .is_exact = false};
    cause.last_finite = finite != nullptr ? finite : of_output;
    cause.layer = finite != nullptr ? common_parent(user(*bad), user(*finite)) : nullptr;
    if (cause.layer == nullptr && finite == nullptr) cause.layer = bad->entry->layer()->root;
    // With two heads, a fault in the loss may spoil the gradients of just one.
    const bool may_be_loss = cause.layer == nullptr || cause.layer->parent == nullptr;
    if (may_be_loss && of_output == nullptr) cause.phase = Phase::unknown;
    return cause;
  }

  Cause blame_loss(const Event& gradient) const {
    // The output may have gone through another model on its way to the loss.
    const bool feeds_model = std::ranges::any_of(trace_.calls, [&](const TracedCall& other) {
      return other.parent < 0 && !other.layer->is_loss && other.layer != gradient.entry->layer() &&
             other.layer->position > gradient.entry->layer()->position;
    });
    const bool is_loss = !feeds_model && gradient.entry->layer()->is_root;
    return {.phase = is_loss ? Phase::loss : Phase::unknown,
            .evidence = &gradient,
            .is_exact = is_loss};
  }
};

}  // namespace

Cause find_light_cause(const std::deque<Trace>& traces, std::size_t trace, std::size_t alarm) {
  return LightSearch(traces, trace).from(static_cast<std::int32_t>(alarm));
}

}  // namespace tensortap::detail
