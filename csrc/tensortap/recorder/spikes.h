#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "tensortap/recorder/curve.h"
#include "tensortap/recorder/incidents.h"
#include "tensortap/recorder/spike_cause.h"

namespace tensortap::detail {

/// The watch writes this many steps after an incident, and judges a spike by them.
constexpr std::int64_t following_steps = 4;

/// Follows the losses and the gradient norm, and makes an incident of each spike. In the methods,
/// `traces[index]` is a step of training, and `vitals` are that step's.
class Spikes {
 public:
  Spikes(const Setup& setup, Incidents& incidents, Warnings& warnings)
      : setup_(setup), incidents_(incidents), warnings_(warnings) {}

  struct Outcome {
    bool stores_incident = false;  ///< A spike has begun, and the run gets its finding.
    bool is_in_spike = false;
    bool skips_update = false;
  };

  /// Judges a step that has not ended, just before its update. It learns nothing from the step.
  Outcome judge_open_step(const std::deque<Trace>& traces, std::size_t index, const Vitals& vitals);
  /// Call it for each step, in order, when that has ended. Its update may be yet to come.
  Outcome add_step(const std::deque<Trace>& traces, std::size_t index, const Vitals& vitals);
  /// Call it for an ordinary step once it is the oldest that the watch keeps.
  void learn_magnitudes(const Trace& trace) { magnitudes_.learn(trace); }
  /// Stores what is known of the latest spike, although fewer steps have followed it.
  void finish();

 private:
  struct Loss {
    Curve curve{Curve::Kind::loss};
    Curve of_worst{Curve::Kind::loss};  // One bad micro-batch among many barely moves their mean.
    std::size_t micro_batches = 0;      // In the last step that had this loss.
    std::int64_t last_step = 0;         // As `steps_` counts.
  };

  // What the curves say of one step.
  struct Verdicts {
    std::optional<Curve::Verdict> gradient_norm;
    std::optional<Curve::Verdict> loss;  // The loss that has spiked, or else the first.
    const StepLoss* of_loss = nullptr;
    bool is_of_worst_micro_batch = false;
    // These two are of the loss that the model itself returns, which a replay can compute.
    std::optional<Curve::Verdict> own_loss;
    std::optional<Curve::Verdict> own_worst_loss;
    bool is_high = false;
    double height = 0;  // The largest value, as a multiple of its distance from usual to limit.

    bool is_new() const {
      return (has_loss_spike() && !loss->is_regular) ||
             (has_norm_spike() && !gradient_norm->is_regular);
    }
    bool has_loss_spike() const { return loss && loss->is_spike; }
    bool has_norm_spike() const { return gradient_norm && gradient_norm->is_spike; }
  };

  // The latest spike, until the steps that follow it have been seen.
  struct Latest {
    FindingRecord record;  // Its message lacks the sentence about the course.
    SpikeCause cause;
    SpikeCourse course;
    double height = 0;
  };

  Verdicts judge(const Trace& trace, const Vitals& vitals, bool learns);
  bool is_in_spike() const;
  void note_learning_rates(const Trace& trace);
  bool prevents_update(const Step& step, const Verdicts& verdicts);
  Incident incident_of(const Latest& spike, const Trace& trace, const Verdicts& verdicts) const;
  bool begin_incident(const std::deque<Trace>& traces, std::size_t index, const Verdicts& verdicts);
  Latest describe(const std::deque<Trace>& traces, std::size_t index,
                  const Verdicts& verdicts) const;
  void follow(const Trace& trace, const Verdicts& verdicts);
  std::string message_of(const Latest& latest) const;

  const Setup& setup_;
  Incidents& incidents_;
  Warnings& warnings_;
  Curve gradient_norm_{Curve::Kind::gradient_norm};
  std::int64_t most_gradients_ = 0;
  std::map<const TensorEntry*, Loss> losses_;
  UsualMagnitudes magnitudes_;

  std::vector<double> learning_rates_;
  std::int64_t steps_ = 0;
  std::optional<std::int64_t>
      step_of_rise_;  // When a learning rate last jumped, as `steps_` counts.

  std::int64_t step_of_incident_ = -1;  // A global step.
  std::int64_t step_of_repeat_ = -1;
  // With the action "skip": what became of the latest spike's update.
  enum class Update : std::uint8_t { skipped, came_first, shared_norm_is_usual };
  Update update_ = Update::skipped;
  std::optional<Latest> latest_;
};

}  // namespace tensortap::detail
