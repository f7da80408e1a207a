#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace tensortap::detail {

/// Returns the CRC-32C of `bytes`. To checksum data in pieces, pass the earlier result as `before`.
std::uint32_t crc32c(std::string_view bytes, std::uint32_t before = 0);

/// The same, without the processor's CRC instruction.
std::uint32_t portable_crc32c(std::string_view bytes, std::uint32_t before = 0);

/// Returns the masked CRC that the records of TensorBoard's event files use.
inline std::uint32_t masked_crc(std::string_view bytes) {
  return std::rotr(crc32c(bytes), 15) + 0xa282ead8;
}

}  // namespace tensortap::detail
