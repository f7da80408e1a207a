#pragma once

// Converts records to protobuf messages and back. Only the .cpp files of store/ may include this
// header, because torch's include folder has the headers of another protobuf version.

#include <optional>
#include <string>
#include <vector>

#include "run.pb.h"
#include "tensortap/store/frame.h"
#include "tensortap/store/records.h"
#include "tensortap/store/segment_index.h"

namespace tensortap::detail {

void encode(const Step& step, proto::Step& out);
void encode(const Header& header, proto::Header& out);
/// Appends the block to those that `out` lists.
void encode(const Block& block, proto::Index& out);
void encode(const FindingRecord& record, proto::Finding& out);
void encode(std::uint32_t id, const TensorInfo& tensor, proto::Tensor& out);
void encode(std::uint32_t id, const Request& request, proto::ReductionList& out);
/// Sets or clears every field that comes from the result, so that `out` can be reused.
void encode(const Result& result, proto::Arrays& out);

/// Parses the frame's message. Returns false if the frame is incomplete, damaged or not a record.
bool parse(const Frame& frame, proto::Record& out);

/// Reads the frame's payload into `raw`, which has its size. Returns false if it is damaged.
bool read_raw(FrameReader& file, const Frame& frame, Bytes& raw);

// These functions return nothing for a message that no writer would have written.
std::optional<Step> decode_step(int mode, std::uint64_t number, std::uint64_t global);
std::optional<Step> decode(const proto::Step& step);
/// Throws, with advice to upgrade, if the format is newer than this release.
Header decode(const proto::Header& header, const std::filesystem::path& file);
std::optional<FindingRecord> decode(const proto::Finding& finding);
SegmentEnd decode(const proto::SegmentEnd& end);
/// Adds the definitions to `into`, except for those that exceed the reader's limits.
void decode(const proto::Definitions& definitions, SegmentIndex& into, SharedInfos& infos);
std::optional<std::vector<Block>> decode_blocks(const proto::Index& index);
DType decode_dtype(std::uint64_t number);
/// Adds the vectors to `out`. Returns false if they are invalid.
bool decode(const proto::Arrays& arrays, Result& out);
/// If the value is raw, the result has the size of its bytes but not the bytes.
std::optional<Measurement> decode(const proto::Value& value, std::uint64_t payload_bytes,
                                  const SegmentIndex& index);

}  // namespace tensortap::detail
