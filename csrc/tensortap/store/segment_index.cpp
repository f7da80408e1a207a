#include "tensortap/store/segment_index.h"

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

namespace tensortap::detail {

std::shared_ptr<const TensorInfo> SharedInfos::share(TensorInfo info) {
  auto& latest = latest_[info.name];
  if (!latest || *latest != info) latest = std::make_shared<const TensorInfo>(std::move(info));
  return latest;
}

void SegmentIndex::define(std::uint32_t id, std::shared_ptr<const TensorInfo> info) {
  tensors->try_emplace(id, Tensor{std::move(info)});
}

bool SegmentIndex::add_value(std::uint32_t id, const Step& step, std::uint64_t order,
                             std::uint64_t offset) {
  const auto found = tensors->find(id);
  if (found == tensors->end()) return false;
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

}  // namespace tensortap::detail
