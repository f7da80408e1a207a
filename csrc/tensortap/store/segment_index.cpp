#include "tensortap/store/segment_index.h"

#include <algorithm>
#include <limits>

namespace tensortap::detail {

void SegmentIndex::define(std::uint32_t id, std::shared_ptr<const TensorInfo> info) {
  tensors.try_emplace(id, Tensor{std::move(info)});
}

bool SegmentIndex::add_value(std::uint32_t id, const Step& step, std::uint64_t order,
                             std::uint64_t offset) {
  const auto found = tensors.find(id);
  if (found == tensors.end()) return false;
  if (open_step_ != step) close_block_without_mark(offset);
  open_step_ = step;
  open_values_.emplace_back(order, id);

  Tensor& tensor = found->second;
  tensor.offsets.push_back(offset);
  const auto mode = static_cast<std::uint8_t>(1U << index_of(step.mode));
  open_block_has_news_ |= (tensor.modes_seen & mode) == 0;
  tensor.modes_seen |= mode;
  return true;
}

void SegmentIndex::end_step(const StepEnd& step_end, std::uint64_t offset,
                            std::uint64_t end_offset) {
  if (open_step_ != step_end.step) close_block_without_mark(offset);
  close_block(step_end, end_offset);
}

void SegmentIndex::end_segment(SegmentEnd reason, std::uint64_t offset) {
  if (reason != SegmentEnd::stopped) close_block_without_mark(offset);
  end = reason;
}

void SegmentIndex::close_block(const StepEnd& step_end, std::uint64_t end_offset) {
  if (open_block_has_news_) {
    std::ranges::sort(open_values_);
    auto& order = orders.emplace_back(Order{blocks.size()});
    for (const auto& [position, id] : open_values_) order.tensors.push_back(id);
  }
  blocks.push_back({step_end, end_offset, !open_values_.empty()});
  open_step_.reset();
  open_values_.clear();
  open_block_has_news_ = false;
}

// The writer went on past this step, so it was whole: only its StepEnd record is lost.
void SegmentIndex::close_block_without_mark(std::uint64_t offset) {
  if (open_step_) close_block({*open_step_, std::numeric_limits<double>::quiet_NaN()}, offset);
}

}  // namespace tensortap::detail
