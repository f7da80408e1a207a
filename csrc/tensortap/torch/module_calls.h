#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "tensortap/torch/gradients.h"

namespace tensortap::detail {

enum class Phase : std::uint8_t {
  before,   ///< A module without children may leave it out, unless `Recording::needs_every_before`.
  after,    ///< The call has returned.
  aborted,  ///< The call has thrown.
};

/// The tensors that come with a report of a module call.
struct CallTensors {
  std::span<const KeyedTensor> inputs;
  std::span<const KeyedTensor> outputs;
  /// They come from a compiled graph, which overwrites them as soon as the report has returned.
  bool in_graph = false;
};

/// Counts the calls of each module, and observes their inputs and outputs, for saving and for the
/// full watch. It must be used within an open step.
class ModuleCalls {
 public:
  ModuleCalls(Catalog& catalog, Selection& selection, Watch& watch, Observer& observer,
              Gradients& gradients)
      : catalog_(catalog),
        selection_(selection),
        watch_(watch),
        observer_(observer),
        gradients_(gradients) {}

  void begin_step(bool is_writing);
  /// Forgets the calls in progress, except those of roots, which may span steps.
  void end_step();

  // What the open step saves. An input or an output is also needed for saving its gradient.
  bool saves_inputs() const { return saves_inputs_; }
  bool saves_outputs() const { return saves_outputs_; }
  /// Whether it saves those, or any other tensor of the model.
  bool saves_model() const { return saves_model_; }
  /// If not, it needs only the calls of roots and of loss modules.
  bool follows_all() const { return follows_all_; }

  void on_call(Layer& layer, Phase phase, const CallTensors& tensors);
  /// Whether this thread is within a call of the layer, or with null, of any layer. A call that has
  /// thrown may still count, until one of its callers ends or `abandon` is called.
  bool is_running(const Layer* layer = nullptr) const { return innermost(layer) != nullptr; }
  /// The layer and the number of this thread's innermost call, if that began in the open step.
  std::optional<std::pair<Layer*, std::int64_t>> running_call() const;
  /// Whether any thread is within a call of a model.
  bool is_within_model() const;
  /// Saves no more inputs or outputs in the open step, since that seems never to end. Each call
  /// gets names of its own, which would fill the memory. Many calls without gradients may be
  /// rollouts, which are followed by the passes that train.
  void stop_saving(bool with_graph_too) {
    stops_without_graph_ = true;
    stops_all_ |= with_graph_too;
  }
  /// Whether `stop_saving` applies to what this thread runs now.
  bool has_stopped() const;
  std::int64_t calls_in_step() const { return calls_in_step_; }
  /// Ends all of this thread's calls of the layer, and those within them.
  void abandon(const Layer& layer);

 private:
  struct Call {
    Layer* layer = nullptr;
    std::int64_t global_step = -1;
    std::int64_t index = 0;    // It counts the layer's calls in that step.
    std::int32_t traced = -1;  // Its index in the watch's trace.
    std::thread::id thread;
  };

  const Call* innermost(const Layer* layer) const;
  std::optional<Call> pop(const Layer& layer);
  Call begin_call(Layer& layer, const CallTensors& tensors);
  void observe(const Call& call, TensorKind kind, const KeyedTensor& keyed, bool watched);

  Catalog& catalog_;
  Selection& selection_;
  Watch& watch_;
  Observer& observer_;
  Gradients& gradients_;
  std::vector<Call> running_;  // Those of all threads.
  std::int64_t calls_in_step_ = 0;
  bool stops_without_graph_ = false;
  bool stops_all_ = false;
  bool is_writing_ = false;
  bool saves_inputs_ = false;
  bool saves_model_inputs_ = false;
  bool saves_outputs_ = false;
  bool saves_model_ = false;
  bool follows_all_ = false;
};

}  // namespace tensortap::detail
