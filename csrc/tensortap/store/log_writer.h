#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "tensortap/store/file_system.h"
#include "tensortap/store/layout.h"
#include "tensortap/store/records.h"

namespace tensortap::detail {

/// Once a segment reaches one of the first five limits, the writer starts a new one after the
/// current step. All but `bytes` bound the memory that it takes to sort the segment.
struct SegmentLimits {
  std::uint64_t bytes = std::uint64_t{1} << 30;
  std::uint64_t values = std::uint64_t{1} << 20;
  std::uint64_t steps = std::uint64_t{1} << 17;
  std::uint64_t flushes = std::uint64_t{1} << 15;
  std::uint64_t decoded_bytes = std::uint64_t{56} << 20;
  /// A smaller segment is read at once anyway, so it is not sorted.
  std::uint64_t min_sorted_bytes = std::uint64_t{256} << 10;
};

class SegmentWriter;

struct LogOptions {
  std::filesystem::path folder;
  Header header;  ///< The caller sets `rank`, `world_size` and `writers`.
  bool overwrite = false;
  std::optional<std::int64_t> resume_from_step;
  std::optional<std::uint64_t> max_bytes;
  SegmentLimits limits;
  std::shared_ptr<Disk> disk = real_disk();
  /// If the run goes to a bucket, these are its URL and that bucket, and `folder` is its spool.
  std::string url;
  std::shared_ptr<FileSystem> bucket;
};

/// Writes one worker's batches to its segments, on the caller's thread. It throws if the disk
/// fails.
class LogWriter {
 public:
  /// Locks the worker's files. Throws if they hold an earlier run that is neither to be overwritten
  /// nor resumed. It removes and writes nothing before `start`. `on_progress` is called after each
  /// write to a segment.
  LogWriter(LogOptions options, std::function<void()> on_progress);
  ~LogWriter();

  /// Returns the number of each mode's first step. All are zero unless the run is resumed.
  const StepCounts& first_steps() const { return first_steps_; }

  /// Removes the earlier run if it is to be overwritten, and creates the first segment.
  void start();
  /// Writes a batch that has no pending measurement. Returns false, and leaves the step unfinished,
  /// if the run would exceed `max_bytes`. Other files count `bytes_elsewhere` towards that limit.
  bool write(const Batch& batch, std::uint64_t bytes_elsewhere = 0);
  /// Makes all ended steps readable. Throws if the file has been removed or moved.
  void flush();
  /// Ends the last segment. Nothing may be written after this.
  void finish(SegmentEnd reason);

 private:
  void resume(const WorkerFiles& run, std::int64_t step);
  void continue_from_rank_0(const WorkerFiles& run, std::int64_t step, SegmentNumbers& segments);
  std::uint64_t room() const;
  void start_segment();

  LogOptions options_;
  std::function<void()> on_progress_;
  WorkerFiles files_;
  WorkerLock lock_;
  Paths earlier_files_;
  StepCounts first_steps_{};
  std::int64_t next_number_ = 0;
  std::uint64_t sealed_bytes_ = 0;
  std::uint64_t bytes_elsewhere_ = 0;
  bool has_new_finding_ = false;
  std::unique_ptr<SegmentWriter> segment_;
};

}  // namespace tensortap::detail
