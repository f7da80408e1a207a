#pragma once

// Reads Python's modules, optimizers and tensor subclasses for the recorder. Each source takes the
// GIL by itself. See Note [No user code under the lock].

#include <ATen/core/Tensor.h>

#include <memory>

#include "tensortap/bindings/common.h"
#include "tensortap/torch/program.h"

namespace tensortap::detail {

/// Returns null if the object is not a tensor.
const at::Tensor* as_tensor(py::handle object);
/// Returns null for a subclass too.
const at::Tensor* as_plain_tensor(py::handle object);

/// `source` is a `ModelSource` of tensortap._record.sources.
std::shared_ptr<ModelSource> python_model(py::handle source);

/// `optimizer` is a weak reference to a torch optimizer, and `scaler` is a GradScaler. Either may
/// be None.
std::shared_ptr<OptimizerSource> python_optimizer(py::object optimizer, py::object scaler);

/// `find_shard` takes a tensor, and returns a `Shard` of tensortap._record.sources or None.
ShardFinder python_shard_finder(py::object find_shard);

/// `find` takes nothing, and returns a tensor or None.
std::function<at::Tensor()> python_tensor_finder(py::object find);

}  // namespace tensortap::detail
