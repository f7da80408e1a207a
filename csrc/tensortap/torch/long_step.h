#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tensortap/torch/model_state.h"
#include "tensortap/torch/module_calls.h"

namespace tensortap::detail {

/// Notices a step that does not end, warns of it, and keeps it from filling the memory.
///
/// Many passes in one step may be gradient accumulation. They are not if the weights change between
/// them, so from the fourth pass on it reads the smallest parameter.
class LongStep {
 public:
  LongStep(const Setup& setup, StepTracker& steps, const ModelState& model, ModuleCalls& calls,
           Observer& observer, Warnings& warnings)
      : setup_(setup),
        steps_(steps),
        model_(model),
        calls_(calls),
        observer_(observer),
        warnings_(warnings) {}

  void begin_step() { state_ = {}; }
  /// Call it after each module call, and at the end of each backward pass.
  void count(bool is_backward);
  bool needs_weights() const { return state_.needs_weights; }
  /// Call it after ModelState::update.
  void read_weights();

 private:
  struct State {
    std::int64_t calls = 0;
    std::int64_t calls_with_graph = 0;
    std::int64_t backward_passes = 0;
    std::int64_t passes = 0;
    std::int64_t passes_with_graph = 0;
    bool needs_weights = false;
    int changes = 0;
    const TensorEntry* parameter = nullptr;
    std::optional<Summary> last;
    std::optional<Summary> before_last;
    Event next;  // It may still be on its way from a device.
  };

  void compare_weights();
  void warn(const std::string& evidence);

  const Setup& setup_;
  StepTracker& steps_;
  const ModelState& model_;
  ModuleCalls& calls_;
  Observer& observer_;
  Warnings& warnings_;
  State state_;
};

}  // namespace tensortap::detail
