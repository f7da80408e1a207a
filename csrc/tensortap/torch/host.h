#pragma once

// Reduces and copies tensors that are in host memory.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "tensortap/stats/reduce.h"
#include "tensortap/store/measurement.h"

namespace tensortap::detail {

/// A ParallelFor that runs on torch's own thread pool.
void on_torch_threads(std::int64_t count, const std::function<void(std::int64_t)>& task);

/// Returns a View of a strided CPU tensor. The tensor must outlive the View.
View view_of(const at::Tensor& tensor);

/// Gives the result of the tensor's dense form, without making it dense. The tensor must be a
/// sparse CPU tensor. Call it under `Unobserved`.
Result reduce_sparse(const at::Tensor& tensor, const Request& request);

/// Reuses host buffers, because fresh memory costs a page fault for each page. Any thread may
/// release a buffer, even after the pool is destroyed.
class BufferPool {
 public:
  explicit BufferPool(std::size_t max_idle_bytes);

  /// Returns an uninitialized buffer that is aligned for any dtype.
  std::shared_ptr<std::byte> take(std::size_t bytes);

  /// The total size of the buffers that are waiting to be reused.
  std::size_t idle_bytes() const;

 private:
  struct FreeLists;
  std::shared_ptr<FreeLists> free_lists_;
};

/// Returns a row-major copy of a strided CPU tensor.
Bytes raw_copy(const at::Tensor& tensor, BufferPool& pool);

}  // namespace tensortap::detail
