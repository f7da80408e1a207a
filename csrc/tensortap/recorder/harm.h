#pragma once

#include <array>
#include <cstdint>
#include <deque>

#include "tensortap/recorder/trace.h"

namespace tensortap::detail {

/// Whether a NaN in this tensor would matter: it is a loss, a model's output or a parameter's
/// gradient.
bool can_do_harm(const TensorEntry& entry);

/// Tells which NaN and Inf values do harm, and which of those begin a new incident.
class Harm {
 public:
  /// Call it for each event in order, once its summary has arrived.
  bool is_done_by(const std::deque<Trace>& traces, const Trace& trace, const Event& event);
  /// Whether such an event is a new incident, and no part of a fault that has lasted.
  bool is_new(const Trace& trace, const Event& event) const;
  void begin_incident(const Trace& trace, const Event& event) {
    still_bad_ = event.entry;
    mode_of_incident_ = trace.step.mode;
  }
  /// Call it for each step with a harmful event.
  void note(const Step& step);
  /// Call it for each step that has ended without one.
  void note_sound(const Step& step);

  /// How many updates in a row a scaler has skipped.
  std::int64_t skipped_updates() const { return skipped_updates_; }

 private:
  bool scaler_is_stuck(const std::deque<Trace>& traces, const Trace& trace);

  // For each mode, how many more sound steps it takes for its fault to be over.
  std::array<std::int64_t, 4> steps_to_recover_{};
  // The tensor that raised the last alarm, until it is finite again. It may be saved only rarely.
  const TensorEntry* still_bad_ = nullptr;
  Mode mode_of_incident_ = Mode::TRAIN;
  std::int64_t skipped_updates_ = 0;
  std::int64_t last_skipped_step_ = -1;
};

}  // namespace tensortap::detail
