#pragma once

// The index file saves a reader the scan of a segment. It holds nothing that a scan cannot find.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "tensortap/store/frame.h"
#include "tensortap/store/segment_index.h"

namespace tensortap::detail {

void write_index(const SegmentIndex& index, std::uint64_t segment_bytes, FrameWriter& out);

/// All but the tensors' offsets. Nothing if the file is missing, damaged, or of another segment.
std::optional<SegmentIndex> read_index(const std::filesystem::path& path, std::uint64_t segment_id,
                                       std::uint64_t segment_bytes);

/// One tensor's offsets. Nothing if they are damaged or gone.
std::optional<std::vector<std::uint64_t>> read_postings(const std::filesystem::path& path,
                                                        std::uint64_t at, std::uint32_t tensor);

}  // namespace tensortap::detail
