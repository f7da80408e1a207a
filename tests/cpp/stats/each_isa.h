#pragma once

#include <cstdint>
#include <vector>

#include "catch.h"
#include "tensortap/stats/cpu/kernels.h"
#include "tensortap/stats/reduce.h"

namespace tensortap::test {

/// Matches an empty string, which is what `differences` returns for a correct result.
inline auto none() { return Catch::Matchers::Equals(std::string()); }

/// Runs `body` with each table of kernels that this processor supports, the fastest last.
template <typename Body>
void for_each_isa(const Body& body) {
  const auto tables = detail::cpu::supported_kernels();
  for (auto table = tables.rbegin(); table != tables.rend(); ++table) {
    detail::cpu::use_kernels(**table);
    INFO("kernels: " << (*table)->name);
    body();
  }
}

template <typename T>
detail::Result reduce_flat(const std::vector<T>& data, detail::DType dtype,
                           const detail::Request& request) {
  const std::vector sizes{static_cast<std::int64_t>(data.size())};
  return detail::reduce({data.data(), dtype, sizes}, request);
}

/// Reduces `values` as float32 or float64, which must hold them exactly.
inline detail::Result reduce_values(const std::vector<double>& values, bool single,
                                    const detail::Request& request) {
  if (!single) return reduce_flat(values, detail::DType::float64, request);
  return reduce_flat(std::vector<float>(values.begin(), values.end()), detail::DType::float32,
                     request);
}

}  // namespace tensortap::test
