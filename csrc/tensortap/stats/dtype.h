#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tensortap::detail {

/// Element types. Runs store these numbers, so add new ones but never change one.
enum class DType : std::uint8_t {
  unknown = 0,  ///< Only the shape of such a tensor can be recorded.
  float32 = 1,
  float64 = 2,
  float16 = 3,
  bfloat16 = 4,
  int8 = 5,
  int16 = 6,
  int32 = 7,
  int64 = 8,
  uint8 = 9,
  uint16 = 10,
  uint32 = 11,
  uint64 = 12,
  boolean = 13,
  complex32 = 14,
  complex64 = 15,
  complex128 = 16,
  float8_e4m3fn = 17,
  float8_e4m3fnuz = 18,
  float8_e5m2 = 19,
  float8_e5m2fnuz = 20,
  float8_e8m0fnu = 21,
};

constexpr DType last_dtype = DType::float8_e8m0fnu;

/// Returns the size of one element in bytes, or 0 for `unknown`.
std::size_t size_of(DType dtype);

/// Returns torch's name for the dtype, such as "float32" or "bool".
std::string_view name_of(DType dtype);

/// Whether the dtype is an integer type or bool.
bool is_integral(DType dtype);

/// Converts float16, bfloat16 or float8 elements exactly, and throws for any other dtype. `data`
/// may have any alignment.
void widen_to_float(const void* data, DType dtype, std::size_t count, float* out);

}  // namespace tensortap::detail
