#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tensortap/store/lock.h"
#include "tensortap/store/segment_writer.h"

namespace tensortap::detail {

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

  /// The numbers with which steps go on: zeros, unless the run is resumed.
  const StepCounts& first_steps() const { return first_steps_; }

  /// Removes what is to be overwritten, and starts the first segment.
  void start();
  /// False once `max_bytes` is reached, of which other files take `bytes_elsewhere`.
  bool write(const Batch& batch, std::uint64_t bytes_elsewhere = 0);
  void flush() { segment_->flush(); }
  void finish(SegmentEnd reason) { segment_->finish(reason); }

 private:
  void resume(std::int64_t step);
  void start_segment();

  LogOptions options_;
  std::function<void()> on_progress_;
  WorkerFiles files_;
  WorkerLock lock_;
  std::vector<std::filesystem::path> earlier_files_;
  StepCounts first_steps_{};
  std::int64_t next_number_ = 0;
  std::uint64_t sealed_bytes_ = 0;
  std::optional<SegmentWriter> segment_;
};

}  // namespace tensortap::detail
