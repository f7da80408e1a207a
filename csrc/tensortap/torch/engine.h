#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tensortap/torch/call_stack.h"
#include "tensortap/torch/gradients.h"
#include "tensortap/torch/recorder.h"

namespace tensortap::detail {

/// What Recorder does, without its lock: turns calls into steps, and tensors into values.
class Engine {
 public:
  Engine(RecorderSetup setup, const std::weak_ptr<Gate>& gate,
         const std::shared_ptr<Warnings>& warnings);

  Selection& selection() { return selection_; }
  Models& models() { return models_; }
  Optimizers& optimizers() { return optimizers_; }
  Gradients& gradients() { return gradients_; }
  Journal& journal() { return journal_; }
  Watch& watch() { return watch_; }

  /// Called by the first step at the latest. Throws for an unknown name in `include_collections`;
  /// until it has returned, nothing is overwritten.
  void start();
  const std::optional<Step>& open_step() const { return clock_.open(); }
  bool started() const { return started_; }
  const Options& options() const { return setup_.options; }
  // These five need no lock.
  bool is_capturing() const { return capturing_.load(std::memory_order_relaxed) != nullptr; }
  const Scheme& scheme() const { return setup_.scheme; }
  bool is_idle() const { return !needs().calls; }
  bool only_watches_lightly() const { return needs().only_light; }
  Interest interest(const Layer& layer, Phase phase) const;

  GraphNeeds graph_needs(bool training);
  void on_call(Layer& layer, Phase phase, const CallTensors& tensors);
  /// At the end of an outermost backward pass that Gradients has waited for.
  void after_backward();
  std::optional<std::uint64_t> end_capture();
  void on_replay(std::uint64_t graph);
  void on_optimizer(std::size_t optimizer, Phase phase);
  void on_gradient(const at::Tensor& parameter, const at::Tensor& gradient);
  void offer(const std::string& name, const at::Tensor& value);
  void save(TensorKind kind, const std::string& name, const at::Tensor& value,
            std::span<const std::string> collections);
  void set_mode(Mode mode);
  void step();
  /// Ends the open step, and makes one of any values that wait.
  void wind_up();
  void finish();
  std::optional<Finding> take_alarm();

 private:
  /// A saved value that belongs to the next step.
  struct Waiting {
    Slot* slot;
    Measurement measurement;
    std::optional<Measurement> summary;  // Of a loss, for the watch.
  };
  /// What the open step needs of module calls. With none open, a call opens one that may need all.
  struct alignas(4) Needs {
    bool calls = true;
    bool inputs = true;
    bool outputs = true;
    bool only_light = false;  // Nothing but the light watch wants them.
  };
  /// What was seen while a CUDA graph was captured. Each replay adds it to its step.
  struct CapturedGraph {
    std::uint64_t number;
    c10::Device device;
    Trace trace;
    std::optional<Mode> forward;  // The mode of the first root's call, if it has one.
    std::vector<std::size_t> optimizers;
  };

  Needs needs() const { return needs_.load(std::memory_order_relaxed); }
  Mode coming_mode() const { return set_mode_ ? *set_mode_ : models_.mode(); }
  bool forward_would_end_step(bool of_first_root);
  void begin_step(Mode mode, bool has_inputs_on_accelerator = false);
  /// With `goes_on`, the caller begins a step and a call at once, and then releases the parameters.
  void end_step(bool goes_on = false);
  void take_waiting();
  void warn_of_repeats(const Slot& slot);
  void add_saved(Slot& slot, Measurement measurement);

  void follow_call(Layer& layer, Phase phase, const CallTensors& tensors);
  void enter_root(Layer& root, bool has_inputs_on_accelerator);
  Call begin_call(Layer& layer, std::span<const KeyedTensor> inputs,
                  std::span<const KeyedTensor> outputs = {});
  void take_state(bool after_call);
  void take_state_without_calls();
  void record_state(MeasureGroup& group, Slot& slot, const at::Tensor& tensor);
  void take(const Call& call, TensorKind kind, const KeyedTensor& keyed, bool watched);

  LightWatch::Sources light_sources();
  Trace* light_trace();
  void watch_lightly(Layer& layer, Phase phase, const CallTensors& tensors);
  void expect_backward(std::span<const LightWatch::Output> outputs);
  Event gradient_flags();
  void read_gradients_lightly();
  void read_unseen_gradients();
  /// Whether the device's current stream is being captured. If so, no step is open afterwards.
  bool notice_capture(const std::optional<c10::Device>& device);
  void add_results_of(const CapturedGraph& graph);

  const RecorderSetup setup_;
  std::weak_ptr<Gate> gate_;
  std::shared_ptr<Warnings> warnings_;
  Selection selection_;
  Catalog catalog_;
  Models models_;
  Journal journal_;
  Optimizers optimizers_;
  LightWatch light_;
  Watch watch_;
  Omissions omissions_;
  Gradients gradients_;
  StepClock clock_;
  CallStack stack_;

  bool started_ = false;
  Layer* last_called_ = nullptr;
  std::optional<Mode> set_mode_;
  std::vector<Waiting> waiting_;
  Mode waiting_mode_ = Mode::TRAIN;
  std::atomic<Needs> needs_ = Needs{};
  std::map<std::uint64_t, CapturedGraph> graphs_;
  std::atomic<CapturedGraph*> capturing_ = nullptr;
  LeafHooks backward_hooks_;        // They tell of a backward pass where no output can.
  bool expects_gradients_ = false;  // The light watch has read none since the last forward.

  // Of the open step.
  bool follows_calls_ = false;  // For saving or for the full watch.
  bool saving_calls_ = false;
  bool saving_outputs_ = false;
  bool saving_inputs_ = false;
  bool saw_call_ = false;
  bool state_is_stale_ = true;
  bool follows_parameters_ = false;
  bool has_lazy_parameters_ = false;
  bool has_unfollowed_parameters_ = false;
  std::int64_t forwards_ = 0;
};

}  // namespace tensortap::detail
