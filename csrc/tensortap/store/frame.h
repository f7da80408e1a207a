#pragma once

// A run's files are sequences of frames. A frame holds one protobuf message and an optional payload
// of raw bytes, each with a checksum. docs/format.md gives the layout.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tensortap/store/file_system.h"

namespace tensortap::detail {

constexpr std::size_t frame_header_bytes = 20;
constexpr std::size_t max_message_bytes = std::size_t{256} << 20;

/// Returns the size of a frame whose message and payload have these sizes.
constexpr std::uint64_t frame_bytes(std::uint64_t message, std::uint64_t payload = 0) {
  return frame_header_bytes + message + (payload > 0 ? payload + sizeof(std::uint32_t) : 0);
}

/// Appends the lowest `bytes` bytes of `number`, in little-endian order.
inline void put_uint(std::string& out, std::uint64_t number, std::size_t bytes) {
  out.append(reinterpret_cast<const char*>(&number), bytes);
}

/// Reads a little-endian integer of `bytes` bytes from position `at`.
inline std::uint64_t get_uint(std::string_view in, std::size_t at, std::size_t bytes) {
  std::uint64_t number = 0;
  std::memcpy(&number, &in[at], bytes);
  return number;
}

/// Appends frames to a file through a buffer. The destructor does not flush the buffer.
class FrameWriter {
 public:
  /// `on_progress` is called after each write to the file.
  explicit FrameWriter(std::unique_ptr<OutputFile> file, std::function<void()> on_progress = {});

  void append(std::string_view message, std::string_view payload = {});
  /// Returns the offset at which the next frame will start.
  std::uint64_t offset() const { return written_ + buffer_.size(); }
  /// Makes the frames visible to readers.
  void flush();
  /// Flushes, waits until the file is on the disk, and closes it.
  void close();
  const OutputFile& file() const { return *file_; }

 private:
  void write_buffer();
  void write(std::string_view bytes);

  std::unique_ptr<OutputFile> file_;
  std::function<void()> on_progress_;
  std::string buffer_;
  std::uint64_t written_ = 0;
};

struct Frame {
  enum class State : std::uint8_t {
    whole,
    cut_off,          ///< The file ends inside it. The writer died, or is still writing.
    damaged_header,   ///< The frame's length is not known.
    damaged_message,  ///< The next frame starts at `end`.
  };
  State state = State::cut_off;
  std::string_view message;  ///< Valid until the reader's next call.
  std::uint64_t payload_offset = 0;
  std::uint64_t payload_bytes = 0;
  std::uint64_t end = 0;
};

/// Reads frames from a file. It ignores bytes that are appended after it opens the file.
class FrameReader {
 public:
  explicit FrameReader(const std::filesystem::path& path,
                       FileSystem& system = *local_file_system());

  std::uint64_t size() const { return size_; }
  /// Reads the frame at `offset` and checks its header and message. It does not read the payload.
  Frame read(std::uint64_t offset);
  /// Fills `into`, which must have the payload's size. Returns false if the payload is damaged.
  bool read_payload(const Frame& frame, std::span<char> into);
  /// Returns the payload, or nothing if it is damaged. It is valid until the reader's next call.
  std::optional<std::string_view> payload(const Frame& frame);
  /// Reads `count` bytes at once, for the calls that follow, unless it has the first `needed` of
  /// them already.
  void prefetch(std::uint64_t offset, std::size_t needed, std::size_t count);
  /// Returns the offset of the first valid frame header after `offset`, to skip damaged bytes.
  std::optional<std::uint64_t> find_next(std::uint64_t offset);

 private:
  std::string_view bytes_at(std::uint64_t offset, std::size_t count);

  std::unique_ptr<InputFile> file_;
  std::uint64_t size_;
  bool is_remote_;
  std::string window_;
  std::uint64_t window_offset_ = 0;
};

}  // namespace tensortap::detail
