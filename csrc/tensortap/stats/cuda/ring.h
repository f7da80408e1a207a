#pragma once

// Note [The result ring]
// Results reach the host through pinned memory that the GPU can write to. After a result, the GPU
// writes a sequence number beside it. So any thread can tell that a result has arrived by reading
// memory, with no event and no call of CUDA. The memory comes in chunks. A chunk is used again once
// all its results have arrived and nothing refers to them, and it is never given back to CUDA.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace tensortap::detail::cuda {

/// One thread at a time may call `take`. Any thread may drop a Space.
class Ring {
 public:
  /// The same pinned memory, as the host and as the GPU address it.
  struct Memory {
    std::byte* host;
    std::byte* device;
  };
  /// Room for rows of equal size, each of which begins with its sequence number.
  struct Space {
    bool has_arrived() const;

    std::shared_ptr<const void> chunk;
    Memory memory;
    std::size_t rows;
    std::size_t row_bytes;
    std::uint32_t sequence;
  };

  /// `allocate` gives pinned memory, or throws.
  explicit Ring(std::function<Memory(std::size_t)> allocate) : allocate_(std::move(allocate)) {}

  /// Allocates only if no chunk is free.
  Space take(std::size_t rows, std::size_t row_bytes);
  /// Room for bytes that the GPU only reads.
  Space take_for_reading(std::size_t bytes) { return take(0, bytes); }

 private:
  struct Chunk {
    Memory memory;
    std::size_t size;
    std::size_t used = 0;
    std::vector<Space> spaces;  // They do not refer back to the chunk.
  };
  std::shared_ptr<Chunk> free_chunk(std::size_t size);

  std::function<Memory(std::size_t)> allocate_;
  std::vector<std::shared_ptr<Chunk>> chunks_;
  std::shared_ptr<Chunk> filling_;  // Small results share it.
  std::uint32_t sequence_ = 0;
};

}  // namespace tensortap::detail::cuda
