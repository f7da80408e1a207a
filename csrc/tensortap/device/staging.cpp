#include "tensortap/device/staging.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>

#include "tensortap/device/tensors.h"
#include "tensortap/text.h"

namespace tensortap::detail {

/// One stream's buffer, and later its copy to the host. See Note [A buffer for each stream].
class Batch {
 public:
  Batch(std::shared_ptr<DeviceApi> api, c10::Stream stream)
      : api_(std::move(api)), stream_(stream) {}

  c10::Stream stream() const { return stream_; }

  /// The offset of the slot that was filled; nothing if the batch is full or has gone.
  std::optional<std::size_t> put(std::size_t bytes, std::size_t most,
                                 const std::function<void(const at::Tensor&)>& fill) {
    const std::scoped_lock lock(mutex_);
    const std::size_t offset = (used_ + alignment - 1) / alignment * alignment;
    if (transfer_ || (used_ > 0 && offset + bytes > most)) return std::nullopt;
    if (!buffer_.defined() || offset + bytes > buffer_.nbytes()) grow(offset + bytes, most);
    used_ = offset + bytes;
    fill(slice(buffer_, offset, bytes));
    return offset;
  }

  void send() {
    const std::scoped_lock lock(mutex_);
    if (transfer_) return;
    if (api_->capturing(stream_)) {
      fail(Error::Kind::internal,
           "Recorded values cannot leave a stream while a CUDA graph is "
           "captured on it. Call flush() before the capture.");
    }
    const Unobserved unobserved;
    transfer_ = api_->copy_to_host(slice(buffer_, 0, used_), stream_);
    buffer_.reset();
    sent_.store(true);
  }

  bool ready() const { return sent_.load() && transfer_->ready(); }

  const std::byte* wait() {
    if (const std::byte* bytes = arrived_.load()) return bytes;
    send();
    arrived_.store(transfer_->wait());
    return arrived_.load();
  }

 private:
  static constexpr std::size_t alignment = 16;
  static constexpr std::size_t least_capacity = 256U << 10U;

  static at::Tensor slice(const at::Tensor& buffer, std::size_t offset, std::size_t bytes) {
    return buffer.narrow(0, static_cast<std::int64_t>(offset), static_cast<std::int64_t>(bytes));
  }

  void grow(std::size_t needed, std::size_t most) {
    const std::size_t capacity =
        std::max(needed, std::min(std::max(2 * needed, least_capacity), most));
    at::Tensor larger = at::empty({static_cast<std::int64_t>(capacity)},
                                  at::device(stream_.device()).dtype(at::kByte));
    if (used_ > 0) slice(larger, 0, used_).copy_(slice(buffer_, 0, used_));
    buffer_ = std::move(larger);
  }

  std::shared_ptr<DeviceApi> api_;
  c10::Stream stream_;
  std::mutex mutex_;  ///< A reader on another thread may send the batch before a commit does.
  at::Tensor buffer_;
  std::size_t used_ = 0;
  std::unique_ptr<Transfer> transfer_;
  std::atomic<bool> sent_ = false;
  std::atomic<const std::byte*> arrived_ = nullptr;
};

bool Staged::ready() const { return batch->ready(); }

std::shared_ptr<const std::byte> Staged::wait() const { return {batch, batch->wait() + offset}; }

bool StagedMeasurement::ready() const {
  return std::all_of(parts_.begin(), parts_.end(),
                     [](const auto& part) { return part.first.ready(); });
}

void StagedMeasurement::finish(Measurement& measurement) const {
  for (const auto& [bytes, read] : parts_) read(bytes.wait(), measurement);
}

Staging::Staging(std::shared_ptr<DeviceApi> api, std::size_t most_bytes)
    : api_(std::move(api)), most_bytes_(most_bytes) {}

Staged Staging::put(c10::Device device, std::size_t bytes,
                    const std::function<void(const at::Tensor& slot)>& fill) {
  const c10::Stream stream = api_->current_stream(device);
  const auto open = std::find_if(open_.begin(), open_.end(),
                                 [&](const auto& batch) { return batch->stream() == stream; });
  if (open != open_.end()) {
    if (const auto offset = (*open)->put(bytes, most_bytes_, fill)) return {*open, *offset};
    (*open)->send();
    open_.erase(open);
  }
  auto batch = std::make_shared<Batch>(api_, stream);
  const std::size_t offset = *batch->put(bytes, most_bytes_, fill);
  open_.push_back(batch);
  return {std::move(batch), offset};
}

Staged Staging::put_copy(const at::Tensor& tensor) {
  return put(tensor.device(), tensor.nbytes(), [&](const at::Tensor& slot) {
    slot.view(tensor.scalar_type()).view(tensor.sizes()).copy_(tensor);
  });
}

void Staging::commit() {
  for (std::shared_ptr<Batch>& batch : std::exchange(open_, {})) {
    const c10::Stream stream = batch->stream();
    if (api_->capturing(stream) || api_->capturing(api_->current_stream(stream.device()))) {
      open_.push_back(std::move(batch));
    } else {
      batch->send();
    }
  }
}

}  // namespace tensortap::detail
