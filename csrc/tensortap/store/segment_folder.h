#pragma once

#include <filesystem>
#include <memory>
#include <utility>

#include "tensortap/store/worker_log.h"

namespace tensortap::detail {

/// Finds the workers and the new steps of a run in tensortap's own format.
class SegmentFolder final : public RunFolder {
 public:
  SegmentFolder(std::filesystem::path folder, std::shared_ptr<FileSystem> system,
                std::shared_ptr<Warnings> warnings)
      : folder_(std::move(folder)),
        system_(std::move(system)),
        shared_(std::make_shared<ReaderState>(std::move(warnings))) {}

  RunState refresh(WorkerLogs& logs) override;
  bool may_have_restarted() const override;
  std::optional<FileTime> last_write_time(const WorkerLogs& logs) const override;

 private:
  FileTime time_of_last_change() const;
  bool may_have_changed(const WorkerLogs& logs) const;
  void warn_of_stale_workers(const WorkerLogs& logs, std::span<const Header> of_rank_0);

  std::filesystem::path folder_;
  std::shared_ptr<FileSystem> system_;
  std::shared_ptr<ReaderState> shared_;
  RunState state_ = RunState::live;
  FileTime changed_at_;  // The folder's time when it was last listed.
};

}  // namespace tensortap::detail
