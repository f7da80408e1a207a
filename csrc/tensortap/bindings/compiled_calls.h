#pragma once

// The ops through which a compiled graph reports module calls and gradients.
// python/tensortap/_record/compiled.py puts them into the graph.

#include <ATen/core/Tensor.h>

#include <memory>

#include "tensortap/bindings/python_recorder.h"

namespace tensortap::detail {

/// Returns a tensor that tells the ops which layer a call is of. It is an input of the graph and
/// not a constant in it, so that all blocks of one class can share a graph.
at::Tensor make_layer_handle(const Reporter& reporter);

}  // namespace tensortap::detail
