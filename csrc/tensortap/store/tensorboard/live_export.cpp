#include "tensortap/store/tensorboard/live_export.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "tensortap/base/text.h"

namespace tensortap::detail {
namespace {

// Limits the rewrites before the run ends. Otherwise a training loop whose gradients always arrive
// out of order would cause one at each flush.
constexpr int max_early_rewrites = 4;

}  // namespace

LiveExport::LiveExport(const std::optional<std::filesystem::path>& folder, const LogOptions& log,
                       std::shared_ptr<Warnings> warnings, std::function<void()> on_progress)
    : warnings_(std::move(warnings)), on_progress_(std::move(on_progress)) {
  const bool is_local = log.url.empty();
  const WorkerFiles run{is_local ? std::filesystem::absolute(log.folder).string() : log.url,
                        log.header.rank};
  can_rewrite_ = is_local;  // A spool keeps only what has not been uploaded.
  const bool resumes = log.resume_from_step.has_value();
  if (log.overwrite && !resumes && is_local) {
    overwritten_ = find_events(default_tensorboard_dir(run.folder), run).of_this_run;
  }
  if (!folder) return;
  files_.emplace(*folder, run, log.disk);
  if (resumes) {
    stale_ = is_local && list_segments(run.folder).contains(run.rank);
    return;
  }
  const FoundEvents found = find_events(files_->folder(), run);
  refuse_other_runs(found, *folder);
  if (!log.overwrite && !found.of_this_run.empty()) {
    fail(Error::Kind::exists, quote(folder->string()),
         " holds the TensorBoard events of an earlier run. Choose another tensorboard_dir, or set "
         "overwrite to replace them.");
  }
  std::ranges::copy(found.of_this_run, std::back_inserter(overwritten_));
}

void LiveExport::start() { remove_events(std::exchange(overwritten_, {})); }

std::uint64_t LiveExport::prepare(const Batch& batch) {
  prepared_.clear();
  within_step_ = !batch.ends_step;
  run_or_stop_export([&] {
    const StepEnd at{batch.step, batch.ends_step ? batch.wall_time : wall_time()};
    for (const auto& value : batch.values) {
      if (value.tensor->kind == TensorKind::snapshot) continue;
      auto& next = next_steps_[value.tensor->name][index_of(at.step.mode)];
      if (at.step.number < next) {
        stale_ |= at.step.number != next - 1;  // See note [Events out of order].
        continue;
      }
      next = at.step.number + 1;
      std::ranges::move(events_of(*value.tensor, value.measurement, numbers_of(value.measurement),
                                  at, files_->run().rank, files_->tag_kinds()),
                        std::back_inserter(prepared_));
    }
    bytes_ = files_->bytes() + files_->bytes_of(prepared_);
  });
  return bytes_;
}

void LiveExport::commit() {
  run_or_stop_export([&] { files_->append(prepared_); });
}

void LiveExport::flush(bool is_last) {
  run_or_stop_export([&] {
    // A reader sees a step only once it has ended, so do not rewrite in the middle of one.
    const bool is_due = is_last || (!within_step_ && rewrites_ < max_early_rewrites);
    if (stale_ && can_rewrite_ && is_due) rewrite();
    files_->flush();
  });
}

void LiveExport::rewrite() {
  WorkerLog log = open_log(files_->run(), warnings_);
  files_->discard();
  remove_events(find_events(files_->folder(), files_->run()).of_this_run);
  next_steps_ = export_log(log, *files_, *warnings_, on_progress_);
  stale_ = false;
  ++rewrites_;
}

void LiveExport::run_or_stop_export(const std::function<void()>& work) {
  if (!files_) return;
  try {
    work();
  } catch (const std::exception& error) {
    warnings_->once("tensorboard",
                    concat("the TensorBoard export has stopped: ", error.what(),
                           " Recording goes on. To get the events later, run: tensortap export ",
                           shell_word(files_->run().folder.string()), " --tensorboard"));
    files_.reset();
  }
}

}  // namespace tensortap::detail
