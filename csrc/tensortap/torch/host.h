#pragma once

// Tensors in host memory.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "tensortap/stats/reduce.h"
#include "tensortap/store/measurement.h"
#include "tensortap/torch/buffer_pool.h"

namespace tensortap::detail {

/// A ParallelFor on torch's own thread pool.
void on_torch_threads(std::int64_t count, const std::function<void(std::int64_t)>& task);

/// Of a strided CPU tensor, which must outlive it.
View view_of(const at::Tensor& tensor);

/// Reduces a sparse CPU tensor as its dense form, without making that. Call it under `Unobserved`.
Result reduce_sparse(const at::Tensor& tensor, const Request& request);

/// A row-major copy of a strided CPU tensor.
Bytes snapshot(const at::Tensor& tensor, BufferPool& pool);

}  // namespace tensortap::detail
