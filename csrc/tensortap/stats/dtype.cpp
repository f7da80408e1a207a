#include "tensortap/stats/dtype.h"

#include <array>
#include <cmath>
#include <limits>

#include "tensortap/base/text.h"
#include "tensortap/stats/cpu/kernels.h"

namespace tensortap::detail {
namespace {

struct Traits {
  std::string_view name;
  std::size_t size;
};

constexpr std::array<Traits, static_cast<std::size_t>(last_dtype) + 1> all_traits{{
    {"unknown", 0},         {"float32", 4},        {"float64", 8},         {"float16", 2},
    {"bfloat16", 2},        {"int8", 1},           {"int16", 2},           {"int32", 4},
    {"int64", 8},           {"uint8", 1},          {"uint16", 2},          {"uint32", 4},
    {"uint64", 8},          {"bool", 1},           {"complex32", 4},       {"complex64", 8},
    {"complex128", 16},     {"float8_e4m3fn", 1},  {"float8_e4m3fnuz", 1}, {"float8_e5m2", 1},
    {"float8_e5m2fnuz", 1}, {"float8_e8m0fnu", 1},
}};

const Traits& traits_of(DType dtype) {
  return all_traits[dtype <= last_dtype ? static_cast<std::size_t>(dtype) : 0];
}

float decode_float8(int byte, DType dtype) {
  constexpr float nan = std::numeric_limits<float>::quiet_NaN();
  if (dtype == DType::float8_e8m0fnu) return byte == 0xff ? nan : std::ldexp(1.0F, byte - 127);

  const bool unsigned_zero = dtype == DType::float8_e4m3fnuz || dtype == DType::float8_e5m2fnuz;
  const bool e4m3 = dtype == DType::float8_e4m3fn || dtype == DType::float8_e4m3fnuz;
  const int magnitude = byte % 0x80;
  const float sign = byte == magnitude ? 1.0F : -1.0F;
  if (unsigned_zero && byte == 0x80) return nan;
  if (dtype == DType::float8_e4m3fn && magnitude == 0x7f) return nan;
  if (dtype == DType::float8_e5m2 && magnitude >= 0x7c) {
    return magnitude == 0x7c ? sign * std::numeric_limits<float>::infinity() : nan;
  }
  const int steps = e4m3 ? 8 : 4;
  const int bias = (e4m3 ? 7 : 15) + (unsigned_zero ? 1 : 0);
  const int exponent = magnitude / steps;
  const float fraction = static_cast<float>(magnitude % steps) / static_cast<float>(steps);
  return sign * (exponent == 0 ? std::ldexp(fraction, 1 - bias)
                               : std::ldexp(1 + fraction, exponent - bias));
}

const std::array<float, 256>& float8_values(DType dtype) {
  constexpr auto first = static_cast<std::size_t>(DType::float8_e4m3fn);
  static const auto tables = [] {
    std::array<std::array<float, 256>, 5> all{};
    for (std::size_t kind = 0; kind < all.size(); ++kind) {
      for (int byte = 0; byte < 256; ++byte) {
        all[kind][byte] = decode_float8(byte, static_cast<DType>(first + kind));
      }
    }
    return all;
  }();
  return tables[static_cast<std::size_t>(dtype) - first];
}

}  // namespace

std::size_t size_of(DType dtype) { return traits_of(dtype).size; }

std::string_view name_of(DType dtype) { return traits_of(dtype).name; }

bool is_integral(DType dtype) { return dtype >= DType::int8 && dtype <= DType::boolean; }

void widen_to_float(const void* data, DType dtype, std::size_t count, float* out) {
  if (dtype == DType::float16) {
    cpu::kernels().widen_float16(data, count, out);
  } else if (dtype == DType::bfloat16) {
    cpu::kernels().widen_bfloat16(data, count, out);
  } else if (dtype >= DType::float8_e4m3fn && dtype <= DType::float8_e8m0fnu) {
    const auto& values = float8_values(dtype);
    const auto* bytes = static_cast<const std::uint8_t*>(data);
    for (std::size_t i = 0; i < count; ++i) out[i] = values[bytes[i]];
  } else {
    fail(Error::Kind::argument, "Only float16, bfloat16 and float8 widen to float32, not ",
         name_of(dtype), ".");
  }
}

}  // namespace tensortap::detail
