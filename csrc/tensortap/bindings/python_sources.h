#pragma once

// Python modules and optimizers, as the recorder sees them. They look into dictionaries and run no
// Python code where they can help it: it would run under the recorder's lock, and a signal handler
// or a KeyboardInterrupt could strike there.

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "tensortap/bindings/common.h"
#include "tensortap/torch/sources.h"

namespace tensortap::detail {

/// Null if the object is no tensor.
const at::Tensor* as_tensor(py::handle object);
/// Null for a subclass too.
const at::Tensor* as_plain_tensor(py::handle object);

py::object to_python(const at::Tensor& tensor);

/// Knows DTensor, and the results of collectives.
ShardFinder python_shard_finder();
/// Calls a Python function from any thread. It is empty for None.
std::function<bool()> python_question(py::object function);

/// `modules` holds a weak reference for each LayerSpec.
std::shared_ptr<ModelSource> python_model(const py::list& modules);

/// `optimizer` is a weak reference; `scaler` is a GradScaler or None.
std::shared_ptr<OptimizerSource> python_optimizer(py::object optimizer, py::object scaler);

}  // namespace tensortap::detail
