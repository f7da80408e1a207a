#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "tensortap/store/source.h"

namespace tensortap::detail::smdebug {

/// Protobuf's own limit, to which smdebug is bound as well.
constexpr std::uint64_t max_record_bytes = std::numeric_limits<std::int32_t>::max();
constexpr std::size_t record_header_bytes = 12;

/// One record of an event file: a tensor, or one reduction of it.
struct Event {
  std::string tag;
  std::int64_t global_step = 0;
  Stored value;
};

/// The length of the whole record that begins so, if its checksum holds and it is within the limit.
std::optional<std::uint64_t> record_length(std::string_view header);

/// Nothing if the record is damaged. smdebug puts no checksum on the elements.
std::optional<Event> parse_event(std::string_view record);

}  // namespace tensortap::detail::smdebug
