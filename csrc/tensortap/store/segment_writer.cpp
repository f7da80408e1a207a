#include "tensortap/store/segment_writer.h"

#include <limits>
#include <random>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/codec.h"
#include "tensortap/store/index_file.h"

namespace tensortap::detail {
namespace {

constexpr std::uint64_t no_limit = std::numeric_limits<std::uint64_t>::max();

// At most what these add to the index file, and the records that end both files.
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

}  // namespace

SegmentWriter::SegmentWriter(Disk& disk, WorkerFiles files, std::int64_t number, Header header,
                             std::function<void()> on_progress)
    : disk_(disk),
      files_(std::move(files)),
      number_(number),
      frames_(disk.create(files_.segment(number)), std::move(on_progress)),
      value_record_(std::make_unique<proto::Record>()),
      index_bytes_(closing_bytes) {
  header.segment_id = random_id();
  index_.header = header;
  proto::Record record;
  encode(header, *record.mutable_header());
  append(record, no_limit);
  append(record, no_limit);
  frames_.flush();
}

SegmentWriter::~SegmentWriter() = default;

bool SegmentWriter::write(const Batch& batch, std::uint64_t room) {
  if (!define_what_is_new(batch, room)) return false;

  auto& stored = *value_record_->mutable_value();
  encode(batch.step, *stored.mutable_step());
  for (const auto& [tensor, order, measurement] : batch.values) {
    stored.set_tensor(tensor_ids_.at(tensor.get()));
    stored.set_order(order);
    stored.set_reduction_list(measurement.request ? list_ids_.at(measurement.request.get()) : 0);
    encode(measurement, stored);
    const std::uint64_t offset = frames_.offset();
    index_bytes_ += index_bytes_of_value;
    if (!append(*value_record_, room, payload_of(measurement))) return false;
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

bool SegmentWriter::is_full(const SegmentLimits& limits) const {
  return frames_.offset() >= limits.bytes || values_ >= limits.values ||
         index_.blocks.size() >= limits.steps;
}

std::uint64_t SegmentWriter::finish(SegmentEnd reason) {
  proto::Record record;
  record.mutable_segment_end()->set_reason(static_cast<proto::SegmentEnd::Reason>(reason));
  index_.end_segment(reason, frames_.offset());
  append(record, no_limit);
  frames_.sync();
  if (std::error_code ignored; !std::filesystem::exists(files_.segment(number_), ignored)) {
    fail(Error::Kind::storage, quote(files_.segment(number_).string()),
         " was removed or moved while it was written.");
  }

  FrameWriter index_file(disk_.create(files_.index(number_)));
  write_index(index_, frames_.offset(), index_file);
  return frames_.offset() + index_file.offset();
}

bool SegmentWriter::define_what_is_new(const Batch& batch, std::uint64_t room) {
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
  // Twice, so that one damaged record costs no tensor its name.
  for (int copy = 0; copy < 2; ++copy) {
    if (!append(record, room)) return false;
  }
  for (const auto& value : batch.values) {
    index_.define(tensor_ids_.at(value.tensor.get()), value.tensor);
  }
  return true;
}

bool SegmentWriter::append(const proto::Record& record, std::uint64_t room,
                           std::string_view payload) {
  record.SerializeToString(&message_);
  if (frames_.offset() + frame_bytes(message_.size(), payload.size()) + index_bytes_ > room) {
    return false;
  }
  frames_.append(message_, payload);
  return true;
}

}  // namespace tensortap::detail
