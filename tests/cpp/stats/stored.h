#pragma once

// Values as the bytes of a tensor.

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tensortap/stats/cuda/launch.h"

namespace tensortap::test {

/// Elements that begin `lead` elements after a 16-byte boundary, with rubbish before them.
struct Stored {
  /// For the dtypes of two bytes or more. `values` becomes what the bytes really hold.
  Stored(std::vector<double> given, detail::DType dtype, std::size_t lead = 0);
  /// For float8.
  Stored(detail::DType dtype, const std::vector<std::uint8_t>& elements, std::size_t lead);

  detail::cuda::Job job() const { return {&bytes[start], std::ssize(values)}; }

  std::vector<double> values;
  std::size_t start;
  std::vector<char> bytes;
};

}  // namespace tensortap::test
