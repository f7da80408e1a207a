#pragma once

// What TensorBoard is told of a value, and in which of its run folders. See docs/report.md.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tensortap/store/source.h"

namespace tensortap::detail {

struct EventRecord {
  std::string folder;  ///< "train" or "train/min". Never made of a user's text.
  std::string record;  ///< Framed and checksummed.
};

std::string_view folder_of(Mode mode);

/// Whether the events of this measurement come from its raw bytes.
bool events_need_raw(const Measurement& measurement);

std::vector<EventRecord> events_of(const TensorInfo& tensor, const Measurement& measurement,
                                   const StepEnd& at, std::int64_t rank,
                                   const NamedNumbers& loose = {});

/// The record with which each event file begins.
std::string opening_record();

}  // namespace tensortap::detail
