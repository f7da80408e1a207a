#include "tensortap/store/log_writer.h"

#include <algorithm>
#include <limits>
#include <random>
#include <system_error>
#include <unordered_map>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/attempts.h"
#include "tensortap/store/codec.h"
#include "tensortap/store/worker_log.h"

namespace tensortap::detail {
namespace {

constexpr std::uint64_t no_limit = std::numeric_limits<std::uint64_t>::max();

// Upper bounds on what each item adds to the index file, and on the records that end both files.
constexpr std::uint64_t index_bytes_of_value = 12;
constexpr std::uint64_t index_bytes_of_block = 64;
constexpr std::uint64_t index_bytes_of_tensor = 48;
constexpr std::uint64_t closing_bytes = 256;

std::uint64_t random_id() {
  std::random_device device;
  return std::uint64_t{device()} << 32 | device();
}

std::string_view payload_of(const Measurement& measurement) {
  if (!measurement.raw) return {};
  return {reinterpret_cast<const char*>(measurement.raw->data.get()), measurement.raw->size};
}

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

// Writes one segment, and then its index file.
class SegmentWriter {
 public:
  // Creates the file, and writes the header at once, so that the run can be opened.
  SegmentWriter(Disk& disk, WorkerFiles files, std::int64_t number, Header header,
                std::function<void()> on_progress)
      : disk_(disk),
        files_(std::move(files)),
        number_(number),
        frames_(disk.create(files_.segment(number)), std::move(on_progress)),
        index_bytes_(closing_bytes) {
    header.segment_id = random_id();
    index_.header = header;
    proto::Record record;
    encode(header, *record.mutable_header());
    append(record, no_limit);
    append(record, no_limit);
    frames_.flush();
  }

  // Returns false, and leaves the step unfinished, if the segment and its index would exceed `room`
  // bytes.
  bool write(const Batch& batch, std::uint64_t room) {
    if (!write_new_definitions(batch, room)) return false;

    auto& stored = *value_record_.mutable_value();
    encode(batch.step, *stored.mutable_step());
    for (const auto& [tensor, order, measurement] : batch.values) {
      stored.set_tensor(tensor_ids_.at(tensor.get()));
      stored.set_order(order);
      stored.set_reduction_list(measurement.request ? list_ids_.at(measurement.request.get()) : 0);
      encode(measurement, stored);
      const std::uint64_t offset = frames_.offset();
      index_bytes_ += index_bytes_of_value;
      if (!append(value_record_, room, payload_of(measurement))) return false;
      index_.add_value(stored.tensor(), batch.step, order, offset);
      ++values_;
    }

    proto::Record record;
    for (const auto& finding : batch.findings) {
      encode(finding, *record.mutable_finding());
      index_bytes_ += record.ByteSizeLong();
      if (!append(record, room)) return false;
      index_.findings.push_back(finding);
    }
    if (batch.ends_step) {
      const double scale = batch.loss_scale ? batch.loss_scale->result.summary.max : 0;
      const StepEnd end{batch.step, batch.wall_time, scale};
      encode(end, *record.mutable_step_end());
      const std::uint64_t offset = frames_.offset();
      index_bytes_ += index_bytes_of_block;
      if (!append(record, room)) return false;
      index_.end_step(end, offset, frames_.offset());
    }
    return true;
  }

  void flush() {
    frames_.flush();
    check_file_is_in_place();
  }

  bool is_full(const SegmentLimits& limits) const {
    return frames_.offset() >= limits.bytes || values_ >= limits.values ||
           index_.blocks.size() >= limits.steps;
  }

  // Ends the segment and writes its index. Returns the size of both files.
  std::uint64_t finish(SegmentEnd reason) {
    proto::Record record;
    record.mutable_segment_end()->set_reason(static_cast<proto::SegmentEnd::Reason>(reason));
    index_.end_segment(reason, frames_.offset());
    append(record, no_limit);
    frames_.sync();
    check_file_is_in_place();

    FrameWriter index_file(disk_.create(files_.index(number_)));
    write_index(index_, frames_.offset(), index_file);
    return frames_.offset() + index_file.offset();
  }

 private:
  // Writing to a file that has been deleted succeeds, although nobody can read it.
  void check_file_is_in_place() const {
    if (frames_.file().is_at_its_path()) return;
    fail(Error::Kind::storage, quote(files_.segment(number_).string()),
         " was removed or moved while it was written.");
  }

