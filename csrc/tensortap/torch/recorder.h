#pragma once

// The one engine behind the Python and the C++ Hook. All methods are thread-safe. A wrong argument
// throws at the call; any other fault stops the recording with one warning, and `close` throws it.

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tensortap/base/options.h"
#include "tensortap/recorder/scheme.h"
#include "tensortap/torch/keyed_tensor.h"
#include "tensortap/torch/sources.h"

namespace tensortap::detail {

class Disk;
class Gate;

struct RecorderSetup {
  std::filesystem::path out_dir;
  Options options;
  /// By default from the variables RANK and WORLD_SIZE, else 0 of 1.
  std::optional<std::int64_t> rank;
  std::optional<std::int64_t> world_size;
  Scheme scheme;
  /// In a step that saw no module call, read parameters and gradients as `step()` finds them.
  bool reads_state_at_step_end = false;
  /// Nothing tells of a CUDA graph's replay, so `step()` looks whether each graph has run.
  bool looks_for_replays = false;
  /// How long a call waits for a disk or a device that makes no progress.
  std::chrono::milliseconds patience = std::chrono::seconds(60);
  /// Completes "If they do run, ..." in the warning about modules that were never seen.
  std::string remedy_for_unseen;
  /// Polled while a call waits for the disk. True ends the wait.
  std::function<bool()> interrupted;
  /// Called with no lock held at the end of a backward pass, if `has_news`. It may throw.
  std::function<void()> on_news;
  ShardFinder find_shard;
  std::shared_ptr<Disk> disk;  ///< By default the real one.
};

enum class Phase : std::uint8_t {
  before,   ///< Optional for a module without children, unless `needs_every_before`.
  after,    ///< The call returned.
  aborted,  ///< The call threw.
};

/// What the recorder wants of a call at present.
struct Interest {
  bool call = false;  ///< If not, `on_call` may be skipped.
  bool inputs = false;
  bool outputs = false;
  /// Tensors deep within containers may be left out, since nothing of the call is saved.
  bool is_shallow = false;
};

/// Whether a compiled graph must report the calls within it. If not, it must be the same graph as
/// without a recorder, and only its roots and losses are reported, after it has run.
struct GraphNeeds {
  bool of_first_root = true;
  bool of_other_roots = true;
};

class Recorder {
 public:
  explicit Recorder(RecorderSetup setup);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  /// Closes, without throwing.
  ~Recorder();

  /// Gives one layer for each spec, valid as long as the recorder. A module that was registered
  /// before gets the same layer again, and must be hooked only once.
  std::vector<Layer*> register_model(const ModelSpec& model);
  /// Gives its number.
  std::size_t register_optimizer(std::shared_ptr<OptimizerSource> source);

  /// Takes no lock, and costs a few nanoseconds.
  Interest interest(const Layer& layer, Phase phase) const;
  /// Whether the open step needs only the calls of roots and loss modules. Takes no lock.
  bool is_idle() const;
  /// Whether nothing but the light watch wants the other calls. Takes no lock.
  bool only_watches_lightly() const;
  /// Whether the collections, as they now are, need `before` of every module.
  bool needs_every_before();
  /// Whether, as they now are, they or the watch need the calls of more than roots and losses.
  bool needs_every_call();
  /// For the next forward, if the first root's training flag is then `training`.
  GraphNeeds graph_needs(bool training);
  /// Every module call enters here. `inputs` come with `before`; they come with `after` only for a
  /// module that is given no `before`. The recorder follows the tensors' gradients itself.
  void on_call(Layer& layer, Phase phase, std::span<const KeyedTensor> inputs,
               std::span<const KeyedTensor> outputs, bool in_graph = false);
  /// Whether a module call or an update has been seen in a CUDA graph that is being captured.
  bool is_capturing() const;
  /// Says that this capture is over. Gives the graph's number, unless its replays cannot be
  /// followed.
  std::optional<std::uint64_t> end_capture();
  /// Says that a replay of that graph has just been queued on the current stream.
  void on_replay(std::uint64_t graph);
  /// `before` and `after` an optimizer's step.
  void on_optimizer(std::size_t optimizer, Phase phase);
  /// Says that the forward uses `whole` in place of the sharded `parameter`, as FSDP does.
  void on_gathered(const at::Tensor& parameter, const at::Tensor& whole);
  /// For a framework other than torch, which hands over a parameter's gradient itself.
  void on_gradient(const at::Tensor& parameter, const at::Tensor& gradient);

  void set_mode(Mode mode);
  void step();
  /// Ends the open step only if it is one of EVAL or PREDICT.
  void end_evaluation();
  void save_tensor(const std::string& name, const at::Tensor& value,
                   std::span<const std::string> collections);
  void save_scalar(const std::string& name, const at::Tensor& value);
  /// Saves the value only if, and as, a collection that is due selects its name.
  void offer(const std::string& name, const at::Tensor& value);
  /// Creates it if it is new.
  Collection get_collection(const std::string& name);
  /// Changes its settings. `enable` also turns a built-in collection on.
  void set_collection(const Collection& collection, bool enable);

  bool flush();
  /// May be called twice.
  void close();

  /// The face asks after each call, and passes on what there is.
  bool has_news() const;
  std::vector<std::string> take_warnings();
  /// The watch's alarm, once. The face acts on `Options::on_nonfinite` and `nonfinite_callback`.
  std::optional<Finding> take_alarm();

 private:
  std::shared_ptr<Gate> gate_;
};

}  // namespace tensortap::detail
