#include "tensortap/store/smdebug/event.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "smdebug.pb.h"
#include "tensortap/base/text.h"
#include "tensortap/store/crc32c.h"
#include "tensortap/store/limits.h"

namespace tensortap::detail::smdebug {
namespace {

constexpr std::size_t footer_bytes = 4;
// In place of the message's checksum, smdebug writes that of this text.
constexpr std::string_view stand_in = "0x12345678";

constexpr std::array<std::pair<int, DType>, 15> dtypes{{
    {1, DType::float32},
    {2, DType::float64},
    {3, DType::int32},
    {4, DType::uint8},
    {5, DType::int16},
    {6, DType::int8},
    {8, DType::complex64},
    {9, DType::int64},
    {10, DType::boolean},
    {14, DType::bfloat16},
    {17, DType::uint16},
    {18, DType::complex128},
    {19, DType::float16},
    {22, DType::uint32},
    {23, DType::uint64},
}};

template <typename Integer>
Integer number_at(std::string_view bytes, std::size_t at) {
  Integer number = 0;
  std::memcpy(&number, &bytes[at], sizeof number);
  return number;
}

bool decode(smdebug_proto::Tensor& in, Stored& out) {
  for (const auto& dimension : in.shape().dimensions()) out.shape.push_back(dimension.size());
  const auto elements = checked_size(out.shape);
  if (!elements) return false;
  if (in.dtype() == 0) {
    const auto& strings = out.strings.emplace(in.strings().begin(), in.strings().end());
    return out.shape.size() == 1 && strings.size() == *elements &&
           std::ranges::all_of(strings, is_utf8);
  }
  const auto* known = std::ranges::find(dtypes, in.dtype(), &std::pair<int, DType>::first);
  if (known == dtypes.end()) return false;
  out.dtype = known->second;
  const auto bytes = std::make_shared<std::string>(std::move(*in.mutable_content()));
  out.raw = Bytes{{bytes, reinterpret_cast<const std::byte*>(bytes->data())}, bytes->size()};
  return bytes->size() == *elements * size_of(out.dtype);
}

}  // namespace

std::optional<std::uint64_t> record_length(std::string_view header) {
  if (header.size() < record_header_bytes) return std::nullopt;
  const auto length = number_at<std::uint64_t>(header, 0);
  const bool sound = number_at<std::uint32_t>(header, 8) == masked_crc(header.substr(0, 8));
  if (!sound || length > max_record_bytes) return std::nullopt;
  return record_header_bytes + length + footer_bytes;
}

std::optional<Event> parse_event(std::string_view record) {
  if (record_length(record) != record.size()) return std::nullopt;
  const std::size_t end = record.size() - footer_bytes;
  const auto message = record.substr(record_header_bytes, end - record_header_bytes);
  const auto footer = number_at<std::uint32_t>(record, end);
  if (footer != masked_crc(stand_in) && footer != masked_crc(message)) return std::nullopt;

  smdebug_proto::Event in;
  if (!in.ParseFromArray(message.data(), static_cast<int>(message.size())) ||
      in.summary().value_size() != 1) {
    return std::nullopt;
  }
  auto& value = *in.mutable_summary()->mutable_value(0);
  Event event{value.tag(), in.step()};
  event.value.wall_time = in.wall_time();
  if (!decode(*value.mutable_tensor(), event.value)) return std::nullopt;
  return event;
}

}  // namespace tensortap::detail::smdebug
