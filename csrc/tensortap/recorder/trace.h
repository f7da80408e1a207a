#pragma once

// What the watch keeps of one step. Events and calls refer to each other by index; -1 is none.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tensortap/recorder/catalog.h"
#include "tensortap/store/records.h"

namespace tensortap::detail {

/// The most calls and tensors that the watch follows in a step, which may never end.
constexpr std::size_t most_events = 100'000;

/// One tensor's summary, in execution order.
struct Event {
  Slot* slot = nullptr;
  std::uint64_t order = 0;
  std::int32_t call = -1;  ///< Whose input or output it is.
  /// For an output that only passes a tensor on, and for a gradient: the event of that tensor.
  std::int32_t origin = -1;
  bool saved = false;           ///< The run has a value of it already.
  bool scaled = false;          ///< A gradient under a loss scaler.
  bool divided = false;         ///< Measured with the scale taken out.
  bool reduced = false;         ///< A gradient that other ranks have added to.
  bool needs_gradient = false;  ///< Set by the light watch alone.
  bool postponed = false;       ///< The tensor will be read later in the step.
  // Not a Measurement, which is several times as large: each step writes hundreds of these.
  DType dtype = DType::unknown;
  std::int32_t first_size = 0;  ///< Its shape is this range of Trace::sizes.
  std::int32_t end_size = 0;
  /// What `numbers` can answer. Null if the tensor was not read, and then they count as finite.
  const Request* request = nullptr;
  Summary numbers;
  std::shared_ptr<Measurement> pending;  ///< Until `numbers` have come from the device.

  void take(const Measurement& measurement);
  /// Takes the numbers if they have come. It never waits.
  bool settle();

  TensorKind kind() const { return slot->base.kind; }
  const Summary& summary() const { return numbers; }
  bool was_read() const { return request != nullptr; }
  /// If not, the summary tells only whether there is a NaN or an Inf.
  bool has_counts() const;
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
  /// The watch could not see one of its inputs, for example because the call changed it in place.
  bool lost_input = false;
  /// The light watch has an event for each output other than a loss, and there is at least one.
  bool has_outputs = false;
  /// If the light watch lost just one input: the first event within the call that has its shape and
  /// needs a gradient. In a block that is the residual stream, which would show a bad input.
  std::int32_t like_input = -1;
};

struct Trace {
  Step step;
  bool is_light = false;
  std::vector<Event> events;
  std::vector<TracedCall> calls;
  /// Events. An input that is an earlier call's output has no event of its own.
  std::vector<std::int32_t> inputs;
  std::vector<std::int64_t> sizes;
  std::optional<Measurement> loss_scale;
  std::vector<const Slot*> saved_gradients;
  std::size_t checked = 0;  ///< How many events have been looked at.

  /// Empties it, and keeps its memory for the next step.
  void restart(const Step& next, bool light);
  void set_shape(Event& event, DType dtype, std::span<const std::int64_t> shape);
  Event& add(Event event, DType dtype, std::span<const std::int64_t> shape);
  Event& add(Event event, const Measurement& measurement);
  /// Adds the calls and events of another trace. They get copies of its pending measurements,
  /// which are returned.
  std::vector<Measurement*> append(const Trace& other);

  bool is_checked() const { return checked == events.size(); }
  std::span<const std::int64_t> shape_of(const Event& event) const {
    return std::span(sizes).subspan(event.first_size, event.end_size - event.first_size);
  }
  std::span<const std::int32_t> inputs_of(const TracedCall& call) const {
    return std::span(inputs).subspan(call.first_input, call.end_input - call.first_input);
  }
};

}  // namespace tensortap::detail
