#pragma once

// What a reader accepts of any file. docs/guarantees.md states these limits.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace tensortap::detail {

/// Far above any real count or step, and low enough that a few of them add up without overflow.
constexpr std::uint64_t max_count = std::uint64_t{1} << 58;
constexpr std::size_t max_dimensions = 64;  // As NumPy, and most of torch.
constexpr std::size_t max_reductions = 4096;
/// Where no lock tells whether a writer lives, it is dead once it has been silent this long.
constexpr std::chrono::minutes longest_silence{30};

/// The number of elements, if an array could have this shape.
inline std::optional<std::uint64_t> checked_size(std::span<const std::int64_t> shape) {
  if (shape.size() > max_dimensions) return std::nullopt;
  std::uint64_t product = 1;
  bool is_empty = false;
  for (const std::int64_t length : shape) {
    is_empty |= length == 0;
    if (length == 0) continue;
    if (length < 0 || static_cast<std::uint64_t>(length) > max_count / product) return std::nullopt;
    product *= static_cast<std::uint64_t>(length);
  }
  return is_empty ? 0 : product;
}

}  // namespace tensortap::detail
