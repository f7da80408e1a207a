#include "tensortap/stats/cuda/ring.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

namespace tensortap::detail::cuda {
namespace {

constexpr std::size_t chunk_bytes = std::size_t{1} << 20U;
constexpr std::size_t alignment = 16;

/// Rounds up by at most a quarter, so that a chunk can be reused for a tensor of a similar size.
std::size_t chunk_size_for(std::size_t bytes) {
  const std::size_t unit = std::max(chunk_bytes, std::bit_floor(bytes) / 4);
  return (bytes + unit - 1) / unit * unit;
}

bool has_sequence(const std::byte* place, std::uint32_t sequence) {
  return __atomic_load_n(reinterpret_cast<const std::uint32_t*>(place), __ATOMIC_ACQUIRE) ==
         sequence;
}

}  // namespace

bool Ring::Space::has_arrived() const {
  for (std::size_t row = rows; row-- > 0;) {
    if (!has_sequence(memory.host + row * row_bytes, sequence)) return false;
  }
  return true;
}

Ring::Space Ring::take(std::size_t rows, std::size_t row_bytes) {
  const std::size_t bytes =
      (std::max<std::size_t>(rows, 1) * row_bytes + alignment - 1) / alignment * alignment;
  std::shared_ptr<Chunk> chunk = shared_chunk_;
  if (!chunk || chunk->used + bytes > chunk->size) {
    chunk = free_chunk(chunk_size_for(bytes));
    if (bytes < chunk_bytes / 2) shared_chunk_ = chunk;
  }
  if (++sequence_ == 0) ++sequence_;
  const std::size_t offset = std::exchange(chunk->used, chunk->used + bytes);
  const Memory memory{chunk->memory.host + offset, chunk->memory.device + offset};
  // An earlier result may have left bytes here that look like the sequence number.
  for (std::size_t row = 0; row < rows; ++row) {
    std::memset(memory.host + row * row_bytes, 0, sizeof sequence_);
  }
  Space space = chunk->spaces.emplace_back(Space{nullptr, memory, rows, row_bytes, sequence_});
  space.chunk = std::move(chunk);
  return space;
}

std::shared_ptr<Ring::Chunk> Ring::free_chunk(std::size_t size) {
  for (const auto& chunk : chunks_) {
    if (chunk.use_count() > 1 || chunk->size < size || chunk->size > 2 * size) continue;
    // Taking a reference synchronizes this thread with the one that dropped the last reference.
    std::shared_ptr<Chunk> taken = chunk;
    if (!std::ranges::all_of(taken->spaces, &Space::has_arrived)) continue;
    taken->spaces.clear();
    taken->used = 0;
    return taken;
  }
  return chunks_.emplace_back(std::make_shared<Chunk>(Chunk{allocate_(size), size}));
}

}  // namespace tensortap::detail::cuda
