#pragma once

// Computes each attention head's largest logit and its entropy, in tiles of a bounded size. See
// Note [No waiting for the device].

#include <ATen/core/Tensor.h>

#include <optional>

#include "tensortap/torch/op_listener.h"

namespace tensortap::detail {

/// Each is a float32 vector with a value for each head, on the op's device.
struct HeadStatistics {
  at::Tensor max_logit;  ///< It is -Inf for a head whose mask hides everything.
  at::Tensor entropy;    ///< The mean over the queries that see any key, in nats.
};

/// `op` must be of attention. With `may_fold_heads`, the first of three dimensions of its scores is
/// taken for the batch times the heads. Returns nothing if an argument cannot be read. Call it
/// under `Unobserved`.
std::optional<HeadStatistics> measure_attention(const SeenOp& op, bool may_fold_heads);

}  // namespace tensortap::detail
