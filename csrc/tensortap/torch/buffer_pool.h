#pragma once

#include <cstddef>
#include <memory>

namespace tensortap::detail {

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

}  // namespace tensortap::detail
