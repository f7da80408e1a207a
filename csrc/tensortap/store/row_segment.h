#pragma once

#include "tensortap/store/segment.h"

namespace tensortap::detail {

/// Reads a segment of format 1, in which each value is a record of its own, and its index file.
class RowSegment final : public Segment {
 public:
  using Segment::Segment;

  std::unique_ptr<StoredValue> read(std::uint32_t tensor, std::uint32_t block,
                                    Detail detail) override;
  std::vector<std::uint32_t> tensors_in(std::size_t block) override;

 private:
  std::uint32_t version() const override { return 1; }
  bool load_index(std::uint64_t segment_bytes) override;
  bool index_record(const Frame& frame, std::uint64_t offset, SegmentIndex& into) override;
  std::span<const std::uint64_t> offsets(std::uint32_t tensor) override;

  FrameReader& file();
  std::optional<std::uint64_t> read_from_index(std::uint64_t at);
  SegmentIndex scan_again(std::uint64_t from, std::uint64_t to);
};

}  // namespace tensortap::detail
