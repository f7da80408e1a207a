#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "tensortap/torch/inner_ops.h"
#include "tensortap/torch/light_watch.h"
#include "tensortap/torch/long_step.h"
#include "tensortap/torch/loop_faults.h"
#include "tensortap/torch/optimizer_state.h"
#include "tensortap/torch/rounded_updates.h"
#include "tensortap/torch/snapshots.h"

namespace tensortap::detail {

/// How a frontend differs from the others.
struct Frontend {
  ParameterGradient saved_gradient = ParameterGradient::accumulated;
  /// In a step without any module call, read the parameters and gradients as `step()` finds them.
  bool reads_state_at_step_end = false;
  /// The run's files are created only by Recording::start_if_ready, or else by the first step.
  bool starts_late = false;
  /// The frontend cannot report the replays of CUDA graphs, so `step()` looks for their results.
  bool looks_for_replays = false;
  /// False for a framework other than torch, whose layers declare their activations instead.
  bool runs_torch_ops = true;

  // These four are called without the lock.
  ShardFinder find_shard;
  std::function<at::Tensor()> find_backward_loss;  ///< See Program.
  /// Called at the end of a backward pass if `has_pending_messages`. It may throw.
  std::function<void()> on_pending_messages;
  /// Asked about an exception from a source. If it is the program's own, as one from a signal
  /// handler is, it is passed on. Otherwise it stops the recording.
  std::function<bool(const std::exception&)> is_from_program;
};

/// Describes a model that is being registered.
struct ModelSpec {
  std::string name;  ///< It names the root and is a prefix of the paths. It may be empty.
  /// Every path to every module. Each parent comes before its children, so the root comes first.
  std::vector<LayerSpec> layers;
  std::shared_ptr<ModelSource> source;
  Parallelism parallelism;
  /// False if the frontend calls `begin_iteration`, so that the model's calls need not end steps.
  bool may_end_steps = true;
};

/// What the recorder needs of a module call at present.
struct alignas(4) CallNeeds {
  bool call = false;  ///< If not, the frontend may skip `on_call`.
  bool inputs = false;
  bool outputs = false;
  /// Nothing of the call is saved, so tensors deep within containers may be left out.
  bool is_shallow = false;
};

/// Whether a compiled graph must report the calls within it. If not, it must be the same graph as
/// without a recorder, and only its roots and losses are reported, after it has run.
struct GraphNeeds {
  bool of_first_root = true;
  bool of_other_roots = true;
};

/// The state behind a Recorder's lock. It tells the step tracker of each event of the training
/// loop, and then hands the event's tensors to the part that observes them.
///
/// A method that records may return early and ask to be called again. See Note [No user code under
/// the lock].
class Recording final : private StepTracker::Listener {
 public:
  Recording(Setup setup, const Frontend& frontend, const std::weak_ptr<BackwardListener>& listener,
            const std::weak_ptr<OpListener>& op_listener,
            const std::shared_ptr<Warnings>& warnings);

  /// Call it each time that the lock has been taken, before any method that records.
  void use(ProgramView& view);
  /// Call it after each such method. It does the work that had to wait for the model's parameters.
  void catch_up();

  /// What a method throws before the first step is about the user's options.
  bool has_started() const { return started_; }
  RunSink& run() { return run_; }

  // These need no lock.

  const Setup& setup() const { return setup_; }
  bool has_alarm() const { return incidents_.has_alarm(); }
  bool has_log_call() const { return incidents_.has_log_call(); }
  /// Whether the frontend should now call `describe_arguments` for this layer.
  bool awaits_arguments(const Layer& layer) const { return kept_calls_.awaits_arguments(layer); }
  /// Whether a module call or an update has been seen in a CUDA graph that is being captured.
  bool is_capturing() const { return capturing_.load(std::memory_order_relaxed) != nullptr; }
  /// What the open step needs of the modules that are neither roots nor losses.
  CallNeeds needs_of_layers() const { return needs_.load(std::memory_order_relaxed); }
  CallNeeds needs_of(const Layer& layer, Phase phase) const;
  /// Whether the call of any layer may begin a step, so that no hook may be suspended.
  bool needs_direct_calls() const { return needs_direct_calls_.load(std::memory_order_relaxed); }

