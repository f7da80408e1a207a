#pragma once

// Finds the layer at which a spike began, and says what kind of spike it is.

#include <cstddef>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "tensortap/recorder/vitals.h"

namespace tensortap::detail {

/// The usual magnitude of each tensor that the watch reads.
class UsualMagnitudes {
 public:
  /// A tensor whose magnitude is far from the usual.
  struct Change {
    const Event* event = nullptr;
    double factor = 1;  ///< Its magnitude, divided by the usual one.

    double size() const;
  };

  /// Call it for ordinary steps a few steps late, so that the latest ones can be compared with
  /// those before them.
  void learn(const Trace& trace);
  std::optional<Change> change_of(const Trace& trace, const Event& event) const;

 private:
  // These are moving averages for the logarithm of the magnitude.
  struct Usual {
    float mean = 0;
    float variance = 0;
    std::int32_t count = 0;
    bool was_zero = false;
  };

  std::vector<Usual> by_entry_;
};

/// Where a spike began.
struct SpikeCause {
  /// "input", "forward", "loss" or "backward". It is empty if the watch cannot tell.
  std::string phase;
  const TensorEntry* tensor = nullptr;  ///< The first one to change. It may be null.
  std::optional<std::int64_t> micro_batch;
  std::int64_t steps_earlier = 0;  ///< How long before the spike that tensor began to change.
  /// How far this rank's own tensors have changed. It is 0 if only the shared gradients have.
  double own_change = 0;
  /// Whether the batch cannot explain it: the inputs were as usual, or a layer has grown manyfold.
  bool is_of_weights = false;
  std::string explanation;  ///< One or two sentences.
};

/// `traces[index]` is the step of the spike. `loss` is the loss that has spiked, if one has.
SpikeCause find_spike_cause(const std::deque<Trace>& traces, std::size_t index,
                            const UsualMagnitudes& usual, const StepLoss* loss);

/// The first tensors of a forward pass that are far from their usual magnitudes.
enum class ForwardChange : std::uint8_t { unknown, none, input, layer };

ForwardChange find_forward_change(const Trace& trace, const UsualMagnitudes& usual);

/// What has happened around a spike.
struct SpikeCourse {
  bool learning_rate_has_risen = false;
  std::int64_t later_steps = 0;  ///< How many steps after it have been seen.
  std::int64_t high_steps = 0;   ///< How many of those were high too.
  bool is_next_step_high = false;
  bool has_had_update = false;      ///< The weights may have changed since the spike.
  bool may_be_from_update = false;  ///< They may have before the last high step.
  // These three are about the latest step.
  bool is_still_high = false;
  bool has_grown = false;  ///< It is much higher than the spike's first step.
  ForwardChange latest_change = ForwardChange::unknown;
};

/// Says whether the spike looks like one bad batch or like a model that is diverging.
std::string describe_course(const SpikeCause& cause, const SpikeCourse& course);

}  // namespace tensortap::detail
