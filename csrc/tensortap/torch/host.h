#pragma once

// Tensors in host memory.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "tensortap/stats/reduce.h"
#include "tensortap/store/measurement.h"

namespace tensortap::detail {

/// A ParallelFor on torch's own thread pool.
void on_torch_threads(std::int64_t count, const std::function<void(std::int64_t)>& task);

/// Of a strided CPU tensor, which must outlive it.
View view_of(const at::Tensor& tensor);

/// Reduces a sparse CPU tensor as its dense form, without making that. Call it under `Unobserved`.
Result reduce_sparse(const at::Tensor& tensor, const Request& request);

/// Host buffers that are used again, because fresh memory costs a page fault for each page.
/// Any thread may drop a buffer, also after the pool has gone.
class BufferPool {
 public:
  explicit BufferPool(std::size_t most_idle_bytes);

  /// Uninitialised, and aligned for any dtype.
  std::shared_ptr<std::byte> take(std::size_t bytes);

  std::size_t idle_bytes() const;

 private:
  struct Shelves;
  std::shared_ptr<Shelves> shelves_;
};

/// A row-major copy of a strided CPU tensor.
Bytes snapshot(const at::Tensor& tensor, BufferPool& pool);

}  // namespace tensortap::detail
