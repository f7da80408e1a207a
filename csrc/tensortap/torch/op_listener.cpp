#include "tensortap/torch/op_listener.h"

#include <ATen/record_function.h>

#include <algorithm>
#include <array>
#include <deque>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "tensortap/torch/tensors.h"

namespace tensortap::detail {
namespace {

using Kind = SeenOp::Kind;

/// A relative position may add the results of a few more matmuls to the scores.
constexpr std::size_t most_matmuls = 4;

struct Listening {
  std::vector<std::weak_ptr<OpListener>> listeners;
  at::CallbackHandle callback = 0;
  // The op that was reported last, while it runs. Autocast calls it again, and it calls others.
  const at::RecordFunction* running = nullptr;
  bool follows_relu = false;
  std::deque<std::array<std::int64_t, 3>> matmul_shapes;
  std::int64_t projected_rows = 0;
};

Listening& of_this_thread() {
  thread_local Listening listening;
  return listening;
}

void report(const SeenOp& op) {
  const at::DisableRecordFunctionGuard not_our_own_ops;
  for (const auto& weak : std::vector(of_this_thread().listeners)) {
    if (const auto listener = weak.lock()) listener->on_op(op);
  }
}

std::optional<at::Tensor> plain_tensor(std::span<const c10::IValue> values, std::size_t index) {
  if (index >= values.size() || !values[index].isTensor()) return std::nullopt;
  const at::Tensor& tensor = values[index].toTensor();
  const bool is_plain = tensor.defined() && has_elements(tensor) && !tensor.is_nested() &&
                        tensor.layout() == at::kStrided && tensor.is_floating_point();
  return is_plain && tensor.dim() >= 2 && tensor.numel() > 0 ? std::optional(tensor) : std::nullopt;
}

// A classifier or a router also takes a softmax, but not of a product of two batches of matrices.
bool is_of_scores(const at::Tensor& tensor, std::int64_t dimension, const Listening& state) {
  if (tensor.dim() < 3 || (dimension != -1 && dimension != tensor.dim() - 1)) return false;
  return std::ranges::any_of(state.matmul_shapes, [&](const auto& shape) {
    const auto [batch, rows, columns] = shape;
    // A matmul may fold the heads that share a key into its rows.
    const bool has_rows =
        rows == tensor.size(-2) || (tensor.dim() > 4 && rows == tensor.size(-2) * tensor.size(-3));
    return has_rows && columns == tensor.size(-1) && batch * rows * columns == tensor.numel();
  });
}

bool is_relu(std::string_view name) { return name == "aten::relu" || name == "aten::relu_"; }

std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& op) {
  Listening& state = of_this_thread();
  if (state.running != nullptr) return nullptr;
  if (std::exchange(state.follows_relu, false)) report({Kind::after_relu});
  const std::string_view name = op.name();
  const std::span<const c10::IValue> inputs(op.inputs().data(), op.inputs().size());
  const bool is_fused = name == "aten::scaled_dot_product_attention";
  if (is_fused || name == "aten::_native_multi_head_attention") {
    if (!plain_tensor(inputs, 0) || !plain_tensor(inputs, 1)) return nullptr;
    state.running = &op;
    report({is_fused ? Kind::fused_attention : Kind::multi_head_attention, inputs});
  } else if (name == "aten::softmax") {
    const auto scores = plain_tensor(inputs, 0);
    if (!scores || !inputs[1].isInt() || !is_of_scores(*scores, inputs[1].toInt(), state))
      return nullptr;
    state.running = &op;
    state.matmul_shapes.clear();
    report({Kind::softmax_of_scores, {}, *scores, state.projected_rows});
  } else if (name == "aten::bmm" || name == "aten::baddbmm") {
    const std::size_t first = name == "aten::bmm" ? 0 : 1;
    const auto left = plain_tensor(inputs, first);
    const auto right = plain_tensor(inputs, first + 1);
    if (!left || !right) return nullptr;
    if (state.matmul_shapes.size() == most_matmuls) state.matmul_shapes.pop_front();
    state.matmul_shapes.push_back({left->size(0), left->size(1), right->size(-1)});
  } else if (name == "aten::linear") {
    if (const auto input = plain_tensor(inputs, 0))
      state.projected_rows = input->numel() / input->size(-1);
  } else if (is_relu(name)) {
    state.running = &op;
  }
  return nullptr;
}

void after_op(const at::RecordFunction& op, at::ObserverContext* /*context*/) {
  Listening& state = of_this_thread();
  if (state.running != &op) return;
  state.running = nullptr;
  const auto result = is_relu(op.name()) ? plain_tensor(op.outputs(), 0) : std::nullopt;
  if (!result) return;
  report({Kind::relu, {}, *result});
  state.follows_relu = true;
}

// Returns whether any other listener is left.
bool remove(const std::weak_ptr<OpListener>& listener, Listening& state) {
  std::erase_if(state.listeners, [&](const auto& other) {
    return other.expired() || !(other.owner_before(listener) || listener.owner_before(other));
  });
  return !state.listeners.empty();
}

}  // namespace

void listen_to_ops(const std::weak_ptr<OpListener>& listener) {
  Listening& state = of_this_thread();
  remove(listener, state);
  state.listeners.push_back(listener);
  if (state.callback != 0) return;
  state.callback = at::addThreadLocalCallback(at::RecordFunctionCallback(before_op, after_op)
                                                  .needsInputs(true)
                                                  .needsOutputs(true)
                                                  .scopes({at::RecordScope::FUNCTION}));
}

void stop_listening_to_ops(const std::weak_ptr<OpListener>& listener) {
  Listening& state = of_this_thread();
  if (state.callback == 0 || remove(listener, state)) return;
  at::removeCallback(state.callback);
  state = {};
}

}  // namespace tensortap::detail
