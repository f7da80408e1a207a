#include "tensortap/torch/staging.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>

#include "tensortap/torch/tensors.h"

namespace tensortap::detail {

/// One stream's buffer, and later its copy to the host. See Note [A buffer for each stream].
class StreamBuffer final : public Transfer {
 public:
  StreamBuffer(std::shared_ptr<DeviceApi> api, c10::Stream stream)
      : api_(std::move(api)), stream_(stream) {}

  c10::Stream stream() const { return stream_; }

  /// Fills a slot and returns its offset, or returns nothing if the buffer is full or was sent.
  std::optional<std::size_t> put(std::size_t bytes, std::size_t limit,
                                 const std::function<void(const at::Tensor&)>& fill) {
    const std::scoped_lock lock(mutex_);
    const std::size_t offset = (used_ + alignment - 1) / alignment * alignment;
    if (transfer_ || (used_ > 0 && offset + bytes > limit)) return std::nullopt;
    if (!buffer_.defined() || offset + bytes > buffer_.nbytes()) grow(offset + bytes, limit);
    used_ = offset + bytes;
    fill(slice(buffer_, offset, bytes));
    return offset;
  }

  void send() const {
    const std::scoped_lock lock(mutex_);
    if (transfer_) return;
    const Unobserved unobserved;
    transfer_ = api_->copy_to_host(slice(buffer_, 0, used_), stream_);
    buffer_.reset();
    sent_.store(true);
  }

  bool ready() const override { return sent_.load() && transfer_->ready(); }
  const std::byte* bytes() const override { return transfer_->bytes(); }
  std::string device() const override { return stream_.device().str(); }
  std::string error() const override { return sent_.load() ? transfer_->error() : std::string(); }

  /// Starts the copy if no commit has. The writer thread calls it only after the bytes arrive.
  const std::byte* wait() const override {
    if (!sent_.load()) send();
    return transfer_->wait();
  }

 private:
  static constexpr std::size_t alignment = 16;
  static constexpr std::size_t min_capacity = 256U << 10U;

  static at::Tensor slice(const at::Tensor& buffer, std::size_t offset, std::size_t bytes) {
    return buffer.narrow(0, static_cast<std::int64_t>(offset), static_cast<std::int64_t>(bytes));
  }

  void grow(std::size_t needed, std::size_t limit) {
    const std::size_t capacity =
        std::max(needed, std::min(std::max(2 * needed, min_capacity), limit));
    at::Tensor larger = at::empty({static_cast<std::int64_t>(capacity)},
                                  at::device(stream_.device()).dtype(at::kByte));
    if (used_ > 0) slice(larger, 0, used_).copy_(slice(buffer_, 0, used_));
    buffer_ = std::move(larger);
  }

  std::shared_ptr<DeviceApi> api_;
  c10::Stream stream_;
  /// A reader on another thread may send the buffer before a commit does.
  mutable std::mutex mutex_;
  mutable at::Tensor buffer_;
  std::size_t used_ = 0;
  mutable std::shared_ptr<const Transfer> transfer_;
  mutable std::atomic<bool> sent_ = false;
};

std::shared_ptr<const Transfer> StagedMeasurement::awaited() const {
  for (const auto& [staged, read] : parts_) {
    if (!staged.transfer->ready()) return staged.transfer;
  }
  return nullptr;
}

void StagedMeasurement::finish(Measurement& measurement) const {
  for (const auto& [staged, read] : parts_) read(staged.wait(), measurement);
}

std::shared_ptr<StagedMeasurement> StagedMeasurement::for_replay(const Staged& results) const {
  auto copy = std::make_shared<StagedMeasurement>(*this);
  for (auto& [staged, read] : copy->parts_)
    staged = {results.transfer, results.offset + staged.offset};
  return copy;
}

Staging::Staging(std::shared_ptr<DeviceApi> api, std::size_t max_bytes)
    : api_(std::move(api)), max_bytes_(max_bytes) {}

Staged Staging::put(c10::Device device, std::size_t bytes,
                    const std::function<void(const at::Tensor& slot)>& fill) {
  const c10::Stream stream = api_->current_stream(device);
  for (const auto& open : open_) {
    if (open->stream() != stream) continue;
    if (const auto offset = open->put(bytes, max_bytes_, fill)) return {open, *offset};
  }
  send_open(stream);
  auto buffer = std::make_shared<StreamBuffer>(api_, stream);
  const std::size_t offset = *buffer->put(bytes, max_bytes_, fill);
  open_.push_back(buffer);
  return {std::move(buffer), offset};
}

void Staging::send_open(c10::Stream stream) {
  const auto open = std::ranges::find(open_, stream, &StreamBuffer::stream);
  if (open == open_.end()) return;
  (*open)->send();
  open_.erase(open);
}

Staged Staging::put_copy(const at::Tensor& tensor) {
  if (tensor.nbytes() > max_bytes_ && tensor.is_contiguous()) {
    const c10::Stream stream = api_->current_stream(tensor.device());
    send_open(stream);
    return {api_->copy_to_host(tensor.view(-1).view(at::kByte), stream)};
  }
  return put(tensor.device(), tensor.nbytes(), [&](const at::Tensor& slot) {
    slot.view(tensor.scalar_type()).view(tensor.sizes()).copy_(tensor);
  });
}

void Staging::commit() {
  for (std::shared_ptr<StreamBuffer>& buffer : std::exchange(open_, {})) {
    const c10::Stream stream = buffer->stream();
    if (api_->capturing(stream) || api_->capturing(api_->current_stream(stream.device()))) {
      open_.push_back(std::move(buffer));
    } else {
      buffer->send();
    }
  }
}

}  // namespace tensortap::detail
