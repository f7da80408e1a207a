#pragma once

// Note [The result ring]
// Results reach the host through pinned memory that the GPU can write to. After each result, the
// GPU writes a sequence number next to it. So any thread can tell whether a result has arrived by
// reading memory, without an event or any other CUDA call. The memory is allocated in chunks. A
// chunk is reused once all its results have arrived and nothing refers to them. It is never freed.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace tensortap::detail::cuda {

/// Hands out pinned memory for results. Only one thread at a time may call `take`, but any thread
/// may destroy a Space.
class Ring {
 public:
  /// One piece of pinned memory, with its address on the host and its address on the GPU.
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

  /// `allocate` must return pinned memory of the given size, or throw.
  explicit Ring(std::function<Memory(std::size_t)> allocate) : allocate_(std::move(allocate)) {}

  /// Returns room for the rows. It allocates only if no chunk is free.
  Space take(std::size_t rows, std::size_t row_bytes);
  /// Returns room for bytes that the GPU only reads.
  Space take_for_reading(std::size_t bytes) { return take(0, bytes); }

 private:
  struct Chunk {
    Memory memory;
    std::size_t size;
    std::size_t used = 0;
    std::vector<Space> spaces;  // These copies hold no reference to the chunk.
  };
  std::shared_ptr<Chunk> free_chunk(std::size_t size);

  std::function<Memory(std::size_t)> allocate_;
  std::vector<std::shared_ptr<Chunk>> chunks_;
  std::shared_ptr<Chunk> shared_chunk_;  // The chunk that small results currently share.
  std::uint32_t sequence_ = 0;
};

}  // namespace tensortap::detail::cuda
