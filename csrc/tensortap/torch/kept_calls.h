#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensortap/torch/module_calls.h"

namespace tensortap::detail {

/// A tensor that is kept for a snapshot.
struct KeptTensor {
  std::string key;
  at::Tensor tensor;  ///< For a gradient, it is undefined until that comes.
  bool requires_grad = false;
  std::int64_t version = 0;  ///< A gradient is not copied, so this shows if it has changed since.
  bool is_written = false;
};

/// A call that the training loop has made itself, of a model or of one of its layers.
struct KeptCall {
  const Layer* layer = nullptr;
  bool has_graph = false;
  bool has_all_inputs = true;
  std::optional<at::ScalarType> autocast;
  std::optional<std::string> arguments;
  std::vector<KeptTensor> inputs;
  std::vector<KeptTensor> random_states;
  std::vector<std::size_t> gradients;  ///< Indices of KeptStep::gradients.
};

struct KeptStep {
  Step step;
  std::vector<KeptCall> calls;
  std::vector<KeptTensor> gradients;
  std::int64_t bytes = 0;
  bool is_too_large = false;
  /// Whether the weights are still those of its latest pass, and whether they are of all its
  /// passes.
  bool has_current_weights = false;
  bool has_had_update = false;
};

/// Keeps what it takes to run a step again, apart from the weights, for as long as an incident in
/// that step could still get a snapshot.
class KeptCalls {
 public:
  KeptCalls(std::int64_t max_bytes, Observer& observer, std::weak_ptr<BackwardListener> listener)
      : max_bytes_(max_bytes), observer_(observer), listener_(std::move(listener)) {}

  void begin_step(const Step& step);
  void end_step();
  /// Whether the open step is kept and has had no call of a model, so that any layer's may be one
  /// to keep.
  bool needs_direct_calls() const { return is_open_ && !saw_model_call_; }

  /// `is_within_call` says that a call which the recorder follows is running on this thread.
  void on_call(const Layer& layer, Phase phase, const CallTensors& tensors, bool is_within_call);
  /// Whether a call of this layer has just been kept. It needs no lock.
  bool awaits_arguments(const Layer& layer) const {
    return undescribed_.load(std::memory_order_relaxed) == &layer;
  }
  /// Gives the frontend's description of the arguments to the layer's first call without one.
  void describe_arguments(const Layer& layer, const std::string& arguments);
  void on_gradient(const AwaitedGradient& awaited, const at::Tensor& gradient);
  /// Says that the weights may have changed. If `is_last`, the step's calls are of no more use.
  void on_update(bool is_last);
  void forget_steps_before(std::int64_t global_step);

  /// Returns null if that step is not kept.
  KeptStep* find(const Step& step);

 private:
  void begin_call(const Layer& layer, const CallTensors& tensors);
  void follow_outputs(const CallTensors& tensors);
  bool has_room_for(KeptStep& step, const at::Tensor& tensor) const;

  std::int64_t max_bytes_;
  Observer& observer_;
  std::weak_ptr<BackwardListener> listener_;
  std::deque<KeptStep> steps_;
  bool is_open_ = false;
  bool saw_model_call_ = false;

  // The outermost call in progress.
  const Layer* running_ = nullptr;
  int depth_ = 0;  // A model may call itself.
  bool is_kept_ = false;
  c10::DeviceType device_ = c10::DeviceType::CPU;
  std::vector<std::optional<at::ScalarType>>
      inner_autocast_;  // At its first and its last inner call.
  std::atomic<const Layer*> undescribed_ = nullptr;
};

}  // namespace tensortap::detail
