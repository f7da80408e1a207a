#pragma once

#include <cstddef>

namespace tensortap::detail {

/// Writes the transpose of a row-major matrix whose elements have 2 or 4 bytes. On a channels-last
/// image it is several times as fast as ATen's strided copy.
void transpose(const std::byte* from, std::byte* to, std::size_t rows, std::size_t columns,
               std::size_t element_bytes);

}  // namespace tensortap::detail