  // These are for Recorder::configure.

  /// Creates the run's files, unless `include_collections` names one that is yet to be added.
  void start_if_ready();
  /// Hold this while registering, so that no source is destroyed under the lock.
  std::shared_ptr<const Program> program() const { return program_; }
  /// `state` lists the model's parameters and buffers.
  std::vector<Layer*> add_model(const ModelSpec& spec, std::span<const Catalog::StateKey> state);
  /// Returns the optimizer's number, which may be that of one that the program has dropped.
  std::size_t add_optimizer(const std::shared_ptr<OptimizerSource>& source,
                            std::optional<std::size_t> in_place_of);
  Collection get_collection(const std::string& name) { return selection_.get(name); }
  /// `enable` also turns a built-in collection on.
  void set_collection(const Collection& settings, bool enable) { selection_.set(settings, enable); }
  /// Whether the collections need Phase::before of every module, since a module may change its
  /// input or its buffers in place.
  bool needs_every_before() const;
  /// Whether they, or the watch, need the calls of more modules than the roots and losses.
  bool needs_every_call() const;
  /// Whether they need Phase::before of each module whose own code runs attention or a ReLU.
  bool needs_ops() const {
    return selection_.may_save(TensorKind::attention) ||
           selection_.may_save(TensorKind::activation);
  }

  // These are for Recorder::report.

  /// Gives the parameters and buffers their names now, before the user can save a value under one.
  void claim_names();
  /// The program has dropped this model.
  void release_model(const Layer& root);
  /// The program has dropped this optimizer, or has replaced it by another.
  void stop_awaiting(std::size_t optimizer) { steps_.stop_awaiting(optimizer); }
  void await_new_optimizers() { steps_.await_new_optimizers(); }
  /// Finds out what the next forward pass needs, in training mode and in eval mode.
  void find_graph_needs(GraphNeeds& in_training, GraphNeeds& in_eval);
  /// The inputs come with Phase::before, or with Phase::after for a module that leaves the former
  /// out. The recorder follows the tensors' gradients by itself.
  void on_call(Layer& layer, Phase phase, const CallTensors& tensors);
  void on_op(const SeenOp& op) {
    if (!is_capturing()) ops_.on_op(op);
  }
  /// For a snapshot: the JSON that describes all arguments of a call that has just been reported.
  void describe_arguments(const Layer& layer, const std::string& arguments) {
    kept_calls_.describe_arguments(layer, arguments);
  }
  /// An optimizer's `step` begins or has returned.
  void on_optimizer(std::size_t optimizer, Phase phase, bool has_closure);
  /// The forward pass uses `whole` in place of the sharded `parameter`, as in FSDP.
  void on_gathered(const at::Tensor& parameter, const at::Tensor& whole);
  void on_gradient(const AwaitedGradient& awaited, const at::Tensor& gradient);
  void on_backward_end(int pass);
  /// A capture is over. It sets `graph` to the graph's number, unless we cannot follow its replays.
  void end_capture(std::optional<std::uint64_t>& graph);
  /// A replay of that graph has just been queued on the current stream.
  void on_replay(std::uint64_t graph);
  /// For a framework other than torch: ends the open step, begins the next, and reads the
  /// parameters.
  void begin_iteration();
  /// For a framework other than torch: the gradient of the layer's parameter `key`.
  void on_given_gradient(Layer& layer, const std::string& key, const at::Tensor& gradient);
  /// Call it when there is an alarm, before the frontend takes that.
  void write_alarm();
  /// Call it before a flush, since the vitals of the ended steps may still be on a device.
  void await_vitals();

  // These are for Recorder::command.

  void set_mode(Mode mode);
  void step();
  /// Ends TRAIN steps until the next one has this number. If the steps in between were to be saved,
  /// that one is saved in their place. It ends the open step first if that is a TRAIN step.
  void advance_to(std::int64_t number);
  /// Like `step`, but only if the open step is one of EVAL or PREDICT.
  void end_evaluation();
  void save(TensorKind kind, const std::string& name, const at::Tensor& value,
            std::span<const std::string> collections);
  /// Saves the value like a layer's output: only if a collection that is due selects its name, and
  /// with that collection's reductions.
  void save_if_selected(const std::string& name, const at::Tensor& value);
  /// Saves the value in the collection "default", with its schedule and its reductions.
  void observe(const std::string& name, const at::Tensor& value);
  /// Makes an incident of the open step, or else of the last one.
  void report_incident(const std::string& message);

