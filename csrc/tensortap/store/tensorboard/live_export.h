#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tensortap/store/log_writer.h"
#include "tensortap/store/tensorboard/export.h"

namespace tensortap::detail {

/// Returns the folder for a run's events if the user names no other.
inline std::filesystem::path default_tensorboard_dir(const std::filesystem::path& run) {
  return run / "tensorboard";
}

/// Writes TensorBoard events while a run is recorded. Without a folder it writes none. After
/// `start` no method throws: a failure gives one warning and ends the export, but not the
/// recording.
///
/// Note [Events out of order]. When TensorBoard reads a step that is older than the newest one of
/// its tag, it drops all later points. The watch can add values to earlier steps, and resuming a
/// run hides steps. So this class appends only ascending steps, and rewrites the files from the run
/// when they no longer match it.
class LiveExport {
 public:
  /// Locks the folder, and throws if it holds events that are neither to be overwritten nor
  /// resumed. It removes and writes nothing before `start`.
  LiveExport(const std::optional<std::filesystem::path>& folder, const LogOptions& log,
             std::shared_ptr<Warnings> warnings, std::function<void()> on_progress);

  /// Removes the events of the run that is overwritten.
  void start();
  /// Builds the events of a batch, and returns the size that the files would have with them.
  std::uint64_t prepare(const Batch& batch);
  /// Appends the prepared events. Call it once the batch has been written to the run.
  void commit();
  /// Flushes the events, and rewrites the files if needed. Flush or finish the run's own files
  /// first.
  void flush(bool is_last);

 private:
  void rewrite();
  void run_or_stop_export(const std::function<void()>& work);

  std::shared_ptr<Warnings> warnings_;
  std::function<void()> on_progress_;
  std::optional<EventFiles> files_;
  Paths overwritten_;
  NextSteps next_steps_;
  std::vector<EventRecord> prepared_;
  std::uint64_t bytes_ = 0;
  bool can_rewrite_ = true;
  bool stale_ = false;
  bool within_step_ = false;
  int rewrites_ = 0;
};

}  // namespace tensortap::detail
