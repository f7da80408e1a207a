#include "tensortap/store/log_writer.h"

#include <algorithm>
#include <limits>
#include <system_error>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/worker_log.h"

namespace tensortap::detail {
namespace {

WorkerLock claim(const WorkerFiles& files) {
  constexpr std::string_view remedy = " Choose an out_dir that can be written.";
  std::error_code error;
  // Ranks may race to create the folder, so only the outcome counts.
  std::filesystem::create_directories(files.folder, error);
  if (std::error_code ignored; !std::filesystem::is_directory(files.folder, ignored)) {
    fail(Error::Kind::storage, "cannot create the folder ", quote(files.folder.string()), ": ",
         error.message(), ".", remedy);
  }
  try {
    return WorkerLock(files.lock());
  } catch (const Error& refusal) {
    if (refusal.kind() != Error::Kind::storage) throw;
    fail(Error::Kind::storage, refusal.what(), remedy);
  }
}

}  // namespace

LogWriter::LogWriter(LogOptions options, std::function<void()> on_progress)
    : options_(std::move(options)),
      on_progress_(std::move(on_progress)),
      // The job may change its working directory later.
      files_{std::filesystem::absolute(options_.folder), options_.header.rank},
      lock_(claim(files_)) {
  const auto segments = list_files(files_.folder, FileKind::segment)[files_.rank];
  const auto indexes = list_files(files_.folder, FileKind::index)[files_.rank];
  if (!segments.empty() && !options_.overwrite && !options_.resume_from_step) {
    throw EarlierRunError(concat(quote(options_.folder.string()), " already holds a run of ",
                                 worker_name(files_.rank),
                                 ". Choose another out_dir, set overwrite to replace the run, or "
                                 "set resume_from_step to "
                                 "continue it."),
                          files_.rank);
  }
  for (const auto number : indexes) earlier_files_.push_back(files_.index(number));
  for (const auto number : segments) earlier_files_.push_back(files_.segment(number));

  options_.header.start_time = wall_time();
  if (const auto step = options_.resume_from_step) {
    first_steps_ = {*step, 0, 0, *step};
    if (!segments.empty()) {
      resume(*step);
      next_number_ = std::max(*segments.rbegin(), indexes.empty() ? 0 : *indexes.rbegin()) + 1;
    }
    options_.header.first_global_step = first_steps_[index_of(Mode::GLOBAL)];
  }
}

void LogWriter::resume(std::int64_t step) {
  WorkerLog earlier(files_, std::make_shared<Warnings>());
  earlier.refresh(list_files(files_.folder, FileKind::segment)[files_.rank]);
  first_steps_ = earlier.steps().counts_before_train_step(step);
  options_.header.attempt = earlier.header().attempt + 1;
  for (const auto& path : std::exchange(earlier_files_, {})) {
    std::error_code error;
    const auto bytes = std::filesystem::file_size(path, error);
    sealed_bytes_ += error ? 0 : bytes;
  }
}

void LogWriter::start() {
  for (const auto& path : earlier_files_) {
    if (std::error_code error; std::filesystem::remove(path, error), error) {
      fail(Error::Kind::storage, "cannot overwrite ", quote(path.string()), ": ", error.message(),
           ". Choose another out_dir.");
    }
  }
  const auto first = files_.segment(next_number_);
  try {
    start_segment();
  } catch (const Error&) {
    // A stump would have the next try refused.
    std::error_code ignored;
    std::filesystem::remove(first, ignored);
    throw;
  }
}

bool LogWriter::write(const Batch& batch, std::uint64_t bytes_elsewhere) {
  const auto most = options_.max_bytes.value_or(std::numeric_limits<std::uint64_t>::max());
  if (!segment_->write(batch, most - std::min(most, sealed_bytes_ + bytes_elsewhere))) return false;
  if (batch.ends_step && segment_->is_full(options_.limits)) {
    sealed_bytes_ += segment_->finish(SegmentEnd::sealed);
    start_segment();
  }
  return true;
}

void LogWriter::start_segment() {
  segment_.emplace(*options_.disk, files_, next_number_++, options_.header, on_progress_);
}

}  // namespace tensortap::detail
