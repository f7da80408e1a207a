#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace tensortap::detail {

/// CRC-32C of `bytes`, going on from the CRC of what came before them.
std::uint32_t crc32c(std::string_view bytes, std::uint32_t before = 0);

/// The same without processor instructions.
std::uint32_t portable_crc32c(std::string_view bytes, std::uint32_t before = 0);

/// As the records of TensorBoard and of smdebug hold it.
inline std::uint32_t masked_crc(std::string_view bytes) {
  return std::rotr(crc32c(bytes), 15) + 0xa282ead8;
}

}  // namespace tensortap::detail
