#include "stored.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

namespace tensortap::test {
namespace {

using detail::DType;

/// Follows the formats' definitions, and shares no code with the kernels.
double value_of_float8(DType dtype, unsigned bits) {
  if (dtype == DType::float8_e8m0fnu) {
    return bits == 255 ? NAN : std::ldexp(1.0, static_cast<int>(bits) - 127);
  }
  const bool is_fnuz = dtype == DType::float8_e4m3fnuz || dtype == DType::float8_e5m2fnuz;
  const int places = dtype == DType::float8_e5m2 || dtype == DType::float8_e5m2fnuz ? 2 : 3;
  const int bias = (places == 2 ? 15 : 7) + (is_fnuz ? 1 : 0);
  const double sign = bits >= 128 ? -1 : 1;
  const int exponent = static_cast<int>(bits % 128) >> places;
  const int fraction = static_cast<int>(bits) % (1 << places);
  if (is_fnuz && bits == 128) return NAN;
  if (dtype == DType::float8_e4m3fn && bits % 128 == 127) return NAN;
  if (dtype == DType::float8_e5m2 && exponent == 31) return fraction == 0 ? sign * HUGE_VAL : NAN;
  if (exponent == 0) return sign * std::ldexp(fraction, 1 - bias - places);
  return sign * std::ldexp(fraction + (1 << places), exponent - bias - places);
}

}  // namespace

Stored::Stored(std::vector<double> given, DType dtype, std::size_t lead)
    : values(std::move(given)),
      start(lead * size_of(dtype)),
      bytes(start + values.size() * size_of(dtype), 0x55) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    char* at = &bytes[start + i * size_of(dtype)];
    const auto single = static_cast<float>(values[i]);
    if (dtype == DType::float64) {
      std::memcpy(at, &values[i], 8);
    } else if (dtype == DType::float32) {
      std::memcpy(at, &single, 4);
      values[i] = single;
    } else {
      // Keep the top bits. As bfloat16 they are close to the value, and as float16 they are some
      // other number.
      const auto half = static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(single) >> 16U);
      std::memcpy(at, &half, 2);
      float widened = 0;
      widen_to_float(at, dtype, 1, &widened);
      values[i] = widened;
    }
  }
}

Stored::Stored(DType dtype, const std::vector<std::uint8_t>& elements, std::size_t lead)
    : start(lead), bytes(lead + elements.size(), 0x55) {
  std::memcpy(&bytes[start], elements.data(), elements.size());
  for (const std::uint8_t bits : elements) values.push_back(value_of_float8(dtype, bits));
}

}  // namespace tensortap::test
