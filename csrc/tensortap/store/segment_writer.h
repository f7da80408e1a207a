#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

#include "tensortap/store/frame.h"
#include "tensortap/store/layout.h"
#include "tensortap/store/segment_index.h"

namespace tensortap::proto {
class Record;
}

namespace tensortap::detail {

/// A segment is sealed at the first step's end past any of these. The last two bound the index,
/// which is in memory until then.
struct SegmentLimits {
  std::uint64_t bytes = std::uint64_t{1} << 30;
  std::uint64_t values = std::uint64_t{1} << 20;
  std::uint64_t steps = std::uint64_t{1} << 17;
};

/// Writes one segment and, at its end, its index file.
class SegmentWriter {
 public:
  /// Creates the file, and writes the header at once, so that the run can be opened.
  SegmentWriter(Disk& disk, WorkerFiles files, std::int64_t number, Header header,
                std::function<void()> on_progress);
  ~SegmentWriter();

  /// Writes the batch, whose measurements are settled. Returns false, with the step left
  /// unfinished, if the segment and its index would outgrow `room` bytes.
  bool write(const Batch& batch, std::uint64_t room);
  void flush() { frames_.flush(); }
  bool is_full(const SegmentLimits& limits) const;
  /// Returns the size of the segment and its index.
  std::uint64_t finish(SegmentEnd reason);

 private:
  bool define_what_is_new(const Batch& batch, std::uint64_t room);
  bool append(const proto::Record& record, std::uint64_t room, std::string_view payload = {});

  Disk& disk_;
  WorkerFiles files_;
  std::int64_t number_;
  FrameWriter frames_;
  SegmentIndex index_;  // It keeps alive what the keys of the two maps point to.
  std::unordered_map<const TensorInfo*, std::uint32_t> tensor_ids_;
  std::unordered_map<const Request*, std::uint32_t> list_ids_;
  std::unique_ptr<proto::Record> value_record_;  // Used again, to spare allocations.
  std::string message_;
  std::uint64_t values_ = 0;
  std::uint64_t index_bytes_ = 0;  // An upper estimate.
};

}  // namespace tensortap::detail
