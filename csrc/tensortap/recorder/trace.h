#pragma once

// What the watch keeps of one step. Events and calls refer to each other by index, and -1 is none.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_set>
#include <vector>

#include "tensortap/recorder/catalog.h"
#include "tensortap/store/records.h"

namespace tensortap::detail {

/// The watch follows at most this many calls and tensors in a step, since a step may never end.
constexpr std::size_t max_events = 100'000;

/// The summary of one tensor, and where in the step it was seen.
struct Event {
  TensorEntry* entry = nullptr;
  std::uint64_t order = 0;
  std::int32_t call = -1;  ///< The call whose input or output it is.
  /// For an output that only passes a tensor on, and for a gradient: the event of that tensor.
  std::int32_t origin = -1;
  bool scaled = false;          ///< It is a gradient that a loss scaler has multiplied.
  bool divided = false;         ///< The summary has that factor taken out already.
  bool reduced = false;         ///< It is a gradient that other ranks have added to.
  bool needs_gradient = false;  ///< The tensor requires a gradient. Only the light watch sets it.
  bool postponed = false;       ///< The tensor will be read later in the step.
  bool is_computed = false;     ///< It is an input that autograd has seen being computed.
  bool is_used = false;         ///< It is a gradient that an optimizer has stepped with.
  bool is_late = false;         ///< It is a buffer that was read only after the step.
  bool is_written = false;
  bool is_cleared = false;  ///< It is a gradient that `.grad` no longer holds, unless read again.
  bool is_superseded = false;  ///< It is a gradient that a later event has replaced.

  // A Measurement would be several times as large, and each step writes hundreds of events.
  DType dtype = DType::unknown;
  std::int32_t first_size = 0;  ///< The tensor's shape is this range of Trace::sizes.
  std::int32_t end_size = 0;
  /// The reductions that `summary` holds. It is null if the tensor was not read, and then the
  /// tensor counts as finite.
  const Request* request = nullptr;
  Summary summary;
  std::shared_ptr<Measurement> pending;  ///< It is set until the summary has come from the device.

  void take(const Measurement& measurement);
  /// Takes the summary from the device if it has arrived, and returns whether the event now has it.
  /// It never waits.
  bool settle();

  TensorKind kind() const { return entry->kind(); }
  bool was_read() const { return request != nullptr; }
  /// If not, the summary tells only whether there is a NaN or an Inf, and not how many.
  bool has_counts() const;
  bool is_finite() const { return summary.nans == 0 && summary.infs == 0; }
  bool is_gradient() const {
    return kind() == TensorKind::gradient || kind() == TensorKind::activation_gradient;
  }
};

/// One module call.
struct TracedCall {
  Layer* layer = nullptr;
  std::int64_t index = 0;  ///< It counts the layer's calls in the step.
  std::int32_t parent = -1;
  std::int32_t first_event = 0;
  std::int32_t first_input = 0;  ///< Its inputs are this range of Trace::inputs.
  std::int32_t end_input = 0;
  /// The watch could not read one of its inputs, for example because the call changed it in place.
  bool lost_input = false;
  /// The light watch has an event for each output other than a loss, and there is at least one.
  bool has_outputs = false;
  /// If the light watch lost just one input, this is the first event within the call that has the
  /// same shape and requires a gradient. In a transformer block that is the residual stream, which
  /// is non-finite whenever the input is.
  std::int32_t like_input = -1;
};

/// The calls and events of one step, each in execution order.
struct Trace {
  Step step;
  bool is_light = false;
  std::vector<Event> events;
  std::vector<TracedCall> calls;
  /// Indices of events. An input that is an earlier call's output has no event of its own.
  std::vector<std::int32_t> inputs;
  std::vector<std::int64_t> sizes;
  /// The factor by which the gradients are scaled, as it was measured and as an event.
  std::optional<Measurement> measured_loss_scale;
  std::optional<Event> loss_scale;
  std::vector<const TensorEntry*> saved;  ///< The tensors that the run has at this step already.
  std::size_t checked = 0;                ///< How many of the events the watch has checked.
  /// The first event after the trace became full. From there on it has only the tensors that can
  /// raise the alarm, and they belong to no call.
  std::optional<std::size_t> first_unfollowed;
  /// Whether a backward pass has run with `create_graph`, and the first event of a later pass.
  bool has_graph_of_gradients = false;
  std::optional<std::size_t> first_of_second_backward;

  /// The elements of the model's first input, over all micro-batches. It is 0 if that is not known.
  std::int64_t batch_size = 0;
  /// The first and the largest learning rate of each optimizer, as far as they are known.
  std::vector<std::pair<double, double>> learning_rates;
  /// The tensors on which `backward` was called. They have no entries, and are never saved.
  std::vector<Event> backward_losses;

  bool has_harm = false;        ///< A NaN or an Inf has done harm in this step.
  bool is_concluded = false;    ///< It has ended, and its vitals have been taken.
  bool is_ordinary = false;     ///< It is a concluded step of training, and no part of an incident.
  bool has_had_update = false;  ///< A registered optimizer has stepped.
  bool has_skipped_update = false;
  bool is_logged = false;
  bool awaits_writing = false;

  /// Empties the trace for another step, and keeps its memory.
  void restart(const Step& next, bool light);
  /// Forgets the calls and events, but not what the run has of the step.
  void clear_events();
  /// Says that a gradient arrives, in a backward pass that may be creating a graph of its own.
  void on_backward(bool creates_graph);
  /// Marks the latest event of each of these gradients as the one that an optimizer has used.
  void mark_used(std::unordered_set<const TensorEntry*> gradients);
  /// Marks the events of this gradient as cleared, or with null, those of all gradients.
  void mark_cleared(const TensorEntry* gradient);
  /// Returns the call's index.
  std::int32_t add_call(Layer& layer, std::int64_t index, std::int32_t parent);
  /// Makes an event the next input of a call, which must be the latest one to have inputs.
  void add_input(std::int32_t call, std::int32_t event);
  Event& add(Event event, DType dtype, std::span<const std::int64_t> shape);
  /// The summary must have the ten statistics.
  void add(Event event, DType dtype, std::span<const std::int64_t> shape, const Summary& summary);
  Event& add(Event event, const Measurement& measurement);
  void set_shape(Event& event, DType dtype, std::span<const std::int64_t> shape);
  /// Adds the calls and events of another trace. The new events get copies of its pending
  /// measurements, which are returned.
  std::vector<Measurement*> append(const Trace& other);

  /// Takes the loss scale and the backward losses from the device, and returns whether all have
  /// come.
  bool settle_other_numbers();
  /// Returns the number by which to divide an event's summary, or nothing if that is not known.
  std::optional<double> scale_of(const Event& event) const;
  /// The root mean square of the event's finite elements without any loss scale, or 0 if unknown.
  double magnitude_of(const Event& event) const;

  bool is_checked() const { return checked == events.size(); }
  std::span<const std::int64_t> shape_of(const Event& event) const {
    return std::span(sizes).subspan(event.first_size, event.end_size - event.first_size);
  }
  std::span<const std::int32_t> inputs_of(const TracedCall& call) const {
    return std::span(inputs).subspan(call.first_input, call.end_input - call.first_input);
  }
};

}  // namespace tensortap::detail
