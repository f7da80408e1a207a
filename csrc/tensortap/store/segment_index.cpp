#include "tensortap/store/segment_index.h"

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include "tensortap/base/error.h"
#include "tensortap/store/codec.h"

namespace tensortap::detail {
namespace {

std::string postings_message(std::uint32_t id, const std::vector<std::uint64_t>& offsets) {
  proto::Record record;
  auto& postings = *record.mutable_postings();
  postings.set_tensor(id);
  std::uint64_t last = 0;
  for (const auto offset : offsets) postings.add_gaps(offset - std::exchange(last, offset));
  return record.SerializeAsString();
}

void encode_blocks(const SegmentIndex& index, proto::Index& out) {
  for (const auto& block : index.blocks) {
    out.add_block_modes(static_cast<proto::Mode>(block.end.step.mode));
    out.add_block_numbers(block.end.step.number);
    out.add_block_globals(block.end.step.global);
    out.add_block_ends(block.end_offset);
    out.add_block_has_values(block.has_values);
    out.add_block_wall_times(block.end.wall_time);
    out.add_block_loss_scales(block.end.loss_scale);
  }
  for (const auto& order : index.orders) {
    auto& stored = *out.add_orders();
    stored.set_block(order.block);
    stored.mutable_tensors()->Add(order.tensors.begin(), order.tensors.end());
  }
}

bool decode_blocks(const proto::Index& in, SegmentIndex& index) {
  const int count = in.block_modes_size();
  for (const int size :
       {in.block_numbers_size(), in.block_globals_size(), in.block_ends_size(),
        in.block_has_values_size(), in.block_wall_times_size(), in.block_loss_scales_size()}) {
    if (size != count) return false;
  }
  index.blocks.reserve(count);
  for (int i = 0; i < count; ++i) {
    const auto step = decode_step(in.block_modes(i), in.block_numbers(i), in.block_globals(i));
    if (!step) return false;
    index.blocks.push_back({{*step, in.block_wall_times(i), in.block_loss_scales(i)},
                            in.block_ends(i),
                            in.block_has_values(i)});
  }
  const auto is_defined = [&](std::uint32_t id) { return index.tensors.contains(id); };
  for (const auto& order : in.orders()) {
    const auto& ids = order.tensors();
    if (order.block() >= index.blocks.size()) return false;
    if (!std::all_of(ids.begin(), ids.end(), is_defined)) return false;
    index.orders.push_back({order.block(), {ids.begin(), ids.end()}});
  }
  return std::ranges::is_sorted(index.blocks, {}, &Block::end_offset);
}

// Returns the offset at which the frame ends, or nothing if the record cannot be read.
std::optional<std::uint64_t> read_record(const std::filesystem::path& path, std::uint64_t at,
                                         proto::Record& record) {
  try {
    FrameReader file(path);
    const Frame frame = file.read(at);
    return parse(frame, record) ? std::optional(frame.end) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

void SegmentIndex::define(std::uint32_t id, std::shared_ptr<const TensorInfo> info) {
  tensors.try_emplace(id, Tensor{std::move(info)});
}

bool SegmentIndex::add_value(std::uint32_t id, const Step& step, std::uint64_t order,
                             std::uint64_t offset) {
  const auto found = tensors.find(id);
  if (found == tensors.end()) return false;
  if (open_step_ != step) close_block_without_step_end(offset);
  open_step_ = step;
  open_values_.emplace_back(order, id);

  Tensor& tensor = found->second;
  tensor.offsets.push_back(offset);
  const auto mode = static_cast<std::uint8_t>(1U << index_of(step.mode));
  open_block_has_new_tensor_ |= (tensor.modes_seen & mode) == 0;
  tensor.modes_seen |= mode;
  return true;
}

void SegmentIndex::end_step(const StepEnd& step_end, std::uint64_t offset,
                            std::uint64_t end_offset) {
  if (open_step_ != step_end.step) close_block_without_step_end(offset);
  close_block(step_end, end_offset);
}

void SegmentIndex::end_segment(SegmentEnd reason, std::uint64_t offset) {
  if (reason != SegmentEnd::stopped) close_block_without_step_end(offset);
  end = reason;
}

void SegmentIndex::close_block(const StepEnd& step_end, std::uint64_t end_offset) {
  if (open_block_has_new_tensor_) {
    std::ranges::sort(open_values_);
    auto& order = orders.emplace_back(Order{blocks.size()});
    for (const auto& [position, id] : open_values_) order.tensors.push_back(id);
  }
  blocks.push_back({step_end, end_offset, !open_values_.empty()});
  open_step_.reset();
  open_values_.clear();
  open_block_has_new_tensor_ = false;
}

// The writer continued after this step, so the step was complete. Only its StepEnd record is lost.
void SegmentIndex::close_block_without_step_end(std::uint64_t offset) {
  if (open_step_) close_block({*open_step_, std::numeric_limits<double>::quiet_NaN()}, offset);
}

void write_index(const SegmentIndex& index, std::uint64_t segment_bytes, FrameWriter& out) {
  proto::Record record;
  auto& stored = *record.mutable_index();
  encode(*index.header, *stored.mutable_header());
  stored.set_segment_bytes(segment_bytes);
  stored.mutable_segment_end()->set_reason(static_cast<proto::SegmentEnd::Reason>(*index.end));
  for (const auto& finding : index.findings) encode(finding, *stored.add_findings());
  encode_blocks(index, stored);

  auto& definitions = *stored.mutable_definitions();
  for (const auto& [id, list] : index.reduction_lists) {
    encode(id, list, *definitions.add_reduction_lists());
  }
  std::vector<std::string> postings;
  std::uint64_t at = 0;
  for (const auto& [id, tensor] : index.tensors) {
    encode(id, *tensor.info, *definitions.add_tensors());
    stored.add_postings(at);
    at += frame_bytes(postings.emplace_back(postings_message(id, tensor.offsets)).size());
  }
  out.append(record.SerializeAsString());
  for (const auto& message : postings) out.append(message);
  out.flush();
}

std::optional<SegmentIndex> read_index(const std::filesystem::path& path, std::uint64_t segment_id,
                                       std::uint64_t segment_bytes) {
  proto::Record record;
  const auto end = read_record(path, 0, record);
  const auto& stored = record.index();
  const auto& tensors = stored.definitions().tensors();
  if (!end || !record.has_index() || stored.header().segment_id() != segment_id ||
      stored.segment_bytes() != segment_bytes || stored.postings_size() != tensors.size()) {
    return std::nullopt;
  }
  SegmentIndex index;
  index.header = decode(stored.header(), path);
  index.end = decode(stored.segment_end());
  decode(stored.definitions(), index);
  for (int i = 0; i < tensors.size(); ++i) {
    const auto tensor = index.tensors.find(tensors[i].id());
    if (tensor != index.tensors.end()) tensor->second.postings = *end + stored.postings(i);
  }
  for (const auto& finding : stored.findings()) {
    if (auto decoded = decode(finding)) index.findings.push_back(std::move(*decoded));
  }
  if (!decode_blocks(stored, index)) return std::nullopt;
  return index;
}

std::optional<std::vector<std::uint64_t>> read_postings(const std::filesystem::path& path,
                                                        std::uint64_t at, std::uint32_t tensor) {
  proto::Record record;
  if (!read_record(path, at, record) || !record.has_postings() ||
      record.postings().tensor() != tensor) {
    return std::nullopt;
  }
  std::vector<std::uint64_t> offsets;
  offsets.reserve(record.postings().gaps_size());
  std::uint64_t offset = 0;
  for (const auto gap : record.postings().gaps()) offsets.push_back(offset += gap);
  if (!std::ranges::is_sorted(offsets)) return std::nullopt;
  return offsets;
}

}  // namespace tensortap::detail