  /// Report it just before an update, once `on_optimizer` and any closure have run.
  void decide_on_update(std::size_t optimizer);
  /// Returns that decision. It throws if updates cannot be skipped in this program.
  bool must_skip_update() const;
  std::optional<Finding> take_alarm() { return incidents_.take_alarm(); }
  std::optional<LogCall> take_log_call() { return incidents_.take_log_call(); }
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

  // Each of these returns whether the view has what is needed, and otherwise asks for it.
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
  std::optional<DirectCall> as_direct_call(const Layer& layer, Phase phase) const;
  void before_update(std::size_t optimizer, bool reads_state, bool has_closure);
  void after_update(std::size_t optimizer, bool saves);
  bool mark_used_gradients();
  bool marks_parameters(std::size_t optimizer) const;
  bool samples_update() const;
  void note_update(std::size_t optimizer);
  void on_backward_start(const Layer& root);
  void await_backward_end();
  Trace* light_trace();
  Event gradient_flags();
  void read_gradients_lightly();
  bool has_unread_gradients() const;
  void need_learning_rates(std::size_t first, std::size_t end);
  void take_learning_rates();
  bool needs_backward_loss();
  void note_batch_size(const Layer& layer, const CallTensors& tensors);
  bool has_nonfinite_gradient();
  void check_watch(bool before_update);
  void wait_for_watch();
  void diagnose_harm();
  bool handle_incidents();
  bool announce_incidents();
  void write_open_step_if(bool is_needed);
  GraphNeeds graph_needs(Mode mode);
  bool notice_capture(const std::optional<c10::Device>& device);
  void add_results_of(const CapturedGraph& graph);

  const Setup setup_;
  const bool reads_state_at_step_end_;
  const bool looks_for_replays_;
  std::weak_ptr<BackwardListener> listener_;
  Warnings& warnings_;
  std::shared_ptr<const Program> program_;
  ProgramView* view_ = nullptr;

  Selection selection_;
  Catalog catalog_;
  RunSink run_;
  Incidents incidents_;
  VitalsSink vitals_;
  Watch watch_;
  StepTracker steps_;
  Omissions omissions_;
  Observer observer_;
  Gradients gradients_;
  ModuleCalls calls_;
  ModelState model_;
  OptimizerState optimizers_;
  LightWatch light_;
  LongStep long_step_;
  KeptCalls kept_calls_;
  Snapshots snapshots_;
  InnerOps ops_;
  LoopFaults loop_faults_;
  RoundedUpdates rounded_updates_;

  bool started_ = false;
  // With no step open, a call begins one that may need everything.
  static constexpr CallNeeds needs_everything{true, true, true};
  std::atomic<CallNeeds> needs_ = needs_everything;
  std::atomic<bool> needs_direct_calls_ = false;
  std::int64_t first_step_after_update_ = 0;  // A global step.
  int calls_of_other_roots_ = 0;              // Since the last backward pass.
  // The optimizers that have stepped in the open step, and whose gradients are not yet marked.
  std::vector<std::size_t> unmarked_updates_;
  bool has_marked_gradients_ = false;
  std::set<std::size_t> marked_optimizers_;  // Their parameters are marked as optimized.
  bool has_inputs_on_accelerator_ = false;
  std::optional<Step> last_step_;  // It may have ended.
  bool skips_update_ = false;
  bool saw_call_ = false;
  bool saw_backward_ = false;
  std::set<int> backward_passes_;  // Those whose end we wait for.
  std::map<std::uint64_t, CapturedGraph> graphs_;
  std::atomic<CapturedGraph*> capturing_ = nullptr;

  // The work for `catch_up`.
  enum class StateRead : std::uint8_t { none, during_call, at_end_of_call };
  StateRead state_read_ = StateRead::none;
  bool releases_parameters_ = false;
  bool awaits_verdict_ = false;  // An update comes next.
  bool has_ended_backward_ = false;
  std::vector<std::size_t> optimizers_to_copy_;
};

}  // namespace tensortap::detail
