#pragma once

#include <cstddef>
#include <deque>

#include "tensortap/base/finding.h"
#include "tensortap/recorder/trace.h"

namespace tensortap::detail {

/// Who made the non-finite values that reached an event.
struct Cause {
  enum class Phase : std::uint8_t { input, parameter, forward, loss, backward, unknown };
  Phase phase = Phase::forward;
  const Layer* layer = nullptr;
  std::optional<std::int64_t> call;
  const Event* evidence = nullptr;  ///< The first non-finite tensor.
  /// If not, the light watch read too little to tell `layer` from the layers within it.
  bool is_exact = true;
  const Event* last_finite = nullptr;  ///< The last finite tensor that it read before `evidence`.
  bool parameters_are_unread = false;
};

/// Whether an event of `traces[trace]` is non-finite, and neither looks like an additive mask nor
/// was just as non-finite in each earlier step.
bool is_suspect(const std::deque<Trace>& traces, std::size_t trace, const Event& event);

/// `alarm` indexes the events of `traces[trace]`, which are settled up to it.
Cause find_cause(const std::deque<Trace>& traces, std::size_t trace, std::size_t alarm);
/// The same for a trace of the light watch. The gradients that follow the alarm are settled too.
Cause find_light_cause(const std::deque<Trace>& traces, std::size_t trace, std::size_t alarm);

/// The cause, put into words. They name the `worker`, unless that is empty.
Finding diagnose(const std::deque<Trace>& traces, std::size_t trace, const Cause& cause,
                 const std::string& worker);

}  // namespace tensortap::detail
