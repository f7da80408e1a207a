#pragma once

// How the recorder reads the user's program: its models, optimizers and tensor subclasses.
//
// Note [No user code under the lock]
// Reading a Python model may run Python code, and Python runs signal handlers in the middle of any
// code. A handler may raise, as `sys.exit` does, or may call the hook. So the recorder never reads
// the program while it holds its lock. A method of Recording first asks a ProgramView for what it
// needs. If something is missing, the method returns before it has changed anything. The Recorder
// then releases the lock, fills in the view, and calls the method again.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tensortap/recorder/run_sink.h"
#include "tensortap/torch/keyed_tensor.h"
#include "tensortap/torch/tensors.h"

namespace tensortap::detail {

/// A frontend's access to one model. Any thread may call it.
class ModelSource {
 public:
  /// `layer` is an index into ModelSpec::layers, and `kind` is parameter or buffer.
  using StateVisitor = std::function<void(std::size_t layer, TensorKind kind, std::string_view key,
                                          const at::Tensor& tensor)>;

  virtual ~ModelSource() = default;

  virtual bool is_training() = 0;
  /// The training flag of each of ModelSpec::layers. It is empty if those are not known.
  virtual std::vector<bool> training_flags() { return {}; }
  /// Visits each module's own parameters and buffers as they are now, and none once the model has
  /// been destroyed. It may leave the buffers out if they are not needed.
  virtual void visit_state(const StateVisitor& visit, bool needs_buffers) = 0;
  /// Asked when the root is called while an earlier call of it has not ended: is that earlier call
  /// really still running? A frontend that reports every call that throws need not override it.
  virtual bool is_reentered() { return true; }
  /// Asked at the end of a backward pass: may a collective still be writing to the `.grad` fields?
  virtual bool is_reducing_gradients() { return false; }
};

/// The learning rate of a parameter group. It is a tensor only if that is on a device.
struct LearningRate {
  double value = 0;
  at::Tensor on_device{};
};

/// A frontend's access to one optimizer and its loss scaler. Any thread may call it.
class OptimizerSource {
 public:
  /// `key` is empty for a parameter itself, which comes just before the tensors of its state.
  using Visitor = std::function<void(std::string_view key, const at::Tensor& tensor)>;

  virtual ~OptimizerSource() = default;

  virtual void visit(const Visitor& /*visit*/) {}
  /// One for each parameter group, or none if the groups have no learning rates.
  virtual std::vector<LearningRate> learning_rates() { return {}; }
  /// The answer must not change, and must need no code of the user's.
  virtual bool has_scaler() const { return false; }
  /// The scaler's present factor. It is undefined if the scaler is disabled or not yet in use.
  virtual at::Tensor loss_scale() { return {}; }
  /// If the scaler has finished an iteration since the last call, with or without an update, it
  /// returns whether the scaler is known to have been given this optimizer.
  virtual std::optional<bool> take_scaler_update() { return std::nullopt; }
};

/// The ordinary tensor within a subclass such as DTensor: this rank's part of it.
struct Shard {
  at::Tensor local;
  ShardPlace place;
  bool is_in_flight = false;  ///< A collective on a device is still writing `local`.
  /// The row-major index of its first element in the whole tensor, or -1 if that is not known.
  std::int64_t first_index = 0;
};

/// A frontend's access to tensor subclasses. It returns nothing for a class that it does not know.
using ShardFinder = std::function<std::optional<Shard>(const at::Tensor&)>;

/// All that is registered. Registering makes a changed copy, so that a view can go on using the
/// earlier one without the lock.
struct Program {
  struct Model {
    std::shared_ptr<ModelSource> source;
    std::vector<Layer*> layers;  ///< The root comes first.
  };

  ModelSource& source_of(const Layer& root) const;

  std::vector<Model> models;
  /// The model whose calls end steps and whose training flag gives the mode, if there is one.
  const Layer* first_root = nullptr;
  std::vector<std::shared_ptr<OptimizerSource>> optimizers;
  bool has_scaler = false;
  ShardFinder find_shard;
  /// Returns the scalar on which the running `backward` was called, or else an undefined tensor.
  std::function<at::Tensor()> find_backward_loss;
};

/// What one call of the recorder has read of the program. See Note [No user code under the lock].
/// It keeps the tensors alive, so it must not outlive that call.
class ProgramView {
 public:
  /// Each of these names the fields below that it fills. They can be combined with `|`.
  enum Part : std::uint16_t {
    training = 1U << 0U,    ///< `is_training`
    scalers = 1U << 1U,     ///< `loss_scale` and `scaler_updates`
    parameters = 1U << 2U,  ///< `state`, and the shards of the parameters and their gradients
    buffers = 1U << 3U,     ///< The same with the buffers. Ask for `parameters` too.
    reducing = 1U << 4U,    ///< `is_reducing_gradients`
    reentry = 1U << 5U,     ///< `is_reentered`, of the root `about_root`
    optimizer = 1U << 6U,   ///< `optimizer_state`, of the optimizer `about_optimizer`
    rates = 1U << 7U,       ///< `learning_rates`, of the optimizers `about_rates`
    loss = 1U << 8U,        ///< `backward_loss`
    flags = 1U << 9U,       ///< `training_flags`
  };

  struct StateTensor {
    Layer* layer;
    TensorKind kind;
    std::string key;
    at::Tensor tensor;
  };

  /// Returns whether these parts have been read. If not, the next `read_missing` reads them.
  bool ask(unsigned parts, const std::shared_ptr<const Program>& program);
  /// The same for the shard of a tensor. An ordinary tensor needs none.
  bool ask(const at::Tensor& tensor, const std::shared_ptr<const Program>& program);
  bool has(unsigned parts) const { return (parts & ~read_) == 0; }
  /// Has a part read anew at the next `ask`.
  void forget(Part part) { read_ &= ~unsigned{part}; }

  bool is_incomplete() const { return missing_ != 0 || !missing_shards_.empty(); }
  /// Call it without the lock.
  void read_missing();

  /// Returns null for an ordinary tensor, and for a subclass that the frontend does not know.
  const Shard* shard_of(const at::Tensor& tensor) const;

  const Layer* about_root = nullptr;
  std::size_t about_optimizer = 0;
  std::pair<std::size_t, std::size_t> about_rates;  ///< A range of optimizers.

  bool is_training = true;
  at::Tensor loss_scale;
  /// The optimizers whose scaler has ended an iteration, each with what `take_scaler_update` gave.
  std::vector<std::pair<std::size_t, bool>> scaler_updates;
  std::vector<StateTensor> state;
  bool is_reducing_gradients = false;
  bool is_reentered = false;
  KeyedTensors optimizer_state;  ///< As OptimizerSource::visit gives them.
  std::vector<std::vector<LearningRate>> learning_rates;
  at::Tensor backward_loss;
  std::vector<std::vector<bool>> training_flags;  ///< For each model.

 private:
  void read_state(bool with_buffers);
  void read_shard(const at::Tensor& tensor);

  std::shared_ptr<const Program> program_;
  unsigned read_ = 0;
  unsigned missing_ = 0;
  std::vector<at::Tensor> missing_shards_;
  // It also holds the tensor, so that no other can get the same address.
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, std::optional<Shard>>> shards_;
};

}  // namespace tensortap::detail
