#pragma once

// Stores test values as the bytes of a tensor.

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tensortap/stats/cuda/launch.h"

namespace tensortap::test {

/// A tensor that starts `lead` elements after a 16-byte boundary, with garbage before it.
struct Stored {
  /// For dtypes of two bytes or more. `values` receives the numbers that the bytes really hold.
  Stored(std::vector<double> given, detail::DType dtype, std::size_t lead = 0);
  /// For float8.
  Stored(detail::DType dtype, const std::vector<std::uint8_t>& elements, std::size_t lead);

  detail::cuda::Job job() const { return {&bytes[start], std::ssize(values)}; }

  std::vector<double> values;
  std::size_t start;
  std::vector<char> bytes;
};

}  // namespace tensortap::test
