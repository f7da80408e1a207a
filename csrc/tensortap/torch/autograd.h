#pragma once

// Everything that we use of torch's autograd engine. Our hooks go on the nodes of the graph,
// because a C++ hook on a tensor itself would erase the user's Python hooks on that tensor.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace tensortap::detail {

using GradientCallback = std::function<void(const at::Tensor& gradient)>;

/// Calls back with the gradient of a non-leaf tensor's present value, even if the tensor is later
/// changed in place. Does not keep the tensor alive.
void on_gradient(const at::Tensor& tensor, GradientCallback callback);

/// Holds callbacks for the gradients of leaf tensors. Torch cannot remove a hook from a leaf's
/// node, which may live for many steps. So each node gets one hook, and `clear` removes its
/// callbacks.
class LeafHooks {
 public:
  LeafHooks();
  ~LeafHooks();

  /// Calls back after each backward pass has added to `.grad`, with the gradient of that pass
  /// alone. Keeps the leaf alive until it is released or cleared.
  void add(const at::Tensor& leaf, GradientCallback callback);
  /// Stops keeping leaves alive. Their callbacks still run for the graphs that exist already.
  void release(std::size_t place);
  void release_all();
  void release_those_in_graphs();
  /// Whether the callback that was added as number `place` can serve another forward pass. It
  /// cannot if the leaf has been moved, resized or swapped since.
  bool is_current(std::size_t place, const at::Tensor& leaf) const;
  bool empty() const;
  /// Removes all callbacks but the first `kept`.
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
/// Whether this thread is running a node's backward function. If that is so at the end of a
/// backward pass, that pass is nested in another.
bool within_node();
/// Nodes are numbered as they are made. These give the next number, and that of the running node.
std::uint64_t next_node_number();
std::uint64_t running_node_number();
/// Runs the callback at the end of the current backward pass, after the callbacks that others have
/// queued, such as the one that finishes DDP's all-reduce.
void at_backward_end(std::function<void()> callback);

}  // namespace tensortap::detail
