// What the engine does for the light watch, also within compiled graphs and CUDA graphs.

#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/torch/gate.h"

namespace tensortap::detail {

LightWatch::Sources Engine::light_sources() {
  const auto visit_parameters = [this](const LightWatch::Visitor& visit) {
    models_.visit_state(
        [&](Slot& slot, const at::Tensor& tensor) {
          if (slot.base.kind == TensorKind::parameter) visit(slot, tensor);
        },
        /*needs_buffers=*/selection_.may_save(TensorKind::buffer));
  };
  const auto local = [this](const at::Tensor& tensor) {
    return journal_.ranks().is_in_flight(tensor) ? at::Tensor() : journal_.ranks().local(tensor);
  };
  return {visit_parameters, local};
}

Trace* Engine::light_trace() {
  if (CapturedGraph* graph = capturing_) return watch_.is_armed() ? &graph->trace : nullptr;
  return clock_.open() ? watch_.light_trace() : nullptr;
}

void Engine::watch_lightly(Layer& layer, Phase phase, const CallTensors& tensors) {
  Trace* trace = light_trace();
  if (trace == nullptr || phase == Phase::aborted) return light_.abandon_call(layer);
  std::vector<LightWatch::Output> outputs;
  bool was_outermost = false;
  const bool fits = journal_.if_memory_allows([&] {
    if (phase == Phase::before) return light_.begin_call(layer, tensors);
    was_outermost = light_.end_call(layer, tensors, *trace, outputs);
  });
  if (!fits) light_.abandon_call(layer);
  if (was_outermost && c10::GradMode::is_enabled()) expect_backward(outputs);
}

void Engine::expect_backward(std::span<const LightWatch::Output> outputs) {
  expects_gradients_ = true;
  const auto on_backward = [gate = gate_, step = clock_.open()](Slot* output) {
    return [gate, step, output](const at::Tensor& gradient) {
      const auto alive = gate.lock();
      if (!alive) return;
      alive->observe([&](Engine& engine) {
        engine.notice_capture(engine.models_.accelerator());
        engine.gradients_.await_backward_end();
        Trace* trace =
            output != nullptr && step == engine.clock_.open() ? engine.light_trace() : nullptr;
        if (trace != nullptr) {
          engine.light_.read_output_gradient(*trace, engine.gradient_flags(), *output, gradient);
        }
      });
    };
  };
  for (const auto& [tensor, slot] : outputs) detail::on_gradient(tensor, on_backward(slot));
  if (!outputs.empty() || !backward_hooks_.empty()) return;
  // A compiled function may keep the model's outputs to itself.
  light_sources().visit_parameters([&](Slot& /*slot*/, const at::Tensor& parameter) {
    if (backward_hooks_.empty() && is_in_a_graph(parameter)) {
      backward_hooks_.add(parameter, on_backward(nullptr));
    }
  });
}

Event Engine::gradient_flags() {
  // A graph's scale is read when it is replayed.
  return {.scaled =
              is_capturing() ? optimizers_.have_scaler() : optimizers_.loss_scale().defined()};
}

void Engine::read_gradients_lightly() {
  expects_gradients_ = false;
  Trace* trace = light_trace();
  if (trace == nullptr) return;
  Event flags = gradient_flags();
  flags.reduced = journal_.ranks().are_many();
  journal_.if_memory_allows([&] { light_.read_gradients(*trace, flags); });
}

// A scaler may have unscaled them by now, and it lets no update with a NaN happen.
void Engine::read_unseen_gradients() {
  if (!expects_gradients_ || !trains(clock_.open()->mode) || optimizers_.have_scaler()) return;
  read_gradients_lightly();
  watch_.check();
}

void Engine::after_backward() {
  backward_hooks_.clear();
  if (light_trace() != nullptr && !models_.are_reducing_gradients()) read_gradients_lightly();
  optimizers_.end_backward();
  if (is_capturing()) return;
  // Otherwise the wait comes just before the optimizer steps.
  const bool update_is_unannounced = optimizers_.empty() || optimizers_.any_stepping();
  watch_.guards_weights() && update_is_unannounced ? watch_.await_verdict() : watch_.check();
}

GraphNeeds Engine::graph_needs(bool training) {
  // With the watch off, this holds on an accelerator too.
  if (!options().watch.is_light(models_.accelerator().has_value())) return {};
  const auto saves_calls = [&](const Step& step) {
    using enum TensorKind;
    constexpr Kinds of_calls = bit(input) | bit(output) | bit(activation_gradient);
    return journal_.is_writing() && (selection_.due_kinds(step) & of_calls) != 0;
  };
  const Mode mode = set_mode_.value_or(training ? Mode::TRAIN : Mode::EVAL);
  const bool next = saves_calls(clock_.next(mode));
  const auto& open = clock_.open();
  if (!open) return {next, next};
  const bool now = saves_calls(*open);
  if (stack_.find() != nullptr) return {now, now};
  if (scheme().steps->forward_ends_step({true, open->mode, mode, optimizers_.any_pending()})) {
    return {next, now || next};
  }
  // Nothing tells us when a scaler skips the update, which also ends the step.
  const bool either = now || (next && optimizers_.have_scaler());
  return {either, either};
}

bool Engine::notice_capture(const std::optional<c10::Device>& device) {
  // Replays count as steps even if the watch is off.
  const auto number = device ? journal_.reducer().capture_on(*device) : std::nullopt;
  CapturedGraph* graph = nullptr;
  if (number) graph = &graphs_.try_emplace(*number, CapturedGraph{*number, *device}).first->second;
  if (capturing_.exchange(graph) == graph) return graph != nullptr;
  // Nothing runs during a capture, so it is no step.
  if (graph != nullptr && clock_.open()) end_step();
  light_.restart();
  expects_gradients_ = false;
  return graph != nullptr;
}

std::optional<std::uint64_t> Engine::end_capture() {
  const CapturedGraph* graph = capturing_.exchange(nullptr);
  light_.restart();
  expects_gradients_ = false;
  return graph != nullptr && graph->number != 0 ? std::optional(graph->number) : std::nullopt;
}

void Engine::on_replay(std::uint64_t number) {
  const CapturedGraph& graph = graphs_.at(number);
  const auto& open = clock_.open();
  if (open && graph.forward && stack_.find() == nullptr &&
      scheme().steps->forward_ends_step(
          {true, open->mode, *graph.forward, optimizers_.any_pending()})) {
    end_step();
  }
  if (!open) begin_step(graph.forward.value_or(coming_mode()), true);
  saw_call_ = false;  // So the layers that it hides are not reported as never called.
  add_results_of(graph);
  for (const std::size_t optimizer : graph.optimizers) optimizers_.mark_done(optimizer);
  if (saving_calls_ && graph.forward) {
    warnings_->once("replay", concat("step ", open->number,
                                     " is one to save, but it ran as a CUDA graph, so "
                                     "its layers and parameters are not saved. To save a "
                                     "step, run it without the graph."));
  }
  // An update that is a graph of its own tells us of itself only once it has been queued.
  const bool update_is_unannounced =
      optimizers_.empty() || optimizers_.any_stepping() ||
      std::ranges::any_of(graphs_, [](const auto& one) { return !one.second.optimizers.empty(); });
  const bool waits = watch_.guards_weights() && graph.optimizers.empty() && update_is_unannounced;
  waits ? watch_.await_verdict() : watch_.check();
}

void Engine::add_results_of(const CapturedGraph& graph) {
  Trace* trace = watch_.trace_for_replay();
  if (trace == nullptr || graph.trace.events.empty()) return;
  optimizers_.loss_scale();
  journal_.reducer().after_replay(graph.device, graph.number, trace->append(graph.trace),
                                  /*clears=*/setup_.looks_for_replays);
  optimizers_.end_backward();
}

}  // namespace tensortap::detail
