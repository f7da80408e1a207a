#include "tensortap/torch/buffer_pool.h"

#include <bit>
#include <map>
#include <mutex>
#include <vector>

namespace tensortap::detail {
namespace {

using Buffer = std::unique_ptr<std::byte[]>;

constexpr std::size_t least_pooled = 4096;

/// Rounds up by at most an eighth, so that sizes which vary a little share their buffers.
std::size_t capacity_for(std::size_t bytes) {
  const std::size_t step = std::bit_floor(bytes) / 8;
  return (bytes + step - 1) / step * step;
}

}  // namespace

// Taking and returning only try the lock: in a forked child it may stay held for ever.
struct BufferPool::Shelves {
  Buffer take(std::size_t capacity) {
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock) return nullptr;
    if (const auto shelf = idle.find(capacity); shelf != idle.end() && !shelf->second.empty()) {
      Buffer buffer = std::move(shelf->second.back());
      shelf->second.pop_back();
      idle_bytes -= capacity;
      return buffer;
    }
    // Sizes that are no longer asked for must not keep the pool full.
    while (capacity <= most && idle_bytes + capacity > most) {
      idle_bytes -= idle.begin()->first * idle.begin()->second.size();
      idle.erase(idle.begin());
    }
    return nullptr;
  }

  void give_back(Buffer buffer, std::size_t capacity) {
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock || idle_bytes + capacity > most) return;
    idle[capacity].push_back(std::move(buffer));
    idle_bytes += capacity;
  }

  std::size_t most = 0;
  std::mutex mutex;
  std::map<std::size_t, std::vector<Buffer>> idle;
  std::size_t idle_bytes = 0;
};

BufferPool::BufferPool(std::size_t most_idle_bytes) : shelves_(std::make_shared<Shelves>()) {
  shelves_->most = most_idle_bytes;
}

std::shared_ptr<std::byte> BufferPool::take(std::size_t bytes) {
  if (bytes < least_pooled) return {new std::byte[bytes], std::default_delete<std::byte[]>()};
  const std::size_t capacity = capacity_for(bytes);
  Buffer buffer = shelves_->take(capacity);
  if (!buffer) buffer.reset(new std::byte[capacity]);
  return {buffer.release(), [home = std::weak_ptr(shelves_), capacity](std::byte* data) {
            Buffer dropped(data);
            if (const auto shelves = home.lock()) shelves->give_back(std::move(dropped), capacity);
          }};
}

std::size_t BufferPool::idle_bytes() const {
  const std::scoped_lock lock(shelves_->mutex);
  return shelves_->idle_bytes;
}

}  // namespace tensortap::detail