  bool write_new_definitions(const Batch& batch, std::uint64_t room) {
    proto::Record record;
    for (const auto& value : batch.values) {
      if (const auto [entry, is_new] =
              tensor_ids_.try_emplace(value.tensor.get(), tensor_ids_.size());
          is_new) {
        encode(entry->second, *value.tensor, *record.mutable_definitions()->add_tensors());
      }
      const auto& request = value.measurement.request;
      if (!request) continue;
      if (const auto [entry, is_new] = list_ids_.try_emplace(request.get(), list_ids_.size() + 1);
          is_new) {
        ReductionList list{request};
        for (const auto& extra : request->extras()) list.extras.push_back(extra.name);
        encode(entry->second, list, *record.mutable_definitions()->add_reduction_lists());
        index_.reduction_lists.emplace(entry->second, std::move(list));
      }
    }
    if (!record.has_definitions()) return true;

    index_bytes_ +=
        record.ByteSizeLong() + index_bytes_of_tensor * record.definitions().tensors_size();
    // Write the definitions twice, so that no tensor loses its name if one record is damaged.
    for (int copy = 0; copy < 2; ++copy) {
      if (!append(record, room)) return false;
    }
    for (const auto& value : batch.values) {
      index_.define(tensor_ids_.at(value.tensor.get()), value.tensor);
    }
    return true;
  }

  bool append(const proto::Record& record, std::uint64_t room, std::string_view payload = {}) {
    record.SerializeToString(&message_);
    if (frames_.offset() + frame_bytes(message_.size(), payload.size()) + index_bytes_ > room) {
      return false;
    }
    frames_.append(message_, payload);
    return true;
  }

  Disk& disk_;
  WorkerFiles files_;
  std::int64_t number_;
  FrameWriter frames_;
  SegmentIndex index_;  // Keeps alive the objects that the next two maps point to.
  std::unordered_map<const TensorInfo*, std::uint32_t> tensor_ids_;
  std::unordered_map<const Request*, std::uint32_t> list_ids_;
  proto::Record value_record_;  // Reused, to avoid allocations.
  std::string message_;
  std::uint64_t values_ = 0;
  std::uint64_t index_bytes_ = 0;  // An upper estimate.
};

LogWriter::LogWriter(LogOptions options, std::function<void()> on_progress)
    : options_(std::move(options)),
      on_progress_(std::move(on_progress)),
      // The job may change its working directory later.
      files_{std::filesystem::absolute(options_.folder), options_.header.rank},
      lock_(lock_worker(files_)) {
  auto all_segments = list_files(files_.folder, FileKind::segment);
  const auto& segments = all_segments[files_.rank];
  const auto indexes = list_files(files_.folder, FileKind::index)[files_.rank];
  if (!segments.empty() && !options_.overwrite && !options_.resume_from_step) {
    throw EarlierRunError(concat(quote(options_.folder.string()), " already holds a run of ",
                                 worker_name(files_.rank),
                                 ". Choose another out_dir, set overwrite to replace the run, or "
                                 "set resume_from_step to continue it."),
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
    if (files_.rank != 0) continue_from_rank_0(*step, segments, all_segments[0]);
    options_.header.first_global_step = first_steps_[index_of(Mode::GLOBAL)];
    options_.header.resumed_from = step;
  } else if (files_.rank == 0 && !segments.empty()) {
    // The ranks of the earlier run that this job lacks cannot remove their own files.
    auto& writers = options_.header.overwritten_writers;
    for (const Header& earlier : readable_headers(files_, segments)) {
      writers = std::max({writers, earlier.writers, earlier.overwritten_writers});
    }
  }
}

LogWriter::~LogWriter() = default;

void LogWriter::resume(std::int64_t step) {
  const WorkerLog earlier = open_log(files_, std::make_shared<Warnings>());
  first_steps_ = earlier.steps().counts_before_train_step(step);
  options_.header.attempt = earlier.header().attempt + 1;
  for (const auto& path : std::exchange(earlier_files_, {})) {
    std::error_code error;
    const auto bytes = std::filesystem::file_size(path, error);
    sealed_bytes_ += error ? 0 : bytes;
  }
}

// A rank that joins the job, or returns to it, has missed evaluations that rank 0 has counted.
void LogWriter::continue_from_rank_0(std::int64_t step, const std::set<std::int64_t>& own,
                                     const std::set<std::int64_t>& of_rank_0) {
  const WorkerFiles first{files_.folder, 0};
  if (const auto headers = read_headers(files_, own); !headers.empty()) {
    const auto attempts = read_headers(first, of_rank_0);
    const auto later = attempts_after(headers.back(), attempts);
    const auto lacks_us = [&](const Header& one) { return one.writers <= files_.rank; };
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

bool LogWriter::write(const Batch& batch, std::uint64_t bytes_elsewhere) {
  const auto limit = options_.max_bytes.value_or(no_limit);
  if (!segment_->write(batch, limit - std::min(limit, sealed_bytes_ + bytes_elsewhere)))
    return false;
  if (batch.ends_step && segment_->is_full(options_.limits)) {
    sealed_bytes_ += segment_->finish(SegmentEnd::sealed);
    start_segment();
  }
  return true;
}

void LogWriter::flush() { segment_->flush(); }

void LogWriter::finish(SegmentEnd reason) { segment_->finish(reason); }

void LogWriter::start_segment() {
  segment_.reset();
  segment_ = std::make_unique<SegmentWriter>(*options_.disk, files_, next_number_++,
                                             options_.header, on_progress_);
}

}  // namespace tensortap::detail
