// The part of Recording that serves compiled graphs and CUDA graphs.

#include <algorithm>

#include "tensortap/base/text.h"
#include "tensortap/torch/recording.h"

namespace tensortap::detail {

void Recording::find_graph_needs(GraphNeeds& in_training, GraphNeeds& in_eval) {
  // This also holds on an accelerator with the watch off.
  const bool has_two_graphs = setup_.options.watch.is_light(model_.accelerator().has_value());
  if (!has_two_graphs || !need(ProgramView::scalers)) return;
  in_training = graph_needs(steps_.coming_mode(true));
  in_eval = graph_needs(steps_.coming_mode(false));
}

GraphNeeds Recording::graph_needs(Mode mode) {
  const auto saves_calls = [&](const Step& step) {
    using enum TensorKind;
    constexpr Kinds of_calls = bit(input) | bit(output) | bit(activation_gradient);
    return run_.is_writing() && (selection_.due_kinds(step) & of_calls) != 0;
  };
  const bool next = saves_calls(steps_.next(mode));
  if (!steps_.open()) return {next, next};
  const bool now = saves_calls(*steps_.open());
  if (calls_.is_running()) return {now, now};
  if (steps_.forward_would_end_step(/*of_first_root=*/true, mode)) return {next, now || next};
  // Nothing tells us when a scaler skips the update, which also ends the step.
  const bool either = now || (next && observer_.has_scaler());
  return {either, either};
}

// Returns whether the device's current stream is being captured. If so, no step is open afterwards.
bool Recording::notice_capture(const std::optional<c10::Device>& device) {
  const auto number = device ? observer_.reducer().capture_on(*device) : std::nullopt;
  CapturedGraph* graph = nullptr;
  if (number) graph = &graphs_.try_emplace(*number, CapturedGraph{*number, *device}).first->second;
  if (capturing_.exchange(graph) != graph) {
    if (graph != nullptr) steps_.end();  // Nothing runs during a capture, so it is no step.
    light_.restart();
  }
  return graph != nullptr;
}

void Recording::end_capture(std::optional<std::uint64_t>& graph) {
  const CapturedGraph* captured = capturing_.exchange(nullptr);
  if (captured != nullptr && captured->number != 0) graph = captured->number;
  light_.restart();
}

void Recording::on_replay(std::uint64_t number) {
  if (!need_to_end_step()) return;
  const CapturedGraph& graph = graphs_.at(number);
  const Mode mode = graph.forward.value_or(steps_.coming_mode());
  has_inputs_on_accelerator_ = true;
  graph.forward && !calls_.is_running() ? steps_.on_forward(/*of_first_root=*/true, mode)
                                        : steps_.ensure_open(mode);
  saw_call_ = false;  // Otherwise the layers in the graph would be reported as never called.
  add_results_of(graph);
  for (const std::size_t optimizer : graph.optimizers) steps_.on_update(optimizer);
  if (calls_.saves_model() && graph.forward && !selection_.is_early(*steps_.open())) {
    warnings_.once("replay", concat("step ", steps_.open()->number,
                                    " is one to save, but it ran as a CUDA graph, so "
                                    "its layers and parameters are not saved. To save a "
                                    "step, run it without the graph."));
  }
  // If the update is a graph of its own, we learn of it only after it has been queued.
  const auto has_update = [](const auto& one) { return !one.second.optimizers.empty(); };
  const bool update_comes_unannounced =
      !steps_.has_optimizers() || steps_.any_stepping() || std::ranges::any_of(graphs_, has_update);
  check_watch(graph.optimizers.empty() && update_comes_unannounced);
}

void Recording::add_results_of(const CapturedGraph& graph) {
  watch_.make_room();
  Trace* trace = watch_.trace_with_room();
  if (trace == nullptr) return;
  trace->is_light = true;  // A graph has only the light watch, whatever the option says.
  if (graph.trace.events.empty()) return;
  observer_.gradients_are_scaled();  // This records the loss scale.
  observer_.reducer().after_replay(graph.device, graph.number, trace->append(graph.trace),
                                   /*clears=*/looks_for_replays_);
  observer_.end_backward();
}

}  // namespace tensortap::detail
