#pragma once

// The ops through which a compiled graph reports module calls and gradients.
// python/tensortap/_glue/compiled.py puts them into the graph.

#include <ATen/core/Tensor.h>

#include <memory>

#include "tensortap/bindings/module_hooks.h"

namespace tensortap::detail {

/// Names a layer to the ops. As a tensor it is an input of the graph, which all blocks of one class
/// can thus share.
at::Tensor make_layer_handle(const std::shared_ptr<Session>& session, Layer& layer);

}  // namespace tensortap::detail
