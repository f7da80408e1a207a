#pragma once

// All that we use of torch's autograd engine. The hooks sit on the graph's nodes: those of a
// tensor would erase the user's own Python hooks.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace tensortap::detail {

using GradientCallback = std::function<void(const at::Tensor& gradient)>;

/// Calls back with the gradient of a non-leaf tensor's present value, even if the tensor is later
/// changed in place. Does not keep the tensor alive.
void on_gradient(const at::Tensor& tensor, GradientCallback callback);

/// Callbacks for the gradients of leaves. A leaf's node may outlive any number of steps, so it gets
/// one hook, whose callbacks `clear` drops.
class LeafHooks {
 public:
  LeafHooks();
  ~LeafHooks();

  /// Calls back after each backward pass has added to `.grad`, with that pass's own share.
  /// Keeps the leaf alive until `clear`.
  void add(const at::Tensor& leaf, GradientCallback callback);
  /// Whether the leaf that was added at this place would still get a node just like its present
  /// one.
  bool is_current(std::size_t place, const at::Tensor& leaf) const;
  bool empty() const;
  /// Keeps the first `kept` that were added.
  void clear(std::size_t kept = 0);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Whether an autograd graph that is still alive leads to this leaf.
bool is_in_a_graph(const at::Tensor& leaf);

/// The id of the backward pass that this thread runs, or -1. A module that is called during one is
/// being recomputed for a checkpoint.
int current_backward();
/// Whether what a forward saves for backward may be dropped, as by a non-reentrant checkpoint.
bool packs_saved_tensors();
/// Whether this thread is within a node's backward. At the end of a pass: whether it is nested.
bool within_node();
/// Nodes are numbered as they are made. These give the next number, and that of the running node.
std::uint64_t next_node_number();
std::uint64_t running_node_number();
/// Runs at the end of the current pass, after what others have queued, such as DDP's all-reduce.
void at_backward_end(std::function<void()> callback);

}  // namespace tensortap::detail
