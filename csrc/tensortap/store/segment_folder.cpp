#include "tensortap/store/segment_folder.h"

#include <algorithm>
#include <ranges>

#include "tensortap/base/text.h"
#include "tensortap/store/attempts.h"

namespace tensortap::detail {

RunState SegmentFolder::refresh(WorkerLogs& logs) {
  if (!may_have_changed(logs)) return state_;
  changed_at_ = time_of_last_change();
  auto listed = list_segments(folder_, *system_);
  for (const auto rank : listed | std::views::keys) {
    logs.try_emplace(rank, WorkerFiles{folder_, rank, system_}, shared_);
  }
  RunState state = RunState::finished;
  std::vector<Header> of_rank_0;
  for (auto& [rank, worker] : logs) {
    worker.refresh(listed[rank]);
    if (rank == 0) {
      of_rank_0 = worker.attempts();
    } else {
      worker.hide_abandoned_steps(of_rank_0);
    }
    // A rank that was killed, and that the resumed job no longer has, does not make the run dead.
    const auto later = attempts_after(worker.header(), of_rank_0);
    if (!later || later->empty() || rank < later->back().writers) {
      state = std::max(state, worker.state());
    }
  }
  state_ = state;
  warn_of_stale_workers(logs, of_rank_0);
  return state_;
}

// A bucket keeps no such time, so there any moment may be the last change.
FileTime SegmentFolder::time_of_last_change() const {
  if (system_->is_remote()) return FileTime::clock::now();
  return system_->status(folder_).value_or(FileStatus{}).modified;
}

bool SegmentFolder::may_have_restarted() const {
  constexpr auto trusted_age_of_listing = std::chrono::seconds(30);
  const FileTime changed = time_of_last_change();
  return system_->is_remote() ? changed - changed_at_ > trusted_age_of_listing
                              : changed != changed_at_;
}

std::optional<FileTime> SegmentFolder::last_write_time(const WorkerLogs& logs) const {
  std::optional<FileTime> last;
  for (const auto& log : logs | std::views::values) last = std::max(last, log.last_write_time());
  return last;
}

// Reading a run asks this for each tensor and worker, so it must not look at every worker's files.
// The folder's time alone would not do, since some file systems keep it coarsely or not at all.
bool SegmentFolder::may_have_changed(const WorkerLogs& logs) const {
  if (state_ == RunState::live || logs.empty() || system_->is_remote() || may_have_restarted()) {
    return true;
  }
  const auto workers = logs | std::views::values;
  // Where locks do not work across hosts, a worker that seems dead may still be writing.
  const auto dead = std::ranges::find(workers, RunState::dead, &WorkerLog::state);
  if (workers.front().has_changed() || (dead != workers.end() && (*dead).has_changed())) {
    return true;
  }
  std::int64_t absent = 0;
  while (logs.contains(absent)) ++absent;
  return absent < workers.front().header().writers &&
         path_exists(WorkerFiles{folder_, absent}.segment(0));
}

void SegmentFolder::warn_of_stale_workers(const WorkerLogs& logs,
                                          std::span<const Header> of_rank_0) {
  const Header* newest = nullptr;
  for (const auto& worker : logs | std::views::values) {
    if (newest == nullptr || worker.header().start_time > newest->start_time) {
      newest = &worker.header();
    }
  }
  std::vector<std::string> stale;
  for (const auto& worker : logs | std::views::values) {
    const Header& header = worker.header();
    if (worker.state() == RunState::live || header.segment_id == 0) continue;
    // The abandoned steps of such a worker are hidden, and the others belong to the run.
    if (newest->resumed_from && attempts_after(header, of_rank_0)) continue;
    if (header.world_size != newest->world_size || header.writers != newest->writers ||
        header.attempt < newest->attempt) {
      stale.push_back(worker.name());
    }
  }
  if (stale.empty()) return;
  shared_->warnings->once(
      "stale workers",
      concat("the files of ", quote_some(stale), " in ", quote(folder_.string()),
             " are left from an older attempt. Remove them if they do not belong."));
}

}  // namespace tensortap::detail
