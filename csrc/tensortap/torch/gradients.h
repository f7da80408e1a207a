#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "tensortap/torch/autograd.h"
#include "tensortap/torch/measure_group.h"
#include "tensortap/torch/omissions.h"
#include "tensortap/torch/optimizers.h"
#include "tensortap/torch/watch.h"

namespace tensortap::detail {

class Gate;

/// A gradient that is waited for. It may come after its step has ended.
struct Tap {
  Slot* slot = nullptr;
  Step step;
  Demand demand;
  std::int32_t event = -1;  ///< Of its tensor in the watch's trace, if the watch wants it.
};

/// Follows the gradients of activations and parameters through backward passes.
class Gradients {
 public:
  Gradients(std::weak_ptr<Gate> gate, const Scheme& scheme, Catalog& catalog, Models& models,
            Journal& journal, Optimizers& optimizers, Watch& watch, Omissions& omissions)
      : gate_(std::move(gate)),
        keeps_last_share_(scheme.gradient_is_last_share),
        catalog_(catalog),
        models_(models),
        journal_(journal),
        optimizers_(optimizers),
        watch_(watch),
        omissions_(omissions) {}

  void begin_step(const Step& step) { step_ = step; }
  /// Gives the parameters' gradients to the journal. Returns whether a backward pass was seen.
  bool end_step();
  /// The parameters' hooks outlast their step, since renewing them would cost more than all the
  /// rest of following them. This drops those that `follow_parameter` has not asked for again.
  void release_parameters();

  /// `slot` is that of a layer's input or output, and `event` as in Tap.
  void follow_activation(Slot& slot, std::string_view key, const at::Tensor& tensor,
                         std::int32_t event);
  /// For a call that a checkpoint repeats during backward.
  void follow_recomputed(const Layer& layer, TensorKind kind, std::string_view key,
                         const at::Tensor& tensor);
  void follow_parameter(Slot& slot, const at::Tensor& parameter);
  /// `whole` gets this rank's own gradient, which is then reduced into that of the parameter
  /// `slot`.
  void follow_gathered(Slot& slot, const at::Tensor& whole);
  /// Before an update: takes the gradients that were set outside any backward pass that we saw.
  void take_unseen();
  /// Takes a gradient of the parameter `slot` that no hook has seen.
  void take_given(Slot& slot, const at::Tensor& gradient);
  /// Within a backward pass: has `end_backward` and then Engine::after_backward called at its end.
  void await_backward_end();
  /// Reads the parameters' gradients. Says whether this was the outermost pass.
  bool end_backward(int id);

 private:
  struct Parameter {
    Slot* slot;                                 // Of the gradient.
    c10::TensorImpl* tensor;                    // Which `parameter_leaves_` keeps alive.
    std::pair<const void*, std::int64_t> seen;  // `.grad` and its version, when last looked at.
    bool is_due = false;
    bool fresh = false;
    std::uint64_t order = 0;
    std::unique_ptr<Measurement> latest;
    bool measured = false;
    std::int32_t event = -1;  // In the watch's trace, if that waits for the end of the pass.
  };
  /// Reentrant checkpoints run their first forward with no graph, so these wait for the second.
  /// So do those of a compiled graph within the other kind, which drops their stand-ins.
  struct Deferred {
    TensorKind kind;
    std::string key;
    std::uint64_t node_number;
    Tap tap;
    bool is_compiled = false;
  };

  void attach(const at::Tensor& tensor, const Tap& tap);
  void take_activation(const Tap& tap, const at::Tensor& gradient);
  void take_share(std::size_t index, const at::Tensor& share);
  void measure(MeasureGroup& group, Parameter& parameter, const at::Tensor& gradient);
  void measure(Parameter& parameter, const at::Tensor& gradient);

  std::weak_ptr<Gate> gate_;
  bool keeps_last_share_;
  Catalog& catalog_;
  Models& models_;
  Journal& journal_;
  Optimizers& optimizers_;
  Watch& watch_;
  Omissions& omissions_;

  std::optional<Step> step_;
  LeafHooks leaves_;
  LeafHooks parameter_leaves_;
  std::vector<Parameter> parameters_;
  std::size_t followed_ = 0;  // How many of them belong to the open step.
  std::unordered_map<const Layer*, std::vector<Deferred>> deferred_;
  std::set<int> backward_passes_;  // Those whose end is waited for.
  std::unordered_set<const Slot*> gathered_;
  bool had_backward_ = false;
  bool was_reducing_ = false;  // As the last pass ended, so that its gradients are still unread.
};

}  // namespace tensortap::detail
