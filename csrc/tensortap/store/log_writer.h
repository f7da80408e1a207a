#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "tensortap/store/file_system.h"
#include "tensortap/store/layout.h"
#include "tensortap/store/records.h"

namespace tensortap::detail {

/// A segment is sealed at the first step's end past any of these. The last two bound the index,
/// which is in memory until then.
struct SegmentLimits {
  std::uint64_t bytes = std::uint64_t{1} << 30;
  std::uint64_t values = std::uint64_t{1} << 20;
  std::uint64_t steps = std::uint64_t{1} << 17;
};

class SegmentWriter;

struct LogOptions {
  std::filesystem::path folder;
  Header header;  ///< The rank, the world size and the number of writers.
  bool overwrite = false;
  std::optional<std::int64_t> resume_from_step;
  std::optional<std::uint64_t> max_bytes;
  SegmentLimits limits;
  std::shared_ptr<Disk> disk = real_disk();
};

/// Owns one worker's files, and writes batches to its segments, on the caller's thread.
class LogWriter {
 public:
  /// Locks the worker's files, and refuses an earlier run. Removes and writes nothing yet.
  LogWriter(LogOptions options, std::function<void()> on_progress);
  ~LogWriter();

  /// The numbers with which steps go on: zeros, unless the run is resumed.
  const StepCounts& first_steps() const { return first_steps_; }

  /// Removes what is to be overwritten, and starts the first segment.
  void start();
  /// False once `max_bytes` is reached, of which other files take `bytes_elsewhere`.
  bool write(const Batch& batch, std::uint64_t bytes_elsewhere = 0);
  void flush();
  void finish(SegmentEnd reason);

 private:
  void resume(std::int64_t step);
  void start_segment();

  LogOptions options_;
  std::function<void()> on_progress_;
  WorkerFiles files_;
  WorkerLock lock_;
  Paths earlier_files_;
  StepCounts first_steps_{};
  std::int64_t next_number_ = 0;
  std::uint64_t sealed_bytes_ = 0;
  std::unique_ptr<SegmentWriter> segment_;
};

}  // namespace tensortap::detail
