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

/// Where a run's events go unless another folder is named.
inline std::filesystem::path default_tensorboard_dir(const std::filesystem::path& run) {
  return run / "tensorboard";
}

/// Writes TensorBoard events beside a run that is being recorded; with no folder, none. After
/// `start` nothing throws: a fault gives one warning, and ends only the export.
///
/// Note [Events out of order]. Given a step that is not the newest of its tag, TensorBoard drops
/// all later points. The watch adds such steps, and a resume hides some. So the files only ever get
/// rising steps, and are written anew from the run when they no longer agree with it.
class LiveExport {
 public:
  /// Claims the folder, and refuses earlier events. Removes and writes nothing yet.
  LiveExport(const std::optional<std::filesystem::path>& folder, const LogOptions& log,
             std::shared_ptr<Warnings> warnings, std::function<void()> on_progress);

  /// Removes the events of the run that is overwritten.
  void start();
  /// Makes the events of a batch, and returns the bytes that all events would then take on disk.
  std::uint64_t prepare(const Batch& batch);
  /// Appends those events, once the run has taken the batch.
  void commit();
  /// Call it after the run's own files are flushed or finished.
  void flush(bool is_last);

 private:
  void rewrite();
  void guarded(const std::function<void()>& work);

  std::shared_ptr<Warnings> warnings_;
  std::function<void()> on_progress_;
  std::optional<EventFiles> files_;
  Paths overwritten_;
  NextSteps next_steps_;
  std::vector<EventRecord> prepared_;
  std::uint64_t bytes_ = 0;
  bool stale_ = false;
  bool within_step_ = false;
  int rewrites_ = 0;
};

}  // namespace tensortap::detail
