#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include "tensortap/recorder/cause.h"
#include "tensortap/recorder/run_sink.h"
#include "tensortap/recorder/setup.h"

namespace tensortap::detail {

/// Whether the watch's alarm is to be thrown as an exception.
inline bool raises(const Options& options) {
  return options.on_nonfinite == OnNonFinite::raise && !options.nonfinite_callback;
}

/// Keeps the summaries of the last steps, and raises one alarm when a NaN or an Inf does harm. It
/// then writes those steps and its finding to the run, and turns itself off when the step ends.
///
/// An ordinary step does not wait for a device, so there the alarm may come a step late.
class Watch {
 public:
  Watch(const Setup& setup, RunSink& run, Warnings& warnings)
      : setup_(setup), run_(run), warnings_(warnings), on_(setup.options.watch) {}

  bool is_on() const { return on_; }
  /// Whether it wants all of the open step's tensors.
  bool is_full() const { return on_ && !overflowed_ && !is_light_; }
  /// Whether it would, but has room only for the tensors that can raise the alarm.
  bool has_overflowed() const { return on_ && overflowed_ && !is_light_; }
  bool is_light() const { return on_ && is_light_; }
  /// Whether the job must learn of the alarm before the optimizer steps.
  bool guards_weights() const { return on_ && raises(setup_.options); }

  void begin_step(const Step& step, bool light);
  /// The open step's trace, to add an event of this tensor to. It is null if the watch is off or
  /// has no room for it.
  Trace* trace_for(const TensorEntry& entry);
  /// The same, for adding a module call. This is what finds out that the trace is full.
  Trace* trace_with_room();
  /// Call it before a forward pass of the light watch, which needs nothing of the earlier ones.
  void make_room();
  /// The open step's trace even if it is full, for completing an event. The watch must be on.
  Trace& open_trace() { return traces_.back(); }
  void end_step();

  /// Checks the events whose summaries have reached the host.
  void check();
  /// Waits until the devices have sent all summaries, whose copies must have been started, and
  /// checks them.
  void wait_for_results() { wait(std::nullopt); }
  /// The same at the end of the recording, except that it gives up on a hung device.
  void wait_at_close() { wait(setup_.patience); }

  /// Whether `check` has found a harmful value whose cause has not been searched for yet. If that
  /// value is in the open step, the caller may first add events for the parameters.
  bool needs_diagnosis() const { return harm_ && !finding_; }
  bool harm_is_in_open_step() const { return is_step_open_ && harm_->trace + 1 == traces_.size(); }
  /// Adds a buffer as it is now to the trace of the harmful value. It waits for the device.
  void add_buffer(TensorEntry& entry, const Measurement& measurement);
  /// Searches for the cause, and raises the alarm.
  void diagnose_harm();
  /// After the alarm, gives the run the kept steps and the finding, as far as it lacks them.
  /// Returns whether that includes the open step.
  bool write_kept_steps();
  /// Gives the factor by which the open step's gradients are scaled, if they are.
  void set_loss_scale(const std::optional<Measurement>& scale) {
    if (on_ && is_step_open_) traces_.back().loss_scale = scale;
  }

  /// It may be called without the recorder's lock.
  bool has_alarm() const { return has_alarm_.load(std::memory_order_relaxed); }
  /// Returns the finding once.
  std::optional<Finding> take_alarm();

 private:
  struct EventIndex {
    std::size_t trace;
    std::size_t event;
  };

  std::shared_ptr<const Transfer> awaited() const;
  bool does_harm(const Trace& trace, const Event& event);
  bool scaler_is_stuck(const Trace& trace);
  enum class Waited : std::uint8_t { ended, hung, interrupted };
  Waited await(const Transfer& transfer, std::optional<std::chrono::milliseconds> patience) const;
  void wait(std::optional<std::chrono::milliseconds> patience);
  void give_up(const std::string& cause);
  void write(Trace& trace);

  const Setup& setup_;
  RunSink& run_;
  Warnings& warnings_;
  bool on_;
  bool is_step_open_ = false;
  bool is_light_ = false;
  bool overflowed_ = false;
  std::deque<Trace> traces_;  // The last one is that of the open step.
  // How many steps in a row have had a gradient that the scaler skips, and the last of them.
  std::int64_t skipped_updates_ = 0;
  std::int64_t last_skipped_step_ = -1;
  std::optional<EventIndex> harm_;
  std::optional<FindingRecord> finding_;
  bool finding_is_written_ = false;
  bool device_is_slow_ = false;
  std::atomic<bool> has_alarm_ = false;
};

}  // namespace tensortap::detail
