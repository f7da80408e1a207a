#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "tensortap/store/frame.h"
#include "tensortap/store/records.h"

namespace tensortap::detail {

struct ReductionList {
  std::shared_ptr<const Request> request;
  std::vector<std::string> extras;  ///< The names of a value's stored extras.
};

/// Values of one step that stand together, from the end of the block before to `end_offset`.
struct Block {
  StepEnd end;
  std::uint64_t end_offset = 0;
  bool has_values = false;
};

/// What lies where in one segment. The writer builds it as it writes; a reader loads it from the
/// index file, or builds it in the same way by scanning the segment.
class SegmentIndex {
 public:
  struct Tensor {
    std::shared_ptr<const TensorInfo> info;
    /// Of its values, rising. Those past the last block belong to no whole step yet.
    std::vector<std::uint64_t> offsets;
    /// Where the index file holds the offsets, until they are loaded.
    std::optional<std::uint64_t> postings;
    std::uint8_t modes_seen = 0;
  };

  /// The tensors of a block, in execution order.
  struct Order {
    std::size_t block = 0;
    std::vector<std::uint32_t> tensors;
  };

  void define(std::uint32_t id, std::shared_ptr<const TensorInfo> info);
  /// False if the tensor is not defined.
  bool add_value(std::uint32_t id, const Step& step, std::uint64_t order, std::uint64_t offset);
  /// For a StepEnd record from `offset` to `end_offset`.
  void end_step(const StepEnd& end, std::uint64_t offset, std::uint64_t end_offset);
  void end_segment(SegmentEnd reason, std::uint64_t offset);

  std::optional<Header> header;
  std::unordered_map<std::uint32_t, Tensor> tensors;
  std::unordered_map<std::uint32_t, ReductionList> reduction_lists;
  std::vector<Block> blocks;
  /// Only of the blocks that are the first to hold some tensor in their mode.
  std::vector<Order> orders;
  std::vector<FindingRecord> findings;
  std::optional<SegmentEnd> end;

 private:
  void close_block(const StepEnd& step_end, std::uint64_t end_offset);
  void close_block_without_mark(std::uint64_t offset);

  std::optional<Step> open_step_;
  std::vector<std::pair<std::uint64_t, std::uint32_t>> open_values_;  // (order, tensor)
  bool open_block_has_news_ = false;
};

void write_index(const SegmentIndex& index, std::uint64_t segment_bytes, FrameWriter& out);

/// All but the tensors' offsets. Nothing if the file is missing, damaged, or of another segment.
std::optional<SegmentIndex> read_index(const std::filesystem::path& path, std::uint64_t segment_id,
                                       std::uint64_t segment_bytes);

/// One tensor's offsets. Nothing if they are damaged or gone.
std::optional<std::vector<std::uint64_t>> read_postings(const std::filesystem::path& path,
                                                        std::uint64_t at, std::uint32_t tensor);

}  // namespace tensortap::detail
