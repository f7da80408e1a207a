#pragma once

// Records to protobuf messages and back. Only store/'s own sources may include this: torch's
// include folder has protobuf headers of another version.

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
void encode(const StepEnd& end, proto::StepEnd& out);
void encode(const FindingRecord& record, proto::Finding& out);
void encode(std::uint32_t id, const TensorInfo& tensor, proto::Tensor& out);
void encode(std::uint32_t id, const ReductionList& list, proto::ReductionList& out);
/// Sets or clears each field of the measurement, so that `out` can be used again.
void encode(const Measurement& measurement, proto::Value& out);

/// Whether the frame is whole and its message a record.
bool parse(const Frame& frame, proto::Record& out);

// A decoder that returns nothing was given a message that no writer makes.
std::optional<Step> decode_step(int mode, std::uint64_t number, std::uint64_t global);
std::optional<Step> decode(const proto::Step& step);
/// Throws, with advice to upgrade, if the format is newer than this release.
Header decode(const proto::Header& header, const std::filesystem::path& file);
std::optional<FindingRecord> decode(const proto::Finding& finding);
SegmentEnd decode(const proto::SegmentEnd& end);
void decode(const proto::Definitions& definitions, SegmentIndex& into);
/// `raw` gets its size, but no data.
std::optional<Measurement> decode(const proto::Value& value, std::uint64_t payload_bytes,
                                  const SegmentIndex& index);

}  // namespace tensortap::detail
