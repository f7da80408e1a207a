#include "tensortap/store/frame.h"

#include <algorithm>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/crc32c.h"
#include "tensortap/store/pieces.h"

namespace tensortap::detail {
namespace {

constexpr std::string_view marker = "\xF7t";
constexpr std::size_t checked_header_bytes = 16;
// A chunk of this size stays in the CPU cache between computing its checksum and writing it.
constexpr std::size_t chunk_bytes = std::size_t{256} << 10;
constexpr std::size_t min_unbuffered_bytes = std::size_t{32} << 10;
constexpr std::size_t min_window_bytes = 1024;
constexpr std::size_t max_remote_window_bytes = std::size_t{8} << 20;

// The checksum includes the frame's offset. So frames that lie within a payload, as when a run's
// file is saved as a tensor of bytes, are never mistaken for records.
std::uint32_t header_crc(std::string_view header, std::uint64_t offset) {
  const std::string_view place(reinterpret_cast<const char*>(&offset), sizeof offset);
  return crc32c(header.substr(0, checked_header_bytes), crc32c(place));
}

bool is_valid_header(std::string_view header, std::uint64_t offset) {
  return header.size() == frame_header_bytes && header.starts_with(marker) &&
         get_uint(header, 16, 4) == header_crc(header, offset) &&
         get_uint(header, 8, 4) <= max_message_bytes;
}

}  // namespace

FrameWriter::FrameWriter(std::unique_ptr<OutputFile> file, std::function<void()> on_progress)
    : file_(std::move(file)), on_progress_(std::move(on_progress)) {}

void FrameWriter::append(std::string_view message, std::string_view payload) {
  if (message.size() > max_message_bytes) {
    fail(Error::Kind::storage, "a record of ", message.size(), " bytes is too large to store.");
  }
  const std::uint64_t start = offset();
  const std::size_t header = buffer_.size();
  buffer_ += marker;
  put_uint(buffer_, payload.size(), 6);
  put_uint(buffer_, message.size(), 4);
  put_uint(buffer_, crc32c(message), 4);
  put_uint(buffer_, header_crc(std::string_view(buffer_).substr(header), start), 4);
  buffer_ += message;

  std::uint32_t crc = 0;
  for (std::size_t at = 0; at < payload.size(); at += chunk_bytes) {
    const auto chunk = payload.substr(at, chunk_bytes);
    crc = crc32c(chunk, crc);
    if (chunk.size() < min_unbuffered_bytes) {
      buffer_ += chunk;
    } else {
      write_buffer();
      write(chunk);
    }
  }
  if (!payload.empty()) put_uint(buffer_, crc, 4);
  if (buffer_.size() >= chunk_bytes) write_buffer();
}

void FrameWriter::flush() {
  write_buffer();
  file_->publish();
}

void FrameWriter::write_buffer() {
  if (buffer_.empty()) return;
  write(buffer_);
  buffer_.clear();
}

void FrameWriter::close() {
  write_buffer();
  file_->sync();
  file_->close();
}

void FrameWriter::write(std::string_view bytes) {
  file_->write(bytes);
  written_ += bytes.size();
  if (on_progress_) on_progress_();
}

FrameReader::FrameReader(const std::filesystem::path& path, FileSystem& system)
    : file_(open_joined(system, path)), size_(file_->size()), is_remote_(system.is_remote()) {}

Frame FrameReader::read(std::uint64_t offset) {
  const auto header = bytes_at(offset, frame_header_bytes);
  if (header.size() < frame_header_bytes) return {};
  if (!is_valid_header(header, offset)) return {.state = Frame::State::damaged_header};

  const std::uint64_t message_bytes = get_uint(header, 8, 4);
  const std::uint64_t crc = get_uint(header, 12, 4);
  Frame frame{.payload_offset = offset + frame_header_bytes + message_bytes,
              .payload_bytes = get_uint(header, 2, 6)};
  frame.end = offset + frame_bytes(message_bytes, frame.payload_bytes);
  if (frame.end > size_) return {};
  frame.message = bytes_at(offset + frame_header_bytes, message_bytes);
  const bool is_valid = frame.message.size() == message_bytes && crc32c(frame.message) == crc;
  frame.state = is_valid ? Frame::State::whole : Frame::State::damaged_message;
  return frame;
}

bool FrameReader::read_payload(const Frame& frame, std::span<char> into) {
  if (into.empty()) return true;
  const std::size_t got =
      into.size() < min_unbuffered_bytes
          ? bytes_at(frame.payload_offset, into.size()).copy(into.data(), into.size())
          : file_->read(frame.payload_offset, into);
  const auto trailer = bytes_at(frame.payload_offset + into.size(), 4);
  return got == into.size() && trailer.size() == 4 &&
         get_uint(trailer, 0, 4) == crc32c({into.data(), into.size()});
}

std::optional<std::string_view> FrameReader::payload(const Frame& frame) {
  const std::size_t size = frame.payload_bytes;
  if (size == 0) return std::string_view();
  const auto bytes = bytes_at(frame.payload_offset, size + 4);
  if (bytes.size() != size + 4 || get_uint(bytes, size, 4) != crc32c(bytes.substr(0, size))) {
    return std::nullopt;
  }
  return bytes.substr(0, size);
}

std::optional<std::uint64_t> FrameReader::find_next(std::uint64_t offset) {
  for (std::uint64_t start = offset + 1; start < size_; start += chunk_bytes) {
    const auto bytes = bytes_at(start, chunk_bytes + frame_header_bytes);
    for (auto at = bytes.find(marker); at < chunk_bytes; at = bytes.find(marker, at + 1)) {
      if (is_valid_header(bytes.substr(at, frame_header_bytes), start + at)) return start + at;
    }
  }
  return std::nullopt;
}

void FrameReader::prefetch(std::uint64_t offset, std::size_t needed, std::size_t count) {
  if (offset >= size_) return;
  needed = std::min<std::uint64_t>(needed, size_ - offset);
  if (offset >= window_offset_ && offset + needed <= window_offset_ + window_.size()) return;
  window_.resize(std::min<std::uint64_t>(std::max(needed, count), size_ - offset));
  window_offset_ = offset;
  try {
    window_.resize(file_->read(offset, window_));
  } catch (...) {
    window_.clear();
    throw;
  }
}

std::string_view FrameReader::bytes_at(std::uint64_t offset, std::size_t count) {
  if (offset >= size_) return {};
  // Read ahead only while the reads are consecutive. Reading one tensor skips most of the file.
  const std::size_t least = is_remote_ ? min_unbuffered_bytes : min_window_bytes;
  const std::size_t most = is_remote_ ? max_remote_window_bytes : chunk_bytes;
  const std::uint64_t reach = window_offset_ + window_.size() + (is_remote_ ? chunk_bytes : least);
  const bool follows = offset >= window_offset_ && offset <= reach;
  prefetch(offset, count, std::max(follows ? std::min(2 * window_.size(), most) : 0, least));
  return std::string_view(window_).substr(offset - window_offset_, count);
}

}  // namespace tensortap::detail
