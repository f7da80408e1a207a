#include "tensortap/store/segment.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "tensortap/base/text.h"
#include "tensortap/store/codec.h"

namespace tensortap::detail {
namespace {

std::uint64_t id_of(const std::optional<Header>& header) { return header ? header->segment_id : 0; }

}  // namespace

Segment::Segment(const WorkerFiles& files, std::int64_t number, std::shared_ptr<Warnings> warnings)
    : path_(files.segment(number)),
      index_path_(files.index(number)),
      warnings_(std::move(warnings)),
      record_(std::make_unique<proto::Record>()) {}

Segment::~Segment() = default;

bool Segment::refresh() {
  FrameReader file(path_);
  const auto header = read_header(file);
  if (scanned_ > 0 && (id_of(header) != id_of(index_.header) || file.size() < size_)) return false;
  const auto is_whole = [&](std::uint64_t at) {
    return file.read(at).state == Frame::State::whole;
  };
  if (std::ranges::any_of(damaged_, is_whole)) return false;
  if (file.size() == size_) return true;
  release();

  auto stored = scanned_ == 0 && header ? read_index(index_path_, header->segment_id, file.size())
                                        : std::nullopt;
  if (stored) {
    index_ = std::move(*stored);
    scanned_ = file.size();
  } else {
    index_.header = header;
    scanned_ = scan(file, scanned_, file.size(), index_);
  }
  size_ = file.size();
  return true;
}

bool Segment::has_changed() const {
  std::error_code ignored;
  return std::filesystem::file_size(path_, ignored) != size_;
}

std::optional<Header> Segment::read_header() {
  FrameReader file(path_);
  return read_header(file);
}

std::span<const std::uint64_t> Segment::offsets(std::uint32_t tensor) {
  auto& wanted = index_.tensors.at(tensor);
  if (!wanted.postings) return wanted.offsets;
  FrameReader& frames = file();  // Throws if the run has been overwritten.
  if (auto stored = read_postings(index_path_, *wanted.postings, tensor)) {
    wanted.offsets = std::move(*stored);
    wanted.postings.reset();
    return wanted.offsets;
  }
  SegmentIndex rebuilt;
  for (const auto& [id, entry] : index_.tensors) rebuilt.define(id, entry.info);
  scan(frames, 0, size_, rebuilt);
  for (auto& [id, entry] : index_.tensors) {
    if (std::exchange(entry.postings, std::nullopt)) {
      entry.offsets = std::move(rebuilt.tensors.at(id).offsets);
    }
  }
  return wanted.offsets;
}

std::unique_ptr<StoredValue> Segment::read(std::uint64_t offset, std::uint32_t tensor,
                                           const StepEnd& end, bool with_raw) {
  const Frame frame = file().read(offset);
  auto& record = *record_;
  if (!parse(frame, record) || !record.has_value() || record.value().tensor() != tensor ||
      decode(record.value().step()) != end.step) {
    return nullptr;
  }
  auto measurement = decode(record.value(), frame.payload_bytes, index_);
  if (!measurement) return nullptr;
  if (measurement->raw && with_raw) {
    const std::size_t size = measurement->raw->size;
    const std::shared_ptr<std::byte[]> data(new std::byte[size]);
    if (!file().read_payload(frame, {reinterpret_cast<char*>(data.get()), size})) return nullptr;
    measurement->raw->data = {data, data.get()};
  }
  return std::make_unique<StoredValue>(std::move(*measurement), end);
}

std::vector<std::uint32_t> Segment::tensors_in(std::size_t block) {
  const auto& blocks = index_.blocks;
  SegmentIndex part;
  for (const auto& [id, entry] : index_.tensors) part.define(id, entry.info);
  scan(file(), block == 0 ? 0 : blocks[block - 1].end_offset, blocks[block].end_offset, part);
  part.end_segment(SegmentEnd::sealed, blocks[block].end_offset);
  if (part.orders.empty()) return {};
  auto ids = std::move(part.orders.front().tensors);
  std::erase_if(ids, [&](std::uint32_t id) { return !index_.tensors.contains(id); });
  return ids;
}

FrameReader& Segment::file() {
  if (file_) return *file_;
  if (id_of(read_header(file_.emplace(path_))) != id_of(index_.header)) {
    release();
    fail(Error::Kind::storage, quote(path_.string()),
         " was overwritten after the run was opened. Open the run again.");
  }
  return *file_;
}

std::optional<Header> Segment::read_header(FrameReader& file) {
  auto& record = *record_;
  const auto header_at = [&](std::optional<std::uint64_t> offset) {
    return offset && parse(file.read(*offset), record) && record.has_header();
  };
  if (header_at(0) || header_at(file.find_next(0))) return decode(record.header(), path_);
  return std::nullopt;
}

// Indexes the records between two offsets. Returns the offset at which the next scan should start.
std::uint64_t Segment::scan(FrameReader& file, std::uint64_t from, std::uint64_t to,
                            SegmentIndex& into) {
  std::uint64_t offset = from;
  std::optional<std::uint64_t> damage;
  while (offset < to) {
    const Frame frame = file.read(offset);
    if (frame.state == Frame::State::cut_off) break;
    if (parse(frame, *record_) && index_record(offset, frame.end, into)) {
      if (damage) report_damage(*std::exchange(damage, std::nullopt), offset, into);
      offset = frame.end;
      continue;
    }
    if (!damage && frame.state != Frame::State::whole && &into == &index_ &&
        (damaged_.empty() || damaged_.back() != offset)) {
      damaged_.push_back(offset);
    }
    damage = damage.value_or(offset);
    const bool length_known = frame.state != Frame::State::damaged_header;
    const auto next = length_known ? frame.end : file.find_next(offset);
    if (!next) break;
    offset = *next;
  }
  if (damage) report_damage(*damage, to, into);
  return offset;
}

// Adds the record that was just parsed to the index. Returns false if it is invalid.
bool Segment::index_record(std::uint64_t offset, std::uint64_t end, SegmentIndex& into) {
  const auto& record = *record_;
  switch (record.kind_case()) {
    case proto::Record::kDefinitions:
      decode(record.definitions(), into);
      return true;
    case proto::Record::kValue: {
      const auto step = decode(record.value().step());
      return step && into.add_value(record.value().tensor(), *step, record.value().order(), offset);
    }
    case proto::Record::kStepEnd: {
      const auto& stored = record.step_end();
      const auto step = decode(stored.step());
      if (step) into.end_step({*step, stored.wall_time(), stored.loss_scale()}, offset, end);
      return step.has_value();
    }
    case proto::Record::kFinding: {
      const auto finding = decode(record.finding());
      if (finding) into.findings.push_back(*finding);
      return finding.has_value();
    }
    case proto::Record::kSegmentEnd:
      into.end_segment(decode(record.segment_end()), offset);
      return true;
    default:
      return true;
  }
}

void Segment::report_damage(std::uint64_t from, std::uint64_t to, const SegmentIndex& so_far) {
  std::string near;
  if (!so_far.blocks.empty()) {
    const Step& step = so_far.blocks.back().end.step;
    near = concat(", near ", name_of(step.mode), " step ", step.number, ",");
  }
  warnings_->once(concat(path_.string(), from),
                  concat("bytes ", from, " to ", to, " of ", quote(path_.string()), near,
                         " are damaged. The records there are lost; all others can be read."));
}

}  // namespace tensortap::detail
