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
void encode(const StepEnd& end, proto::StepEnd& out);
void encode(const FindingRecord& record, proto::Finding& out);
void encode(std::uint32_t id, const TensorInfo& tensor, proto::Tensor& out);
void encode(std::uint32_t id, const ReductionList& list, proto::ReductionList& out);
/// Sets or clears every field that describes the measurement, so that `out` can be reused.
void encode(const Measurement& measurement, proto::Value& out);

/// Parses the frame's message. Returns false if the frame is incomplete, damaged or not a record.
bool parse(const Frame& frame, proto::Record& out);

// These functions return nothing for a message that no writer would have written.
std::optional<Step> decode_step(int mode, std::uint64_t number, std::uint64_t global);
std::optional<Step> decode(const proto::Step& step);
/// Throws, with advice to upgrade, if the format is newer than this release.
Header decode(const proto::Header& header, const std::filesystem::path& file);
std::optional<FindingRecord> decode(const proto::Finding& finding);
SegmentEnd decode(const proto::SegmentEnd& end);
/// Adds the definitions to `into`, except for those that exceed the reader's limits.
void decode(const proto::Definitions& definitions, SegmentIndex& into);
/// If the value is raw, the result has the size of its bytes but not the bytes.
std::optional<Measurement> decode(const proto::Value& value, std::uint64_t payload_bytes,
                                  const SegmentIndex& index);

}  // namespace tensortap::detail
