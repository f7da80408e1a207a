#pragma once

#include <cstdint>
#include <string_view>

namespace tensortap::detail {

/// CRC-32C of `bytes`, going on from the CRC of what came before them.
std::uint32_t crc32c(std::string_view bytes, std::uint32_t before = 0);

/// The same without processor instructions.
std::uint32_t portable_crc32c(std::string_view bytes, std::uint32_t before = 0);

}  // namespace tensortap::detail
