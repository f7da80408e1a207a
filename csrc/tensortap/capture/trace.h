#pragma once

// What the watch keeps of one step. Events and calls refer to each other by index; -1 is none.

#include <cstdint>
#include <optional>
#include <vector>

#include "tensortap/plan/catalog.h"
#include "tensortap/store/records.h"

namespace tensortap::detail {

/// One tensor's summary, in execution order.
struct Event {
  Slot* slot = nullptr;
  std::uint64_t order = 0;
  std::int32_t call = -1;  ///< Whose input or output it is.
  /// For an output that only passes a tensor on, and for a gradient: the event of that tensor.
  std::int32_t origin = -1;
  bool saved = false;    ///< The run has a value of it already.
  bool scaled = false;   ///< A gradient under a loss scaler.
  bool divided = false;  ///< Measured with the scale taken out.
  Measurement measurement;

  TensorKind kind() const { return slot->base.kind; }
  const Summary& summary() const { return measurement.result.summary; }
  bool is_finite() const { return summary().nans == 0 && summary().infs == 0; }
  bool is_gradient() const {
    return kind() == TensorKind::gradient || kind() == TensorKind::activation_gradient;
  }
};

struct TracedCall {
  Layer* layer = nullptr;
  std::int64_t index = 0;
  std::int32_t parent = -1;
  std::int32_t first_event = 0;
  /// Its range of Trace::inputs.
  std::int32_t first_input = 0;
  std::int32_t end_input = 0;
  /// It changed an input in place before the watch could see it.
  bool lost_input = false;
};

struct Trace {
  Step step;
  std::vector<Event> events;
  std::vector<TracedCall> calls;
  /// Events. An input that is an earlier call's output has no event of its own.
  std::vector<std::int32_t> inputs;
  std::optional<Measurement> loss_scale;
  std::vector<const Slot*> saved_gradients;
  std::size_t checked = 0;  ///< How many events have been looked at.
};

}  // namespace tensortap::detail
