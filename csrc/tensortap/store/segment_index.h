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

/// The reductions that a value was saved with.
struct ReductionList {
  std::shared_ptr<const Request> request;
  std::vector<std::string> extras;  ///< The names of a value's stored extras.
};

/// A block is a group of adjacent values of one step. It reaches from the end of the previous block
/// to `end_offset`. A step has several blocks if values were added to it later.
struct Block {
  StepEnd end;
  std::uint64_t end_offset = 0;
  bool has_values = false;
};

/// Lists the tensors, the steps and the offsets of the values in one segment. The writer builds it
/// while it writes. A reader loads it from the index file, or rebuilds it by scanning the segment.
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
  std::unordered_map<std::uint32_t, Tensor> tensors;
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

/// Writes the index file. It holds only what a scan of the segment would find, and saves the reader
/// that scan.
void write_index(const SegmentIndex& index, std::uint64_t segment_bytes, FrameWriter& out);

/// Reads an index file, except for the tensors' offsets. Returns nothing if the file is missing, is
/// damaged or belongs to another segment.
std::optional<SegmentIndex> read_index(const std::filesystem::path& path, std::uint64_t segment_id,
                                       std::uint64_t segment_bytes);

/// Reads one tensor's offsets from position `at`. Returns nothing if they are damaged or missing.
std::optional<std::vector<std::uint64_t>> read_postings(const std::filesystem::path& path,
                                                        std::uint64_t at, std::uint32_t tensor);

}  // namespace tensortap::detail
