#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "tensortap/recorder/omissions.h"
#include "tensortap/torch/autograd.h"
#include "tensortap/torch/observer.h"

namespace tensortap::detail {

/// Says which gradient an autograd hook delivers. The gradient may come after its step has ended.
struct AwaitedGradient {
  enum class Of : std::uint8_t {
    activation,
    parameter,
    gathered_parameter,  ///< The whole parameter that FSDP uses in place of a shard.
    light_watch,         ///< A tensor that tells of a backward pass, mainly for the light watch.
    snapshot,            ///< An output of a call that is kept for a snapshot.
    backward_start,      ///< An output of the model `root`, for LoopFaults.
  };

  Of of = Of::activation;
  TensorEntry* entry = nullptr;
  Step step;
  SaveSpec spec;
  /// For an activation, its event in the watch's trace or -1. For a parameter, its number.
  std::int32_t index = -1;
  const Layer* root = nullptr;
};

/// Receives what autograd's hooks report. It is called on autograd's threads, with no lock held.
class BackwardListener {
 public:
  virtual ~BackwardListener() = default;
  virtual void on_gradient(const AwaitedGradient& awaited, const at::Tensor& gradient) = 0;
  virtual void on_backward_end(int pass) = 0;
};

/// Returns a callback that hands a gradient to the listener, if that still exists.
GradientCallback report_to(std::weak_ptr<BackwardListener> listener, AwaitedGradient awaited);

/// Which gradient of a parameter is saved when a step has several backward passes.
enum class ParameterGradient : std::uint8_t { accumulated, of_last_pass };

/// Puts hooks on activations and parameters, and observes the gradients that they deliver.
class Gradients {
 public:
  Gradients(Catalog& catalog, Observer& observer, Omissions& omissions,
            std::weak_ptr<BackwardListener> listener, ParameterGradient saved)
      : catalog_(catalog),
        observer_(observer),
        omissions_(omissions),
        listener_(std::move(listener)),
        saves_last_pass_(saved == ParameterGradient::of_last_pass) {}

  /// `entry` is that of a layer's input or output, and `event` is what Observer::observe returned.
  void follow_activation(TensorEntry& entry, const KeyedTensor& keyed, std::int32_t event);
  /// Call it for the tensors of a module call that a checkpoint repeats during backward.
  void follow_recomputed(const Layer& layer, TensorKind kind, const KeyedTensor& keyed);
  void follow_parameter(TensorEntry& entry, const at::Tensor& parameter);
  /// `whole` stands in for the sharded parameter `entry`, and gets this rank's own gradient.
  void follow_gathered(TensorEntry& entry, const at::Tensor& whole);
  /// The hooks on parameters outlast their step, since making them anew would be our largest cost.
  /// This removes those that `follow_parameter` has not asked for again since the step ended.
  void release_parameters();
  /// Lets go of the parameters of a model that the program has dropped.
  void release_model(const Layer& root);
  /// Call it at the end of a forward pass. A hook on an activation that is a leaf, as a frozen
  /// embedding's output is under checkpointing, keeps that alive until a graph has taken it over.
  void release_activations() { activation_hooks_.release_those_in_graphs(); }
  /// Has each `.grad` read after each backward pass, even if this rank did not seem to change it.
  void read_all_after_backward() { reads_all_ = true; }
  /// Whether the methods below need the shards of the parameters' gradients.
  bool follows_subclasses() const { return follows_subclasses_; }

  /// Observes a gradient that a hook has delivered. `open` is the open step, if there is one.
  void on_gradient(const AwaitedGradient& awaited, const at::Tensor& gradient,
                   const std::optional<Step>& open);
  /// Observes a gradient of the parameter `entry` that did not come through autograd.
  void observe_given(TensorEntry& entry, const at::Tensor& gradient);
  /// Reads the parameters' `.grad`, unless a collective is still writing them.
  void end_backward(bool is_reducing);
  /// Whether the last pass ended too early for its gradients to be read.
  bool awaits_reduction() const { return was_reducing_; }
  /// Has the backward pass through these outputs reported, even if no other hook runs in it.
  void await_backward(std::span<const KeyedTensor> outputs, const AwaitedGradient& awaited);
  /// Reads each `.grad` that was set outside the backward passes that our hooks saw. Returns
  /// whether there was one.
  bool before_update();
  void end_step();

 private:
  struct Parameter {
    TensorEntry* entry;       // That of its gradient.
    c10::TensorImpl* tensor;  // `parameter_hooks_` keeps it alive. It is null once released.
    // The address and the version that `.grad` had when we last looked.
    std::pair<const void*, std::int64_t> seen;
    bool is_due = false;
    bool hook_has_run = false;  // In the current backward pass.
    std::uint64_t order = 0;    // It is 0 until the step's first gradient comes.
    std::int32_t reserved_event = -1;
  };

  // A reentrant checkpoint runs its first forward pass without a graph, so the hook must wait for
  // the second pass. So must that of a compiled graph within a non-reentrant checkpoint, since the
  // checkpoint drops the graph's proxy tensors.
  struct Deferred {
    TensorKind kind;
    std::string key;
    std::uint64_t node_number;
    AwaitedGradient awaited;
    bool is_compiled = false;
  };

  void attach(const at::Tensor& tensor, AwaitedGradient awaited);
  void on_parameter_gradient(Parameter& parameter, const at::Tensor& of_this_pass);
  Observation observation_of(Parameter& parameter, bool reduced);

  Catalog& catalog_;
  Observer& observer_;
  Omissions& omissions_;
  std::weak_ptr<BackwardListener> listener_;
  bool saves_last_pass_;
  bool reads_all_ = false;

  LeafHooks activation_hooks_;
  LeafHooks gathered_hooks_;
  LeafHooks parameter_hooks_;
  std::vector<Parameter> parameters_;
  std::size_t followed_ = 0;  // How many of `parameters_` belong to the open step.
  bool follows_subclasses_ = false;
  bool was_reducing_ = false;
  std::unordered_map<const Layer*, std::vector<Deferred>> deferred_;
  std::unordered_set<const TensorEntry*> gathered_;
};

}  // namespace tensortap::detail
