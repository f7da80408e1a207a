#pragma once

#include <cstddef>
#include <deque>

#include "tensortap/capture/trace.h"
#include "tensortap/finding.h"

namespace tensortap::detail {

/// Who made the non-finite values that reached an event.
struct Cause {
  enum class Phase : std::uint8_t { input, parameter, forward, loss, backward };
  Phase phase = Phase::forward;
  const Layer* layer = nullptr;
  std::optional<std::int64_t> call;
  const Event* evidence = nullptr;  ///< The first non-finite tensor.
};

/// `alarm` indexes the events of `traces[trace]`, which are settled up to it.
Cause find_cause(const std::deque<Trace>& traces, std::size_t trace, std::size_t alarm);

/// The cause, put into words. They name the `worker`, unless that is empty.
Finding diagnose(const std::deque<Trace>& traces, std::size_t trace, const Cause& cause,
                 const std::string& worker);

}  // namespace tensortap::detail
