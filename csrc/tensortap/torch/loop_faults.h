#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "tensortap/torch/model_state.h"

namespace tensortap::detail {

/// Finds the faults of a training loop that no saved tensor shows: its gradients are never cleared,
/// its optimizer never steps, or it trains in eval mode. It stores each finding for the rule of
/// that name, and warns of none.
///
/// It looks at one parameter of a model as each backward pass begins. A sound loop has no gradient
/// there by its second step, and then nothing is looked at any more.
class LoopFaults {
 public:
  LoopFaults(const StepTracker& steps, const ModelState& model, Observer& observer, RunSink& run)
      : steps_(steps), model_(model), observer_(observer), run_(run) {}

  /// Call it at the end of a model's forward pass with gradients. If it returns true, call
  /// `on_backward_start` when the gradient of one of the outputs comes.
  bool wants_backward_start(const Layer& root);
  /// A step must be open. Call it after ModelState::update.
  void on_backward_start(const Layer& root, int pass);
  /// Whether `on_update` needs the training flags and the optimizer's tensors.
  bool needs_flags() const { return updates_ + 1 == updates_to_be_sure; }
  /// A registered optimizer has stepped in the open step.
  void on_update(const Program& program, const ProgramView& view);
  /// Call it at the end of the recording.
  void finish();
  /// Whether a finding was stored since the last call.
  bool take_new_finding() { return std::exchange(has_new_finding_, false); }

 private:
  static constexpr std::int64_t updates_to_be_sure = 4;

  // The chosen parameter as a backward pass began. Both may still be on their way from a device.
  struct Sample {
    Step step;
    const TensorEntry* parameter;
    Event weight;
    std::optional<Event> gradient;
    std::optional<std::int64_t> evaluation;  // The global step at which the model left training.
  };

  // How often something has happened, and when first.
  struct Streak {
    std::int64_t count = 0;
    Step first;

    std::int64_t add(const Step& step) {
      if (count == 0) first = step;
      return ++count;
    }
  };

  struct Model {
    std::int64_t forwards = 0;
    int pass = -1;
    Streak passes;
    std::int64_t clearings = 0;
    std::int64_t passes_in_eval_mode = 0;
    Streak uncleared_updates;
    Streak updates_in_eval_mode;
    std::deque<Sample> waiting;
    std::optional<Sample> last;
  };

  bool is_in_eval_mode() const;
  bool follows_weights(const Model& model) const;
  void compare(Model& model);
  void note_clearing(Model& model);
  void check_flags(const Program& program, const ProgramView& view);
  void report_no_update(const Model& model);
  void report_eval_mode(const Step& step, const std::string& which);
  void report(const std::string& rule, const Step& step, const std::string& message);

  const StepTracker& steps_;
  const ModelState& model_;
  Observer& observer_;
  RunSink& run_;
  std::map<const Layer*, Model> models_;
  std::int64_t updates_ = 0;
  Streak updates_in_eval_mode_;
  std::set<std::string> reported_;
  bool has_new_finding_ = false;
};

}  // namespace tensortap::detail
