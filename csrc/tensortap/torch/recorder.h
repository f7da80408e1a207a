#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensortap/recorder/setup.h"
#include "tensortap/torch/module_calls.h"
#include "tensortap/torch/program.h"

namespace tensortap::detail {

class RecorderLock;

/// How a frontend differs from the others.
struct Frontend {
  ParameterGradient saved_gradient = ParameterGradient::accumulated;
  /// In a step without any module call, read the parameters and gradients as `step()` finds them.
  bool reads_state_at_step_end = false;
  /// The frontend cannot report the replays of CUDA graphs, so `step()` looks for their results.
  bool looks_for_replays = false;

  // These three are called without the lock.
  ShardFinder find_shard;
  /// Called at the end of a backward pass if `Recorder::has_pending_messages`. It may throw.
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

/// The recorder behind both the Python and the C++ Hook. All methods are thread-safe.
///
/// A wrong argument throws at the call. Any other fault must not harm the training job, so it only
/// stops the recording with one warning, and `close` throws it.
class Recorder {
 public:
  Recorder(Setup setup, Frontend frontend);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  /// Closes the recording, without throwing.
  ~Recorder();

  /// Returns a layer for each spec, which lives as long as the recorder. A module that was
  /// registered before gets the same layer again, and must be hooked only once.
  std::vector<Layer*> register_model(const ModelSpec& model);
  /// Returns the optimizer's number.
  std::size_t register_optimizer(std::shared_ptr<OptimizerSource> source);

  // These four take no lock, and cost a few nanoseconds.
  CallNeeds needs_of(const Layer& layer, Phase phase) const;
  /// Whether the open step needs only the calls of roots and loss modules.
  bool is_idle() const;
  /// Whether only the light watch needs the other calls.
  bool only_watches_lightly() const;
  /// Whether a module call or an update has been seen in a CUDA graph that is being captured.
  bool is_capturing() const;

  /// Whether the present collections need Phase::before of every module.
  bool needs_every_before();
  /// Whether they, or the watch, need the calls of more modules than the roots and losses.
  bool needs_every_call();
  /// What the next forward pass needs: first in training mode, and second in eval mode.
  std::pair<GraphNeeds, GraphNeeds> graph_needs();

  /// Reports a module call. The inputs come with Phase::before, or with Phase::after for a module
  /// that leaves the former out. The recorder follows the tensors' gradients by itself.
  void on_call(Layer& layer, Phase phase, const CallTensors& tensors);
  /// Reports that an optimizer's `step` begins or has returned.
  void on_optimizer(std::size_t optimizer, Phase phase);
  /// Reports that the forward pass uses `whole` in place of the sharded `parameter`, as in FSDP.
  void on_gathered(const at::Tensor& parameter, const at::Tensor& whole);
  /// Reports that a capture is over. Returns the graph's number, unless we cannot follow its
  /// replays.
  std::optional<std::uint64_t> end_capture();
  /// Reports that a replay of that graph has just been queued on the current stream.
  void on_replay(std::uint64_t graph);

  // These two are for frameworks other than torch.
  /// Ends the open step, begins the next, and reads the parameters.
  void begin_iteration();
  /// Reports the gradient of the layer's parameter `key`.
  void on_gradient(Layer& layer, const std::string& key, const at::Tensor& gradient);

  void set_mode(Mode mode);
  void step();
  /// Like `step`, but only if the open step is one of EVAL or PREDICT.
  void end_evaluation();

  void save_tensor(const std::string& name, const at::Tensor& value,
                   std::span<const std::string> collections);
  void save_scalar(const std::string& name, const at::Tensor& value);
  /// Saves the value like a layer's output: only if a collection that is due selects its name, and
  /// with that collection's reductions.
  void save_if_selected(const std::string& name, const at::Tensor& value);

  /// Returns a collection's settings, and creates the collection if it is new.
  Collection get_collection(const std::string& name);
  /// Changes a collection's settings. `enable` also turns a built-in collection on.
  void set_collection(const Collection& collection, bool enable);

  /// Returns true once every ended step is in the files, or false if the recording has stopped.
  bool flush();
  /// It may be called twice.
  void close();

  /// Whether there are warnings or an alarm. The frontend asks after each call and passes them on,
  /// since the recorder cannot run the user's handlers under its lock.
  bool has_pending_messages() const;
  std::vector<std::string> take_warnings();
  /// Returns the watch's finding once. The frontend then acts on `Options::on_nonfinite`.
  std::optional<Finding> take_alarm();

 private:
  std::shared_ptr<RecorderLock> lock_;
};

}  // namespace tensortap::detail
