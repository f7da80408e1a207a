#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include "tensortap/recorder/cause.h"
#include "tensortap/recorder/harm.h"
#include "tensortap/recorder/spikes.h"
#include "tensortap/recorder/vitals_sink.h"

namespace tensortap::detail {

/// Keeps the summaries of the last steps. It takes each step's vitals from them, and makes an
/// incident when a NaN or an Inf does harm or when the vitals spike. It then writes those steps,
/// and a few that follow, to the run.
///
/// An ordinary step does not wait for a device, so there an incident may be found a step late.
class Watch {
 public:
  Watch(const Setup& setup, RunSink& run, VitalsSink& vitals, Incidents& incidents,
        Warnings& warnings);

  bool is_on() const { return on_; }
  /// Whether it wants all of the open step's tensors.
  bool is_full() const { return on_ && !overflowed_ && !is_light_; }
  /// Whether it would, but has room only for the tensors that can raise the alarm.
  bool has_overflowed() const { return on_ && overflowed_ && !is_light_; }
  bool is_light() const { return on_ && is_light_; }
  /// Whether the job must learn of an incident before the optimizer steps, even if it has to wait.
  bool guards_weights() const {
    const Options& options = setup_.options;
    return on_ && (options.snapshot || has_action(options, Action::raise) ||
                   has_action(options, Action::skip));
  }
  /// Whether somebody wants to know of a spike before the update, and not only when the step ends.
  bool judges_before_update() const {
    return on_ && (setup_.options.snapshot || setup_.has_logger || setup_.has_spike_callback ||
                   action_on_spike(setup_.options) != Action::tell ||
                   has_action(setup_.options, Action::skip));
  }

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
  /// The same, except that it gives up on a hung device.
  void wait_with_patience() { wait(setup_.patience); }

  /// Waits for any other measurement, and returns whether it has come.
  bool await_result(Measurement& measurement) const;

  bool has_found_harm() const { return has_found_harm_; }
  /// Whether `check` has found a harmful value whose cause has not been searched for yet. If that
  /// value is in the open step, the caller may first add events for the parameters.
  bool needs_diagnosis() const { return harmful_event_.has_value(); }
  bool harm_is_in_open_step() const {
    return is_step_open_ && harmful_event_->trace + 1 == traces_.size();
  }
  /// Adds a buffer as it is now to the trace of the harmful value. It waits for the device.
  void add_buffer(TensorEntry& entry, const Measurement& measurement);
  /// Searches for the cause, makes the incident, and goes on checking.
  void diagnose_harm();
  /// Gives the factor by which the open step's gradients are scaled, if they are.
  void set_loss_scale(const std::optional<Measurement>& scale);

  /// Whether anything uses the vitals of this step.
  bool needs_vitals(const Step& step) const;
  /// Looks for a spike in what the open step has so far, and returns whether to skip its update. It
  /// does nothing unless all summaries have been checked.
  bool judge_open_step();
  /// Whether the next update is to be skipped for a spike of a step that ended before its update,
  /// as when an evaluation comes between the backward pass and the optimizer.
  bool has_spike_without_update() const { return has_spike_without_update_; }
  void note_update(bool was_skipped);
  /// False if updates are to be skipped, but the ranks have different gradients to decide by.
  bool ranks_can_agree() const { return ranks_can_agree_; }
  /// Gives the logger the open step's vitals, if all summaries have been checked.
  void log_open_step();
  /// No incident can be found any more in the global steps before this one.
  std::int64_t first_unconcluded_step() const;

  /// Has the kept steps up to this one written, and a few that follow it.
  void keep_steps_around(const Step& step);
  /// Gives the run those steps, as far as it lacks them. Returns whether that includes the open
  /// one.
  bool write_kept_steps();
  /// Call it at the end of the recording, when no step is open.
  void finish(bool writes_last_step);

 private:
  struct EventIndex {
    std::size_t trace;
    std::size_t event;
  };

  bool check_events(std::size_t index);
  void conclude(std::size_t index);
  bool has_checked_open_step() const;
  void note_whether_shared(const Vitals& vitals);
  std::shared_ptr<const Transfer> awaited() const;
  enum class Waited : std::uint8_t { ended, hung, interrupted };
  Waited await(const Transfer& transfer, std::optional<std::chrono::milliseconds> patience) const;
  void wait(std::optional<std::chrono::milliseconds> patience);
  void give_up(const std::string& cause);

  const Setup& setup_;
  RunSink& run_;
  VitalsSink& vitals_;
  Incidents& incidents_;
  Warnings& warnings_;
  bool on_;
  bool is_step_open_ = false;
  bool is_light_ = false;
  bool overflowed_ = false;
  bool device_is_slow_ = false;
  std::deque<Trace> traces_;  // The last one is that of the open step.
  Trace last_of_training_;

  Harm harm_;
  std::optional<EventIndex> harmful_event_;  // It awaits its diagnosis.
  bool has_found_harm_ = false;
  std::int64_t step_of_last_alarm_ = -1;  // The global step that had begun by then.
  bool has_spike_without_update_ = false;
  std::optional<Spikes> spikes_;
  bool ranks_can_agree_ = true;
  std::int64_t step_of_incident_ = -1;  // A global step.
  std::int64_t steps_to_write_ = 0;     // After that one.
};

}  // namespace tensortap::detail
