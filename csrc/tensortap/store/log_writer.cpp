#include "tensortap/store/log_writer.h"

#include <algorithm>
#include <limits>
#include <system_error>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/attempts.h"
#include "tensortap/store/segment_writer.h"
#include "tensortap/store/worker_log.h"

namespace tensortap::detail {
namespace {

// A run must be replaceable even if it cannot be read, as when a later release has written it.
std::vector<Header> readable_headers(const WorkerFiles& files,
                                     const std::set<std::int64_t>& numbers) {
  try {
    return read_headers(files, numbers);
  } catch (const Error&) {
    return {};
  }
}

WorkerLock lock_worker(const WorkerFiles& files) {
  try {
    create_folder(files.folder);
    return WorkerLock(files.lock());
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::storage) throw;
    fail(Error::Kind::storage, error.what(), " Choose an out_dir that can be written.");
  }
}

}  // namespace

LogWriter::LogWriter(LogOptions options, std::function<void()> on_progress)
    : options_(std::move(options)),
      on_progress_(std::move(on_progress)),
      // The job may change its working directory later.
      files_{std::filesystem::absolute(options_.folder), options_.header.rank},
      lock_(lock_worker(files_)) {
  const bool is_in_bucket = options_.bucket != nullptr;
  const WorkerFiles run =
      is_in_bucket ? WorkerFiles{options_.url, files_.rank, options_.bucket} : files_;
  const std::string name = is_in_bucket ? options_.url : options_.folder.string();
  if (is_in_bucket && run.system->is_locked(run.lock())) {
    fail(Error::Kind::exists, "another hook is writing ", worker_name(run.rank), " in ",
         quote(name), ". Close that hook, or choose another out_dir.");
  }
  run.system->forget_listings();  // Asking for the lock may have waited for the last uploads.
  auto all_segments = list_segments(run.folder, *run.system);
  const auto& segments = all_segments[run.rank];
  if (!segments.empty() && !options_.overwrite && !options_.resume_from_step) {
    throw EarlierRunError(concat(quote(name), " already holds a run of ", worker_name(run.rank),
                                 ". Choose another out_dir, set overwrite to replace the run, or "
                                 "set resume_from_step to continue it."),
                          run.rank);
  }
  earlier_files_ = files_.existing();

  options_.header.start_time = wall_time();
  if (const auto step = options_.resume_from_step) {
    first_steps_ = {*step, 0, 0, *step};
    if (!segments.empty()) {
      resume(run, *step);
      next_number_ = *segments.rbegin() + 1;
      while (run.has_traces_of(next_number_)) ++next_number_;
    }
    if (run.rank != 0) continue_from_rank_0(run, *step, all_segments);
    options_.header.first_global_step = first_steps_[index_of(Mode::GLOBAL)];
    options_.header.resumed_from = step;
  } else if (run.rank == 0 && !segments.empty()) {
    // The ranks of the earlier run that this job lacks cannot remove their own files.
    auto& writers = options_.header.overwritten_writers;
    for (const Header& earlier : readable_headers(run, segments)) {
      writers = std::max({writers, earlier.writers, earlier.overwritten_writers});
    }
  }
}

LogWriter::~LogWriter() = default;

void LogWriter::resume(const WorkerFiles& run, std::int64_t step) {
  const WorkerLog earlier = open_log(run, std::make_shared<Warnings>());
  first_steps_ = earlier.steps().counts_before_train_step(step);
  options_.header.attempt = earlier.header().attempt + 1;
  options_.header.previous_segment_id = earlier.header().segment_id;
  earlier_files_.clear();
  for (const auto& path : run.existing()) {
    sealed_bytes_ += run.system->status(path).value_or(FileStatus{}).size;
  }
}

// A rank that joins the job, or returns to it, has missed evaluations that rank 0 has counted.
void LogWriter::continue_from_rank_0(const WorkerFiles& run, std::int64_t step,
                                     SegmentNumbers& segments) {
  const WorkerFiles first{run.folder, 0, run.system};
  if (const auto headers = read_headers(run, segments[run.rank]); !headers.empty()) {
    const auto attempts = read_headers(first, segments[0]);
    const auto later = attempts_after(headers.back(), attempts);
    const auto lacks_us = [&](const Header& one) { return one.writers <= run.rank; };
    if (!later || std::ranges::none_of(*later, lacks_us)) return;
  }
  first_steps_ =
      open_log(first, std::make_shared<Warnings>()).steps().counts_before_train_step(step);
}

void LogWriter::start() {
  remove_files(earlier_files_, "Choose another out_dir.");
  const auto first = files_.segment(next_number_);
  try {
    start_segment();
  } catch (const Error&) {
    // Delete the partial segment, so that a retry succeeds.
    std::error_code ignored;
    std::filesystem::remove(first, ignored);
    throw;
  }
}

// Returns how many bytes the open segment may take.
std::uint64_t LogWriter::room() const {
  const auto limit = options_.max_bytes.value_or(std::numeric_limits<std::uint64_t>::max());
  return limit - std::min(limit, sealed_bytes_ + bytes_elsewhere_);
}

bool LogWriter::write(const Batch& batch, std::uint64_t bytes_elsewhere) {
  const std::uint64_t before = std::exchange(bytes_elsewhere_, bytes_elsewhere);
  if (!segment_->write(batch, room())) {
    bytes_elsewhere_ = before;
    return false;
  }
  has_new_finding_ |= !batch.findings.empty();
  if (batch.ends_step && segment_->is_full()) {
    sealed_bytes_ += segment_->finish(SegmentEnd::sealed, room());
    start_segment();
  }
  return true;
}

void LogWriter::flush() {
  segment_->flush();
  if (std::exchange(has_new_finding_, false)) lock_.touch();
}

void LogWriter::finish(SegmentEnd reason) { segment_->finish(reason, room()); }

void LogWriter::start_segment() {
  segment_.reset();
  segment_ = std::make_unique<SegmentWriter>(options_, files_, next_number_++, on_progress_);
  options_.header.previous_segment_id = segment_->id();
}

}  // namespace tensortap::detail
