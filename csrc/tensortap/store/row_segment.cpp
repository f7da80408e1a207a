#include "tensortap/store/row_segment.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "tensortap/store/codec.h"

namespace tensortap::detail {

FrameReader& RowSegment::file() {
  if (!file_) check_is_same(read_header(file_.emplace(path_, *files_.system)));
  return *file_;
}

// Parses a record of the index file into `record_`. Returns the offset at which its frame ends, or
// nothing if it cannot be read.
std::optional<std::uint64_t> RowSegment::read_from_index(std::uint64_t at) {
  try {
    FrameReader file(files_.index(number_), *files_.system);
    const Frame frame = file.read(at);
    return parse(frame, *record_) ? std::optional(frame.end) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

// Reads the index file, except for the tensors' offsets, unless it is missing, is damaged or
// belongs to another segment.
bool RowSegment::load_index(std::uint64_t segment_bytes) {
  const auto end = read_from_index(0);
  const auto& stored = record_->index();
  const auto& tensors = stored.definitions().tensors();
  if (!end || !record_->has_index() || stored.header().segment_id() != index_.header->segment_id ||
      stored.segment_bytes() != segment_bytes || stored.postings_size() != tensors.size()) {
    return false;
  }
  auto blocks = decode_blocks(stored);
  if (!blocks || std::ssize(*blocks) != stored.block_ends_size() ||
      !std::ranges::is_sorted(*blocks, {}, &Block::end_offset)) {
    return false;
  }
  SegmentIndex index;
  index.header = index_.header;
  index.end = decode(stored.segment_end());
  index.blocks = std::move(*blocks);
  decode(stored.definitions(), index, state_->infos);
  for (int i = 0; i < tensors.size(); ++i) {
    const auto tensor = index.tensors->find(tensors[i].id());
    if (tensor != index.tensors->end()) tensor->second.postings = *end + stored.postings(i);
  }
  for (const auto& finding : stored.findings()) {
    if (auto decoded = decode(finding)) index.findings.push_back(std::move(*decoded));
  }
  const auto is_defined = [&](std::uint32_t id) { return index.tensors->contains(id); };
  for (const auto& order : stored.orders()) {
    const auto& ids = order.tensors();
    if (order.block() >= index.blocks.size() || !std::all_of(ids.begin(), ids.end(), is_defined)) {
      return false;
    }
    index.orders.push_back({order.block(), {ids.begin(), ids.end()}});
  }
  index_ = std::move(index);
  return true;
}

bool RowSegment::index_record(const Frame& frame, std::uint64_t offset, SegmentIndex& into) {
  const auto& record = *record_;
  switch (record.kind_case()) {
    case proto::Record::kDefinitions:
      decode(record.definitions(), into, state_->infos);
      return true;
    case proto::Record::kValue: {
      const auto step = decode(record.value().step());
      return step && into.add_value(record.value().tensor(), *step, record.value().order(), offset);
    }
    case proto::Record::kStepEnd: {
      const auto& stored = record.step_end();
      const auto step = decode(stored.step());
      if (step) into.end_step({*step, stored.wall_time(), stored.loss_scale()}, offset, frame.end);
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

SegmentIndex RowSegment::scan_again(std::uint64_t from, std::uint64_t to) {
  SegmentIndex part;
  for (const auto& [id, entry] : *index_.tensors) part.define(id, entry.info);
  scan(file(), from, to, part);
  return part;
}

std::span<const std::uint64_t> RowSegment::offsets(std::uint32_t tensor) {
  auto& wanted = index_.tensors->at(tensor);
  if (!wanted.postings) return wanted.offsets;
  file();  // Throws if the run has been overwritten.
  if (read_from_index(*wanted.postings) && record_->has_postings() &&
      record_->postings().tensor() == tensor) {
    const auto& gaps = record_->postings().gaps();
    wanted.offsets.resize(gaps.size());
    std::partial_sum(gaps.begin(), gaps.end(), wanted.offsets.begin());
    if (std::ranges::is_sorted(wanted.offsets)) {
      wanted.postings.reset();
      return wanted.offsets;
    }
  }
  SegmentIndex rebuilt = scan_again(0, size_);
  for (auto& [id, entry] : *index_.tensors) {
    if (std::exchange(entry.postings, std::nullopt)) {
      entry.offsets = std::move(rebuilt.tensors->at(id).offsets);
    }
  }
  return wanted.offsets;
}

std::unique_ptr<StoredValue> RowSegment::read(std::uint32_t tensor, std::uint32_t block,
                                              Detail detail) {
  const auto offset = offset_of(tensor, block);
  if (!offset) return nullptr;
  const StepEnd& end = index_.blocks[block].end;
  const Frame frame = file().read(*offset);
  auto& record = *record_;
  if (!parse(frame, record) || !record.has_value() || record.value().tensor() != tensor ||
      decode(record.value().step()) != end.step) {
    return nullptr;
  }
  auto measurement = decode(record.value(), frame.payload_bytes, index_);
  if (!measurement) return nullptr;
  if (measurement->raw && detail == Detail::raw && !read_raw(file(), frame, *measurement->raw)) {
    return nullptr;
  }
  return std::make_unique<StoredValue>(std::move(*measurement), end);
}

std::vector<std::uint32_t> RowSegment::tensors_in(std::size_t block) {
  const auto& blocks = index_.blocks;
  const std::uint64_t end = blocks[block].end_offset;
  SegmentIndex part = scan_again(block == 0 ? 0 : blocks[block - 1].end_offset, end);
  part.end_segment(SegmentEnd::sealed, end);
  if (part.orders.empty()) return {};
  auto ids = std::move(part.orders.front().tensors);
  std::erase_if(ids, [&](std::uint32_t id) { return !index_.tensors->contains(id); });
  return ids;
}

}  // namespace tensortap::detail
