#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "tensortap/store/records.h"

namespace tensortap::detail {

/// The reductions that a value was saved with.
struct ReductionList {
  std::shared_ptr<const Request> request;
  std::vector<std::string> extras;     ///< The names of a value's stored extras.
  std::vector<std::size_t> positions;  ///< Where each of the request's extras is among those.
};

/// A block is a group of values of one step that were written together. A step has several blocks
/// if values were added to it later.
struct Block {
  StepEnd end;
  std::uint64_t end_offset = 0;  ///< Where its values end, if they have offsets.
  bool has_values = false;
};

/// Lets all segments and workers that define a tensor alike share one TensorInfo.
class SharedInfos {
 public:
  std::shared_ptr<const TensorInfo> share(TensorInfo info);

 private:
  std::unordered_map<std::string, std::shared_ptr<const TensorInfo>> latest_;
};

/// Lists the tensors and the steps of one segment. Where each value is a record of its own, as in
/// format 1 and in smdebug's files, it also lists their offsets.
class SegmentIndex {
 public:
  struct Tensor {
    std::shared_ptr<const TensorInfo> info;
    /// The offsets of its values, in ascending order. Those after the last block belong to a step
    /// that has not ended.
    std::vector<std::uint64_t> offsets;
    /// The position of the offsets in the index file. It is cleared once they are loaded.
    std::optional<std::uint64_t> postings;
    std::uint8_t modes_seen = 0;
  };

  using Tensors = std::unordered_map<std::uint32_t, Tensor>;

  /// The tensors of a block, in execution order.
  struct Order {
    std::size_t block = 0;
    std::vector<std::uint32_t> tensors;
  };

  /// Adds a tensor, unless `id` is already defined.
  void define(std::uint32_t id, std::shared_ptr<const TensorInfo> info);
  /// Adds the value at `offset` to the current block. Returns false if the tensor is not defined.
  bool add_value(std::uint32_t id, const Step& step, std::uint64_t order, std::uint64_t offset);
  /// Ends the current block with the StepEnd record that lies from `offset` to `end_offset`.
  void end_step(const StepEnd& end, std::uint64_t offset, std::uint64_t end_offset);
  void end_segment(SegmentEnd reason, std::uint64_t offset);

  std::optional<Header> header;
  /// Segments of format 2 that have ended share this, if they define the same tensors.
  std::shared_ptr<Tensors> tensors = std::make_shared<Tensors>();
  std::unordered_map<std::uint32_t, ReductionList> reduction_lists;
  std::vector<Block> blocks;
  /// Kept only for each block that is the first to hold some tensor in its mode.
  std::vector<Order> orders;
  std::vector<FindingRecord> findings;
  std::optional<SegmentEnd> end;

 private:
  void close_block(const StepEnd& step_end, std::uint64_t end_offset);
  void close_block_without_step_end(std::uint64_t offset);

  std::optional<Step> open_step_;
  std::vector<std::pair<std::uint64_t, std::uint32_t>> open_values_;  // (order, tensor)
  bool open_block_has_new_tensor_ = false;
};

}  // namespace tensortap::detail
