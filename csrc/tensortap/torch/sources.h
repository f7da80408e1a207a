#pragma once

// What a face, Python or C++, tells the recorder about models and optimizers.
// The recorder calls these under its lock, so they must not call it back.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensortap/recorder/catalog.h"

namespace tensortap::detail {

class ModelSource {
 public:
  /// `spec` indexes ModelSpec::layers, and `kind` is parameter or buffer.
  using StateVisitor = std::function<void(std::size_t spec, TensorKind kind, std::string_view key,
                                          const at::Tensor& tensor)>;

  virtual ~ModelSource() = default;
  virtual bool is_training() = 0;
  /// Visits each module's own parameters and buffers as they are now; none once the model is gone.
  virtual void visit_state(const StateVisitor& visit) = 0;
  /// The same, but it may leave the buffers out to save time.
  virtual void visit_parameters(const StateVisitor& visit) { visit_state(visit); }
  /// Asked as a call of the root begins while an earlier one seems to go on: is that one really
  /// still running? A face that reports every aborted call need not override it.
  virtual bool is_reentered() { return true; }
};

/// How a model is split across ranks, beyond their batches.
struct Parallelism {
  bool splits_layers = false;    ///< Tensor parallelism.
  bool receives_inputs = false;  ///< A pipeline stage other than the first.
  bool sends_outputs = false;    ///< One other than the last.
};

struct ModelSpec {
  std::string name;  ///< Names the root and prefixes the paths. May be empty.
  /// Every path to every module, each parent before its children, so the root first.
  std::vector<LayerSpec> layers;
  std::shared_ptr<ModelSource> source;
  Parallelism parallelism;
  /// If set, it is asked as a backward pass ends: are the gradients still being reduced?
  std::function<bool()> is_reducing_gradients;
};

/// This rank's part of a distributed tensor.
struct Shard {
  at::Tensor local;
  std::optional<Placement> placement;  ///< None if the wrapper does not say.
  bool spans_all_ranks = false;
  bool is_addend = false;  ///< The tensor is the sum of the ranks' parts.
};

/// Asked about tensor subclasses. Gives nothing for one that is not distributed.
struct ShardFinder {
  /// It waits for a collective that is still writing the tensor.
  std::function<std::optional<Shard>(const at::Tensor&)> find;
  std::function<bool(const at::Tensor&)> is_in_flight;
};

class OptimizerSource {
 public:
  /// `key` is empty for the parameter itself, which comes before its state.
  using Visitor = std::function<void(std::string_view key, const at::Tensor& tensor)>;

  virtual ~OptimizerSource() = default;
  virtual void visit(const Visitor& visit) = 0;
  /// The scaler's present factor; undefined without a scaler.
  virtual at::Tensor loss_scale() { return {}; }
  /// Whether its scaler has finished an iteration, with or without an update, since the last call.
  virtual bool take_scaler_update() { return false; }
};

}  // namespace tensortap::detail
