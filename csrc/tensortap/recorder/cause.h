#pragma once

// Finds the place that made a NaN or an Inf, from the traces of the last steps.

#include <cstddef>
#include <deque>

#include "tensortap/base/finding.h"
#include "tensortap/recorder/setup.h"
#include "tensortap/recorder/trace.h"

namespace tensortap::detail {

/// The place that made the non-finite values that raised an alarm.
struct Cause {
  enum class Phase : std::uint8_t { input, parameter, forward, loss, backward, unknown };

  Phase phase = Phase::forward;
  const Layer* layer = nullptr;
  std::optional<std::int64_t> call;
  const Event* evidence = nullptr;  ///< The first non-finite tensor.
  /// False if the light watch read too little to tell `layer` from the layers within it.
  bool is_exact = true;
  const Event* last_finite = nullptr;  ///< The last finite tensor that it read before `evidence`.
  bool parameters_are_unread = false;

  /// What the watch did not see, so that it cannot know the place exactly.
  enum class Unseen : std::uint8_t {
    nothing,
    model_call,       ///< The call of the model itself. It saw at most its layers' calls.
    earlier_code,     ///< The code that computed the input of an outermost call.
    later_calls,      ///< The calls after the trace became full.
    second_backward,  ///< The backward pass through the graph of another backward pass.
  };
  Unseen unseen = Unseen::nothing;
  std::int64_t skipped_updates = 0;  ///< By a scaler, in a row, if that is what raised the alarm.
};

/// Whether it is a buffer with a NaN, or with an Inf that cannot be a mask.
bool is_spoiled_buffer(const Event& event);

/// What the searches of both watches ask of the trace that raised the alarm.
class CauseSearch {
 public:
  CauseSearch(const std::deque<Trace>& traces, std::size_t index)
      : traces_(traces), index_(index), trace_(traces[index]) {}

 protected:
  const Event& event(std::int32_t index) const { return trace_.events[index]; }
  const TracedCall& call(std::int32_t index) const { return trace_.calls[index]; }
  /// Whether an event may have caused the alarm. It must be non-finite, must not be a mask, and
  /// must not have been just as non-finite in each earlier step, where it did no harm.
  bool is_suspect(std::int32_t index) const;
  /// The same for an event that may be of a parameter or a buffer.
  bool is_suspect_state(const Event& event) const;
  /// Returns the latest suspect output of an outermost call before event `end`, or -1.
  std::int32_t latest_suspect_output(std::int32_t end) const;
  /// Whether a model's own call, and not only those of its layers, began before event `end`.
  bool saw_model_call(std::int32_t end) const;
  /// A gradient penalty reaches the layers by ways that no hook follows, so such a gradient is not
  /// blamed on any of them. It returns nothing for an ordinary gradient.
  std::optional<Cause> blame_second_backward(std::int32_t gradient) const;

  const std::deque<Trace>& traces_;
  std::size_t index_;
  const Trace& trace_;
};

/// `alarm` is the index of the event in `traces[trace]` that raised the alarm. The summaries of the
/// events up to it must have arrived.
Cause find_cause(const std::deque<Trace>& traces, std::size_t trace, std::size_t alarm);

/// The same for a trace of the light watch. The gradients after the alarm must have arrived too.
Cause find_light_cause(const std::deque<Trace>& traces, std::size_t trace, std::size_t alarm);

/// Puts the cause into words. The message names the `worker`, unless that is empty.
Finding diagnose(const std::deque<Trace>& traces, std::size_t trace, const Cause& cause,
                 const Setup& setup, const std::string& worker);

}  // namespace tensortap::detail
