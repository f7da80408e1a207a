#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "tensortap/torch/light_watch.h"
#include "tensortap/torch/optimizer_state.h"
#include "tensortap/torch/recorder.h"

namespace tensortap::detail {

/// The state behind a Recorder's lock. It tells the step tracker of each event of the training
/// loop, and then hands the event's tensors to the part that observes them. The methods are those
/// of Recorder. Any of them may return early and ask to be called again: see Note [No user code
/// under the lock].
class Recording final : private StepTracker::Listener {
 public:
  Recording(Setup setup, const Frontend& frontend, const std::weak_ptr<BackwardListener>& listener,
            const std::shared_ptr<Warnings>& warnings);

  /// Call it each time that the lock has been taken, before any method that records.
  void use(Snapshot& snapshot);
  /// Call it after each such method. It does the work that had to wait for the model's parameters.
  void catch_up();

  /// What a method throws before the first step is about the user's options.
  bool has_started() const { return started_; }
  Selection& selection() { return selection_; }
  RunSink& run() { return run_; }

  // These five need no lock.
  const Setup& setup() const { return setup_; }
  bool has_alarm() const { return watch_.has_alarm(); }
  bool is_capturing() const { return capturing_.load(std::memory_order_relaxed) != nullptr; }
  CallNeeds needs_of_layers() const { return needs_.load(std::memory_order_relaxed); }
  CallNeeds needs_of(const Layer& layer, Phase phase) const;

  /// The caller should hold this while it registers, so that no source is destroyed under the lock.
  std::shared_ptr<const Program> program() const { return program_; }
  /// `state` lists the model's parameters and buffers.
  std::vector<Layer*> add_model(const ModelSpec& spec, std::span<const Catalog::StateKey> state);
  /// Gives the parameters and buffers their names now, before the user can save a value under one.
  void claim_names() { need_state(/*with_buffers=*/true); }
  std::size_t add_optimizer(std::shared_ptr<OptimizerSource> source);

  std::pair<GraphNeeds, GraphNeeds> graph_needs();
  void on_call(Layer& layer, Phase phase, const CallTensors& tensors);
  void on_optimizer(std::size_t optimizer, Phase phase);
  void on_gathered(const at::Tensor& parameter, const at::Tensor& whole);
  std::optional<std::uint64_t> end_capture();
  void on_replay(std::uint64_t graph);
  void begin_iteration();
  void on_gradient(Layer& layer, const std::string& key, const at::Tensor& gradient);
  void on_gradient(const AwaitedGradient& awaited, const at::Tensor& gradient);
  void on_backward_end(int pass);

  void set_mode(Mode mode);
  void step();
  void end_evaluation();
  void save(TensorKind kind, const std::string& name, const at::Tensor& value,
            std::span<const std::string> collections);
  void save_if_selected(const std::string& name, const at::Tensor& value);
  /// Call it when there is an alarm, before the frontend takes that.
  void end_step_if_raising();
  std::optional<Finding> take_alarm() { return watch_.take_alarm(); }
  /// Ends the last step. Returns false if it must be called again.
  bool finish();

 private:
  // What the light watch saw while a CUDA graph was captured. Each replay adds it to its step.
  struct CapturedGraph {
    std::uint64_t number;
    c10::Device device;
    Trace trace;
    std::optional<Mode> forward;  // The mode of the first model's call, if the graph has one.
    std::vector<std::size_t> optimizers;
  };

  // Each of these returns whether the snapshot has what is needed, and otherwise asks for it.
  bool need(unsigned parts);
  bool need(const CallTensors& tensors);
  bool need_state(bool with_buffers = false);
  bool need_optimizer(std::size_t optimizer);
  bool need_to_begin_step();
  bool need_to_end_step();
  bool need_loss_scale();
  bool need_for_call(const Layer& layer, Phase phase, const CallTensors& tensors);

  void start();
  void on_step_begin(const Step& step, bool mode_changed) override;
  void on_step_end(const Step& step) override;
  void on_recomputed_call(const Layer& layer, const CallTensors& tensors);
  void begin_forward(Layer& layer, bool enters_root, const CallTensors& tensors);
  void watch_call_lightly(Layer& layer, Phase phase, const CallTensors& tensors);
  void observe_state_without_calls();
  void await_backward_end();
  Trace* light_trace();
  Event gradient_flags();
  void read_gradients_lightly();
  bool has_unread_gradients() const;
  void check_watch(bool before_update);
  void diagnose_harm();
  GraphNeeds graph_needs(Mode mode);
  bool notice_capture(const std::optional<c10::Device>& device);
  void add_results_of(const CapturedGraph& graph);

  const Setup setup_;
  const bool reads_state_at_step_end_;
  const bool looks_for_replays_;
  std::weak_ptr<BackwardListener> listener_;
  Warnings& warnings_;
  std::shared_ptr<const Program> program_;
  Snapshot* snapshot_ = nullptr;

  Selection selection_;
  Catalog catalog_;
  RunSink run_;
  Watch watch_;
  StepTracker steps_;
  Omissions omissions_;
  Observer observer_;
  Gradients gradients_;
  ModuleCalls calls_;
  ModelState model_;
  OptimizerState optimizers_;
  LightWatch light_;

  bool started_ = false;
  // With no step open, a call begins one that may need everything.
  static constexpr CallNeeds needs_everything{true, true, true};
  std::atomic<CallNeeds> needs_ = needs_everything;
  bool has_inputs_on_accelerator_ = false;
  bool saw_call_ = false;
  bool saw_backward_ = false;
  std::set<int> backward_passes_;  // Those whose end we wait for.
  std::map<std::uint64_t, CapturedGraph> graphs_;
  std::atomic<CapturedGraph*> capturing_ = nullptr;

  // The work for `catch_up`.
  enum class StateRead : std::uint8_t { none, during_call, at_end_of_call };
  StateRead state_read_ = StateRead::none;
  bool releases_parameters_ = false;
  std::vector<std::size_t> optimizers_to_copy_;
};

}  // namespace tensortap::detail
