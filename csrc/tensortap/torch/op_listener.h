#pragma once

// Tells the recorder of the attention and ReLU ops within a forward pass. It uses the callbacks of
// torch's profiler, which see the ops of Python and of C++ alike, and change none of them.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <span>

namespace c10 {
struct IValue;
}

namespace tensortap::detail {

struct SeenOp {
  enum class Kind : std::uint8_t {
    fused_attention,       ///< `scaled_dot_product_attention` is about to run.
    multi_head_attention,  ///< So is the fast path of `nn.MultiheadAttention`.
    softmax_of_scores,     ///< So is a softmax of what a batched matmul has given.
    relu,                  ///< A ReLU has run.
    after_relu,            ///< The first op after a ReLU is about to run.
  };

  Kind kind;
  std::span<const c10::IValue> arguments;  ///< Those of the first two kinds.
  at::Tensor tensor;                       ///< The scores, or the ReLU's result.
  /// For scores: how many vectors the last linear layer was given, which were the keys or values.
  std::int64_t projected_rows = 0;
};

/// It is called on the thread of the op, with no lock held.
class OpListener {
 public:
  virtual ~OpListener() = default;
  virtual void on_op(const SeenOp& op) = 0;
};

/// Both are about this thread's ops, and may be called again. While any listener is left, each op
/// takes about a microsecond longer.
void listen_to_ops(const std::weak_ptr<OpListener>& listener);
void stop_listening_to_ops(const std::weak_ptr<OpListener>& listener);

}  // namespace tensortap::detail
