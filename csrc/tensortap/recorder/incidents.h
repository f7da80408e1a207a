#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "tensortap/recorder/run_sink.h"
#include "tensortap/recorder/setup.h"

namespace tensortap::detail {

/// A NaN, a spike, or something that the user has reported.
struct Incident {
  FindingRecord record;
  bool may_be_from_another_rank = false;
  /// The numbers with which a replay compares its own, such as "grad_norm" and "usual_grad_norm".
  std::map<std::string, double> numbers{};
  bool is_stored = true;  ///< False for a repeat, and once the run has enough of its kind.

  Step step() const { return {record.finding.mode, record.finding.step, record.global_step}; }
};

/// The call of the option `log` for one step.
struct LogCall {
  Metrics metrics;
  std::int64_t step = 0;
};

/// Limits the number of incidents, and takes them to the run, the frontend and the user's logger.
class Incidents {
 public:
  Incidents(const Setup& setup, RunSink& run, Warnings& warnings)
      : setup_(setup), run_(run), warnings_(warnings) {}

  /// Queues a new incident for `announce`. Returns whether it will be stored.
  bool add(Incident incident);
  /// Queues an alarm for another bad step of an incident that has been announced. It is not stored.
  void repeat(Incident incident);
  /// The oldest incident that has not been announced, or null.
  const Incident* next() const { return new_.empty() ? nullptr : &new_.front(); }
  /// Stores that incident, and raises its alarm. `advice` ends its message.
  void announce(const std::string& advice);
  /// Stores a fuller finding of the latest spike, in place of the first.
  void revise_spike(FindingRecord record);

  /// Gives the vitals of a step, for the logger.
  void log(std::int64_t step, const Metrics& vitals);
  /// Queues a call of the logger, with all that has come since the last one.
  ///
  /// wandb drops any metrics whose step is before the latest that it was given. So there is at most
  /// one call for each TRAIN step, and it has the number of the step in progress, even if the
  /// vitals are those of an earlier step that a device has only just finished.
  void release_log(std::int64_t step_in_progress);
  /// Call it at the end of the recording.
  void release_last_log() { release_log(std::max(last_logged_step_ + 1, step_of_vitals_)); }

  /// These two may be called without the recorder's lock.
  bool has_alarm() const { return has_alarm_.load(std::memory_order_relaxed); }
  bool has_log_call() const { return has_log_call_.load(std::memory_order_relaxed); }
  /// Whether the frontend will throw the next alarm as an exception.
  bool next_alarm_raises() const;
  std::optional<Finding> take_alarm();
  std::optional<LogCall> take_log_call();

 private:
  Action action_for(const Finding& finding) const;

  const Setup& setup_;
  RunSink& run_;
  Warnings& warnings_;
  std::map<std::string, std::int64_t> counts_;  // By rule.
  std::deque<Incident> new_;
  std::string ending_of_spike_;
  std::deque<Finding> alarms_;

  Metrics unlogged_;
  std::int64_t step_of_vitals_ = -1;
  std::int64_t last_logged_step_ = -1;
  std::deque<LogCall> log_calls_;

  std::atomic<bool> has_alarm_ = false;
  std::atomic<bool> has_log_call_ = false;
};

}  // namespace tensortap::detail
