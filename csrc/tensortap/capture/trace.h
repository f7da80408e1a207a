#pragma once

// What the watch keeps of one step. Events and calls refer to each other by index; -1 is none.

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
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
  bool reduced = false;  ///< A gradient that other ranks have added to.
  // Not a Measurement, which is several times as large: each step writes hundreds of these.
  DType dtype = DType::unknown;
  c10::SmallVector<std::int64_t, 4> shape;
  Summary numbers;
  std::shared_ptr<Measurement> pending;  ///< Until `numbers` have come from the device.

  void take(const Measurement& measurement) {
    dtype = measurement.dtype;
    shape.assign(measurement.shape.begin(), measurement.shape.end());
    numbers = measurement.result.summary;
    if (measurement.pending) pending = std::make_shared<Measurement>(measurement);
  }
  /// False if the numbers are not there yet, and `wait` is off.
  bool settle(bool wait) {
    if (!pending) return true;
    if (!wait && pending->pending && !pending->pending->ready()) return false;
    detail::settle(*pending);
    numbers = std::exchange(pending, nullptr)->result.summary;
    return true;
  }

  TensorKind kind() const { return slot->base.kind; }
  const Summary& summary() const { return numbers; }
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
