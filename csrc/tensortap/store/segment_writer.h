#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "run.pb.h"
#include "tensortap/store/chunk.h"
#include "tensortap/store/frame.h"
#include "tensortap/store/log_writer.h"

namespace tensortap::detail {

/// Writes one segment and its arrays file.
///
/// Note [Sorting a segment]
/// Steps must reach the file as they end, so each chunk first holds many tensors at a few steps. To
/// read one tensor from that, a reader must read the whole file. So when the segment ends, it is
/// rewritten with each tensor's values together. The arrays file stays as it is.
class SegmentWriter {
 public:
  /// Creates the file, and writes the header at once, so that the run can be opened.
  SegmentWriter(const LogOptions& options, WorkerFiles files, std::int64_t number,
                std::function<void()> on_progress);

  std::uint64_t id() const { return header_.segment_id; }
  /// Returns false, and leaves the step unfinished, if the files might exceed `room` bytes.
  bool write(const Batch& batch, std::uint64_t room);
  /// Makes all ended steps readable.
  void flush();
  bool is_full() const;
  /// Ends the segment, and sorts it if that fits into `room`. Returns the size of both files.
  std::uint64_t finish(SegmentEnd reason, std::uint64_t room);

 private:
  struct Tensor {
    std::shared_ptr<const TensorInfo> info;  // Keeps alive what the map's key points to.
    std::uint32_t id = 0;
    std::uint8_t modes_seen = 0;
  };
  struct List {
    std::shared_ptr<const Request> request;
    std::uint32_t id = 0;
  };

  std::uint64_t size() const;
  void define(const Batch& batch, proto::Definitions& into);
  void add(const Value& value, Mode mode);
  std::uint64_t write_arrays(std::uint32_t tensor, const Measurement& measurement);
  void end_block(const Batch& batch);
  void write_ended_steps();
  void check_files_are_in_place() const;
  std::optional<std::uint64_t> sort(std::uint64_t room);
  std::vector<std::shared_ptr<const Chunk>> read_chunks() const;
  bool write_sorted(FrameWriter& out, std::uint64_t room);

  const LogOptions& options_;
  WorkerFiles files_;
  std::int64_t number_;
  std::function<void()> on_progress_;
  Header header_;
  FrameWriter segment_;
  std::optional<FrameWriter> arrays_;

  std::unordered_map<const TensorInfo*, Tensor> tensors_;
  std::unordered_map<const Request*, List> lists_;
  // What has not been written yet. It belongs either to ended steps, or to the one open step.
  ChunkBuilder rows_;
  proto::Record pending_;
  std::uint64_t pending_bytes_ = 0;  // An upper estimate.
  std::optional<std::size_t> first_open_row_;
  bool open_block_has_new_tensor_ = false;

  proto::Contents written_;
  std::uint32_t blocks_ = 0;
  std::uint64_t values_ = 0;
  std::vector<std::uint32_t> counts_;  // Of each tensor's values.
  std::uint64_t decoded_bytes_ = 0;
  proto::Record arrays_record_;  // Reused, to avoid allocations.
  std::string message_;
};

}  // namespace tensortap::detail
